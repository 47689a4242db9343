"""The recurrent ops, which keep each sequence's state in a slot."""

from itertools import product
from typing import Any

from ggplug.graph import Tensor, ops
from ggplug_wgpu._kernels import Launch
from ggplug_wgpu._layout import ceil_div
from ggplug_wgpu.lowering.linear import TEAM
from ggplug_wgpu.lowering.rows import THREADS
from ggplug_wgpu.lowering.site import MOVE, Site

DELTA_THREADS = 128
DELTA_COLUMNS = 4 * DELTA_THREADS // TEAM
# A workgroup runs its tokens one after another, so a dispatch takes only this many.
DELTA_TOKENS = 128


def _shard_arguments(op: ops.CausalConv | ops.GatedDelta, site: Site) -> list[dict[str, Any]]:
    """For each dispatch, what slots.wgsl needs."""
    common = {
        name: getattr(op, name) for name in ("positions", "sequences", "slot_table", "token_slots")
    }
    sizes = {"table_rows": max(site.rows(op.slot_table), 1), "slot_size": op.state.size}
    return [
        common
        | sizes
        | {"state": future.view, "shard": future.span, "past_shard": past.span}
        | {"other_shard": None if past is future else past.view}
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
    return [
        site.launch(kernel, *size, taps=taps, **given, **arguments)
        for arguments in _shard_arguments(op, site)
    ]


def gated_delta(op: ops.GatedDelta, y: Tensor, site: Site) -> list[Launch]:
    files, rows = "gated_delta slots activations teams", ceil_div(op.key_size, TEAM)
    kernel = site.kernel(
        files, THREADS=DELTA_THREADS, THREAD_ROWS=rows, TOKEN_SLOTS=bool(op.token_slots)
    )
    tokens, heads = site.rows(y), op.alpha.width
    given = {name: getattr(op, name) for name in ("qkv", "alpha", "beta", "rate", "bias", "eps")}
    given |= {"y": y, "heads": heads, "value_size": y.width // heads}
    given |= {"key_heads": op.key_heads, "key_size": op.key_size}
    launches = []
    for first in range(0, tokens, DELTA_TOKENS):
        count = min(tokens - first, DELTA_TOKENS)
        groups = count * heads * ceil_div(y.width // heads, DELTA_COLUMNS)
        work = 2 * MOVE * count * op.state.size
        launches += [
            site.launch(kernel, groups, work, tokens=(first, first + count), **given, **arguments)
            for arguments in _shard_arguments(op, site)
        ]
    return launches
