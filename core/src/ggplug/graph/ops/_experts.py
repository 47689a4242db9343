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

    In full, a score is the softmax of the whole row, or with `sigmoid` that of one value. Experts
    are ranked by x, or with `bias` by score + bias. A share is a chosen expert's score, without the
    bias. If `normalized`, it is divided by the sum of the k scores, plus 10⁻²⁰.

    With `groups`, a row is cut into that many runs, and only the best `used_groups` are chosen
    from. A run counts by its largest score + bias, or with `sigmoid` by the sum of its two largest.
    """

    x: Tensor
    k: int
    scales: Weight | None = None
    sigmoid: bool = False
    bias: Weight | None = None
    normalized: bool = True
    groups: int = 1
    used_groups: int = 1

    def results(self) -> tuple[Tensor, ...]:
        width, groups = self.x.width, self.groups
        self.require(is_floats(self.x) and 0 < self.k <= width, "k must fit in a row of x")
        self.require(not self.scales or is_vector(self.scales, width), "needs a scale each")
        self.require(not self.bias or is_vector(self.bias, width), "needs a bias each")
        self.require(0 < self.used_groups <= groups, "the used groups must be among the groups")
        is_even = groups == 1 or (width % groups == 0 and width > groups)
        self.require(is_even, "the groups must be equal, and of two experts or more")
        self.require(self.k <= width // groups * self.used_groups, "k must fit in the used groups")
        shares = floats(self.x.rows, self.k)
        return shares, replace(shares, dtype=DType.I32)

    @staticmethod
    def reference(
        x: Array,
        k: int,
        scales: Array | None = None,
        sigmoid: bool = False,
        bias: Array | None = None,
        normalized: bool = True,
        groups: int = 1,
        used_groups: int = 1,
    ) -> tuple[Array, Array]:
        scores = np.exp(-np.logaddexp(0, -x) if sigmoid else x - x.max(axis=1, keepdims=True))
        if not sigmoid:
            scores /= scores.sum(axis=1, keepdims=True)
        ranked = x if bias is None else scores + bias
        if groups > 1:
            size = x.shape[1] // groups
            counted = scores if sigmoid and bias is None else ranked
            runs = np.sort(counted.reshape(len(x), groups, size))
            _, best = TopK.reference(runs[..., -2 if sigmoid else -1 :].sum(axis=2), used_groups)
            is_used = (np.arange(x.shape[1]) // size == best[..., None]).any(axis=1)
            ranked = np.where(is_used, ranked, -np.inf)
        _, ids = TopK.reference(ranked, k)
        shares = np.take_along_axis(scores, ids, axis=1)
        if normalized:
            shares /= shares.sum(axis=1, keepdims=True) + 1e-20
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
