"""Which nodes the kernels run."""

from ggplug.backend import Precision, Support
from ggplug.graph import KVCache, Node, Op, Tensor, Weight, ops
from ggplug_wgpu._layout import CODINGS, FIELDS, PAGE, row_bytes, row_count, shard_starts
from ggplug_wgpu._settings import Settings
from ggplug_wgpu.lowering.attention import MAX_LATENT_KEYS
from ggplug_wgpu.lowering.caches import MAX_HEAD
from ggplug_wgpu.lowering.gemm import MAX_EXPERTS
from ggplug_wgpu.lowering.linear import Linear
from ggplug_wgpu.lowering.products import is_int8
from ggplug_wgpu.lowering.rows import ACTIVATIONS, CHUNK, MAX_K, THREADS

PAGES = ("cache", "positions", "sequences", "page_table")
RECENT = ("recent", "recent_table")
SLOTS = ("state", "positions", "sequences", "slot_table", "token_slots")
OPS = {
    "add": ("x", "addend"),
    "attention": (
        *(*PAGES, *RECENT),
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
    "kv_write": (*PAGES, "k", "v"),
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
        *PAGES,
        *RECENT,
        *("q", "k", "v", "frequencies", "interleaved", "magnitude"),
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
# Kernels count rows in 32 bits. Subtracting a shard's first row from an earlier row must wrap to a
# number past the shard's end.
MAX_ROWS = 2**30


def support(node: Node, settings: Settings) -> Support:
    op = node.op
    if reason := _refusal(op, settings.binding_bytes):
        return Support.no(reason)
    if isinstance(op, Linear) and any(is_int8(weight, settings) for weight in op.operands(Weight)):
        return Support.yes(Precision.INT8)
    halves = settings.matrices and settings.matrices.inputs == "f16"
    multiplies = isinstance(op, Linear | ops.Attention | ops.SpanAttention)
    return Support.yes(Precision.F16 if halves and multiplies else Precision.F32)


def _refusal(op: Op, binding_bytes: int) -> str | None:
    for weight in op.operands(Weight):
        if weight.dtype not in FIELDS:
            return f"it has no {weight.dtype.name} weights"
        if len(weight.shape) == 3 and weight.shape[0] > MAX_EXPERTS:
            return f"it groups at most {MAX_EXPERTS:,} experts"
    heads = [getattr(op, name, 0) for name in ("head_size", "key_size", "state_size")]
    for cache in op.operands(KVCache):
        for dtype in (cache.key_type, cache.value_type):
            if dtype not in CODINGS:
                return f"it has no {dtype.name} cache"
        if cache.page_size != PAGE:
            return f"its pages hold {PAGE} positions"
        heads += [cache.key_size, cache.value_size]
    if max(heads) > MAX_HEAD:
        return f"its heads stop at {MAX_HEAD} values"
    if isinstance(op, ops.Attention) and op.value_q and op.cache.key_size > MAX_LATENT_KEYS:
        return f"its keys beside a latent stop at {MAX_LATENT_KEYS} values"
    if isinstance(op, ops.TopK | ops.Route) and op.k > MAX_K:
        return f"it ranks at most {MAX_K:,} values"
    if isinstance(op, ops.Route) and (op.x.width > CHUNK or op.groups > THREADS):
        return f"it routes among at most {CHUNK:,} experts in {THREADS} groups"
    if (activation := getattr(op, "activation", ACTIVATIONS[0])) not in ACTIVATIONS:
        return f"it has no {activation} activation"
    stored = (*op.operands(Weight), *op.states)
    if any(row_count(operand) > MAX_ROWS for operand in stored):
        return f"its rows, pages and slots stop at {MAX_ROWS:,}"
    if (
        max([*map(row_bytes, stored), *(4 * tensor.width for tensor in op.operands(Tensor))])
        > binding_bytes
    ):
        return f"a row, page or slot must fit in {binding_bytes:,} bytes"
    if getattr(op, "token_slots", None) and len(shard_starts(op.states[0], binding_bytes)) > 1:
        return f"with token slots, all the slots must fit in {binding_bytes:,} bytes"
    return None
