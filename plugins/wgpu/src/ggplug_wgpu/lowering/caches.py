"""Attention, and the ops that prepare its heads and write its cache."""

from itertools import product, zip_longest
from typing import Any

from ggplug.graph import Counts, DType, KVCache, Tensor, ops
from ggplug_wgpu._kernels import Launch
from ggplug_wgpu._layout import (
    BLOCK_RUNS,
    CODINGS,
    PAGE,
    RUN,
    VECTOR_BYTES,
    ceil_div,
    round_up,
    row_bytes,
    shard_starts,
    side_words,
)
from ggplug_wgpu._native import View
from ggplug_wgpu._settings import Feature, Settings
from ggplug_wgpu.lowering.rows import THREADS
from ggplug_wgpu.lowering.site import MOVE, Site

HEAD_THREADS = 64
ATTENTION_THREADS = 128
MAX_HEAD = 512
# The values of a head in one tile.
TILE_VALUES = 64
# The queries of a workgroup, and the tiles of each head that it then has room for.
ATTENTION_SHAPES = ((8, 2), (32, 2), (16, 4), (8, 8))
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

_Paged = ops.KVWrite | ops.RopeKVWrite | ops.Attention


def _heads(site: Site, tokens: int, **given: Any) -> Launch:
    kernel = site.kernel("heads float_words pages teams", THREADS=HEAD_THREADS, MAX_HEAD=MAX_HEAD)
    groups = tokens * sum(given.get(name, 0) for name in ("query_heads", "heads", "value_heads"))
    return site.launch(kernel, groups, 4 * MOVE * groups * given["keys"][2], **given)


def _queries(x: Tensor, y: Tensor, size: int) -> dict[str, Any]:
    return {"q": x, "new_q": y, "query_heads": y.width // size, "keys": (0, 0, size)}


def _turning(op: ops.Rope | ops.RopeKVWrite) -> dict[str, Any]:
    given = {"positions": op.positions, "frequencies": op.frequencies, "magnitude": op.magnitude}
    return given | {"pairs": op.frequencies.shape[0], "interleaved": op.interleaved}


def hadamard(op: ops.Hadamard, y: Tensor, site: Site) -> list[Launch]:
    size = min(y.width & -y.width, 2 * HEAD_THREADS)
    return [_heads(site, site.rows(y), hadamards=op.size, **_queries(op.x, y, size))]


def rope(op: ops.Rope, y: Tensor, site: Site) -> list[Launch]:
    return [_heads(site, site.rows(y), **_queries(op.x, y, op.head_size), **_turning(op))]


def rope_kv_write(op: ops.RopeKVWrite, y: Tensor, site: Site) -> list[Launch]:
    cache, (k, v), (shard, *more) = op.cache, site.workspace, _shard_arguments(op, site)
    given = _queries(op.q, y, cache.key_size) | _turning(op) | shard | {"k": op.k, "v": op.v}
    given |= {"q_norm": op.q_norm, "k_norm": op.k_norm, "eps": op.eps}
    given["has_norm"] = [bool(op.q_norm), bool(op.k_norm)]
    given["hadamards"] = [op.key_hadamard or 0, op.value_hadamard or 0]
    if not (more or op.recent or _quantizes(cache)):
        return [_heads(site, site.rows(y), value_heads=cache.heads, **given)]
    given |= {"shard": None, "new_k": k}
    if op.value_hadamard:
        given |= {"value_heads": cache.heads, "new_v": v}
    else:
        v = site.view(op.v)
    return [_heads(site, site.rows(y), **given), *kv_write(op, k, v, site)]


def _quantizes(cache: KVCache) -> bool:
    return max(cache.key_type.block_size, cache.value_type.block_size) > 1


def _recent(op: _Paged) -> tuple[KVCache | None, Tensor | None]:
    return (None, None) if isinstance(op, ops.KVWrite) else (op.recent, op.recent_table)


def _shard_arguments(op: _Paged, site: Site) -> list[dict[str, Any]]:
    """For each dispatch, what pages.wgsl needs: a shard of the cache, and one of the recent one."""
    cache, (recent, recent_table) = op.cache, _recent(op)
    key_words = side_words(cache.key_type, cache.heads, cache.key_size)
    common = {
        "keys": (*CODINGS[cache.key_type], cache.key_size, 0),
        "values": (*CODINGS[cache.value_type], cache.value_size, key_words),
        "heads": cache.heads,
        "page_words": row_bytes(cache) // 4,
        "positions": op.positions,
        "sequences": op.sequences,
        "page_table": op.page_table,
        "recent_table": recent_table,
        "table": (site.rows(op.page_table), op.page_table.width),
    }
    return [
        common
        | ({"cache": own.view, "shard": own.span} if own else {})
        | ({"recent": twin.view, "recent_shard": twin.span} if twin else {})
        for own, twin in zip_longest(site.shards[cache], site.shards[recent] if recent else ())
    ]


def kv_write(op: ops.KVWrite | ops.RopeKVWrite, k: View, v: View, site: Site) -> list[Launch]:
    cache = op.cache
    files = "kv_write float_words pages"
    kernel = site.kernel(files, THREADS=HEAD_THREADS, QUANTIZES=_quantizes(cache))
    runs = (cache.heads * ceil_div(size, RUN) for size in (cache.key_size, cache.value_size))
    groups = site.rows(op.k) * sum(ceil_div(run, BLOCK_RUNS) for run in runs)
    work = 4 * MOVE * groups * BLOCK_RUNS * RUN
    return [
        site.launch(kernel, groups, work, k=k, v=v, **arguments)
        for arguments in _shard_arguments(op, site)
    ]


def copy_pages(op: ops.CopyPages, site: Site) -> list[Launch]:
    kernel = site.kernel("copy_pages", THREADS=THREADS)
    vectors = row_bytes(op.cache) // VECTOR_BYTES
    groups = site.rows(op.sources) * ceil_div(vectors, THREADS)
    given = {"sources": op.sources, "targets": op.targets, "page_vectors": vectors}
    return [
        site.launch(
            kernel,
            groups,
            4 * MOVE * groups * THREADS,
            source_pages=source.view,
            source_shard=source.span,
            target_pages=target.view,
            target_shard=target.span,
            **given,
        )
        for source, target in product(site.shards[op.cache], repeat=2)
    ]


def partial_bytes(op: ops.Attention) -> int:
    """The size of one token's partial result, over one split of its pages."""
    return op.q.width // op.cache.key_size * (ceil_div(op.cache.value_size, 4) + 1) * VECTOR_BYTES


def partial_slots(op: ops.Attention, capacity: Counts, settings: Settings) -> int:
    """How many partial results fit: one for each token, or all the splits of a single token."""
    shards = max(len(shard_starts(cache, settings.binding_bytes)) for cache in op.operands(KVCache))
    pages = op.page_table.width
    splits = max(min(pages, MAX_SPLITS), ceil_div(pages * _page_tiles(op.cache), GROUP_TILES))
    return max(capacity[op.q.rows], shards * splits)


def _page_tiles(cache: KVCache) -> int:
    return ceil_div(cache.key_size, TILE_VALUES) + ceil_div(cache.value_size, TILE_VALUES)


def attention(op: ops.Attention, y: Tensor, site: Site) -> list[Launch]:
    cache, tokens, shards = op.cache, site.rows(y), _shard_arguments(op, site)
    if not tokens:
        return []
    query_heads, sequences = op.q.width // cache.key_size, max(site.rows(op.page_table), 1)
    group_size = query_heads // cache.heads

    # Only tokens of one sequence share pages, so a batch that decodes has a token to a workgroup.
    adjacent = ceil_div(tokens, sequences)
    largest = max(cache.key_size, cache.value_size)
    shapes = [shape for shape in ATTENTION_SHAPES if shape[1] * TILE_VALUES >= largest]
    rows, head_tiles = next(
        (shape for shape in shapes if shape[0] >= adjacent * group_size), None
    ) or max(shapes)
    is_lone = adjacent == 1 and largest <= LONE_HEAD
    rows = LONE_QUERIES if is_lone else rows
    members = min(group_size, rows)
    together = min(rows // members, adjacent)
    per_tile = cache.heads * ceil_div(group_size, members)

    slots, reach = site.workspace[0].nbytes // partial_bytes(op), op.window or site.depth
    pages = min(ceil_div(min(site.depth, reach + PAGE), PAGE), op.page_table.width)
    threads = 2 * round_up(largest, TILE_VALUES) if is_lone else ATTENTION_THREADS
    filling = site.settings.tuning.busy_threads // ATTENTION_SHARE // threads
    filling //= ceil_div(tokens, together) * per_tile
    filling = min(filling, MAX_SPLITS, slots // (tokens * len(shards)))
    bounding = ceil_div(pages * _page_tiles(cache) * min(together, sequences), GROUP_TILES)
    splits = max(min(max(filling, bounding), pages, slots // len(shards)), 1)
    parts = splits * len(shards)
    together = min(together, slots // parts)

    types = (cache.key_type, cache.value_type)
    all_f16 = types == (DType.F16, DType.F16) and not op.recent
    shape: dict[str, int | str] = {}
    if not is_lone:
        halved = all_f16 and Feature.F16 in site.settings.features
        shape = {"ROWS": rows, "HEAD_TILES": head_tiles, "Stored": "f16" if halved else "f32"}
    kernel = site.kernel(
        f"{'attention_lone' if is_lone else 'attention'} read_page pages teams",
        THREADS=threads,
        QUANTIZED_KEYS=types[0].block_size > 1,
        QUANTIZED_VALUES=types[1].block_size > 1,
        ALL_F16=all_f16,
        **shape,
    )
    merge = site.kernel("merge", THREADS=HEAD_THREADS)
    both = {"partials": site.workspace[0], "parts": parts}
    given = both | {"q": op.q, "scale": op.scale, "window": min(op.window or 2**31, 2**31)}
    given |= {"tile": (together, members), "group_size": group_size, "splits": splits}
    given["has_recent"] = bool(op.recent)
    merging = both | {"y": y, "query_heads": query_heads, "size": cache.value_size}
    merging |= {"sinks": op.sinks, "has_sinks": bool(op.sinks)}

    launches, batch = [], slots // parts // together * together
    for first in range(0, tokens, batch):
        count = min(tokens - first, batch)
        tiles = ceil_div(count, together) * per_tile
        work = tiles * (rows + MOVE) * pages * _page_tiles(cache) * PAGE * TILE_VALUES
        for i, shard in enumerate(shards):
            own = {"tokens": (first, first + count), "first_part": i * splits}
            launches.append(site.launch(kernel, tiles * splits, work, **given, **shard, **own))
        merging |= {"first_query": first * query_heads, "queries": count * query_heads}
        groups = ceil_div(count * query_heads * ceil_div(cache.value_size, 4), HEAD_THREADS)
        launches.append(site.launch(merge, groups, MOVE * count * y.width * parts, **merging))
    return launches
