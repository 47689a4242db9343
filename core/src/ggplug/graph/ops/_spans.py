"""Ops over runs of a step's own rows, for encoders, which have no cache.

Row i of `spans` is (start, stop): the rows from start up to, but not including, stop. A span is
never empty, and lies within the live rows. Spans may overlap.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ggplug.graph._graph import Primitive, Work
from ggplug.graph._operands import Array, Counts, Tensor
from ggplug.graph.ops._rules import floats, is_floats, is_table


@dataclass(frozen=True)
class SpanAttention(Primitive):
    """y[t] = softmax(scale × q[t] · Kᵀ) · V for each head, over the rows of k and v in spans[t]

    The spans make it bidirectional, causal or windowed, and keep the texts of a batch apart. With G
    query heads for each head of k and v, query head h reads their head h // G.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    spans: Tensor
    head_size: int
    scale: float

    def results(self) -> tuple[Tensor, ...]:
        q, k = self.q, self.k
        alike = is_floats(q) and is_floats(k, q.rows) and is_floats(self.v, q.rows, k.width)
        self.require(alike, "q, k and v must have the same rows, and k and v one width")
        self.require(self.head_size > 0 == k.width % self.head_size, "a row must hold whole heads")
        self.require(q.width % k.width == 0, "each head of k needs as many query heads")
        self.require(is_table(self.spans, q.rows) and self.spans.width == 2, "needs a span per row")
        return (q,)

    def work(self, inputs: Mapping[Tensor, Array], live: Counts) -> Work:
        return Work(0, 4 * int(np.diff(inputs[self.spans]).sum()) * self.q.width)

    @staticmethod
    def reference(
        q: Array, k: Array, v: Array, spans: Array, head_size: int, scale: float
    ) -> Array:
        y, heads = np.empty_like(q), k.shape[1] // head_size
        for start, stop in np.unique(spans, axis=0):
            tokens = np.flatnonzero((spans == (start, stop)).all(axis=1))
            queries = q[tokens].reshape(len(tokens), heads, -1, head_size).transpose(1, 2, 0, 3)
            keys, values = (x[start:stop].reshape(-1, heads, 1, head_size) for x in (k, v))
            scores = scale * (queries @ keys.transpose(1, 2, 3, 0))  # head, group, token, row
            shares = np.exp(scores - scores.max(axis=3, keepdims=True))
            mixed = shares @ values.transpose(1, 2, 0, 3) / shares.sum(axis=3, keepdims=True)
            y[tokens] = mixed.transpose(2, 0, 1, 3).reshape(len(tokens), -1)
        return y


@dataclass(frozen=True)
class SpanMean(Primitive):
    """y[i] = the mean of the rows of x in spans[i]"""

    x: Tensor
    spans: Tensor

    def results(self) -> tuple[Tensor, ...]:
        self.require(is_floats(self.x), "x must be an F32 matrix")
        self.require(is_table(self.spans) and self.spans.width == 2, "spans must be I32 pairs")
        return (floats(self.spans.rows, self.x.width),)

    @staticmethod
    def reference(x: Array, spans: Array) -> Array:
        means = [x[start:stop].mean(axis=0) for start, stop in spans]
        return np.array(means, x.dtype).reshape(len(spans), x.shape[1])
