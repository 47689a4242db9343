"""The steps of each path that a product can take."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from typing import Any

from ggplug.backend import Precision
from ggplug.graph import Activation, DType, Weight
from ggplug_cuda._layout import RUN, runs, weight_planes
from ggplug_cuda._linear import (
    ACTIVATIONS,
    FORMS,
    MATVEC_ROWS,
    TILES,
    Linear,
    Path,
    Projection,
    glu_of,
    halves_of,
)
from ggplug_cuda._steps import THREADS, Address, Gemm, Launch, Step, ceil_div, module

# From this many pairs for each warp, a mat-vec is long enough to take both places on a
# multiprocessor, and leave none for the next kernel to start early in.
LONG_MATVEC_PAIRS = 16
# In a multiprocessor. A block with fewer pairs would leave some of them idle.
SCHEDULERS = 4
UNPACKED_BYTES = 64 << 20

# As in the kernels.
APPLIED = 5
MAX_SIBLINGS = 4
F32_FORM = (2, 128)


def linear_steps(linear: Linear) -> Iterator[Step]:
    path = linear.path()
    if path is Path.BLAS:
        return _blas(linear)
    return _matvec(linear) if path is Path.MATVEC else _tiles(linear, *TILES[path])


def _launches(linear: Linear, most_types: int) -> Iterator[list[Projection]]:
    group: list[Projection] = []
    for it in linear.projections:
        if len(group) == MAX_SIBLINGS or len({p.dtype for p in (*group, it)}) > most_types:
            yield group
            group = []
        group.append(it)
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
    structs = [it.struct(start, count, group[0].dtype) for it, start, count in each]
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
        pairs = rounds * sum(it.pairs for it in group)
        is_long = pairs >= LONG_MATVEC_PAIRS * linear.matvec_warps * card.multiprocessors
        budget = card.multiprocessors * (2 if is_long and is_int8 and tokens == 1 else 1)
        # Siblings end together if they share the blocks as they share the bytes.
        sizes = [sum(weight.nbytes for weight in it.weights) for it in group]
        spare = max(budget // rounds - len(group), 0)
        blocks = [
            min(1 + spare * size // sum(sizes), ceil_div(it.pairs, SCHEDULERS))
            for it, size in zip(group, sizes, strict=True)
        ]
        types = dict.fromkeys(it.dtype.name for it in group)
        formats = dict(zip(("FORMAT", "OTHER_FORMAT"), types, strict=False))
        kernels = module("matvec", TOKENS=tokens, INT8=int(is_int8), **formats)
        shape = (32 * linear.matvec_warps, linear.staged_bytes(tokens))
        yield Launch(
            kernels, "matvec", rounds * sum(blocks), (_struct(linear, group, blocks),), *shape
        )


def _prepare(linear: Linear, precision: Precision) -> tuple[Launch, Address]:
    (form, run_bytes), per_token = FORMS.get(precision, F32_FORM), linear.x.width // linear.width
    rows = linear.tokens * per_token
    prepared = linear.scope.take(rows * runs(linear.width) * run_bytes)
    arguments = (linear.x.rows, _input(linear), per_token, form, prepared)
    return Launch(module("prepare"), "prepare", rows, arguments), prepared


def _tiles(linear: Linear, row_warps: int, token_warps: int) -> Iterator[Step]:
    prepare, prepared = _prepare(linear, linear.precision)
    yield prepare
    rows, size, choices = 32 * row_warps, 32 * token_warps, linear.tokens * linear.choices
    tiles, groups, order = ceil_div(choices, size), None, None
    if linear.ids:
        # Each expert may end in a group that is not full.
        tiles = choices // size + min(linear.experts, choices)
        groups, order = linear.scope.take(12 * tiles), linear.scope.take(4 * choices)
        sort = (linear.x.rows, _experts(linear), size, tiles, groups, order)
        yield Launch(module("prepare"), "group_by_expert", 1, sort, THREADS, 8 * linear.experts)
    is_int8 = linear.precision is Precision.INT8
    step, slot_bytes = (2 * THREADS // rows, 48) if is_int8 else (THREADS // rows, 80)
    results_bytes = 8 // (row_warps * token_warps) * size * (rows + 4) * 4
    shared = max(step * (rows + size + 2) * slot_bytes, results_bytes)
    for group in _launches(linear, most_types=1):
        blocks = [ceil_div(it.pairs, rows // 2) for it in group]
        shape = {"ROW_WARPS": row_warps, "TOKEN_WARPS": token_warps}
        kernels = module("tile", FORMAT=group[0].dtype.name, INT8=int(is_int8), **shape)
        arguments = (_struct(linear, group, blocks), prepared, groups, order, tiles)
        yield Launch(kernels, "tile", sum(blocks) * tiles, arguments, THREADS, shared)


def _blas(linear: Linear) -> Iterator[Step]:
    """Unpacks a band of rows at a time, so the workspace does not grow with the matrix."""
    precision = Precision.F16 if linear.precision in FORMS else linear.precision
    is_f16, row_runs = precision is Precision.F16, runs(linear.width)
    row_bytes, ready = row_runs * RUN * (2 if is_f16 else 4), DType.F16 if is_f16 else DType.F32
    # Whole multiples of 64 rows keep each band's results aligned.
    band = min(
        max(UNPACKED_BYTES // row_bytes // 64, 1) * 64, max(it.rows for it in linear.projections)
    )
    prepare, x = _prepare(linear, precision)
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

    def multiply(twins: Sequence[Projection], gelu: bool = False) -> Iterator[Step]:
        total, (addend,) = twins[0].rows, twins[0].addends
        for first in range(0, total, band):
            rows, siblings = min(band, total - first), []
            for which, it in enumerate(twins):
                steps, weights = unpacked(it.weights[0], first, rows, which)
                yield from steps
                siblings.append((weights, it.y + 4 * first))
            at = Address(addend, 4 * first) if addend else None
            bias, residual = (at, None) if isinstance(addend, Weight) else (None, at)
            shape = (linear.tokens, rows, row_runs * RUN, total)
            yield Gemm(precision, *shape, x, tuple(siblings), bias, residual, gelu)

    if activation := linear.projections[0].activation:
        (gated,) = linear.projections
        gate, up = halves = halves_of(linear.scope, gated, linear.tokens * gated.rows)
        # Of the library's activations, models use only GELU. It is too coarse for f32.
        if is_applied := is_f16 and activation is Activation.GELU:
            yield from (*multiply([gate], gelu=True), *multiply([up]))
        else:
            yield from (step for it in _twins(halves) for step in multiply(it))
        code = APPLIED if is_applied else ACTIVATIONS[activation]
        yield glu_of(linear.scope, linear.x.rows, gated.rows, halves, code, gated.y)
    else:
        yield from (step for it in _twins(linear.projections) for step in multiply(it))


def _twins(projections: Sequence[Projection]) -> Iterator[Sequence[Projection]]:
    """Neighbours of one size and with no addend go to cuBLAS in pairs."""
    for (_, has_addend), alike in groupby(projections, lambda it: (it.rows, any(it.addends))):
        group, size = list(alike), 1 if has_addend else 2
        yield from (group[it : it + size] for it in range(0, len(group), size))
