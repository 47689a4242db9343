"""A mixture of experts. Each token's k choices lie side by side in its row, as heads do."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from ggplug.graph._dtypes import DType
from ggplug.graph._graph import Primitive, Work
from ggplug.graph._operands import Array, Counts, Tensor, Weight
from ggplug.graph.ops._reductions import TopK
from ggplug.graph.ops._rules import floats, has_rank, is_floats, is_table, is_vector


@dataclass(frozen=True)
class Route(Primitive):
    """shares, ids = the softmax of the k largest of each row, and their ids, in `top_k`'s order

    With `scales`, each share is then multiplied by scales[id]. In a row that holds NaN, the ids
    are in range, and otherwise unspecified.
    """

    x: Tensor
    k: int
    scales: Weight | None = None

    def results(self) -> tuple[Tensor, ...]:
        self.require(is_floats(self.x) and 0 < self.k <= self.x.width, "k must fit in a row of x")
        self.require(not self.scales or is_vector(self.scales, self.x.width), "needs a scale each")
        shares = floats(self.x.rows, self.k)
        return shares, replace(shares, dtype=DType.I32)

    @staticmethod
    def reference(x: Array, k: int, scales: Array | None = None) -> tuple[Array, Array]:
        largest, ids = TopK.reference(x, k)
        shares = np.exp(largest - largest[:, :1])
        shares /= shares.sum(axis=1, keepdims=True)
        return shares if scales is None else shares * scales[ids], ids


@dataclass(frozen=True)
class ExpertMatmul(Primitive):
    """y[t, i] = x[t, i] · weight[ids[t, i]]ᵀ + bias[ids[t, i]], for each of a token's k choices

    The weight is (experts, outputs, inputs). A row of x has one input for each choice, or one for
    them all. The bias is a vector of experts × outputs values. A row of `ids` repeats no expert.
    """

    x: Tensor
    weight: Weight
    ids: Tensor
    bias: Weight | None = None

    def results(self) -> tuple[Tensor, ...]:
        x, k = self.x, self.ids.width
        self.require(has_rank(self.weight, 3), "the weight must be a stack of matrices")
        experts, outputs, inputs = self.weight.shape
        self.require(is_table(self.ids, x.rows) and k <= experts, "needs a row of ids per row")
        self.require(is_floats(x) and x.width in (inputs, k * inputs), "x must fit the weight")
        self.require(not self.bias or is_vector(self.bias, experts * outputs), "the bias must fit")
        return (floats(x.rows, k * outputs),)

    def work(self, inputs: Mapping[Tensor, Array], live: Counts) -> Work:
        rows, (experts, *matrix) = live[self.x.rows], self.weight.shape
        # Where the device routes, the count is that of tokens which choose evenly.
        expected = experts * (1 - (1 - self.ids.width / experts) ** rows)
        read = len(np.unique(inputs[self.ids])) if self.ids in inputs else expected
        each = super().work(inputs, live).nbytes // experts
        return Work(round(each * read), 2 * rows * self.ids.width * prod(matrix))

    @staticmethod
    def reference(x: Array, weight: Array, ids: Array, bias: Array | None = None) -> Array:
        (tokens, k), (experts, outputs, inputs) = ids.shape, weight.shape
        x = np.broadcast_to(x.reshape(tokens, x.shape[1] // inputs, inputs), (tokens, k, inputs))
        y = np.empty((tokens, k, outputs), x.dtype)
        for expert in np.unique(ids):
            y[ids == expert] = x[ids == expert] @ weight[expert].T
        if bias is not None:
            y += bias.reshape(experts, outputs)[ids]
        return y.reshape(tokens, k * outputs)


@dataclass(frozen=True)
class WeightedSum(Primitive):
    """y[t] = Σ shares[t, i] × x[t, i], over a token's k choices"""

    x: Tensor
    shares: Tensor

    def results(self) -> tuple[Tensor, ...]:
        x, shares = self.x, self.shares
        fits = is_floats(x) and is_floats(shares, x.rows) and x.width % shares.width == 0
        self.require(fits, "a row of x must have an equal run for each share")
        return (floats(x.rows, x.width // shares.width),)

    @staticmethod
    def reference(x: Array, shares: Array) -> Array:
        runs = x.reshape(*shares.shape, x.shape[1] // shares.shape[1])
        y: Array = (shares[..., None] * runs).sum(axis=1)
        return y
