"""Reductions that let a token be chosen without moving whole rows of logits off a device."""

from dataclasses import dataclass, replace

import numpy as np

from ggplug.graph._dtypes import DType
from ggplug.graph._graph import Primitive
from ggplug.graph._operands import Array, Tensor
from ggplug.graph.ops._rules import floats, is_floats


@dataclass(frozen=True)
class TopK(Primitive):
    """values, ids = the k largest of each row, largest first, and the lower id first among equals

    In a row that holds NaN, the ids are in range and otherwise unspecified.
    """

    x: Tensor
    k: int

    def results(self) -> tuple[Tensor, ...]:
        self.require(is_floats(self.x) and 0 < self.k <= self.x.width, "k must fit in a row of x")
        values = floats(self.x.rows, self.k)
        return values, replace(values, dtype=DType.I32)

    @staticmethod
    def reference(x: Array, k: int) -> tuple[Array, Array]:
        ids = np.argsort(-x, axis=1, kind="stable")[:, :k]
        return np.take_along_axis(x, ids, axis=1), ids.astype(np.int32)


@dataclass(frozen=True)
class LogSumExp(Primitive):
    """y = log(Σ exp(x)) over each row

    The result is not finite where the row holds NaN or +∞, which is how the engine finds them.
    """

    x: Tensor

    def results(self) -> tuple[Tensor, ...]:
        self.require(is_floats(self.x), "x must be an F32 matrix")
        return (floats(self.x.rows, 1),)

    @staticmethod
    def reference(x: Array) -> Array:
        largest = x.max(axis=1, keepdims=True)
        y: Array = largest + np.log(np.exp(x - largest).sum(axis=1, keepdims=True))
        return y
