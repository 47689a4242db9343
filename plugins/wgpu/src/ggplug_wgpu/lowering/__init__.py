"""Turns a node into launches. They depend on a step's live counts, and hold no state."""

from collections.abc import Sequence

from ggplug.graph import Counts, Node, Op, Tensor, ops
from ggplug_wgpu._kernels import Launch
from ggplug_wgpu._settings import Settings
from ggplug_wgpu.lowering import attention, caches, linear, recurrent, repeats, rows
from ggplug_wgpu.lowering.site import Site


def launches(node: Node, site: Site) -> list[Launch]:
    op, site, copies = repeats.separate(node.op, site)
    return copies + _launches(op, node.outputs, site)


def _launches(op: Op, ys: Sequence[Tensor], site: Site) -> list[Launch]:
    if isinstance(op, linear.Linear):
        return linear.multiply(op, ys, site)
    if isinstance(op, rows.Elementwise):
        return rows.elementwise(op, ys[0], site)
    match op:
        case ops.Lookup():
            return linear.lookup(op, ys[0], site)
        case ops.RmsNorm() | ops.LayerNorm():
            return rows.norm(op, ys[0], site)
        case ops.SpanMean():
            return rows.span_mean(op, ys[0], site)
        case ops.LogSumExp():
            return rows.log_sum_exp(op, ys[0], site)
        case ops.Route():
            return rows.route(op, ys, site)
        case ops.TopK():
            return rows.top_k(op, ys, site)
        case ops.Sample():
            return rows.sample(op, ys[0], site)
        case ops.Hadamard():
            return caches.hadamard(op, ys[0], site)
        case ops.Rope():
            return caches.rope(op, ys[0], site)
        case ops.KVWrite():
            return caches.kv_write(op, site.view(op.k), site.view(op.v), site)
        case ops.RopeKVWrite():
            return caches.rope_kv_write(op, ys[0], site)
        case ops.Attention():
            return attention.over_pages(op, ys[0], site)
        case ops.SpanAttention():
            return attention.over_spans(op, ys[0], site)
        case ops.CopyPages():
            return caches.copy_pages(op, site)
        case ops.CausalConv():
            return recurrent.causal_conv(op, ys[0], site)
        case ops.GatedDelta():
            return recurrent.gated_delta(op, ys[0], site)
        case ops.SelectiveScan():
            return recurrent.selective_scan(op, ys[0], site)
    raise AssertionError(f"{op.name} is in OPS and has no lowering")


def workspace_parts(node: Node, capacity: Counts, settings: Settings) -> list[int]:
    """The sizes of the runs of bytes that the node's launches find in `Site.workspace`."""
    return _workspace(node.op, capacity, settings) + repeats.workspace(node.op, capacity)


def _workspace(op: Op, capacity: Counts, settings: Settings) -> list[int]:
    if isinstance(op, linear.Linear):
        return linear.workspace(op, capacity, settings)
    match op:
        case ops.LogSumExp() | ops.TopK():
            return rows.workspace(op, capacity)
        case ops.RopeKVWrite():
            return [op.k.nbytes(capacity), op.v.nbytes(capacity) if op.value_hadamard else 0]
        case ops.Attention() | ops.SpanAttention():
            return [attention.workspace_bytes(op, capacity, settings)]
    return []
