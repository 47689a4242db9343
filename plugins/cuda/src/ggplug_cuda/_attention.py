"""Lowers the ops that turn heads, or that use a cache."""

from collections.abc import Sequence
from typing import Any

from ggplug.backend import Precision
from ggplug.graph import KVCache, Tensor, Weight, ops
from ggplug_cuda._layout import PAGE_SIZE, RUN, cache_halves, runs
from ggplug_cuda._scope import Scope
from ggplug_cuda._steps import Address, Area, Launch, ceil_div, module

# Estimates, never measured. Up to this capacity, each token may be a sequence of its own.
DECODE_TOKENS = 32
BLOCKS_PER_MULTIPROCESSOR = 3
MAX_SPLITS = 64
# Row warps, position warps and slabs. The first that fits in shared memory is taken.
DECODE_SHAPES = ((1, 4, 1), (1, 2, 1), (1, 1, 1))
PREFILL_SHAPES = ((4, 1, 4), (4, 1, 2), (4, 1, 1), (2, 1, 1), (1, 1, 1))
# The most that a lane's registers hold without spilling: runs of a value, and those times slabs.
MAX_VALUE_RUNS, MAX_RUN_SLABS = 8, 16

# As in the kernels.
HEADS_PER_BLOCK = 8
F32_WARPS = 8
STATIC_SHARED_BYTES = 16
ARRIVAL_COUNTERS = 1 << 14
NO_WINDOW = 2**30

Source = tuple[Tensor | None, Weight | None, int, int, int]
NO_SOURCE: Source = (None, None, 0, 0, 0)


def rope(op: ops.Rope, y: Tensor, scope: Scope) -> Launch:
    sources = (_source(op.x, op.head_size), NO_SOURCE, NO_SOURCE)
    absent = (((None,) * 4, 0, 0, 0, (0,) * 4),) * 2, 0, 0, None, op.x.rows
    return _write(scope, sources, (absent, absent), op.positions, None, _turn(op, y, 0))


def kv_write(op: ops.KVWrite, scope: Scope) -> Launch:
    sources = (NO_SOURCE, _source(op.k, op.cache.key_size), _source(op.v, op.cache.value_size))
    turn = (None, None, 0, 0, 1.0, 0.0)
    return _write(scope, sources, _caches(op), op.positions, op.sequences, turn)


def rope_kv_write(op: ops.RopeKVWrite, y: Tensor, scope: Scope) -> Launch:
    sources = (
        _source(op.q, op.cache.key_size, op.q_norm, op.key_hadamard),
        _source(op.k, op.cache.key_size, op.k_norm, op.key_hadamard),
        _source(op.v, op.cache.value_size, None, op.value_hadamard),
    )
    return _write(scope, sources, _caches(op), op.positions, op.sequences, _turn(op, y, op.eps))


def copy_pages(op: ops.CopyPages, scope: Scope) -> Launch:
    rows = op.sources.rows
    arguments = (
        rows,
        (cache_halves(op.cache), op.cache.pages, 0, None, rows),
        op.sources,
        op.targets,
    )
    return Launch(module("cache_write"), "copy_pages", 2 * scope.capacity[rows], arguments)


def attention(op: ops.Attention, y: Tensor, scope: Scope) -> Launch:
    cache, card, tokens = op.cache, scope.card, scope.capacity[op.q.rows]
    group, window = (
        op.q.width // (cache.heads * cache.key_size),
        min(op.window or NO_WINDOW, NO_WINDOW),
    )
    inputs = (op.positions, op.sequences, op.q, op.sinks)
    struct = (op.q.rows, _caches(op), *inputs, y, float(op.scale), window, group)
    if scope.settings.precision(op) is Precision.F32:
        blocks, sums = tokens * cache.heads * group, F32_WARPS * runs(cache.value_size) * RUN
        kernels = module("attention_f32")
        return Launch(kernels, "attention_f32", blocks, (struct,), 32 * F32_WARPS, 4 * sums)

    key_runs, value_parts = runs(cache.key_size), ceil_div(runs(cache.value_size), MAX_VALUE_RUNS)
    value_runs = ceil_div(runs(cache.value_size), value_parts)
    key_bytes, value_bytes = (2 * RUN * it + 16 for it in (key_runs, value_runs))
    partial_bytes = 4 * RUN * value_runs + 16

    def shared_bytes(row_warps: int, position_warps: int, slabs: int) -> int:
        staged = row_warps * key_bytes + position_warps * slabs * (key_bytes + value_bytes)
        return 16 * max(staged, row_warps * position_warps * partial_bytes)

    is_decode = tokens <= DECODE_TOKENS
    shape = row_warps, position_warps, slabs = next(
        it
        for it in (DECODE_SHAPES if is_decode else PREFILL_SHAPES)
        if shared_bytes(*it) + STATIC_SHARED_BYTES <= card.shared_bytes
        and it[2] * value_runs <= MAX_RUN_SLABS
    )
    head_parts = ceil_div(group, 16 * row_warps)
    heads = ceil_div(group, head_parts)
    tile_tokens = min(1 << (16 * row_warps // heads).bit_length() - 1, PAGE_SIZE)
    per_token = cache.heads * head_parts * value_parts

    busy = per_token * (tokens if is_decode else ceil_div(tokens, tile_tokens))
    stages = min(window, op.page_table.width * PAGE_SIZE) // (16 * position_warps * slabs)
    splits = min(BLOCKS_PER_MULTIPROCESSOR * card.multiprocessors // busy, stages // 2, MAX_SPLITS)
    partials = None
    if splits > 1 and tokens * per_token <= ARRIVAL_COUNTERS:
        partials = scope.take(tokens * cache.heads * group * value_parts * splits * partial_bytes)
    else:
        splits = 1
    tiling = (tile_tokens, heads, head_parts, value_parts, splits, partials, Address(Area.ARRIVALS))
    kernels = module(
        "attention",
        KEY_RUNS=key_runs,
        VALUE_RUNS=value_runs,
        ROW_WARPS=row_warps,
        POSITION_WARPS=position_warps,
        SLABS=slabs,
    )
    blocks, threads = tokens * per_token * splits, 32 * row_warps * position_warps
    return Launch(kernels, "attention", blocks, (struct, tiling), threads, shared_bytes(*shape))


def _source(x: Tensor, size: int, norm: Weight | None = None, mix: int | None = None) -> Source:
    return x, norm, x.width // size, size, mix or 1


def _turn(op: ops.Rope | ops.RopeKVWrite, y: Tensor, eps: float | None) -> tuple[Any, ...]:
    pairs = op.frequencies.shape[0]
    return op.frequencies, y, pairs, op.interleaved, float(op.magnitude), float(eps or 0)


def _caches(op: ops.KVWrite | ops.RopeKVWrite | ops.Attention) -> tuple[Any, ...]:
    def struct(cache: KVCache, pages: int, table: Tensor) -> tuple[Any, ...]:
        return cache_halves(cache), pages, table.width, table, table.rows

    own = struct(op.cache, op.cache.pages, op.page_table)
    if not isinstance(op, ops.KVWrite) and op.recent and op.recent_table:
        return own, struct(op.recent, op.recent.pages, op.recent_table)
    return own, struct(op.cache, 0, op.page_table)


def _write(
    scope: Scope,
    sources: Sequence[Source],
    caches: tuple[Any, ...],
    positions: Tensor,
    sequences: Tensor | None,
    turn: tuple[Any, ...],
) -> Launch:
    per_token = sum(ceil_div(it[2], HEADS_PER_BLOCK) for it in sources)
    shared = HEADS_PER_BLOCK * max(runs(it[3]) for it in sources) * (RUN + 1) * 4
    struct = (positions.rows, tuple(sources), caches, positions, sequences, *turn)
    blocks, threads = scope.capacity[positions.rows] * per_token, 32 * HEADS_PER_BLOCK
    return Launch(
        module("cache_write"), "write_heads", blocks, (struct, per_token), threads, shared
    )
