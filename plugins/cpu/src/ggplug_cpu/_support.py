"""What the kernels can run."""

from ggplug.backend import CODEBOOK_TYPES, Precision, Support
from ggplug.graph import DType, KVCache, Node, RecurrentState, Tensor, Weight, ops
from ggplug_cpu._native import lib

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
        *ADDRESSES,
        *RECENT,
        *("q", "k", "v", "frequencies", "interleaved", "q_norm", "k_norm", "eps"),
        *("magnitude", "key_hadamard", "value_hadamard"),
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
ACTIVATIONS = {
    "silu": lib.SILU,
    "gelu": lib.GELU,
    "sigmoid": lib.SIGMOID,
    "clamped_silu": lib.CLAMPED_SILU,
}
CACHE_TYPES = ("F32", "F16", "BF16", "Q8_0", "Q5_0", "Q4_0", "Q5_K", "Q4_K")
WEIGHT_TYPES = (
    *CACHE_TYPES,
    "Q4_1",
    "Q5_1",
    "Q2_K",
    "Q3_K",
    "Q6_K",
    "IQ4_NL",
    "IQ4_XS",
    "MXFP4",
    *(dtype.name for dtype in CODEBOOK_TYPES),
)
# Kernels count rows, columns and positions in 32 bits, with room to round up.
MAX_SIZE = 2**30


def support(node: Node, page_size: int) -> Support:
    op = node.op
    weights = op.operands(Weight)
    sizes = [size for weight in weights for size in weight.shape]
    sizes += [tensor.width for tensor in op.operands(Tensor)]
    sizes += [size for state in op.operands(RecurrentState) for size in (state.slots, state.size)]
    for weight in weights:
        if weight.dtype.name not in WEIGHT_TYPES:
            return Support.no(f"it has no {weight.dtype.name} weights")
    for cache in op.operands(KVCache):
        for dtype in (cache.key_type, cache.value_type):
            if dtype.name not in CACHE_TYPES:
                return Support.no(f"it has no {dtype.name} cache")
        if cache.page_size != page_size:
            return Support.no(f"its pages hold {page_size} positions")
        tables = [tensor.width for tensor in op.operands(Tensor) if tensor.dtype is DType.I32]
        sizes += [pages * page_size for pages in (cache.pages, *tables)]
        sizes += [cache.heads * size for size in (cache.key_size, cache.value_size)]
    if max(sizes) > MAX_SIZE:
        return Support.no(f"its sizes stop at {MAX_SIZE:,}")
    if (activation := getattr(op, "activation", "silu")) not in ACTIVATIONS:
        return Support.no(f"it has no {activation} activation")
    if isinstance(op, ops.CausalConv) and op.weight.shape[0] > lib.MAX_TAPS * op.x.width:
        return Support.no(f"its convolutions stop at {lib.MAX_TAPS} taps")
    if isinstance(op, ops.Route) and op.x.width > lib.MAX_ROUTED:
        return Support.no(f"it routes among at most {lib.MAX_ROUTED:,} experts")
    quantized = any(len(weight.shape) > 1 and weight.dtype.block_size > 1 for weight in weights)
    rounds = quantized and not isinstance(op, ops.Lookup)
    return Support.yes(Precision.INT8 if rounds else Precision.F32)
