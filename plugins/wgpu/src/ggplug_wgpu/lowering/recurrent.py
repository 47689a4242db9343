"""The recurrent ops, which keep each sequence's state in a slot."""

from itertools import product
from typing import Any

from ggplug.graph import Tensor, Weight, ops
from ggplug_wgpu._kernels import Launch
from ggplug_wgpu._layout import ceil_div
from ggplug_wgpu.lowering.matvec import TEAM
from ggplug_wgpu.lowering.rows import THREADS
from ggplug_wgpu.lowering.site import MOVE, Site

SCAN_THREADS = 128
SCAN_COLUMNS = 4 * SCAN_THREADS // TEAM
# A workgroup runs its tokens one after another, so a dispatch takes only this many.
SCAN_TOKENS = 128


def _shard_arguments(
    op: ops.CausalConv | ops.GatedDelta | ops.SelectiveScan, site: Site
) -> list[dict[str, Any]]:
    """For each dispatch, what slots.wgsl needs."""
    common = {name: getattr(op, name) for name in ("positions", "sequences", "slot_table")}
    sizes = {"table_rows": max(site.rows(op.slot_table), 1), "slot_size": op.state.size}
    return [
        common
        | sizes
        | {"state": future.view, "shard": future.span, "past_shard": past.span}
        | {"past_or_kept": op.token_slots if past is future else past.view}
        for past, future in product(site.shards[op.state], repeat=2)
    ]


def causal_conv(op: ops.CausalConv, y: Tensor, site: Site) -> list[Launch]:
    kernel = site.kernel(
        "causal_conv slots activations",
        THREADS=THREADS,
        TOKEN_SLOTS=bool(op.token_slots),
        ACTIVATED=op.silu,
    )
    tokens, taps = site.rows(y), op.weight.shape[0] // y.width
    size = ceil_div(tokens * y.width, THREADS), MOVE * tokens * y.width * taps
    given = {"x": op.x, "y": y, "weight": op.weight, "tokens": tokens, "channels": y.width}
    given |= {"bias": op.bias, "has_bias": bool(op.bias)}
    return [
        site.launch(kernel, *size, taps=taps, **given, **arguments)
        for arguments in _shard_arguments(op, site)
    ]


def gated_delta(op: ops.GatedDelta, y: Tensor, site: Site) -> list[Launch]:
    given = {name: getattr(op, name) for name in ("qkv", "alpha", "beta", "eps", "key_heads")}
    given["run"] = op.alpha.width // op.key_heads if op.grouped else 1
    return _columns(op, y, site, given)


def selective_scan(op: ops.SelectiveScan, y: Tensor, site: Site) -> list[Launch]:
    given = {"xbc": op.xbc, "dt": op.dt, "key_heads": op.groups}
    return _columns(op, y, site, given, op.skip)


def _columns(
    op: ops.GatedDelta | ops.SelectiveScan,
    y: Tensor,
    site: Site,
    given: dict[str, Any],
    skip: Weight | None = None,
) -> list[Launch]:
    """A kernel that is built on columns.wgsl, `given` its own arguments."""
    tokens, heads, key_size = site.rows(y), op.rate.shape[0], op.state.size // y.width
    kernel = site.kernel(
        f"{op.name} columns slots activations teams",
        THREADS=SCAN_THREADS,
        THREAD_ROWS=ceil_div(key_size, TEAM),
        TOKEN_SLOTS=bool(op.token_slots),
    )
    given["vectors"], given["starts"] = site.vectors(op.rate, op.bias, skip)
    given |= {"y": y, "heads": heads, "key_size": key_size, "value_size": y.width // heads}
    launches = []
    for first in range(0, tokens, SCAN_TOKENS):
        count = min(tokens - first, SCAN_TOKENS)
        groups = count * heads * ceil_div(y.width // heads, SCAN_COLUMNS)
        work = 2 * MOVE * count * op.state.size
        launches += [
            site.launch(kernel, groups, work, tokens=(first, first + count), **given, **arguments)
            for arguments in _shard_arguments(op, site)
        ]
    return launches
