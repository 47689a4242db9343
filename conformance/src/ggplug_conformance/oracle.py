"""The right answer, and how far from it a device of a declared precision may land.

The answer is the primitives' references in float64. For the tolerance they run again, with every
value nudged by about twice what the precision's rounding would do to it. The spread of those
answers is each output's σ. So no op needs an error formula, and errors travel through fused ops,
caches and whole models as they do on a device.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from math import prod

import numpy as np

from ggplug.backend import Precision
from ggplug.graph import (
    Array,
    DType,
    KVArrays,
    KVCache,
    Node,
    Operand,
    Primitive,
    RecurrentState,
    State,
    Tensor,
    Weight,
    rounded,
)
from ggplug.graph.ops import ExpertMatmul, KVWrite, SpanAttention
from ggplug_conformance.scenario import Arrays, Run, Wrong, require
from ggplug_conformance.ties import PLAIN_TYPES, doubt

SIGMAS = 6
# A few nudged answers decide nearly every case. A result outside the tolerance gets more rounds of
# them, for as long as a poor estimate of σ could explain it.
NUDGES_PER_ROUND = 3
MAX_ROUNDS = 16
BEYOND_DOUBT = 100

# A nudge as a share of the value. F32's also covers long sums and approximated functions.
RELATIVE_NUDGE = {
    Precision.F32: 2.0**-18,
    Precision.TF32: 2.0**-11,
    Precision.F16: 2.0**-11,
    Precision.BF16: 2.0**-8,
    Precision.INT8: 2.0**-11,
}
SMALLEST_NORMAL_F16 = 2.0**-14
# Rounding has an RMS error of 0.29 steps. Subtracting a weight type's offset in float doubles that.
INT8_NUDGE_STEPS = 0.6
INT8_BLOCK = 256
CACHE_PRECISION = {DType.F32: Precision.F32, DType.F16: Precision.F16}
# An encoder's input may be off by as much as an output may, and a little more.
TIE_NUDGES = 8

# Up to this many values in all, the weights stay unpacked from one run to the next.
MAX_UNPACKED_VALUES = 2**23

PrecisionOf = Callable[[Node], Precision]


def judge(
    runs: Sequence[Run],
    observed: Sequence[Arrays],
    precision_of: PrecisionOf,
    rng: np.random.Generator,
) -> float:
    """The largest error as a share of its tolerance. Raises `Wrong` if that is above one."""
    exact, *nudged = _evaluate(runs, precision_of, [None, *[rng] * NUDGES_PER_ROUND])
    for rounds in count(1):
        errors = _errors(runs, observed, exact, nudged, precision_of)
        share, where = max(errors, default=(0.0, ""))
        if share <= 1:
            break
        if rounds == MAX_ROUNDS or share > BEYOND_DOUBT ** (1 / rounds):
            raise Wrong(where)
        nudged += _evaluate(runs, precision_of, [rng] * NUDGES_PER_ROUND)
    return share


def _errors(
    runs: Sequence[Run],
    observed: Sequence[Arrays],
    exact: Sequence[Arrays],
    nudged: Sequence[Sequence[Arrays]],
    precision_of: PrecisionOf,
) -> Iterator[tuple[float, str]]:
    for index, run in enumerate(runs):
        makers = {tensor: node for node in run.graph.nodes for tensor in node.outputs}
        for tensor in run.graph.outputs:
            place = f"{tensor.name} in run {index + 1} of {len(runs)}"
            got, expected = _checked(observed[index], tensor, run, place), exact[index][tensor]
            if got.size:
                samples = [world[index][tensor] for world in nudged]
                allowed = _tolerance(expected, samples, precision_of(makers[tensor]))
                share, description = _largest_error(got, expected, allowed)
                yield share, f"{place}: {description}"


def _checked(outputs: Arrays, tensor: Tensor, run: Run, place: str) -> Array:
    require(tensor in outputs, f"{place} is missing from the ticket's result")
    got, due = outputs[tensor], (tensor.shape(run.live), tensor.numpy_dtype)
    require(isinstance(got, np.ndarray), f"{place} is a {type(got).__name__}, not a NumPy array")
    require((got.shape, got.dtype) == due, f"{place} is {got.shape, got.dtype}, not {due}")
    return got


def _tolerance(expected: Array, samples: Sequence[Array], precision: Precision) -> Array:
    if expected.dtype.kind == "i":
        return np.zeros(expected.shape)
    with np.errstate(invalid="ignore"):
        variance = np.mean([(sample - expected) ** 2 for sample in samples], axis=0)
        variance = np.nan_to_num(variance + _nudge_size(expected, precision) ** 2, posinf=0)
    # A value that is small by cancellation carries the rounding of its row's typical value.
    return SIGMAS * np.sqrt(np.maximum(variance, variance.mean(axis=1, keepdims=True)))  # type: ignore[no-any-return]


def _largest_error(got: Array, expected: Array, allowed: Array) -> tuple[float, str]:
    got, expected, allowed = (own.reshape(len(got), -1) for own in (got, expected, allowed))
    finite = np.isfinite(expected)
    with np.errstate(all="ignore"):
        shares = np.abs(got - expected.astype(np.float64)) / np.maximum(allowed, 1e-30)
    shares[~finite] = 0
    shares[finite != np.isfinite(got)] = np.inf
    row, column = at = np.unravel_index(shares.argmax(), shares.shape)
    rows, columns = np.nonzero(shares > 1)
    spread = (
        f"; {len(rows):,} of {got.size:,} values are off, in rows {rows.min()} to {rows.max()} "
        f"and columns {columns.min()} to {columns.max()} of {got.shape}"
        if len(rows)
        else ""
    )
    return float(shares[at]), (
        f"row {row}, column {column} is {got[at]:.7g}, not {expected[at]:.7g} "
        f"± {allowed[at]:.2g}{spread}"
    )


def _nudge_size(x: Array, precision: Precision) -> Array:
    size = np.abs(x)
    if precision in (Precision.F16, Precision.INT8):
        size = np.where(x == 0, 0, np.maximum(size, SMALLEST_NORMAL_F16))
    return size * RELATIVE_NUDGE[precision]


def _block_peaks(x: Array, block: int) -> Array:
    """For each value, the largest size in its block along the last axis."""
    width = x.shape[-1]
    largest = np.maximum.reduceat(np.abs(x), np.arange(0, width, block), axis=-1)
    return np.repeat(largest, block, axis=-1)[..., :width]


def _input_nudge_size(op: Primitive, x: Array, precision: Precision) -> Array:
    attends = op.operands(KVCache) or isinstance(op, SpanAttention)
    multiplies = attends or any(len(weight.shape) > 1 for weight in op.operands(Weight))
    if precision is not Precision.INT8 or not multiplies:
        return _nudge_size(x, precision)
    rows = x.reshape(-1, op.weight.shape[2]) if isinstance(op, ExpertMatmul) else x
    step = _block_peaks(rows, INT8_BLOCK).reshape(x.shape) / 127
    # A value that rounds to zero has an error no larger than the value.
    return np.minimum(INT8_NUDGE_STEPS * step, 2 * np.abs(x))  # type: ignore[no-any-return]


@dataclass(frozen=True)
class _World:
    """One evaluation: exact, or nudged by `rng`."""

    rng: np.random.Generator | None
    tensors: dict[Tensor, Array]
    states: dict[State, KVArrays | Array]

    def apply(self, node: Node, weights: dict[Weight, Array], precision: Precision) -> None:
        op = node.op
        assert isinstance(op, Primitive)

        def value(operand: Operand) -> Array | KVArrays:
            if isinstance(operand, Weight):
                return weights[operand]
            if not isinstance(operand, Tensor):
                return self._state(operand)
            if operand.dtype is DType.I32:
                return self.tensors[operand]
            x = np.asarray(self.tensors[operand], np.float64)
            return self._nudged(x, lambda: _input_nudge_size(op, x, precision))

        result = type(op).reference(**op.arguments(value))
        results = result if isinstance(result, tuple) else (result,) * len(node.outputs)
        self.tensors.update(zip(node.outputs, results, strict=True))

    def write(self, op: KVWrite, writer: Precision, reader: Precision) -> None:
        cache, arrays = op.cache, self._state(op.cache)
        assert isinstance(arrays, KVArrays)

        def stored(tensor: Tensor, dtype: DType) -> Array:
            x = np.asarray(self.tensors[tensor], np.float64)
            heads = x.reshape(len(x), cache.heads, tensor.width // cache.heads)
            return self._stored(heads, dtype, writer, reader)

        addresses = (self.tensors[tensor] for tensor in (op.positions, op.sequences, op.page_table))
        k, v = stored(op.k, cache.key_type), stored(op.v, cache.value_type)
        KVWrite.reference(arrays, k, v, *addresses)

    def _stored(self, x: Array, dtype: DType, writer: Precision, reader: Precision) -> Array:
        """(positions, heads, size) as read back, after the writer's and the reader's rounding."""
        if dtype in PLAIN_TYPES:
            coarsest = _coarsest((CACHE_PRECISION[dtype], writer, reader))
            return self._nudged(x, lambda: _nudge_size(x, coarsest))
        kept = rounded(dtype, x)
        if self.rng is None:
            return kept
        # A K-quant's value is a difference, whose terms are as large as its run's largest.
        run = DType.Q8_0.block_size  # A K-quant has a scale for each run of that length.
        terms = _block_peaks(kept, run) if dtype.block_size > run else kept
        if reader is Precision.F32:  # At F32, the rounding is in the sums, not the values.
            read = self._nudged(kept, lambda: _nudge_size(terms, reader))
        else:
            # Few values are distinct, and equal ones round alike. So a hash of each gives its sign.
            hashes = kept.view(np.uint32) * self.rng.integers(2**64, dtype=np.uint64)
            read = kept + _nudge_size(terms, reader) * np.where(hashes >= 2**63, 1.0, -1.0)
        return self._nudged(read, lambda: doubt(dtype, x, TIE_NUDGES * RELATIVE_NUDGE[writer]) / 2)

    def _nudged(self, x: Array, size: Callable[[], Array]) -> Array:
        if self.rng is None:
            return x
        signs = self.rng.integers(2, size=x.shape, dtype=bool) * 2.0 - 1
        nudged: Array = x + np.where(np.isfinite(x), size(), 0) * signs
        return nudged

    def _state(self, state: State) -> KVArrays | Array:
        if state in self.states:
            return self.states[state]
        if isinstance(state, RecurrentState):
            return self.states.setdefault(state, np.full((state.slots, state.size), np.nan))
        slots = (state.pages, state.page_size, state.heads)
        keys, values = (
            np.full((*slots, size), np.nan) for size in (state.key_size, state.value_size)
        )
        return self.states.setdefault(state, KVArrays(keys, values))


def _coarsest(precisions: Iterable[Precision]) -> Precision:
    return max(precisions, key=RELATIVE_NUDGE.__getitem__)


def _evaluate(
    runs: Sequence[Run], precision_of: PrecisionOf, rngs: Sequence[np.random.Generator | None]
) -> list[list[Arrays]]:
    """Each evaluation's outputs for each run. They run in lockstep, to unpack a weight once."""
    worlds = [_World(rng, {}, {}) for rng in rngs]
    outputs: list[list[Arrays]] = [[] for _ in worlds]
    nodes = dict.fromkeys(node for run in runs for node in run.graph.nodes)
    values = sum(prod(weight.shape) for node in nodes for weight in node.op.operands(Weight))
    remembered = lru_cache(maxsize=None if values <= MAX_UNPACKED_VALUES else 2)
    unpacked = remembered(lambda weight: weight.floats().astype(np.float64))
    precisions = {node: precision_of(node) for node in nodes}
    readers = {
        state: _coarsest(precisions[node] for node in nodes if state in node.op.states)
        for node in nodes
        for state in node.op.states
    }
    pieces = {node: tuple(node.primitives()) for node in nodes}
    for run in runs:
        for world in worlds:
            world.tensors.update(run.inputs)
        for node in run.graph.nodes:
            for piece in pieces[node]:
                op, precision = piece.op, precisions[node]
                weights = {weight: unpacked(weight) for weight in op.operands(Weight)}
                with np.errstate(all="ignore"):
                    for world in worlds:
                        if isinstance(op, KVWrite):
                            world.write(op, precision, readers[op.cache])
                        else:
                            world.apply(piece, weights, precision)
        for world, found in zip(worlds, outputs, strict=True):
            found.append({tensor: world.tensors[tensor] for tensor in run.graph.outputs})
    return outputs
