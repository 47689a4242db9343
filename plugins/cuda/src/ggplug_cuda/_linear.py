"""Gives all matrix-product ops one description, and chooses a path for each product."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from ggplug.backend import Precision
from ggplug.graph import Activation, DType, Extent, Node, Tensor, Weight, ops
from ggplug_cuda._layout import runs, weight_planes
from ggplug_cuda._scope import Scope
from ggplug_cuda._settings import Path
from ggplug_cuda._steps import THREADS, Address, Launch, Step, ceil_div, module

LINEAR_OPS = (
    *(ops.Matmul, ops.MatmulAdd, ops.NormProject, ops.NormGlu),
    *(ops.ExpertMatmul, ops.ExpertGlu),
)

# The default row counts at which a product moves to another path.
MATVEC_ROWS = 4
F32_MATVEC_ROWS = 16
FEW_ROWS = 32
FEW_ROWS_PER_EXPERT = 16
# Data-centre cards sum f16 products in f32 at half the int8 rate, and the others at a quarter.
BLAS_ROWS = {80: 256, 90: 4096, 100: 256, 103: 256}
OTHER_BLAS_ROWS = 1024

# As in the kernels.
ACTIVATIONS = {
    Activation.SILU: 1,
    Activation.GELU: 2,
    Activation.SIGMOID: 3,
    Activation.CLAMPED_SILU: 4,
}
INT8_RUN_BYTES, STAGED_F32_BYTES = 48, 144
MATVEC_WARPS = 8

TILES = {Precision.INT8: [Path.F16_TILES, Path.INT8_TILES], Precision.F16: [Path.F16_TILES]}


@dataclass(frozen=True)
class Projection:
    """One matrix, or a gate and `up` of one type with their activation."""

    weights: tuple[Weight, ...]
    addends: tuple[Tensor | Weight | None, ...]
    y: Address
    activation: Activation | None = None

    @property
    def dtype(self) -> DType:
        return self.weights[0].dtype

    @property
    def rows(self) -> int:
        return self.weights[0].shape[-2]

    @property
    def pairs(self) -> int:
        return self.rows if self.activation else ceil_div(self.rows, 2)

    def struct(self, first_block: int, blocks: int, first_type: DType) -> tuple[Any, ...]:
        sides = (0, -1)
        stride = self.rows if isinstance(self.addends[0], Tensor) else 0
        return (
            tuple(weight_planes(self.weights[side]) for side in sides),
            tuple(self.addends[side] for side in sides),
            *(self.y, self.rows, stride),
            *(first_block, blocks, self.dtype is not first_type),
        )


@dataclass(frozen=True)
class Linear:
    """The projections of one input that have one precision."""

    scope: Scope
    x: Tensor
    norm: Weight | None
    eps: float
    ids: Tensor | None
    precision: Precision
    projections: tuple[Projection, ...]

    @property
    def width(self) -> int:
        return self.projections[0].weights[0].shape[-1]

    @property
    def tokens(self) -> int:
        return self.scope.capacity[self.x.rows]

    @property
    def choices(self) -> int:
        return self.ids.width if self.ids else 1

    @property
    def experts(self) -> int:
        return self.projections[0].weights[0].shape[0] if self.ids else 1

    @property
    def rows_per_matrix(self) -> int:
        """On average, in a full step."""
        return ceil_div(self.tokens * self.choices, self.experts)

    @property
    def name(self) -> str:
        """Its key in a tuning plan."""
        weights = (weight for projection in self.projections for weight in projection.weights)
        shapes = "+".join(
            f"{weight.dtype.name}[{'x'.join(map(str, weight.shape))}]" for weight in weights
        )
        return f"{shapes} {self.precision}, {self.tokens}x{self.choices} {self.x.rows}"

    def paths(self) -> list[Path]:
        """The paths that can run this product."""
        matvec = [Path.MATVEC] * (self.staged_bytes(1) <= self.scope.card.shared_bytes)
        able = matvec + TILES.get(self.precision, []) + [Path.BLAS] * (not self.ids)
        return list(filter(self.scope.settings.allows, able))

    def path(self) -> Path:
        paths = self.paths()
        preferred = (self.scope.settings.path, self.scope.choices.get(self.name))
        fallbacks = (Path.F16_TILES, Path.INT8_TILES, Path.BLAS, Path.MATVEC)
        candidates = (*preferred, self._default_path(), *fallbacks)
        return next(Path(candidate) for candidate in candidates if candidate in paths)

    def _default_path(self) -> Path:
        card, tokens = self.scope.card, self.tokens
        if self.precision not in TILES:
            return Path.MATVEC if tokens <= F32_MATVEC_ROWS else Path.BLAS
        if tokens <= MATVEC_ROWS:
            return Path.MATVEC
        many = Path.F16_TILES if self.scope.has_wgmma else Path.INT8_TILES
        if self.ids:
            return Path.F16_TILES if self.rows_per_matrix <= FEW_ROWS_PER_EXPERT else many
        # Few of a prompt's rows give logits, and only tiles skip the rows that are not live.
        if tokens <= FEW_ROWS or self.x.rows is Extent.OUTPUTS:
            return Path.F16_TILES
        is_long = tokens >= BLAS_ROWS.get(card.architecture, OTHER_BLAS_ROWS)
        if is_long or self.projections[0].dtype.block_size == 1:
            return Path.BLAS
        blocks = sum(ceil_div(projection.pairs, 64) for projection in self.projections) * ceil_div(
            tokens, 64
        )
        return many if blocks >= card.multiprocessors else Path.F16_TILES

    def staged_bytes(self, tokens: int) -> int:
        each = INT8_RUN_BYTES if self.precision is Precision.INT8 else STAGED_F32_BYTES
        return tokens * (runs(self.width) * each + 4 * MATVEC_WARPS)


def linears(node: Node, scope: Scope) -> tuple[list[Linear], list[Step]]:
    """The node's products, and the steps that follow them."""
    op, ys = node.op, [Address(tensor) for tensor in node.outputs]
    norm, eps, ids = (getattr(op, name, None) for name in ("norm", "eps", "ids"))
    match op:
        case ops.Matmul(x, weight):
            projections = [Projection((weight,), (None,), ys[0])]
        case ops.MatmulAdd(x, weight, addend):
            projections = [Projection((weight,), (addend,), ys[0])]
        case ops.ExpertMatmul(x, weight, bias=bias):
            projections = [Projection((weight,), (bias,), ys[0])]
        case ops.NormProject(x, weights=weights, biases=biases):
            each = zip(weights, biases or [None] * len(ys), ys, strict=True)
            projections = [Projection((weight,), (bias,), y) for weight, bias, y in each]
        case ops.NormGlu(x, gate=gate, up=up):
            projections = [Projection((gate, up), (None, None), ys[0], op.activation)]
        case ops.ExpertGlu(x, gate, up):
            projections = [Projection((gate, up), (op.gate_bias, op.up_bias), ys[0], op.activation)]
        case _:
            raise AssertionError(f"{op.name} is not linear")
    after: list[Step] = []
    first, width = projections[0], node.outputs[0].width
    if first.activation and first.dtype is not first.weights[1].dtype:
        projections = halves_of(scope, first, scope.capacity[x.rows] * width)
        after = [glu_of(scope, x.rows, width, projections, ACTIVATIONS[first.activation], first.y)]

    def precision(projection: Projection) -> Precision:
        asked = scope.settings.matrix_precision(op, projection.weights[0])
        lacks_it = asked is Precision.TF32 and scope.card.architecture < 80
        return Precision.F32 if lacks_it else asked

    groups = groupby(sorted(projections, key=precision), precision)
    return [
        Linear(scope, x, norm, eps or 0, ids, key, tuple(group)) for key, group in groups
    ], after


def halves_of(scope: Scope, gated: Projection, values: int) -> list[Projection]:
    """The gate and `up` as projections into the workspace."""
    sides = zip(gated.weights, gated.addends, strict=True)
    return [Projection((weight,), (addend,), scope.take(4 * values)) for weight, addend in sides]


def glu_of(
    scope: Scope, rows: Extent, width: int, halves: Sequence[Projection], code: int, y: Address
) -> Launch:
    arguments = (rows, width, halves[0].y, width, halves[1].y, code, y)
    return Launch(module("rows"), "glu", ceil_div(scope.capacity[rows] * width, THREADS), arguments)
