"""Turns each node of a part into kernel calls, as the structs of native/api.h."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from ggplug.backend import Bindings, Part, Slot
from ggplug.graph import Counts, DType, Extent, KVCache, Node, Tensor, Weight, ops
from ggplug_cpu._native import ffi, lib
from ggplug_cpu._support import ACTIVATIONS

LinearOp = ops.Matmul | ops.MatmulAdd | ops.NormProject | ops.NormGlu
ExpertOp = ops.ExpertMatmul | ops.ExpertGlu
RecurrentOp = ops.CausalConv | ops.GatedDelta | ops.SelectiveScan
MAX_INT32 = 2**31 - 1


def cache_struct(cache: KVCache, data: Any = ffi.NULL) -> Any:
    sizes = (cache.pages, cache.heads, cache.key_size, cache.value_size)
    return ffi.new("Cache *", (data, *sizes, cache.key_type.value, cache.value_type.value))


def workspace_bytes(node: Node, capacity: Counts, kernels: Any, threads: int) -> int:
    op = node.op
    if isinstance(op, LinearOp):
        inputs = (op.x.width, _block_sizes(op), capacity[op.x.rows])
        return int(kernels.linear_workspace(*inputs, threads))
    if isinstance(op, ops.Attention):
        sizes = (_group(op), capacity[op.q.rows], threads)
        return int(kernels.attention_workspace(cache_struct(op.cache), *sizes))
    if isinstance(op, ops.SpanAttention):
        group = op.q.width // op.k.width
        return int(kernels.span_workspace(op.head_size, group, capacity[op.q.rows], threads))
    if isinstance(op, ops.RopeKVWrite):
        return op.k.nbytes(capacity) + (op.v.nbytes(capacity) if op.value_hadamard else 0)
    if isinstance(op, ExpertOp):
        experts, _, columns = _matrices(op)[0].shape
        choices = capacity[op.x.rows] * op.ids.width
        return int(kernels.expert_workspace(columns, _block_sizes(op), choices, experts))
    if isinstance(op, RecurrentOp):
        return DType.I32.nbytes(capacity[op.positions.rows] + 1)
    return 0


class Lowering:
    """A part's steps. They point into the bindings, into `live`, and into structs kept here."""

    def __init__(self, part: Part, bindings: Bindings, kernels: Any) -> None:
        self._part = part
        self._bindings = bindings
        self._weights = bindings.weights.value
        self._kernels = kernels
        self._structs: list[Any] = []
        self._unrequested = _stacks_by_ids(part, self._weights.paged)
        self.live = {extent: ffi.new("int32_t *") for extent in Extent}
        calls = [
            (index, call)
            for index, node in enumerate(part.nodes)
            for call in self._lower(node, self.address(part.workspaces[index]))
        ]
        self.node_of_step = [index for index, _ in calls]
        self.steps = ffi.new("Step[]", [call for _, call in calls])

    def address(self, slot: Slot) -> Any:
        return self._bindings.scratch.value[slot.arena].pointer + slot.offset

    def _lower(self, node: Node, workspace: Any) -> list[Any]:
        op, ys, call = node.op, node.outputs, self._call
        if isinstance(op, LinearOp):
            return [self._linear(op, ys, workspace)]
        if isinstance(op, ExpertOp):
            return [*self._read_ahead(op.ids), self._experts(op, ys[0], workspace)]
        if isinstance(op, RecurrentOp):
            return [self._recurrent(op, ys[0], workspace)]
        match op:
            case ops.Lookup(table, ids):
                matrix = self._weights.matrix(table)[0]
                return [call("lookup", "Lookup", ids.rows, matrix, ids, ys[0])]
            case ops.Gather(x, rows):
                return [call("gather", "Gather", rows.rows, x.rows, rows, x, ys[0], x.width)]
            case ops.RmsNorm(x, weight, eps):
                return [call("norm", "Norm", x.rows, x, weight, ys[0], x.width, *weight.shape, eps)]
            case ops.LayerNorm(x, weight, bias, eps):
                operands = (x, weight, bias, ys[0])
                return [call("layer_norm", "LayerNorm", x.rows, *operands, x.width, eps)]
            case ops.Gelu(x, exact):
                return [call("gelu", "Gelu", x.rows, x, ys[0], x.width, exact)]
            case ops.Clamp(x, low, high):
                return [call("clamp", "Clamp", x.rows, x, ys[0], x.width, low, high)]
            case ops.Add(a, b) | ops.Mul(a, b):
                return [call(op.name, "Add", a.rows, a, b, ys[0], a.width, _stride(b))]
            case ops.Glu(gate, up, activation):
                shape = (up.width, gate.width == 1, ACTIVATIONS[activation])
                return [call("glu", "Glu", up.rows, gate, up, ys[0], *shape)]
            case ops.Scale(x, factor, cap):
                return [call("scale", "Scale", x.rows, x, ys[0], x.width, factor, cap or 0)]
            case ops.Slice(x, run, start, size):
                return [call("slice", "Slice", x.rows, x, ys[0], x.width // run, run, start, size)]
            case ops.Hadamard(x, size):
                return [self._hadamard(x, x, ys[0], size)]
            case ops.TopK(x, k):
                return [call("top_k", "Reduction", x.rows, x, *ys, x.width, k)]
            case ops.LogSumExp(x):
                return [call("log_sum_exp", "Reduction", x.rows, x, ys[0], None, x.width)]
            case ops.Sample(x, ids, table):
                return [call("sample", "Sample", x.rows, x, ids, table, ys[0], x.width)]
            case ops.Route(x, k, scales):
                rules = (op.bias, op.groups, op.used_groups, op.sigmoid, op.normalized)
                return [call("route", "Route", (x.rows, x, *ys, x.width, k), scales, *rules)]
            case ops.WeightedSum(x, shares):
                sizes = (ys[0].width, shares.width)
                return [call("weighted_sum", "WeightedSum", x.rows, x, shares, ys[0], *sizes)]
            case ops.Rope(x, head_size=size):
                return [self._rope(op, size, [(x, None, ys[0], x.width // size)], 0)]
            case ops.AxialRope():
                return [self._axial_rope(op, ys[0])]
            case ops.SpanAttention():
                return [self._span_attention(op, ys[0], workspace)]
            case ops.SpanMean(x, spans):
                return [call("span_mean", "SpanMean", spans.rows, x.rows, spans, x, ys[0], x.width)]
            case ops.KVWrite(cache, k, v):
                return [call("kv_write", "KVWrite", cache, _addresses(op, op.page_table), k, v)]
            case ops.RopeKVWrite():
                return list(self._rope_kv_write(op, ys[0], workspace))
            case ops.Attention(cache, q):
                rest = (_group(op), min(op.window or 0, MAX_INT32), op.scale, workspace)
                extras = (op.sinks, op.value_q, op.recent_table, op.recent or ())
                at = (_addresses(op, op.page_table), op.last_positions or op.positions)
                return [call("attention", "Attention", cache, *at, q, ys[0], *rest, *extras)]
            case ops.CopyPages(cache, sources, targets):
                return [call("copy_pages", "CopyPages", cache, sources.rows, sources, targets)]
        raise AssertionError(f"{op.name} is in OPS and has no lowering")

    def _linear(self, op: LinearOp, ys: Sequence[Tensor], workspace: Any) -> Any:
        norm, eps = (
            (op.norm, op.eps) if isinstance(op, ops.NormProject | ops.NormGlu) else (None, 0)
        )
        if isinstance(op, ops.NormGlu):
            gate = self._projections([(op.gate, None, ys[0])])
            projections = self._projections([(op.up, None, ys[0])], op.activation)
        elif isinstance(op, ops.NormProject):
            biases = op.biases or [None] * len(ys)
            gate, projections = None, self._projections(zip(op.weights, biases, ys, strict=True))
        else:
            addend = op.addend if isinstance(op, ops.MatmulAdd) else None
            gate, projections = None, self._projections([(op.weight, addend, ys[0])])
        fields = (op.x.rows, op.x, norm, eps, projections, len(ys), gate, workspace)
        return self._call("linear", "Linear", *fields)

    def _experts(self, op: ExpertOp, y: Tensor, workspace: Any) -> Any:
        if isinstance(op, ops.ExpertGlu):
            gate = self._projections([(op.gate, op.gate_bias, y)])
            projection = self._projections([(op.up, op.up_bias, y)], op.activation)
        else:
            gate, projection = None, self._projections([(op.weight, op.bias, y)])
        experts, _, columns = _matrices(op)[0].shape
        rest = (experts, op.ids.width, op.x.width == columns, workspace)
        return self._call("experts", "Experts", op.x.rows, op.ids, op.x, projection, gate, *rest)

    def _read_ahead(self, ids: Tensor) -> Iterator[Any]:
        """One step for all the mapped stacks that these ids choose from, before the first."""
        if weights := self._unrequested.pop(ids, None):
            experts, mapped = max(stack.shape[0] for stack in weights), self._weights.paged
            stacks = [(mapped[stack], stack.nbytes // experts) for stack in weights]
            self._structs.append(array := ffi.new("Stack[]", stacks))
            fields = self._field([ids.rows, ids, ids.width, experts, array, len(stacks)])
            self._structs.append(ffi.new("ReadAhead *", fields))
            yield lib.ggplug_read_ahead, self._structs[-1]

    def _projections(
        self,
        entries: Iterable[tuple[Weight, Tensor | Weight | None, Tensor]],
        activation: str | None = None,
    ) -> Any:
        """An array, from each projection's weight, addend and result."""
        code = ACTIVATIONS[activation] if activation else lib.UNGATED
        fields = [
            (self._weights.matrix(weight)[0], addend, _stride(addend), y, code)
            for weight, addend, y in entries
        ]
        self._structs.append(ffi.new("Projection[]", self._field(fields)))
        return self._structs[-1]

    def _recurrent(self, op: RecurrentOp, y: Tensor, workspace: Any) -> Any:
        state, table = op.state, op.slot_table
        data = ffi.cast("float *", self._bindings.caches[state].value[0].pointer)
        addresses = (y.rows, op.positions, op.sequences, table, table.rows, op.token_slots)
        at = (data, state.slots, state.size, *addresses, ffi.cast("int32_t *", workspace))
        if isinstance(op, ops.CausalConv):
            shape = (y.width, op.weight.shape[0] // y.width, op.silu)
            return self._call("causal_conv", "CausalConv", at, op.x, op.weight, y, *shape, op.bias)
        if isinstance(op, ops.SelectiveScan):
            inputs = (op.xbc, op.dt, op.rate, op.bias, op.skip)
            heads = (op.groups, op.state_size, op.dt.width, y.width // op.dt.width)
            return self._call("selective_scan", "SelectiveScan", at, *inputs, y, *heads)
        operands = (op.qkv, op.alpha, op.beta, op.rate, op.bias, y)
        sizes = (op.key_heads, op.key_size, op.alpha.width, y.width // op.alpha.width)
        return self._call("gated_delta", "GatedDelta", at, *operands, *sizes, op.eps, op.grouped)

    def _rope_kv_write(self, op: ops.RopeKVWrite, q: Tensor, workspace: Any) -> Iterator[Any]:
        """The workspace holds the keys, and then the values if they change."""
        size, k, v = op.cache.key_size, ffi.cast("float *", workspace), op.v
        targets = [(op.q, op.q_norm, q, q.width // size), (op.k, op.k_norm, k, op.cache.heads)]
        yield self._rope(op, size, targets, op.eps or 0)
        if op.key_hadamard:
            yield self._hadamard(op.q, q, q, op.key_hadamard)
            yield self._hadamard(op.k, k, k, op.key_hadamard)
        if op.value_hadamard:
            v = k + self._part.capacity[q.rows] * op.k.width
            yield self._hadamard(op.v, op.v, v, op.value_hadamard)
        for cache, table in ((op.cache, op.page_table), (op.recent, op.recent_table)):
            if table:
                yield self._call("kv_write", "KVWrite", cache, _addresses(op, table), k, v)

    def _rope(self, op: ops.Rope | ops.RopeKVWrite, size: int, targets: Any, eps: float) -> Any:
        inputs = (op.positions.rows, op.positions, op.frequencies, targets)
        turn = (*op.frequencies.shape, op.interleaved, op.magnitude)
        return self._call("rope", "Rope", *inputs, size, *turn, eps)

    def _axial_rope(self, op: ops.AxialRope, y: Tensor) -> Any:
        operands = (op.positions, op.x, op.frequencies, op.axes, y)
        heads = (y.width // op.head_size, op.head_size)
        turn = (*op.frequencies.shape, op.gap, op.positions.width)
        return self._call("axial_rope", "AxialRope", y.rows, *operands, *heads, *turn)

    def _span_attention(self, op: ops.SpanAttention, y: Tensor, workspace: Any) -> Any:
        operands = (op.spans, op.q, op.k, op.v, y)
        heads = (op.k.width // op.head_size, op.q.width // op.k.width, op.head_size)
        fields = (y.rows, *operands, *heads, op.scale, workspace)
        return self._call("span_attention", "SpanAttention", *fields)

    def _hadamard(self, like: Tensor, x: Any, y: Any, size: int) -> Any:
        return self._call("hadamard", "Hadamard", like.rows, x, y, like.width, size)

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
                return cache_struct(value, self._bindings.caches[value].value[0].pointer)[0]
            case Extent():
                return self.live[value]
            case list() | tuple():
                return [self._field(item) for item in value]
        return ffi.NULL if value is None else value


def _stacks_by_ids(part: Part, mapped: Collection[Weight]) -> dict[Tensor, list[Weight]]:
    stacks: dict[Tensor, list[Weight]] = {}
    for op in (node.op for node in part.nodes if isinstance(node.op, ExpertOp)):
        stacks.setdefault(op.ids, []).extend(stack for stack in _matrices(op) if stack in mapped)
    return stacks


def _stride(addend: Tensor | Weight | None) -> int:
    return addend.width if isinstance(addend, Tensor) else 0


def _group(op: ops.Attention) -> int:
    return op.q.width // (op.cache.heads * op.cache.key_size)


def _block_sizes(op: LinearOp | ExpertOp) -> int:
    return sum({matrix.dtype.block_size for matrix in _matrices(op)})


def _matrices(op: LinearOp | ExpertOp) -> list[Weight]:
    return [weight for weight in op.operands(Weight) if len(weight.shape) > 1]


def _addresses(op: ops.KVWrite | ops.RopeKVWrite | ops.Attention, table: Tensor) -> tuple[Any, ...]:
    return op.positions.rows, op.positions, op.sequences, table, table.rows, table.width
