"""Which nodes the kernels can run, and the steps of each."""

from collections.abc import Iterator
from typing import Any

from ggplug.graph import DType, Extent, KVCache, Node, RecurrentState, Tensor, Weight, ops
from ggplug_cuda import _attention
from ggplug_cuda._layout import CACHE_TYPES, PAGE_SIZE, PLANE_BYTES, runs, weight_planes
from ggplug_cuda._linear import ACTIVATIONS, LINEAR_OPS, linears
from ggplug_cuda._paths import linear_steps
from ggplug_cuda._scope import Scope
from ggplug_cuda._steps import THREADS, Address, Launch, Module, Step, ceil_div, module, round_up

ADDRESSES = ("cache", "positions", "sequences", "page_table")
RECENT = ("recent", "recent_table")
SLOTS = ("state", "positions", "sequences", "slot_table", "token_slots")
OPS = {
    "add": ("x", "addend"),
    "attention": (
        *(*ADDRESSES, *RECENT),
        *("q", "scale", "window", "sinks", "last_positions", "value_q"),
    ),
    "axial_rope": ("x", "positions", "frequencies", "axes", "head_size", "gap"),
    "causal_conv": (*SLOTS, "x", "weight", "silu", "bias"),
    "clamp": ("x", "low", "high"),
    "copy_pages": ("cache", "sources", "targets"),
    "expert_glu": ("x", "gate", "up", "ids", "activation", "gate_bias", "up_bias"),
    "expert_matmul": ("x", "weight", "ids", "bias"),
    "gated_delta": (
        *(*SLOTS, "qkv", "alpha", "beta", "rate", "bias"),
        *("key_heads", "key_size", "eps", "grouped"),
    ),
    "gather": ("x", "rows"),
    "gelu": ("x", "exact"),
    "glu": ("gate", "up", "activation"),
    "hadamard": ("x", "size"),
    "kv_write": (*ADDRESSES, "k", "v"),
    "layer_norm": ("x", "weight", "bias", "eps"),
    "log_sum_exp": ("x",),
    "lookup": ("table", "ids"),
    "matmul": ("x", "weight"),
    "matmul_add": ("x", "weight", "addend"),
    "mul": ("x", "factor"),
    "norm_glu": ("x", "norm", "eps", "gate", "up", "activation"),
    "norm_project": ("x", "norm", "eps", "weights", "biases"),
    "rms_norm": ("x", "weight", "eps"),
    "rope": ("x", "positions", "frequencies", "head_size", "interleaved", "magnitude"),
    "rope_kv_write": (
        *(*ADDRESSES, *RECENT, "q", "k", "v", "frequencies", "interleaved", "magnitude"),
        *("q_norm", "k_norm", "eps", "key_hadamard", "value_hadamard"),
    ),
    "route": ("x", "k", "scales", "sigmoid", "bias", "normalized", "groups", "used_groups"),
    "sample": ("logits", "ids", "rules"),
    "scale": ("x", "factor", "cap"),
    "selective_scan": (*SLOTS, "xbc", "dt", "rate", "bias", "skip", "groups", "state_size"),
    "slice": ("x", "run", "start", "size"),
    "span_attention": ("q", "k", "v", "spans", "head_size", "scale"),
    "span_mean": ("x", "spans"),
    "top_k": ("x", "k"),
    "weighted_sum": ("x", "shares"),
}

# The values that a block of reductions.cu reads.
REDUCTION_CHUNK = 4096
# Kernels count in 32 bits, with room to round up.
MAX_COUNT = 2**30
# These limits come from the sizes of registers, shared memory and the upload buffers.
MAX_WIDTH = 2**20
MAX_HEAD_SIZE = 512
MAX_LATENT_KEY_SIZE = 128
MAX_DELTA_KEY_SIZE = 256
MAX_TOP_K = 1024
MAX_EXPERTS = 4096


def refusals(node: Node, scope: Scope) -> Iterator[str]:
    op = node.op
    limits = [("rows", tensor.width, MAX_COUNT) for tensor in op.operands(Tensor)]
    for weight in op.operands(Weight):
        if weight.dtype not in PLANE_BYTES:
            yield f"it has no {weight.dtype.name} weights"
        if len(weight.shape) > 1:
            limits.append(("matrix rows", weight.shape[-1], MAX_WIDTH))
            limits.append(
                ("runs of a weight", weight.row_count * runs(weight.shape[-1]), MAX_COUNT)
            )
        if len(weight.shape) > 2:
            limits.append(("experts", weight.shape[0], MAX_EXPERTS))
    for cache in op.operands(KVCache):
        for dtype in (cache.key_type, cache.value_type):
            if dtype not in CACHE_TYPES:
                yield f"it has no {dtype.name} cache"
        if cache.page_size != PAGE_SIZE:
            yield f"its pages hold {PAGE_SIZE} positions"
        size = max(cache.key_size, cache.value_size)
        limits.append(("head sizes", size, MAX_HEAD_SIZE))
        limits.append(
            ("runs of a cache", cache.pages * PAGE_SIZE * cache.heads * runs(size), MAX_COUNT)
        )
        tables = (tensor for tensor in op.operands(Tensor) if tensor.dtype is DType.I32)
        limits += [("positions", table.width * PAGE_SIZE, MAX_COUNT) for table in tables]
    limits += [
        ("slots", max(state.slots, state.size), MAX_COUNT) for state in op.operands(RecurrentState)
    ]
    match op:
        case ops.Rope(head_size=size) | ops.SpanAttention(head_size=size):
            limits.append(("head sizes", size, MAX_HEAD_SIZE))
        case ops.Attention(cache, value_q=Tensor()):
            limits.append(("keys beside a latent", cache.key_size, MAX_LATENT_KEY_SIZE))
        case ops.GatedDelta(key_size=size) | ops.SelectiveScan(state_size=size):
            limits.append(("recurrent keys", size, MAX_DELTA_KEY_SIZE))
        case ops.TopK(k=k):
            limits.append(("choices of a row", k, MAX_TOP_K))
        case ops.Route(x, k, groups=groups):
            limits.append(("choices of a row", k, MAX_TOP_K))
            limits += [("experts", x.width, REDUCTION_CHUNK), ("groups", groups, THREADS)]
        case ops.Glu() | ops.NormGlu() | ops.ExpertGlu() if op.activation not in ACTIVATIONS:
            yield f"it has no {op.activation} activation"
    yield from (f"its {what} stop at {most:,}" for what, size, most in limits if size > most)
    if isinstance(op, LINEAR_OPS) and not all(
        product.paths() for product in linears(node, scope)[0]
    ):
        yield "none of its kernels takes rows this wide at this precision"


def lower(node: Node, scope: Scope) -> list[Step]:
    op, ys = node.op, node.outputs
    if isinstance(op, LINEAR_OPS):
        products, after = linears(node, scope)
        return [*(step for product in products for step in linear_steps(product)), *after]
    match op:
        case ops.KVWrite():
            return [_attention.kv_write(op, scope)]
        case ops.CopyPages():
            return [_attention.copy_pages(op, scope)]
        case ops.SpanAttention():
            return list(_attention.span_attention(op, ys[0], scope))
        case ops.TopK(x, k):
            return list(_top_k(scope, x, k, *ys))
        case ops.Route(x, k, scales):
            rules = (op.groups, op.used_groups, int(op.sigmoid), int(op.normalized))
            arguments = (x.rows, (scales, op.bias, x.width, k, *rules), x, *ys)
            return [Launch(module("reductions"), "route", scope.capacity[x.rows], arguments)]
        case ops.LogSumExp(x):
            return list(_log_sum_exp(scope, x, ys[0]))
    return [_only_launch(node, scope, ys[0])]


def modules_of(node: Node, scope: Scope) -> list[Module]:
    """All that it takes to load the node's weights, run it, and copy its inputs and outputs."""
    matrices = (weight for weight in node.op.operands(Weight) if len(weight.shape) > 1)
    return [
        *(step.module for step in lower(node, scope) if isinstance(step, Launch)),
        *(module("weights", FORMAT=weight.dtype.name) for weight in matrices),
        module("rows"),
    ]


def _only_launch(node: Node, scope: Scope, y: Tensor) -> Launch:
    op, rows = node.op, scope.capacity[y.rows]
    match op:
        case ops.Add(x, other) | ops.Mul(x, other):
            return scope.each_value(op.name, y, x, other, y.width * isinstance(other, Tensor))
        case ops.Scale(x, factor, cap):
            return scope.each_value("scale", y, x, float(factor), float(cap or 0))
        case ops.Glu(gate, up, activation):
            return scope.each_value("glu", y, gate, gate.width, up, ACTIVATIONS[activation])
        case ops.Gelu(x, exact):
            return scope.each_value("gelu", y, x, exact)
        case ops.Clamp(x, low, high):
            return scope.each_value("clamp_values", y, x, float(low), float(high))
        case ops.AxialRope(x, positions, frequencies, axes, size, gap):
            turn = (positions, positions.width, frequencies, axes, axes.shape[0], size, gap)
            return scope.each_value("axial_rope", y, x, *turn)
        case ops.Gather(x, picked):
            return scope.each_value("gather", y, x, x.rows, picked)
        case ops.Slice(x, run, start, size):
            return scope.each_value("slice", y, x, run, start, size)
        case ops.WeightedSum(x, shares):
            return scope.each_value("weighted_sum", y, x, shares, shares.width)
        case ops.RmsNorm(x, weight, eps):
            size, count = weight.shape[0], x.width // weight.shape[0]
            norm = (y.rows, count, size, x, weight, float(eps), y)
            return Launch(module("rows"), "rms_norm", rows * count, norm, _norm_threads(size))
        case ops.LayerNorm(x, weight, bias, eps):
            centred = (y.rows, y.width, x, weight, bias, float(eps), y)
            return Launch(module("rows"), "layer_norm", rows, centred, _norm_threads(y.width))
        case ops.Sample(x, ids, rules):
            return Launch(module("sample"), "sample", rows, (y.rows, x.width, x, ids, rules, y), 64)
        case ops.SpanMean(x, spans):
            mean = (y.rows, y.width, x, x.rows, spans, y)
            return Launch(module("rows"), "span_mean", rows * ceil_div(y.width, 32), mean)
        case ops.Hadamard(x, size):
            blocks = ceil_div(rows * y.width, 4 * THREADS)
            return Launch(
                module("cache_write", MAX_RUNS=4), "hadamard", blocks, (y.rows, y.width, x, size, y)
            )
        case ops.Lookup(table, ids):
            kernels = module("weights", FORMAT=table.dtype.name)
            lookup = (y.rows, weight_planes(table), *table.shape, ids, y)
            return Launch(kernels, "lookup", ceil_div(rows * runs(y.width), THREADS), lookup)
        case ops.Rope():
            return _attention.rope(op, y, scope)
        case ops.RopeKVWrite():
            return _attention.rope_kv_write(op, y, scope)
        case ops.Attention():
            return _attention.attention(op, y, scope)
        case ops.CausalConv(_, x, weight):
            shape = (y.width, weight.shape[0] // y.width, int(op.silu))
            conv = (_slots(op, y.rows), *shape, x, weight, op.bias, y)
            blocks = ceil_div(rows * y.width, THREADS)
            return Launch(module("causal_conv"), "causal_conv", blocks, conv)
        case ops.GatedDelta():
            inputs = (op.qkv, op.alpha, op.beta, op.rate, op.bias)
            heads = (op.alpha.width, op.key_heads, y.width // op.alpha.width)
            delta = (*inputs, y, *heads, int(op.grouped), float(op.eps))
            return _columns(op, scope, y, op.alpha.width, delta)
        case ops.SelectiveScan(_, xbc, dt, rate, bias, skip):
            scan = (xbc, dt, rate, bias, skip, y, dt.width, op.groups, y.width // dt.width)
            return _columns(op, scope, y, dt.width, scan)
    raise AssertionError(f"{op.name} is in OPS and has no lowering")


def _columns(
    op: ops.GatedDelta | ops.SelectiveScan, scope: Scope, y: Tensor, heads: int, own: Any
) -> Launch:
    """A kernel that is built on columns.cuh, with its `own` arguments."""
    blocks = scope.capacity[op.slot_table.rows] * heads * ceil_div(y.width // heads, 16)
    kernels = module(op.name, KEY_SIZE=op.state.size // y.width)
    return Launch(kernels, op.name, blocks, (_slots(op, y.rows), own), 128)


def _norm_threads(size: int) -> int:
    return min(round_up(ceil_div(size, 4), 32), 1024)


def _slots(
    op: ops.CausalConv | ops.GatedDelta | ops.SelectiveScan, rows: Extent
) -> tuple[Any, ...]:
    table, state = op.slot_table, op.state
    return (
        rows,
        table.rows,
        op.positions,
        op.sequences,
        table,
        op.token_slots,
        state,
        state.slots,
        state.size,
    )


def _top_k(scope: Scope, x: Tensor, k: int, *ys: Tensor) -> Iterator[Launch]:
    rows, width, earlier = scope.capacity[x.rows], x.width, None
    while True:
        chunks = ceil_div(width, REDUCTION_CHUNK)
        later = scope.take(8 * rows * chunks * k) if chunks > 1 else None
        arguments = (x.rows, width, earlier, later, x, x.width, k, *ys)
        yield Launch(module("reductions"), "top_k", rows * chunks, arguments)
        if not later:
            return
        width, earlier = chunks * k, later


def _log_sum_exp(scope: Scope, x: Tensor, y: Tensor) -> Iterator[Launch]:
    rows, width, source = scope.capacity[x.rows], x.width, Address(x)
    while True:
        chunks = ceil_div(width, REDUCTION_CHUNK)
        target = scope.take(4 * rows * chunks) if chunks > 1 else Address(y)
        arguments = (x.rows, width, source, target)
        yield Launch(module("reductions"), "log_sum_exp", rows * chunks, arguments)
        if chunks == 1:
            return
        width, source = chunks, target
