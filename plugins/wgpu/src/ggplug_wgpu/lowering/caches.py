"""The ops that prepare attention's heads and write its cache."""

from itertools import product, zip_longest
from typing import Any

from ggplug.graph import KVCache, Tensor, ops
from ggplug_wgpu._kernels import Launch
from ggplug_wgpu._layout import (
    BLOCK_RUNS,
    CODINGS,
    RUN,
    VECTOR_BYTES,
    ceil_div,
    row_bytes,
    side_words,
)
from ggplug_wgpu._native import View
from ggplug_wgpu.lowering.rows import THREADS
from ggplug_wgpu.lowering.site import ABSENT, MOVE, Site, span

HEAD_THREADS = 64
MAX_HEAD = 512

_Paged = ops.KVWrite | ops.RopeKVWrite | ops.Attention


def _heads(site: Site, tokens: int, **given: Any) -> Launch:
    kernel = site.kernel(
        "heads angles float_words pages teams", THREADS=HEAD_THREADS, MAX_HEAD=MAX_HEAD
    )
    groups = tokens * sum(given.get(name, 0) for name in ("query_heads", "heads", "value_heads"))
    return site.launch(kernel, groups, 4 * MOVE * groups * given["keys"][2], **given)


def _queries(x: Tensor, y: Tensor, size: int) -> dict[str, Any]:
    sizes = {"query_heads": y.width // size, "keys": (0, 0, size)}
    return {"q": x, "new_q": y, "norm_starts": (ABSENT, ABSENT), **sizes}


def _turning(op: ops.Rope | ops.RopeKVWrite) -> dict[str, Any]:
    given = {"positions": op.positions, "frequencies": op.frequencies, "magnitude": op.magnitude}
    return given | {"pairs": op.frequencies.shape[0], "interleaved": op.interleaved}


def hadamard(op: ops.Hadamard, y: Tensor, site: Site) -> list[Launch]:
    size = min(y.width & -y.width, 2 * HEAD_THREADS)
    return [_heads(site, site.rows(y), hadamards=op.size, **_queries(op.x, y, size))]


def rope(op: ops.Rope, y: Tensor, site: Site) -> list[Launch]:
    return [_heads(site, site.rows(y), **_queries(op.x, y, op.head_size), **_turning(op))]


def rope_kv_write(op: ops.RopeKVWrite, y: Tensor, site: Site) -> list[Launch]:
    cache, (k, v), (shard, *more) = op.cache, site.workspace, shard_arguments(op, site)
    given = _queries(op.q, y, cache.key_size) | _turning(op) | {"k": op.k, "v": op.v, "eps": op.eps}
    given |= {name: value for name, value in shard.items() if not name.startswith("recent")}
    given["norms"], given["norm_starts"] = site.vectors(op.q_norm, op.k_norm)
    given["hadamards"] = [op.key_hadamard or 0, op.value_hadamard or 0]
    if not (more or op.recent or _quantizes(cache)):
        return [_heads(site, site.rows(y), value_heads=cache.heads, **given)]
    given |= {"shard": None, "cache": k}
    if op.value_hadamard:
        start = (v.offset - k.offset) // 4
        given |= {"value_heads": cache.heads, "cache": span([k, v]), "new_v_start": start}
    else:
        v = site.view(op.v)
    return [_heads(site, site.rows(y), **given), *kv_write(op, k, v, site)]


def _quantizes(cache: KVCache) -> bool:
    return max(cache.key_type.block_size, cache.value_type.block_size) > 1


def _recent(op: _Paged) -> tuple[KVCache | None, Tensor | None]:
    return (None, None) if isinstance(op, ops.KVWrite) else (op.recent, op.recent_table)


def shard_arguments(op: _Paged, site: Site) -> list[dict[str, Any]]:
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
    files = "kv_write float_words recent_pages pages"
    kernel = site.kernel(files, THREADS=HEAD_THREADS, QUANTIZES=_quantizes(cache))
    runs = (cache.heads * ceil_div(size, RUN) for size in (cache.key_size, cache.value_size))
    groups = site.rows(op.k) * sum(ceil_div(run, BLOCK_RUNS) for run in runs)
    work = 4 * MOVE * groups * BLOCK_RUNS * RUN
    return [
        site.launch(kernel, groups, work, k=k, v=v, **arguments)
        for arguments in shard_arguments(op, site)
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
            source_pages=None if source is target else source.view,
            source_shard=source.span,
            target_pages=target.view,
            target_shard=target.span,
            **given,
        )
        for source, target in product(site.shards[op.cache], repeat=2)
    ]
