"""Turns each node of a part into kernel calls, as the structs of native/api.h."""

from collections.abc import Sequence
from typing import Any

from ggplug.backend import Bindings, Part, Slot
from ggplug.graph import Counts, DType, Extent, KVCache, Node, Tensor, Weight, ops
from ggplug_cpu._native import ffi

ADDRESSES = ("cache", "positions", "sequences", "page_table")
OPS = {
    "add": ("x", "addend"),
    "attention": (*ADDRESSES, "q", "scale", "window"),
    "copy_pages": ("cache", "sources", "targets"),
    "gather": ("x", "rows"),
    "glu": ("gate", "up"),
    "kv_write": (*ADDRESSES, "k", "v"),
    "log_sum_exp": ("x",),
    "lookup": ("table", "ids"),
    "matmul": ("x", "weight"),
    "matmul_add": ("x", "weight", "addend"),
    "norm_glu": ("x", "norm", "eps", "gate", "up"),
    "norm_project": ("x", "norm", "eps", "weights", "biases"),
    "rms_norm": ("x", "weight", "eps"),
    "rope": ("x", "positions", "frequencies", "head_size", "interleaved"),
    "rope_kv_write": (
        *ADDRESSES,
        *("q", "k", "v", "frequencies", "interleaved", "q_norm", "k_norm", "eps"),
    ),
    "top_k": ("x", "k"),
}
LINEAR_OPS = (ops.Matmul, ops.MatmulAdd, ops.NormProject, ops.NormGlu)
MAX_INT32 = 2**31 - 1


def cache_struct(cache: KVCache, data: Any = ffi.NULL) -> Any:
    sizes = (cache.pages, cache.heads, cache.key_size, cache.value_size)
    return ffi.new("Cache *", (data, *sizes, cache.key_type.value, cache.value_type.value))


def workspace_bytes(node: Node, capacity: Counts, kernels: Any, threads: int) -> int:
    op = node.op
    if isinstance(op, LINEAR_OPS):
        return int(kernels.linear_workspace(op.x.width, capacity[op.x.rows], threads))
    if isinstance(op, ops.Attention):
        sizes = (_group(op), op.page_table.width, capacity[op.q.rows], threads)
        return int(kernels.attention_workspace(cache_struct(op.cache), *sizes))
    if isinstance(op, ops.RopeKVWrite):
        return op.k.nbytes(capacity)
    return 0


class Lowering:
    """A part's steps. They point into the bindings, into `live`, and into structs kept here."""

    def __init__(self, part: Part, bindings: Bindings, kernels: Any) -> None:
        self._part = part
        self._bindings = bindings
        self._weights = bindings.weights.value
        self._kernels = kernels
        self._structs: list[Any] = []
        self.live = {extent: ffi.new("int32_t *") for extent in Extent}
        calls = [
            (index, call)
            for index, node in enumerate(part.nodes)
            for call in self._lower(node, self.address(part.workspaces[index]))
        ]
        self.node_of_step = [index for index, _ in calls]
        self.steps = ffi.new("Step[]", [call for _, call in calls])

    def address(self, slot: Slot) -> Any:
        return self._bindings.scratch.blocks[slot.arena].pointer + slot.offset

    def _lower(self, node: Node, workspace: Any) -> list[Any]:
        op, ys, call = node.op, node.outputs, self._call
        if isinstance(op, LINEAR_OPS):
            return [self._linear(op, ys, workspace)]
        match op:
            case ops.Lookup(table, ids):
                matrix = self._weights.matrix(table)[0]
                return [call("lookup", "Lookup", ids.rows, matrix, ids, ys[0])]
            case ops.Gather(x, rows):
                return [call("gather", "Gather", rows.rows, x.rows, rows, x, ys[0], x.width)]
            case ops.RmsNorm(x, weight, eps):
                return [call("norm", "Norm", x.rows, x, weight, ys[0], x.width, *weight.shape, eps)]
            case ops.Add(a, b) | ops.Glu(a, b):
                return [call(op.name, "Binary", a.rows, a, b, ys[0], a.width, _stride(b))]
            case ops.TopK(x, k):
                return [call("top_k", "Reduction", x.rows, x, *ys, x.width, k)]
            case ops.LogSumExp(x):
                return [call("log_sum_exp", "Reduction", x.rows, x, ys[0], None, x.width)]
            case ops.Rope(x, head_size=size):
                return [self._rope(op, size, [(x, None, ys[0], x.width // size)], 0)]
            case ops.KVWrite(cache, k, v):
                return [call("kv_write", "KVWrite", cache, _addresses(op), k, v)]
            case ops.RopeKVWrite(cache, q, k, v):
                size, rotated_k = cache.key_size, ffi.cast("float *", workspace)
                targets = [
                    (q, op.q_norm, ys[0], q.width // size),
                    (k, op.k_norm, rotated_k, cache.heads),
                ]
                return [
                    self._rope(op, size, targets, op.eps or 0),
                    call("kv_write", "KVWrite", cache, _addresses(op), rotated_k, v),
                ]
            case ops.Attention(cache, q):
                rest = (_group(op), min(op.window or 0, MAX_INT32), op.scale, workspace)
                return [call("attention", "Attention", cache, _addresses(op), q, ys[0], *rest)]
            case ops.CopyPages(cache, sources, targets):
                return [call("copy_pages", "CopyPages", cache, sources.rows, sources, targets)]
        raise AssertionError(f"{op.name} is in OPS and has no lowering")

    def _linear(
        self,
        op: ops.Matmul | ops.MatmulAdd | ops.NormProject | ops.NormGlu,
        ys: Sequence[Tensor],
        workspace: Any,
    ) -> Any:
        addends: Sequence[Tensor | Weight | None] = ()
        norm, eps, gate = None, 0.0, None
        if isinstance(op, ops.NormProject):
            norm, eps, weights, addends = op.norm, op.eps, op.weights, op.biases
        elif isinstance(op, ops.NormGlu):
            norm, eps, weights, gate = op.norm, op.eps, (op.up,), self._weights.matrix(op.gate)
        else:
            weights, addends = (op.weight,), (op.addend,) if isinstance(op, ops.MatmulAdd) else ()
        entries = [
            (self._weights.matrix(weight)[0], addend, _stride(addend), y)
            for weight, addend, y in zip(weights, addends or [None] * len(ys), ys, strict=True)
        ]
        projections = ffi.new("Projection[]", self._field(entries))
        self._structs += [projections, gate]
        fields = (op.x.rows, op.x, norm, eps, projections, len(entries), gate, workspace)
        return self._call("linear", "Linear", *fields)

    def _rope(self, op: ops.Rope | ops.RopeKVWrite, size: int, targets: Any, eps: float) -> Any:
        inputs = (op.positions.rows, op.positions, op.frequencies, targets)
        return self._call("rope", "Rope", *inputs, size, *op.frequencies.shape, op.interleaved, eps)

    def _call(self, kernel: str, struct: str, *fields: Any) -> Any:
        """A step, from its struct's fields in order."""
        self._structs.append(ffi.new(f"{struct} *", self._field(fields)))
        return getattr(self._kernels, kernel), self._structs[-1]

    def _field(self, value: Any) -> Any:
        """Operands become pointers to their data, and extents pointers to their live counts."""
        match value:
            case Tensor():
                kind = "int32_t *" if value.dtype is DType.I32 else "float *"
                return ffi.cast(kind, self.address(self._part.slots[value]))
            case Weight():
                return self._weights.vector(value)
            case KVCache():
                return cache_struct(value, self._bindings.caches[value].blocks[0].pointer)[0]
            case Extent():
                return self.live[value]
            case list() | tuple():
                return [self._field(item) for item in value]
        return ffi.NULL if value is None else value


def _stride(addend: Tensor | Weight | None) -> int:
    return addend.width if isinstance(addend, Tensor) else 0


def _group(op: ops.Attention) -> int:
    return op.q.width // (op.cache.heads * op.cache.key_size)


def _addresses(op: ops.KVWrite | ops.RopeKVWrite | ops.Attention) -> tuple[Any, ...]:
    table = op.page_table
    return op.positions.rows, op.positions, op.sequences, table, table.rows, table.width
