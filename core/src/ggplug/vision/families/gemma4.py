"""Gemma 4: one pass over the picture, scaled in proportion to fill a budget of tokens.

The layers are the text model's, without a mask. A patch's position enters through a learned table
for each axis, and through RoPE. A token is a mean of patches. The small models were trained with
bounds on each matrix's inputs and outputs.
"""

from dataclasses import replace
from math import floor, sqrt
from typing import TYPE_CHECKING

import numpy as np

from ggplug.errors import ModelError
from ggplug.graph import Activation, Array, Builder, Tensor, Weight, ops
from ggplug.vision.blocks import Rotation, indices, layers, rotation, token_rows
from ggplug.vision.pixels import POOLS, POSITIONS, SPANS
from ggplug.vision.projector import Grid, Projector, Run
from ggplug.vision.tower import Tower

if TYPE_CHECKING:
    from PIL.Image import Image

# The processor's default. The models were trained with 70, 140, 280, 560 and 1120.
TOKENS = 280
ROPE_BASE = 100.0

_COLUMNS, _ROWS = indices("columns"), indices("rows")
_STANDARD = "v.std_bias", "v.std_scale"
_LARGEST = float(np.finfo(np.float32).max)


class Gemma4(Projector):
    placeholder = "<|image|>"

    def __init__(self, tower: Tower) -> None:
        self._pixels = pixels = tower.pixels("projector.scale_factor", 3, "bicubic")
        _, self.most_tokens = tower.token_bounds(pixels, 1, TOKENS)
        self.limits, width = pixels.limits(self.most_tokens), tower.width

        # The table for columns, and under it the one for rows.
        self._places = tower.extent("v.position_embd.weight", -2)
        table = tower.weight("v.position_embd.weight", 2, self._places, width)
        table = replace(table, shape=(2 * self._places, width))
        if self._places < pixels.merge:
            raise ModelError(f"{table.name} has fewer positions than one token needs")
        g = Builder(layer=0)
        x = g(ops.Add(g(ops.Lookup(table, _COLUMNS)), g(ops.Lookup(table, _ROWS))))
        x = g(ops.MatmulAdd(pixels.patches, tower.kernel("v.patch_embd.weight"), x))
        rotate = rotation(tower, g, ROPE_BASE, axes=(1, 0), gap=tower.head_size // 4)
        for layer in layers(tower, g):
            x = _Layer(tower, g, layer)(x, rotate)
        self.graph = g.finish(g(ops.Scale(g(ops.SpanMean(x, POOLS)), sqrt(width))))  # (T, D)

        # The large models standardize each channel. No op multiplies by a vector, so the host does.
        self._mean, self._scale = np.zeros(width, np.float32), np.ones(width, np.float32)
        if any(map(tower.has, _STANDARD)):
            self._mean, self._scale = (tower.weight(name, width).floats() for name in _STANDARD)
        self.text_width = tower.extent("mm.input_projection.weight", -2)
        projection = tower.weight("mm.input_projection.weight", self.text_width, width)
        self._pooled, g = token_rows("pooled", width), Builder("embedder.", g.layer)
        y = g(ops.NormProject(self._pooled, _ones(width), tower.eps, (projection,)))
        self.branches = {"embedder": g.finish(y)}

    def layout(self, size: tuple[int, int]) -> list[str | Grid]:
        return ["<|image>", self._grid(size), "<image|>"]

    def encode(self, picture: "Image", run: Run) -> Array:
        inputs = self._pixels.inputs(picture, self._grid(picture.size))
        inputs[self._pixels.patches] = 2 * inputs[self._pixels.patches] - 1
        rows, columns = inputs[POSITIONS].T.copy()
        pooled = run(inputs | {_COLUMNS: columns, _ROWS: rows + self._places})
        standardized = (pooled[self.graph.outputs[0]] - self._mean) * self._scale
        return run({self._pooled: standardized}, "embedder")[self.branches["embedder"].outputs[0]]

    def _grid(self, size: tuple[int, int]) -> Grid:
        """A sliver is one token thick, and is squeezed to stay within the budget and the tables."""
        (width, height), side = size, self._pixels.token_side
        factor = sqrt(self.most_tokens * side**2 / (height * width))
        longest = min(self.most_tokens, self._places // self._pixels.merge)
        rows, columns = (floor(factor * length / side) for length in (height, width))
        return Grid(min(max(rows, 1), longest), min(max(columns, 1), longest))


class _Layer:
    def __init__(self, tower: Tower, g: Builder, prefix: str) -> None:
        self._tower, self._g, self._prefix = tower, g, prefix
        # Sibling matrices often have the same bounds on their input.
        self._clamped: dict[ops.Clamp, Tensor] = {}

    def __call__(self, x: Tensor, rotate: Rotation) -> Tensor:
        tower, g, head = self._tower, self._g, self._tower.head_size
        q, k, v = self._project(x, "ln1", ("attn_q", "attn_k", "attn_v"), tower.width)
        q, k = self._norm(q, "attn_q_norm", head), self._norm(k, "attn_k_norm", head)
        v = g(ops.RmsNorm(v, _ones(head), tower.eps))
        y = g(ops.SpanAttention(rotate(q), rotate(k), v, SPANS, head, 1.0))
        y = self._linear(y, "attn_out", x.width)
        x = g(ops.Add(x, self._norm(y, "attn_post_norm", x.width)))

        y = self._linear(self._glu(x), "ffn_down", x.width)
        x = g(ops.Add(x, self._norm(y, "ffn_post_norm", x.width)))
        scale = tower.scalar(f"{self._prefix}.out_scale.weight", 1.0)
        return x if scale == 1 else g(ops.Scale(x, scale))  # (P, D)

    def _glu(self, x: Tensor) -> Tensor:
        modules, size = ("ffn_gate", "ffn_up"), self._size("ffn_up")
        if self._has_bounds(modules):
            gates, ups = self._project(x, "ln2", modules, size)
            return self._g(ops.Glu(gates, ups, Activation.GELU))
        gate, up = (self._weight(module, size, x.width) for module in modules)
        norm = self._weight("ln2", x.width)
        return self._g(ops.NormGlu(x, norm, self._tower.eps, gate, up, Activation.GELU))

    def _project(
        self, x: Tensor, norm: str, modules: tuple[str, ...], width: int
    ) -> tuple[Tensor, ...]:
        if self._has_bounds(modules):
            x = self._norm(x, norm, x.width)
            return tuple(self._linear(x, module, width) for module in modules)
        weights = tuple(self._weight(module, width, x.width) for module in modules)
        op = ops.NormProject(x, self._weight(norm, x.width), self._tower.eps, weights)
        return self._g.add(op)

    def _linear(self, x: Tensor, module: str, width: int) -> Tensor:
        weight = self._weight(module, width, x.width)
        y = self._g(ops.Matmul(self._clamp(x, f"{module}.input"), weight))
        return self._clamp(y, f"{module}.output")

    def _clamp(self, x: Tensor, name: str) -> Tensor:
        low = max(self._tower.scalar(f"{self._prefix}.{name}_min", -_LARGEST), -_LARGEST)
        high = min(self._tower.scalar(f"{self._prefix}.{name}_max", _LARGEST), _LARGEST)
        if low > high:
            raise ModelError(f"{self._prefix}.{name}_min is above its maximum; the file is damaged")
        if (low, high) == (-_LARGEST, _LARGEST):
            return x
        if (op := ops.Clamp(x, low, high)) not in self._clamped:
            self._clamped[op] = self._g(op)
        return self._clamped[op]

    def _has_bounds(self, modules: tuple[str, ...]) -> bool:
        bounds = "input_min", "input_max", "output_min", "output_max"
        names = (f"{self._prefix}.{module}.{bound}" for module in modules for bound in bounds)
        return any(map(self._tower.has, names))

    def _norm(self, x: Tensor, module: str, size: int) -> Tensor:
        return self._g(ops.RmsNorm(x, self._weight(module, size), self._tower.eps))

    def _size(self, module: str) -> int:
        return self._tower.extent(f"{self._prefix}.{module}.weight", -2)

    def _weight(self, module: str, *shape: int) -> Weight:
        return self._tower.weight(f"{self._prefix}.{module}.weight", *shape)


def _ones(size: int) -> Weight:
    return Weight.from_floats(f"v.ones.{size}", np.ones(size))
