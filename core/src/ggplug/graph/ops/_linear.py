"""Ops that treat each row on its own."""

from dataclasses import dataclass

import numpy as np

from ggplug.graph._graph import Primitive
from ggplug.graph._operands import Array, Tensor, Weight
from ggplug.graph.ops._rules import floats, has_rank, is_floats, is_indices


@dataclass(frozen=True)
class Lookup(Primitive):
    """y[t] = table[ids[t]]"""

    table: Weight
    ids: Tensor

    def results(self) -> tuple[Tensor, ...]:
        self.require(has_rank(self.table, 2), "the table must be a matrix")
        self.require(is_indices(self.ids), "ids must be an I32 vector")
        return (floats(self.ids.rows, self.table.shape[1]),)

    @staticmethod
    def reference(table: Array, ids: Array) -> Array:
        return table[ids]


@dataclass(frozen=True)
class Gather(Primitive):
    """y[i] = x[rows[i]]"""

    x: Tensor
    rows: Tensor

    def results(self) -> tuple[Tensor, ...]:
        self.require(is_floats(self.x), "x must be an F32 matrix")
        self.require(is_indices(self.rows), "rows must be an I32 vector")
        return (floats(self.rows.rows, self.x.width),)

    @staticmethod
    def reference(x: Array, rows: Array) -> Array:
        return x[rows]


@dataclass(frozen=True)
class Matmul(Primitive):
    """y = x · weightᵀ"""

    x: Tensor
    weight: Weight

    def results(self) -> tuple[Tensor, ...]:
        self.require(has_rank(self.weight, 2), "the weight must be a matrix")
        outputs, inputs = self.weight.shape
        self.require(is_floats(self.x, width=inputs), "x must be as wide as the weight")
        return (floats(self.x.rows, outputs),)

    @staticmethod
    def reference(x: Array, weight: Array) -> Array:
        y: Array = x @ weight.T
        return y


@dataclass(frozen=True)
class RmsNorm(Primitive):
    """y = x / sqrt(mean(x²) + eps) × weight, over each run of len(weight) values in a row"""

    x: Tensor
    weight: Weight
    eps: float

    def results(self) -> tuple[Tensor, ...]:
        self.require(is_floats(self.x) and has_rank(self.weight, 1), "needs a matrix and a vector")
        self.require(self.x.width % self.weight.shape[0] == 0, "the weight must tile a row")
        return (self.x,)

    @staticmethod
    def reference(x: Array, weight: Array, eps: float) -> Array:
        runs = x.reshape(-1, len(weight))
        y: Array = runs / np.sqrt(np.mean(runs * runs, axis=1, keepdims=True) + eps) * weight
        return y.reshape(x.shape)


@dataclass(frozen=True)
class Add(Primitive):
    """y = x + addend, where the addend is a tensor like x, or a vector that is added to each row"""

    x: Tensor
    addend: Tensor | Weight

    def results(self) -> tuple[Tensor, ...]:
        x, addend = self.x, self.addend
        if isinstance(addend, Weight):
            fits = has_rank(addend, 1) and addend.shape == x.row_shape
        else:
            fits = is_floats(addend, x.rows, x.width)
        self.require(is_floats(x) and fits, "the addend must match x or one row of it")
        return (x,)

    @staticmethod
    def reference(x: Array, addend: Array) -> Array:
        y: Array = x + addend
        return y


@dataclass(frozen=True)
class Glu(Primitive):
    """y = gate / (1 + exp(−gate)) × up"""

    gate: Tensor
    up: Tensor

    def results(self) -> tuple[Tensor, ...]:
        gate, up = self.gate, self.up
        self.require(is_floats(gate) and is_floats(up, gate.rows, gate.width), "shapes must match")
        return (gate,)

    @staticmethod
    def reference(gate: Array, up: Array) -> Array:
        y: Array = gate * np.exp(-np.logaddexp(0, -gate)) * up
        return y
