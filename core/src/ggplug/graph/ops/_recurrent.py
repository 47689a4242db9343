"""Ops that carry a sequence's past in a slot of fixed size.

In an op with recurrent state, token t belongs to sequence `sequences[t]`. A sequence's tokens are
adjacent, at consecutive positions. It starts from slot `slot_table[s, 0]`, or from zeros if its
first token here is at position 0, and leaves its state in slot `slot_table[s, 1]`. The two may be
one slot. Where they differ, the first is left as a snapshot. A slot that one sequence writes, no
other uses.

With `token_slots`, the state after token t is also left in slot `token_slots[t]`, unless that is
−1, so that a sequence can go back to any token of a draft. Nothing else in the step uses that slot.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ggplug.graph._dtypes import DType
from ggplug.graph._graph import Primitive, Work
from ggplug.graph._operands import Array, Counts, Extent, RecurrentState, Tensor, Weight
from ggplug.graph.ops._elementwise import sigmoid
from ggplug.graph.ops._rules import floats, has_rank, is_floats, is_indices, is_table, is_vector


@dataclass(frozen=True)
class CausalConv(Primitive):
    """y[t, c] = silu(Σ weight[c, j] × x[t − (taps − 1) + j, c]), over j from 0 to taps − 1

    The weight is a vector of channels × taps values. A slot holds the last taps − 1 rows of x.
    A `bias` has a value for each channel, and is added to the sum. Without `silu`, y is the sum
    itself.
    """

    state: RecurrentState
    x: Tensor
    weight: Weight
    positions: Tensor
    sequences: Tensor
    slot_table: Tensor
    token_slots: Tensor | None = None
    silu: bool = True
    bias: Weight | None = None

    def results(self) -> tuple[Tensor, ...]:
        x = self.x
        self.require(is_floats(x) and has_rank(self.weight, 1), "needs a matrix and a vector")
        taps, extra = divmod(self.weight.shape[0], x.width)
        self.require(taps > 1 and not extra, "each channel needs as many taps, and two or more")
        self.require(self.state.size == (taps - 1) * x.width, "a slot must hold taps − 1 rows")
        self.require(not self.bias or is_vector(self.bias, x.width), "needs a bias per channel")
        _require_slots(self, x.rows)
        return (x,)

    def work(self, inputs: Mapping[Tensor, Array], live: Counts) -> Work:
        nbytes = super().work(inputs, live).nbytes + _slot_bytes(self, inputs)
        return Work(nbytes, 2 * live[self.sequences.rows] * self.weight.shape[0])

    @staticmethod
    def reference(
        state: Array,
        x: Array,
        weight: Array,
        positions: Array,
        sequences: Array,
        slot_table: Array,
        token_slots: Array | None = None,
        silu: bool = True,
        bias: Array | None = None,
    ) -> Array:
        taps = weight.reshape(x.shape[1], -1).T
        y = np.empty_like(x)
        for tokens, past, target in _runs(state, positions, sequences, slot_table):
            rows = np.concatenate([past.reshape(-1, x.shape[1]), x[tokens]], dtype=x.dtype)
            y[tokens] = sum(tap * rows[j : j + len(tokens)] for j, tap in enumerate(taps))
            state[target] = rows[len(tokens) :].ravel()
            for done, t in enumerate(tokens, 1):
                _keep(state, token_slots, t, rows[done : done + len(taps) - 1])
        y = y if bias is None else y + bias
        return y * sigmoid(y) if silu else y


@dataclass(frozen=True)
class GatedDelta(Primitive):
    """For each value head, with its matrix S of key size × value size, and token by token:
    S ← S × exp(rate × softplus(alpha + bias)); S ← S + k ⊗ (v − k · S) × σ(beta);
    y = q · S / sqrt(key size)

    A row of `qkv` has the queries, then the keys, each of `key_heads` heads, then the values. Each
    query and key is first divided by sqrt(Σ x² + eps). `alpha`, `beta`, `rate` and `bias` have one
    value for each value head, and value head h reads key head h % `key_heads`. If `grouped`,
    the value heads that share a key head are neighbours instead.
    """

    state: RecurrentState
    qkv: Tensor
    alpha: Tensor
    beta: Tensor
    rate: Weight
    bias: Weight
    key_heads: int
    key_size: int
    eps: float
    positions: Tensor
    sequences: Tensor
    slot_table: Tensor
    token_slots: Tensor | None = None
    grouped: bool = False

    def results(self) -> tuple[Tensor, ...]:
        rows, heads = self.qkv.rows, self.alpha.width
        gates = is_floats(self.alpha, rows) and is_floats(self.beta, rows, heads)
        constants = is_vector(self.rate, heads) and is_vector(self.bias, heads)
        self.require(gates and constants, "needs an alpha, a beta, a rate and a bias per head")
        has_keys = min(self.key_heads, self.key_size) > 0 and heads % self.key_heads == 0
        self.require(has_keys, "each key head needs as many value heads")
        values = self.qkv.width - 2 * self.key_heads * self.key_size
        self.require(is_floats(self.qkv) and values > 0 == values % heads, "needs whole heads")
        self.require(self.state.size == self.key_size * values, "a slot must hold each matrix")
        _require_slots(self, rows)
        return (floats(rows, values),)

    def work(self, inputs: Mapping[Tensor, Array], live: Counts) -> Work:
        nbytes = super().work(inputs, live).nbytes + _slot_bytes(self, inputs)
        # The state is multiplied by the key, by the update and by the query.
        return Work(nbytes, 2 * live[self.sequences.rows] * 3 * self.state.size)

    @staticmethod
    def reference(
        state: Array,
        qkv: Array,
        alpha: Array,
        beta: Array,
        rate: Array,
        bias: Array,
        key_heads: int,
        key_size: int,
        eps: float,
        positions: Array,
        sequences: Array,
        slot_table: Array,
        token_slots: Array | None = None,
        grouped: bool = False,
    ) -> Array:
        (count, heads), split = alpha.shape, 2 * key_heads * key_size
        qk = qkv[:, :split].reshape(count, 2, key_heads, key_size)
        qk = qk / np.sqrt((qk * qk).sum(axis=3, keepdims=True) + eps)
        read = np.arange(heads) // (heads // key_heads) if grouped else np.arange(heads) % key_heads
        q, k = qk[:, :, read].swapaxes(0, 1)[..., None]
        v = qkv[:, split:].reshape(count, heads, (qkv.shape[1] - split) // heads)
        decay, strength = np.exp(rate * np.logaddexp(0, alpha + bias)), sigmoid(beta)
        y = np.empty_like(v)
        for tokens, past, target in _runs(state, positions, sequences, slot_table):
            s = past.reshape(heads, key_size, -1).astype(qkv.dtype)
            for t in tokens:
                s *= decay[t, :, None, None]
                s += k[t] * ((v[t] - (k[t] * s).sum(axis=1)) * strength[t, :, None])[:, None]
                y[t] = (q[t] * s).sum(axis=1) * key_size**-0.5
                _keep(state, token_slots, t, s)
            state[target] = s.ravel()
        return y.reshape(count, qkv.shape[1] - split)


@dataclass(frozen=True)
class SelectiveScan(Primitive):
    """For each head, with its matrix S of state size × head size, and token by token:
    Δ = softplus(dt + bias); S ← S × exp(rate × Δ) + B ⊗ x × Δ; y = C · S + skip × x

    This is Mamba-2's recurrence. A row of `xbc` has x for each head, then B, then C. Those two have
    `state_size` values for each of `groups` runs of neighbouring heads. `dt`, `rate`, `bias` and
    `skip` have one value for each head.
    """

    state: RecurrentState
    xbc: Tensor
    dt: Tensor
    rate: Weight
    bias: Weight
    skip: Weight
    groups: int
    state_size: int
    positions: Tensor
    sequences: Tensor
    slot_table: Tensor
    token_slots: Tensor | None = None

    def results(self) -> tuple[Tensor, ...]:
        rows, heads = self.xbc.rows, self.dt.width
        constants = all(is_vector(each, heads) for each in (self.rate, self.bias, self.skip))
        self.require(is_floats(self.dt, rows) and constants, "needs each head's dt and constants")
        has_groups = min(self.groups, self.state_size) > 0 and heads % self.groups == 0
        self.require(has_groups, "each group needs as many heads")
        values = self.xbc.width - 2 * self.groups * self.state_size
        self.require(is_floats(self.xbc) and values > 0 == values % heads, "needs whole heads")
        self.require(self.state.size == self.state_size * values, "a slot must hold each matrix")
        _require_slots(self, rows)
        return (floats(rows, values),)

    def work(self, inputs: Mapping[Tensor, Array], live: Counts) -> Work:
        nbytes = super().work(inputs, live).nbytes + _slot_bytes(self, inputs)
        # The state takes the update, and is multiplied by C.
        return Work(nbytes, 2 * live[self.sequences.rows] * 2 * self.state.size)

    @staticmethod
    def reference(
        state: Array,
        xbc: Array,
        dt: Array,
        rate: Array,
        bias: Array,
        skip: Array,
        groups: int,
        state_size: int,
        positions: Array,
        sequences: Array,
        slot_table: Array,
        token_slots: Array | None = None,
    ) -> Array:
        (count, heads), values = dt.shape, xbc.shape[1] - 2 * groups * state_size
        x = xbc[:, :values].reshape(count, heads, values // heads)
        bc = xbc[:, values:].reshape(count, 2, groups, state_size)
        b, c = bc.repeat(heads // groups, axis=2).swapaxes(0, 1)[..., None]
        step = np.logaddexp(0, dt + bias)
        decay, y = np.exp(rate * step), skip[:, None] * x
        for tokens, past, target in _runs(state, positions, sequences, slot_table):
            s = past.reshape(heads, state_size, -1).astype(xbc.dtype)
            for t in tokens:
                s *= decay[t, :, None, None]
                s += b[t] * (x[t] * step[t, :, None])[:, None]
                y[t] += (c[t] * s).sum(axis=1)
                _keep(state, token_slots, t, s)
            state[target] = s.ravel()
        result: Array = y.reshape(count, values)
        return result


RecurrentOp = CausalConv | GatedDelta | SelectiveScan


def _slot_bytes(op: RecurrentOp, inputs: Mapping[Tensor, Array]) -> int:
    """Each sequence's slot is read and written."""
    return 2 * len(np.unique(inputs[op.sequences])) * DType.F32.nbytes(op.state.size)


def _runs(
    state: Array, positions: Array, sequences: Array, slot_table: Array
) -> Iterator[tuple[Array, Array, int]]:
    """Each sequence's tokens, the state that it starts from, and the slot that it ends in."""
    for sequence in np.unique(sequences):
        tokens = np.flatnonzero(sequences == sequence)
        source, target = slot_table[sequence]
        yield tokens, state[source] if positions[tokens[0]] else np.zeros_like(state[0]), target


def _keep(state: Array, token_slots: Array | None, token: int, values: Array) -> None:
    if token_slots is not None and token_slots[token] >= 0:
        state[token_slots[token]] = values.ravel()


def _require_slots(op: RecurrentOp, rows: Extent) -> None:
    per_token = is_indices(op.positions, rows) and is_indices(op.sequences, rows)
    op.require(per_token, "needs a position and a sequence per row")
    op.require(op.state.slots > 0, "the state needs a slot")
    table = op.slot_table
    op.require(is_table(table) and table.width == 2, "the slot table must be I32 pairs")
    op.require(not op.token_slots or is_indices(op.token_slots, rows), "needs a token slot per row")
