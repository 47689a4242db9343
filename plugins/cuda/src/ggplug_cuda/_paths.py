"""The steps of each path that a product can take."""

from collections.abc import Iterator, Sequence
from enum import StrEnum
from itertools import accumulate, groupby
from typing import Any, NamedTuple

from ggplug.backend import Precision
from ggplug.graph import DType, Extent, Tensor, Weight
from ggplug_cuda._layout import PLANE_BYTES, RUN, runs, weight_planes
from ggplug_cuda._linear import (
    ACTIVATIONS,
    INT8_RUN_BYTES,
    MATVEC_ROWS,
    MATVEC_WARPS,
    TILES,
    Linear,
    Projection,
    glu_of,
    halves_of,
)
from ggplug_cuda._settings import Path
from ggplug_cuda._steps import (
    ARRIVAL_COUNTERS,
    THREADS,
    Address,
    Area,
    Gemm,
    Launch,
    Step,
    ceil_div,
    module,
    round_up,
)

# Warp schedulers in a multiprocessor. A block with fewer pairs of rows would leave some idle.
SCHEDULERS = 4
# Splitting the width into shorter parts costs more to merge than it saves.
LEAST_SPLIT_STEPS = 4
UNPACKED_BYTES = 64 << 20

# As in the kernels.
MAX_SIBLINGS = 4
STEP_RUNS = 4
INT8_ROWS, INT8_TOKENS, INT8_SHARED_BYTES = 128, 64, 37_632


class Form(StrEnum):
    """What `prepare` writes."""

    INT8 = "AS_INT8"
    F16 = "AS_F16"
    F32 = "AS_F32"
    DEALT = "AS_DEALT"


RUN_BYTES = {Form.INT8: INT8_RUN_BYTES, Form.F16: 64, Form.F32: 128, Form.DEALT: 64}


def linear_steps(linear: Linear) -> Iterator[Step]:
    return {
        Path.MATVEC: _matvec,
        Path.F16_TILES: _f16_tiles,
        Path.INT8_TILES: _int8_tiles,
        Path.BLAS: _blas,
    }[linear.path()](linear)


def _formats(group: Sequence[Projection]) -> dict[str, int | str]:
    types = dict.fromkeys(projection.dtype.name for projection in group)
    macros: dict[str, int | str] = dict(zip(("FORMAT", "OTHER_FORMAT"), types, strict=False))
    if activation := group[0].activation:
        macros["ACTIVATION"] = ACTIVATIONS[activation]
    return macros


def _launches(linear: Linear, most_types: int) -> Iterator[list[Projection]]:
    group: list[Projection] = []
    for projection in linear.projections:
        if len(group) == MAX_SIBLINGS or len({p.dtype for p in (*group, projection)}) > most_types:
            yield group
            group = []
        group.append(projection)
    yield group


def _input(linear: Linear) -> tuple[Any, ...]:
    return linear.x, linear.norm, float(linear.eps), linear.width


def _experts(linear: Linear) -> tuple[Any, ...]:
    return (
        linear.ids,
        linear.experts,
        linear.choices,
        linear.choices * linear.width // linear.x.width,
    )


def _struct(linear: Linear, group: Sequence[Projection], blocks: Sequence[int]) -> tuple[Any, ...]:
    *starts, total = accumulate(blocks, initial=0)
    each = zip(group, starts, blocks, strict=True)
    structs = [projection.struct(start, count, group[0].dtype) for projection, start, count in each]
    structs += [group[0].struct(total, 0, group[0].dtype)] * (MAX_SIBLINGS - len(group))
    return linear.x.rows, _input(linear), _experts(linear), tuple(structs), total


def _matvec(linear: Linear) -> Iterator[Step]:
    card, is_int8 = linear.scope.card, linear.precision is Precision.INT8
    together = linear.tokens > 1 and not linear.ids
    tokens = (
        MATVEC_ROWS if together and linear.staged_bytes(MATVEC_ROWS) <= card.shared_bytes else 1
    )
    rounds = ceil_div(linear.tokens * linear.choices, tokens)
    for group in _launches(linear, most_types=2):
        depth, resident = _matvec_shape(linear, group, tokens)
        # The matrices finish together if each gets blocks in proportion to its bytes.
        sizes = [sum(weight.nbytes for weight in projection.weights) for projection in group]
        # Full occupancy is faster than leaving room for the next kernel to start early.
        spare = max(card.multiprocessors * resident // rounds - len(group), 0)
        blocks = [
            min(1 + spare * size // sum(sizes), ceil_div(projection.pairs, SCHEDULERS))
            for projection, size in zip(group, sizes, strict=True)
        ]
        macros = {"TOKENS": tokens, "INT8": int(is_int8), "DEPTH": depth, "BLOCKS": resident}
        kernels = module("matvec", **macros, **_formats(group))
        shape = (32 * MATVEC_WARPS, linear.staged_bytes(tokens))
        arguments = (_struct(linear, group, blocks),)
        yield Launch(kernels, "matvec", rounds * sum(blocks), arguments, *shape)


def _matvec_shape(linear: Linear, group: Sequence[Projection], tokens: int) -> tuple[int, int]:
    """The runs of each row that a lane loads together, and the blocks that fit a multiprocessor."""
    is_int8, most = linear.precision is Precision.INT8, _depth(group)
    depth = min(most, ceil_div(runs(linear.width), 32))
    # The code for other architectures needs more registers.
    if tokens > 1 or linear.scope.card.architecture != 90:
        return min(depth, 2), 2 if is_int8 or tokens == 1 else 1
    return depth, 3 if is_int8 and 2 * depth <= most else 2


def _depth(group: Sequence[Projection]) -> int:
    """How many runs of each of two rows fit in half of a thread's 128 registers."""
    widest = max(sum(PLANE_BYTES[projection.dtype][:2]) for projection in group)
    return 4 if widest <= 24 else 2 if widest <= 32 else 1


def _prepare(
    linear: Linear, form: Form, tiles: int, size: int, order: Address | None = None
) -> tuple[Launch, Address, Address | None]:
    """The launch that prepares the input for `tiles` tiles of `size` tokens, the address of its
    result, and in f16 the address of each row's divisor."""
    row_runs = round_up(runs(linear.width), STEP_RUNS if form is Form.DEALT else 1)
    prepared = linear.scope.take(tiles * size * row_runs * RUN_BYTES[form])
    scales = linear.scope.take(4 * tiles * size) if form in (Form.F16, Form.DEALT) else None
    arguments = (
        linear.x.rows,
        _input(linear),
        order,
        _experts(linear)[-1],
        8 * row_runs,
        size,
        prepared,
        scales,
    )
    blocks = (tiles * size if order else linear.tokens) * ceil_div(row_runs, 128)
    return (
        Launch(module("prepare", FORM=form.value), "prepare", blocks, arguments),
        prepared,
        scales,
    )


def _tile_inputs(
    linear: Linear, form: Form, size: int
) -> tuple[list[Launch], tuple[Address | None, ...], int]:
    """The launches that prepare tiles of `size` tokens, their outputs, and the tile count."""
    choices = linear.tokens * linear.choices
    launches, tiles, groups, order = [], ceil_div(choices, size), None, None
    if linear.ids:
        # Each expert may end in a group that is not full.
        tiles = choices // size + min(linear.experts, choices)
        groups, order = linear.scope.take(8 * tiles), linear.scope.take(4 * tiles * size)
        sort = (linear.x.rows, _experts(linear), size, tiles, groups, order)
        launches.append(
            Launch(
                module("prepare", FORM=form.value),
                "group_by_expert",
                1,
                sort,
                THREADS,
                8 * linear.experts,
            )
        )
    prepare, prepared, scales = _prepare(linear, form, tiles, size, order)
    return [*launches, prepare], (prepared, *[scales] * bool(scales), groups, order), tiles


def _int8_tiles(linear: Linear) -> Iterator[Step]:
    launches, inputs, tiles = _tile_inputs(linear, Form.INT8, INT8_TOKENS)
    yield from launches
    for group in _launches(linear, most_types=1):
        blocks = [ceil_div(projection.pairs, INT8_ROWS // 2) for projection in group]
        arguments = (_struct(linear, group, blocks), *inputs, tiles)
        kernels = module("int8_tiles", **_formats(group))
        yield Launch(
            kernels, "int8_tile", sum(blocks) * tiles, arguments, THREADS, INT8_SHARED_BYTES
        )


class _TileShape(NamedTuple):
    """`resident` blocks fit a multiprocessor. `depth` steps of weights are loaded together."""

    tokens: int
    wgmma: bool
    warps: int
    stages: int
    resident: int
    depth: int


def _tile_shape(linear: Linear) -> _TileShape:
    has_wgmma = linear.scope.has_wgmma
    wanted = linear.rows_per_matrix * (2 if linear.ids else 1)
    most = 32 if not has_wgmma or linear.x.rows is Extent.OUTPUTS else 128 if linear.ids else 256
    tokens = min(max(1 << (wanted - 1).bit_length(), 16), most)
    is_float = any(projection.dtype.block_size == 1 for projection in linear.projections)
    resident = 1 if is_float or tokens > 64 else 2
    has_room = tokens == 16 or (has_wgmma and tokens in (32, 128))
    return _TileShape(
        tokens,
        wgmma=has_wgmma and tokens >= 32,
        warps=8,
        stages=3 if tokens > 128 else 4,
        resident=resident,
        depth=2 if has_room and _depth(linear.projections) > 2 else 1,
    )


def _f16_tiles(linear: Linear) -> Iterator[Step]:
    card, shape = linear.scope.card, _tile_shape(linear)
    launches, inputs, tiles = _tile_inputs(linear, Form.DEALT, shape.tokens)
    yield from launches
    steps = ceil_div(runs(linear.width), STEP_RUNS)
    macros = {
        "TOKENS": shape.tokens,
        "WARPS": shape.warps,
        "STAGES": shape.stages,
        "BLOCKS": shape.resident,
        "DEPTH": shape.depth,
        "WGMMA": int(shape.wgmma),
    }
    for group in _launches(linear, most_types=2):
        blocks = [ceil_div(projection.pairs, 8 * shape.warps) for projection in group]
        whole = sum(blocks) * tiles
        busy = sum(blocks) if linear.x.rows is Extent.OUTPUTS else whole
        # Blocks go to whichever multiprocessor has room first, so a grid below full occupancy loads
        # them unevenly.
        splits = min(shape.resident * card.multiprocessors // busy, steps // LEAST_SPLIT_STEPS)
        partials = None
        if splits > 1 and whole <= ARRIVAL_COUNTERS:
            partials = linear.scope.take(whole * splits * shape.tokens * shape.warps * 64)
        else:
            splits = 1
        tiling = (*inputs, tiles, splits, partials, Address(Area.ARRIVALS))
        arguments = (_struct(linear, group, blocks), tiling)
        kernels = module("f16_tiles", **_formats(group), **macros)
        ring_bytes = shape.stages * (shape.tokens * 256 + 16)
        yield Launch(kernels, "f16_tile", whole * splits, arguments, 32 * shape.warps, ring_bytes)


def _blas(linear: Linear) -> Iterator[Step]:
    """Unpacks a band of rows at a time, so the workspace does not grow with the matrix."""
    precision = Precision.F16 if linear.precision in TILES else linear.precision
    is_f16, row_runs = precision is Precision.F16, runs(linear.width)
    row_bytes, ready = row_runs * RUN * (2 if is_f16 else 4), DType.F16 if is_f16 else DType.F32
    # Whole multiples of 64 rows keep each band's results aligned.
    band = min(
        max(UNPACKED_BYTES // row_bytes // 64, 1) * 64,
        max(projection.rows for projection in linear.projections),
    )
    prepare, x, scales = _prepare(linear, Form.F16 if is_f16 else Form.F32, linear.tokens, 1)
    yield prepare
    buffers: list[Address] = []

    def unpacked(weight: Weight, first: int, rows: int, which: int) -> tuple[list[Step], Address]:
        if weight.dtype is ready:
            return [], Address(weight, first * row_bytes)
        while len(buffers) <= which:
            buffers.append(linear.scope.take(band * row_bytes))
        count, kernels = rows * row_runs, module("weights", FORMAT=weight.dtype.name)
        arguments = (weight_planes(weight), first * row_runs, count, buffers[which], is_f16)
        return [Launch(kernels, "unpack", ceil_div(count, THREADS), arguments)], buffers[which]

    def multiply(twins: Sequence[Projection]) -> Iterator[Step]:
        total, (addend,) = twins[0].rows, twins[0].addends
        for first in range(0, total, band):
            rows, siblings = min(band, total - first), []
            for which, twin in enumerate(twins):
                steps, weights = unpacked(twin.weights[0], first, rows, which)
                yield from steps
                siblings.append((weights, twin.y + 4 * first))
            at = Address(addend, 4 * first) if addend else None
            bias, residual = (at, None) if isinstance(addend, Weight) else (None, at)
            shape = (linear.tokens, rows, row_runs * RUN, total)
            yield Gemm(precision, *shape, x, tuple(siblings), bias, residual)
        for twin in twins if scales else ():
            stride = total * isinstance(addend, Tensor)
            arguments = (linear.x.rows, total, scales, addend, stride, twin.y)
            yield Launch(module("rows"), "rescale", linear.tokens, arguments)

    if activation := linear.projections[0].activation:
        (gated,) = linear.projections
        halves = halves_of(linear.scope, gated, linear.tokens * gated.rows)
        yield from (step for twins in _twins(halves) for step in multiply(twins))
        code = ACTIVATIONS[activation]
        yield glu_of(linear.scope, linear.x.rows, gated.rows, halves, code, gated.y)
    else:
        yield from (step for twins in _twins(linear.projections) for step in multiply(twins))


def _twins(projections: Sequence[Projection]) -> Iterator[Sequence[Projection]]:
    """Adjacent projections of one size and with no addend go to cuBLAS in pairs."""
    for (_, has_addend), alike in groupby(
        projections, lambda projection: (projection.rows, any(projection.addends))
    ):
        group, size = list(alike), 1 if has_addend else 2
        yield from (group[start : start + size] for start in range(0, len(group), size))
