"""Positions and the paged cache.

Three inputs address the cache. Token t belongs to sequence `sequences[t]` and stands at
`positions[t]`. Position p of sequence s is slot `p % page_size` of page
`page_table[s, p // page_size]`. Table entries that no token needs may hold anything.
"""

from dataclasses import dataclass

import numpy as np

from ggplug.graph._dtypes import DType
from ggplug.graph._graph import Op, Primitive
from ggplug.graph._operands import Array, Extent, KVArrays, KVCache, Tensor, Weight
from ggplug.graph.ops._rules import floats, has_rank, is_floats, is_indices


@dataclass(frozen=True)
class Rope(Primitive):
    """Turns pair i of each head by θ = float32(position × frequencies[i]):
    (a, b) → (a cos θ − b sin θ, a sin θ + b cos θ)

    With n frequencies, pair i is values (i, i + n), or (2i, 2i + 1) if `interleaved`. Values past
    2n pass through. Core folds a model's base and scaling into the frequencies.
    """

    x: Tensor
    positions: Tensor
    frequencies: Weight
    head_size: int
    interleaved: bool

    def results(self) -> tuple[Tensor, ...]:
        x, size = self.x, self.head_size
        self.require(
            is_floats(x) and is_indices(self.positions, x.rows), "needs a position per row"
        )
        self.require(has_rank(self.frequencies, 1), "the frequencies must be a vector")
        self.require(2 * self.frequencies.shape[0] <= size, "the pairs must fit in a head")
        self.require(x.width % size == 0, "a row must hold whole heads")
        return (x,)

    @staticmethod
    def reference(
        x: Array, positions: Array, frequencies: Array, head_size: int, interleaved: bool
    ) -> Array:
        n = len(frequencies)
        first = 2 * np.arange(n) if interleaved else np.arange(n)
        second = first + (1 if interleaved else n)
        angles = np.multiply.outer(positions, frequencies, dtype=np.float32).astype(x.dtype)
        cos, sin = np.cos(angles)[:, None], np.sin(angles)[:, None]
        heads = x.reshape(len(x), x.shape[1] // head_size, head_size).copy()
        a, b = heads[..., first], heads[..., second]
        heads[..., first], heads[..., second] = a * cos - b * sin, a * sin + b * cos
        return heads.reshape(x.shape)


@dataclass(frozen=True)
class KVWrite(Primitive):
    """Stores k[t] and v[t] at token t's place in the cache, rounded to the cache's types"""

    cache: KVCache
    k: Tensor
    v: Tensor
    positions: Tensor
    sequences: Tensor
    page_table: Tensor

    def results(self) -> tuple[Tensor, ...]:
        cache, rows = self.cache, self.k.rows
        _require_addresses(self, cache, rows, self.positions, self.sequences, self.page_table)
        self.require(is_floats(self.k, rows, cache.heads * cache.key_size), "k must fit the cache")
        self.require(
            is_floats(self.v, rows, cache.heads * cache.value_size), "v must fit the cache"
        )
        return ()

    @staticmethod
    def reference(
        cache: KVArrays, k: Array, v: Array, positions: Array, sequences: Array, page_table: Array
    ) -> None:
        for stored, new in ((cache.keys, k), (cache.values, v)):
            pages, slots = np.divmod(positions, stored.shape[1])
            stored[page_table[sequences, pages], slots] = new.reshape(len(new), *stored.shape[2:])


@dataclass(frozen=True)
class Attention(Primitive):
    """y[t] = softmax(scale × q[t] · Kᵀ) · V for each head, over positions 0 to positions[t] of
    token t's sequence

    With a `window`, only the last `window` of those positions count. With G query heads for each
    of the cache's heads, query head h reads cache head h // G.
    """

    cache: KVCache
    q: Tensor
    positions: Tensor
    sequences: Tensor
    page_table: Tensor
    scale: float
    window: int | None = None

    def results(self) -> tuple[Tensor, ...]:
        cache, q = self.cache, self.q
        _require_addresses(self, cache, q.rows, self.positions, self.sequences, self.page_table)
        whole_groups = q.width % (cache.heads * cache.key_size) == 0
        self.require(is_floats(q) and whole_groups, "each cache head needs as many query heads")
        self.require(self.window is None or self.window > 0, "a window must be positive")
        return (floats(q.rows, q.width // cache.key_size * cache.value_size),)

    @staticmethod
    def reference(
        cache: KVArrays,
        q: Array,
        positions: Array,
        sequences: Array,
        page_table: Array,
        scale: float,
        window: int | None = None,
    ) -> Array:
        _, page_size, heads, key_size = cache.keys.shape
        y = np.empty((len(q), q.shape[1] // key_size * cache.values.shape[3]), q.dtype)
        for sequence in np.unique(sequences):
            tokens = np.flatnonzero(sequences == sequence)
            ends = positions[tokens] + 1
            starts = np.maximum(ends - window, 0) if window else np.zeros_like(ends)
            read = np.arange(starts.min(), ends.max())
            place = page_table[sequence, read // page_size], read % page_size
            keys = cache.keys[place].astype(q.dtype).transpose(1, 2, 0)  # head, size, position
            values = cache.values[place].astype(q.dtype).transpose(1, 0, 2)  # head, position, size
            for t, start, end in zip(tokens, starts - read[0], ends - read[0], strict=True):
                scores = scale * (q[t].reshape(heads, -1, key_size) @ keys[..., start:end])
                shares = np.exp(scores - scores.max(axis=2, keepdims=True))
                y[t] = (shares @ values[:, start:end] / shares.sum(axis=2, keepdims=True)).ravel()
        return y


@dataclass(frozen=True)
class CopyPages(Primitive):
    """Copies page sources[i] of the cache to page targets[i]

    The targets differ from each other and from the sources.
    """

    cache: KVCache
    sources: Tensor
    targets: Tensor

    def results(self) -> tuple[Tensor, ...]:
        _require_cache(self, self.cache)
        paired = is_indices(self.sources) and is_indices(self.targets, self.sources.rows)
        self.require(paired, "needs two I32 vectors of one length")
        return ()

    @staticmethod
    def reference(cache: KVArrays, sources: Array, targets: Array) -> None:
        cache.keys[targets] = cache.keys[sources]
        cache.values[targets] = cache.values[sources]


def _require_cache(op: Op, cache: KVCache) -> None:
    sizes = (cache.pages, cache.page_size, cache.heads, cache.key_size, cache.value_size)
    op.require(min(sizes) > 0, "the cache's sizes must be positive")


def _require_addresses(
    op: Op, cache: KVCache, rows: Extent, positions: Tensor, sequences: Tensor, page_table: Tensor
) -> None:
    _require_cache(op, cache)
    per_token = is_indices(positions, rows) and is_indices(sequences, rows)
    op.require(per_token, "needs a position and a sequence per row")
    is_table = page_table.dtype is DType.I32 and len(page_table.row_shape) == 1
    op.require(is_table and page_table.width > 0, "the page table must be an I32 matrix")
