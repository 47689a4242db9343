"""Flash attention, over the pages of a cache or the spans of a step's own rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ggplug.graph import Counts, DType, KVCache, Tensor, ops
from ggplug_wgpu._kernels import Kernel, Launch
from ggplug_wgpu._layout import PAGE, VECTOR_BYTES, ceil_div, round_up, shard_starts
from ggplug_wgpu._settings import Feature, Settings
from ggplug_wgpu.lowering.caches import HEAD_THREADS, shard_arguments
from ggplug_wgpu.lowering.matrices import ATTENTION_THREADS, MATRIX_FILES, attention_constants
from ggplug_wgpu.lowering.site import MOVE, Site

# The values of a head in one tile.
TILE_VALUES = 64
# The queries of a workgroup, and the tiles of each head that it then has room for.
ATTENTION_SHAPES = ((8, 2), (32, 2), (16, 4), (8, 8))
MOST_ROWS = 32
# Fewer queries than this would leave most of a matrix empty.
MATRIX_QUERIES = 9
# Latent attention has this many queries, and then room for keys of this size beside its values.
LATENT_ROWS, MAX_LATENT_KEYS = 8, 128
# attention_lone.wgsl has this many queries, and a thread for each position and 16 values.
LONE_QUERIES = 4
LONE_HEAD = 128
# The most parts into which one token's pages are split to fill the GPU.
MAX_SPLITS = 64
# Attention uses many registers, so this many times fewer threads fill the GPU.
ATTENTION_SHARE = 2
# A workgroup reads about this many tiles at most. That bounds its time, and keeps it within the
# 65,535 iterations after which lavapipe silently exits every loop.
GROUP_TILES = 512

_Attending = ops.Attention | ops.SpanAttention


@dataclass(frozen=True)
class _Heads:
    """`count` heads of keys and values, each read by `group_size` query heads."""

    count: int
    group_size: int
    key_size: int
    value_size: int
    is_latent: bool = False

    @property
    def page_tiles(self) -> int:
        value_tiles = (1 + self.is_latent) * ceil_div(self.value_size, TILE_VALUES)
        return ceil_div(self.key_size, TILE_VALUES) + value_tiles

    @property
    def partial_bytes(self) -> int:
        """The size of one token's partial result, over one split of its pages."""
        return self.count * self.group_size * (ceil_div(self.value_size, 4) + 1) * VECTOR_BYTES


@dataclass(frozen=True)
class _Reading:
    """A workgroup of `kernel` has room for `rows` queries. The step has `sequences` runs of tokens
    that share pages, and a token reads up to `pages`. `shards` has each dispatch's arguments."""

    kernel: Kernel
    threads: int
    rows: int
    sequences: int
    pages: int
    shards: Sequence[Mapping[str, Any]]


def workspace_bytes(op: _Attending, capacity: Counts, settings: Settings) -> int:
    """Room for a partial result of each token, or for all the splits of a single token."""
    heads, tokens = _heads(op), capacity[op.q.rows]
    caches = op.operands(KVCache)
    shards = max((len(shard_starts(cache, settings.binding_bytes)) for cache in caches), default=1)
    pages = op.page_table.width if isinstance(op, ops.Attention) else ceil_div(tokens, PAGE)
    splits = max(min(pages, MAX_SPLITS), ceil_div(pages * heads.page_tiles, GROUP_TILES))
    return max(tokens, shards * splits) * heads.partial_bytes


def over_pages(op: ops.Attention, y: Tensor, site: Site) -> list[Launch]:
    cache, sequences = op.cache, max(site.rows(op.page_table), 1)
    # Only tokens of one sequence share pages, so a batch that decodes has a token to a workgroup.
    adjacent = ceil_div(site.rows(y), sequences)
    largest = max(cache.key_size, cache.value_size)
    types = (cache.key_type, cache.value_type)
    all_f16 = types == (DType.F16, DType.F16) and not op.recent
    shape: dict[str, int | str]
    if adjacent == 1 and largest <= LONE_HEAD and not op.value_q:
        files, rows = "attention_lone", LONE_QUERIES
        shape = {"THREADS": 2 * round_up(largest, TILE_VALUES)}
    else:
        heads = _heads(op)
        files, shape = _prefill(heads, adjacent * heads.group_size, all_f16, site.settings)
        files, rows = f"{files} attend_pages", int(shape["ROWS"])
    kernel = site.kernel(
        f"{files} read_page recent_pages pages teams",
        QUANTIZED_KEYS=types[0].block_size > 1,
        QUANTIZED_VALUES=types[1].block_size > 1,
        ALL_F16=all_f16,
        **shape,
    )
    reach = (op.window or site.depth) + site.ahead
    pages = min(ceil_div(min(site.depth, reach + PAGE), PAGE), op.page_table.width)
    given: dict[str, Any] = {
        "window": min(op.window or 2**31, 2**31),
        "has_recent": bool(op.recent),
    }
    lasts = {"last_positions": op.last_positions, "reads_ahead": bool(op.last_positions)}
    given |= {"value_q": op.value_q} if op.value_q else {}
    shards = [shard | given | lasts for shard in shard_arguments(op, site)]
    reading = _Reading(kernel, int(shape["THREADS"]), rows, sequences, pages, shards)
    return _launches(op, y, site, reading)


def over_spans(op: ops.SpanAttention, y: Tensor, site: Site) -> list[Launch]:
    files, shape = _prefill(_heads(op), MOST_ROWS, False, site.settings)
    kernel = site.kernel(f"{files} attend_spans teams", **shape)
    rows, tokens = int(shape["ROWS"]), site.rows(y)
    given = {"k": op.k, "v": op.v, "spans": op.spans, "rows": tokens, "heads": _heads(op).count}
    given |= {"keys": (0, 0, op.head_size), "values": (0, 0, op.head_size)}
    # Spans are data, so the work is bounded as if each were all the rows.
    reading = _Reading(kernel, ATTENTION_THREADS, rows, 1, ceil_div(tokens, PAGE), [given])
    return _launches(op, y, site, reading)


def _heads(op: _Attending) -> _Heads:
    if isinstance(op, ops.SpanAttention):
        size = op.head_size
        return _Heads(op.k.width // size, op.q.width // op.k.width, size, size)
    cache = op.cache
    group_size = op.q.width // (cache.heads * cache.key_size)
    return _Heads(cache.heads, group_size, cache.key_size, cache.value_size, bool(op.value_q))


def _prefill(
    heads: _Heads, queries: int, is_f16: bool, settings: Settings
) -> tuple[str, dict[str, int | str]]:
    """The files and constants of a kernel for this many queries that read the same pages."""
    size = heads.value_size if heads.is_latent else max(heads.key_size, heads.value_size)
    latent_keys = heads.key_size * heads.is_latent
    matrices = settings.matrices if queries >= MATRIX_QUERIES else None
    if matrices and (constants := attention_constants(size, latent_keys, is_f16, matrices)):
        return f"attention_matrices queries {MATRIX_FILES}", constants
    shapes = [shape for shape in ATTENTION_SHAPES if shape[1] * TILE_VALUES >= size]
    rows, head_tiles = next((shape for shape in shapes if shape[0] >= queries), max(shapes))
    if heads.is_latent:
        rows, head_tiles = LATENT_ROWS, ceil_div(size, TILE_VALUES)
    return "attention queries", {
        "THREADS": ATTENTION_THREADS,
        "ROWS": rows,
        "HEAD_TILES": head_tiles,
        "LATENT_TILE": ceil_div(latent_keys, TILE_VALUES),
        "Stored": "f16" if is_f16 and Feature.F16 in settings.features else "f32",
    }


def _launches(op: _Attending, y: Tensor, site: Site, reading: _Reading) -> list[Launch]:
    """Splits the pages among workgroups, for as many tokens at a time as the workspace holds."""
    heads, tokens, shards, pages = _heads(op), site.rows(y), reading.shards, reading.pages
    if not tokens:
        return []
    query_heads, members = heads.count * heads.group_size, min(heads.group_size, reading.rows)
    together = min(reading.rows // members, ceil_div(tokens, reading.sequences))
    per_tile = heads.count * ceil_div(heads.group_size, members)

    slots = site.workspace[0].nbytes // heads.partial_bytes
    filling = site.settings.tuning.busy_threads // ATTENTION_SHARE // reading.threads
    filling //= ceil_div(tokens, together) * per_tile
    filling = min(filling, MAX_SPLITS, slots // (tokens * len(shards)))
    bounding = ceil_div(pages * heads.page_tiles * min(together, reading.sequences), GROUP_TILES)
    splits = max(min(max(filling, bounding), pages, slots // len(shards)), 1)
    parts = splits * len(shards)
    together = min(together, slots // parts)

    # With one part and no sink there is nothing to merge, if whole vectors can be written to y.
    sinks = op.sinks if isinstance(op, ops.Attention) else None
    is_whole = parts == 1 and not sinks and heads.value_size % 4 == 0
    both = {"partials": y} if is_whole else {"partials": site.workspace[0], "parts": parts}
    given = both | {"q": op.q, "scale": op.scale, "splits": splits}
    given |= {"tile": (together, members), "group_size": heads.group_size}
    merge = site.kernel("merge", THREADS=HEAD_THREADS)
    merging = both | {"y": y, "query_heads": query_heads, "size": heads.value_size}
    merging |= {"sinks": sinks, "has_sinks": bool(sinks)}

    launches, batch = [], tokens if is_whole else slots // parts // together * together
    for first in range(0, tokens, batch):
        count = min(tokens - first, batch)
        tiles = ceil_div(count, together) * per_tile
        work = tiles * (reading.rows + MOVE) * pages * heads.page_tiles * PAGE * TILE_VALUES
        for i, shard in enumerate(shards):
            own = {**given, **shard, "tokens": (first, first + count), "first_part": i * splits}
            launches.append(site.launch(reading.kernel, tiles * splits, work, **own))
        if is_whole:
            break
        merging |= {"first_query": first * query_heads, "queries": count * query_heads}
        groups = ceil_div(count * query_heads * ceil_div(heads.value_size, 4), HEAD_THREADS)
        launches.append(site.launch(merge, groups, MOVE * count * y.width * parts, **merging))
    return launches
