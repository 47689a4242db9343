"""Lowers RoPE, and the ops that use a KV cache or attend."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ggplug.backend import Precision
from ggplug.graph import DType, KVCache, Node, Op, Tensor, Weight, ops
from ggplug_cuda._layout import PAGE_SIZE, RUN, cache_bytes, cache_halves, runs
from ggplug_cuda._scope import Scope
from ggplug_cuda._settings import Feature
from ggplug_cuda._steps import (
    ARRIVAL_COUNTERS,
    THREADS,
    Address,
    Area,
    Launch,
    ceil_div,
    module,
    round_up,
)

# The decode kernel, in which each token has its own blocks, takes up to this many tokens for each
# sequence that a step can hold, and in all.
DECODE_TOKENS_PER_SEQUENCE, DECODE_TOKENS = 4, 128
DECODE_WARPS = 8
# The blocks that fit a multiprocessor.
DECODE_BLOCKS, PREFILL_BLOCKS = 2, 3
# Splitting the cache into shorter parts costs more to merge than it saves.
LEAST_STAGES = 2
MAX_SPLITS = 64
# (warps, slabs of 16 positions). The first that fits in shared memory is taken.
PREFILL_SHAPES = ((4, 4), (4, 2), (4, 1), (2, 1), (1, 1))
# The most that a lane's registers hold without spilling: 32-value runs of a value head, and those
# runs times slabs.
MAX_VALUE_RUNS, MAX_RUN_SLABS = 8, 16

# As in the kernels.
HEADS_PER_BLOCK = 8
DECODE_HEADS = 8
F32_WARPS = 8
MAX_TILE_TOKENS = 64
SLAB = 16
QUERY_STEP_BYTES, STATIC_SHARED_BYTES = 8 * 33 * 16, 64
NO_WINDOW = 2**30

Source = tuple[Tensor | None, Weight | None, int, int, int]
NO_SOURCE: Source = (None, None, 0, 0, 0)


def rope(op: ops.Rope, y: Tensor, scope: Scope) -> Launch:
    sources = (_source(op.x, op.head_size), NO_SOURCE, NO_SOURCE)
    absent = (((None,) * 4, 0, 0, 0, (0,) * 4),) * 2, 0, 0, None, op.x.rows
    return _write(op, scope, sources, (absent, absent), _turn(op, y, 0))


def kv_write(op: ops.KVWrite, scope: Scope) -> Launch:
    sources = (NO_SOURCE, _source(op.k, op.cache.key_size), _source(op.v, op.cache.value_size))
    turn = (None, None, 0, 0, 1.0, 0.0)
    return _write(op, scope, sources, _caches(op), turn)


def rope_kv_write(op: ops.RopeKVWrite, y: Tensor, scope: Scope) -> Launch:
    sources = (
        _source(op.q, op.cache.key_size, op.q_norm, op.key_hadamard),
        _source(op.k, op.cache.key_size, op.k_norm, op.key_hadamard),
        _source(op.v, op.cache.value_size, None, op.value_hadamard),
    )
    return _write(op, scope, sources, _caches(op), _turn(op, y, op.eps))


def copy_pages(op: ops.CopyPages, scope: Scope) -> Launch:
    rows = op.sources.rows
    arguments = (
        rows,
        (cache_halves(op.cache), op.cache.pages, 0, None, rows),
        op.sources,
        op.targets,
    )
    return Launch(
        module("cache_write", MAX_RUNS=4), "copy_pages", 2 * scope.capacity[rows], arguments
    )


@dataclass(frozen=True)
class _Reading:
    """What the choice of a kernel's shape depends on. A token reads up to `positions` of `cache`,
    and a tile has up to `tile_tokens`. `struct` is the kernels' `Attention`."""

    cache: KVCache
    tokens: int
    group: int
    positions: int
    tile_tokens: int
    struct: tuple[Any, ...]
    early: tuple[Tensor, ...]
    is_latent: bool = False

    @property
    def latent_runs(self) -> int:
        return runs(self.cache.value_size) * self.is_latent

    @property
    def query_runs(self) -> int:
        return runs(self.cache.key_size) + self.latent_runs


def _reading(op: ops.Attention, y: Tensor, scope: Scope) -> _Reading:
    tokens = scope.capacity[op.q.rows]
    group = op.q.width // (op.cache.heads * op.cache.key_size)
    window = min(op.window or NO_WINDOW, NO_WINDOW)
    inputs = (op.positions, op.last_positions, op.sequences, None, op.q, op.value_q, op.sinks, None)
    struct = (op.q.rows, _caches(op), *inputs, y, float(op.scale), window, group)
    positions = min(window, op.page_table.width * PAGE_SIZE)
    # A tile stays within a page, so that its tokens agree on which page is recent.
    return _Reading(
        op.cache, tokens, group, positions, PAGE_SIZE, struct, _addresses(op), bool(op.value_q)
    )


def attention(op: ops.Attention, y: Tensor, scope: Scope) -> Launch:
    reading, sequences = _reading(op, y, scope), scope.capacity[op.page_table.rows]
    is_decode = reading.tokens <= min(DECODE_TOKENS_PER_SEQUENCE * sequences, DECODE_TOKENS)
    if _is_f32(op, Feature.ATTENTION_DECODE if is_decode else Feature.ATTENTION_PREFILL, scope):
        return _launch_f32(reading)
    shape = _decode(reading, bool(op.recent), scope) if is_decode else _prefill(reading, scope)
    return _launch(reading, scope, shape)


def merged(nodes: Sequence[Node], scope: Scope) -> Launch | None:
    """One launch for a token's cache write, its attention, and perhaps the result's Hadamard. None
    if the decode kernel would not give each cache head's new position to just one block."""
    (write, op, *mixes), ys = (node.op for node in nodes), [node.outputs[0] for node in nodes]
    assert isinstance(write, ops.RopeKVWrite)
    assert isinstance(op, ops.Attention)
    cache, reading = op.cache, _reading(op, ys[1], scope)
    shape = _decode(reading, bool(op.recent), scope)
    shared = shape.shared_bytes + ceil_div(runs(cache.key_size), 4) * QUERY_STEP_BYTES
    spans_heads = max(cache.key_type.block_size, cache.value_type.block_size) > RUN
    if (
        _is_f32(op, Feature.ATTENTION_DECODE, scope)
        or shape.heads < reading.group
        or shape.value_runs < runs(cache.value_size)
        or shared + STATIC_SHARED_BYTES > scope.card.shared_bytes
        # A token that reads ahead may find its own position outside the recent page.
        or (op.last_positions if op.recent else spans_heads)
    ):
        return None
    # The attention's own blocks write the recent cache.
    alone = rope_kv_write(replace(write, recent=None, recent_table=None), ys[0], scope)
    macros = shape.macros | dict(alone.module.macros)
    if mixes:
        assert isinstance(mixes[0], ops.Hadamard)
        macros["HADAMARD"] = mixes[0].size
    writers = 2 * ceil_div(cache.heads, HEADS_PER_BLOCK) * bool(op.recent)
    shape = replace(shape, macros=macros, shared_bytes=shared)
    launch = _launch(reading, scope, shape, writers, ys[2] if mixes else None)
    return replace(launch, arguments=(*launch.arguments, alone.arguments[0]))


def span_attention(op: ops.SpanAttention, y: Tensor, scope: Scope) -> Iterator[Launch]:
    """Packs the keys and values into a cache in the workspace, for the usual kernels to read."""
    rows, size, is_f32 = op.q.rows, op.head_size, _is_f32(op, Feature.ATTENTION_PREFILL, scope)
    tokens, group, dtype = (
        scope.capacity[rows],
        op.q.width // op.k.width,
        DType.F32 if is_f32 else DType.F16,
    )
    pages, heads = ceil_div(tokens, PAGE_SIZE), op.k.width // size
    cache = KVCache("packed", pages, PAGE_SIZE, heads, size, size, dtype, dtype)
    halves, table = cache_halves(cache, scope.take(cache_bytes(cache))), scope.take(4 * pages)
    # A block of `pack_pages` reads all the peaks at once.
    peak_count = min(pages * heads, THREADS)
    peaks, scales = (None, None) if is_f32 else (scope.take(8 * peak_count), scope.take(8))
    packing = (rows, halves, op.k, op.v, table, peaks, scales, peak_count)
    if peaks:
        yield Launch(module("spans"), "find_peaks", 2 * peak_count, (packing,))
    yield Launch(module("spans"), "pack_pages", 2 * pages * heads, (packing,))

    caches = (halves, pages, pages, table, rows), (halves, 0, pages, table, rows)
    inputs = (None, None, None, op.spans, op.q, None, None, scales)
    struct = (rows, caches, *inputs, y, float(op.scale), NO_WINDOW, group)
    reading = _Reading(cache, tokens, group, tokens, MAX_TILE_TOKENS, struct, (op.spans,))
    yield _launch_f32(reading) if is_f32 else _launch(reading, scope, _prefill(reading, scope))


def _is_f32(op: Op, feature: Feature, scope: Scope) -> bool:
    return scope.settings.precision(op) is Precision.F32 or feature not in scope.settings.features


def _launch_f32(reading: _Reading) -> Launch:
    blocks = reading.tokens * reading.cache.heads * reading.group
    sums = F32_WARPS * runs(reading.cache.value_size) * RUN
    kernels = module("attention_f32")
    return Launch(kernels, "attention_f32", blocks, (reading.struct,), 32 * F32_WARPS, 4 * sums)


@dataclass(frozen=True)
class _Shape:
    """A block takes up to `tokens` × `heads` rows, and `stage` positions at a time. `blocks` of
    them fit a multiprocessor."""

    kernel: str
    macros: dict[str, int | str]
    warps: int
    value_runs: int
    tokens: int
    heads: int
    stage: int
    blocks: int
    shared_bytes: int


def _decode(reading: _Reading, has_recent: bool, scope: Scope) -> _Shape:
    cache, warps = reading.cache, DECODE_WARPS
    # A long query takes more registers, and so do types that become f16 by way of floats.
    key_runs = reading.query_runs
    is_heavy = key_runs > 8 or bool({cache.key_type, cache.value_type} & {DType.F32, DType.BF16})
    value_runs = 4 if is_heavy else round_up(_evenly(runs(cache.value_size), MAX_VALUE_RUNS), 4)
    head_bytes = warps * _partial_bytes(value_runs)
    heads = _evenly(reading.group, min(DECODE_HEADS, scope.card.shared_bytes // head_bytes))
    blocks = 1 if is_heavy or max(key_runs, value_runs) > 4 else DECODE_BLOCKS
    macros: dict[str, int | str] = {
        "KEYS": cache.key_type.name,
        "VALUES": cache.value_type.name,
        "HAS_RECENT": int(has_recent),
        "BLOCKS": blocks,
        "LEAST_STAGES": LEAST_STAGES,
    }
    shared = heads * head_bytes
    return _Shape(
        "attention_decode", macros, warps, value_runs, 1, heads, warps * SLAB, blocks, shared
    )


def _prefill(reading: _Reading, scope: Scope) -> _Shape:
    value_runs = _evenly(runs(reading.cache.value_size), MAX_VALUE_RUNS)
    key_bytes, value_bytes = (
        2 * RUN * run_count + 16 for run_count in (reading.query_runs, value_runs)
    )

    def shared_bytes(warps: int, slabs: int) -> int:
        staged = warps * key_bytes + slabs * (key_bytes + value_bytes)
        return 16 * max(staged, warps * _partial_bytes(value_runs))

    warps, slabs = next(
        shape
        for shape in PREFILL_SHAPES
        if shared_bytes(*shape) <= scope.card.shared_bytes
        and shape[1] * value_runs <= MAX_RUN_SLABS
    )
    heads = _evenly(reading.group, 16 * warps)
    tokens = min(1 << (16 * warps // heads).bit_length() - 1, reading.tile_tokens)
    sizes = (warps, value_runs, tokens, heads, slabs * SLAB, PREFILL_BLOCKS)
    return _Shape("attention_prefill", {"SLABS": slabs}, *sizes, shared_bytes(warps, slabs))


def _launch(
    reading: _Reading, scope: Scope, shape: _Shape, writers: int = 0, mixed: Tensor | None = None
) -> Launch:
    """`writers` more blocks follow those that attend."""
    cache, tokens = reading.cache, reading.tokens
    parts = ceil_div(reading.group, shape.heads), ceil_div(runs(cache.value_size), shape.value_runs)
    per_token = cache.heads * parts[0] * parts[1]
    busy = per_token * ceil_div(tokens, shape.tokens)
    stages = reading.positions // shape.stage
    room = shape.blocks * scope.card.multiprocessors - writers
    splits = min(room // busy, stages // LEAST_STAGES, MAX_SPLITS)
    partials = None
    if splits > 1 and tokens * per_token <= ARRIVAL_COUNTERS:
        results = tokens * cache.heads * reading.group * parts[1] * splits
        partials = scope.take(results * _partial_bytes(shape.value_runs))
    else:
        splits = 1
    tiling = (shape.tokens, shape.heads, *parts, tokens, splits)
    kernels = module(
        shape.kernel,
        KEY_RUNS=runs(cache.key_size),
        VALUE_RUNS=shape.value_runs,
        WHOLE_QUADS=int(cache.key_size % 4 == 0 == cache.value_size * reading.is_latent % 4),
        WARPS=shape.warps,
        **shape.macros,
        **({"LATENT_RUNS": reading.latent_runs} if reading.is_latent else {}),
    )
    blocks, threads = tokens * per_token * splits + writers, 32 * shape.warps
    arguments = (reading.struct, (*tiling, partials, Address(Area.ARRIVALS), mixed))
    return Launch(
        kernels, shape.kernel, blocks, arguments, threads, shape.shared_bytes, reading.early
    )


def _evenly(count: int, most: int) -> int:
    """The part size that splits `count` evenly into the fewest parts of at most `most`."""
    return ceil_div(count, ceil_div(count, most))


def _partial_bytes(value_runs: int) -> int:
    return 4 * RUN * value_runs + 16


def _addresses(op: Op) -> tuple[Tensor, ...]:
    return tuple(tensor for tensor in op.operands(Tensor) if tensor.dtype is DType.I32)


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
    op: ops.Rope | ops.KVWrite | ops.RopeKVWrite,
    scope: Scope,
    sources: Sequence[Source],
    caches: tuple[Any, ...],
    turn: tuple[Any, ...],
) -> Launch:
    rows, sequences = op.positions.rows, None if isinstance(op, ops.Rope) else op.sequences
    per_token = sum(ceil_div(source[2], HEADS_PER_BLOCK) for source in sources)
    most_runs = round_up(max(runs(source[3]) for source in sources), 4)
    # A sine or a cosine for each value of a head, and the two ends of each run's range.
    shared = 4 * most_runs * (RUN + 2 * HEADS_PER_BLOCK)
    struct = (rows, tuple(sources), caches, op.positions, sequences, *turn)
    blocks, threads = scope.capacity[rows] * per_token, 32 * HEADS_PER_BLOCK
    kernels = module("cache_write", MAX_RUNS=most_runs)
    return Launch(
        kernels, "write_heads", blocks, (struct, per_token), threads, shared, _addresses(op)
    )
