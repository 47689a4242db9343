"""Ops that treat each row on its own."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod

import numpy as np

from ggplug.graph._graph import Primitive, Work
from ggplug.graph._operands import Array, Counts, Tensor, Weight
from ggplug.graph.ops._rules import floats, has_rank, is_floats, is_indices, is_vector


@dataclass(frozen=True)
class Lookup(Primitive):
    """y[t] = table[ids[t]]"""

    table: Weight
    ids: Tensor

    def results(self) -> tuple[Tensor, ...]:
        self.require(has_rank(self.table, 2), "the table must be a matrix")
        self.require(is_indices(self.ids), "ids must be an I32 vector")
        return (floats(self.ids.rows, self.table.shape[1]),)

    def work(self, inputs: Mapping[Tensor, Array], live: Counts) -> Work:
        return Work(live[self.operands(Tensor)[0].rows] * self.table.row_bytes, 0)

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

    def work(self, inputs: Mapping[Tensor, Array], live: Counts) -> Work:
        """It reads only the rows that it gives."""
        return Work(self.results()[0].nbytes(live) - self.x.nbytes(live), 0)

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

    def work(self, inputs: Mapping[Tensor, Array], live: Counts) -> Work:
        rows = live[self.x.rows]
        return Work(self.weight.nbytes * (rows > 0), 2 * rows * prod(self.weight.shape))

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
class LayerNorm(Primitive):
    """y = c / sqrt(mean(c²) + eps) × weight + bias, where c = x − mean(x), over each row"""

    x: Tensor
    weight: Weight
    bias: Weight
    eps: float

    def results(self) -> tuple[Tensor, ...]:
        fit = all(is_vector(own, self.x.width) for own in (self.weight, self.bias))
        self.require(is_floats(self.x) and fit, "the weight and the bias must match a row")
        return (self.x,)

    @staticmethod
    def reference(x: Array, weight: Array, bias: Array, eps: float) -> Array:
        y: Array = RmsNorm.reference(x - x.mean(axis=1, keepdims=True), weight, eps) + bias
        return y


@dataclass(frozen=True)
class Slice(Primitive):
    """y = values `start` to `start + size` of each run of `run` values in a row of x"""

    x: Tensor
    run: int
    start: int
    size: int

    def results(self) -> tuple[Tensor, ...]:
        x, run = self.x, self.run
        self.require(0 <= self.start < self.start + self.size <= run, "the slice must be in a run")
        self.require(is_floats(x) and x.width % run == 0, "the runs must tile a row")
        return (floats(x.rows, x.width // run * self.size),)

    def work(self, inputs: Mapping[Tensor, Array], live: Counts) -> Work:
        """It reads only the values that it gives."""
        return Work(self.results()[0].nbytes(live) - self.x.nbytes(live), 0)

    @staticmethod
    def reference(x: Array, run: int, start: int, size: int) -> Array:
        return x.reshape(-1, run)[:, start : start + size].reshape(len(x), x.shape[1] // run * size)


@dataclass(frozen=True)
class Hadamard(Primitive):
    """y[i] = Σ (−1)^popcount(i & j) × x[j] / sqrt(size), over each run of `size` values in a row

    It is its own inverse, and keeps dot products. Before a cache is quantized, it spreads a few
    huge channels over the whole run.
    """

    x: Tensor
    size: int

    def results(self) -> tuple[Tensor, ...]:
        size = self.size
        self.require(size in (2**n for n in range(1, 8)), "size must be a power of two, 2 to 128")
        self.require(is_floats(self.x) and self.x.width % size == 0, "the runs must tile a row")
        return (self.x,)

    @staticmethod
    def reference(x: Array, size: int) -> Array:
        signs = np.ones((1, 1), x.dtype)
        while len(signs) < size:
            signs = np.block([[signs, signs], [signs, -signs]])
        y: Array = x.reshape(-1, size) @ signs * size**-0.5
        return y.reshape(x.shape)
