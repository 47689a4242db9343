"""Positions and the paged cache.

Three inputs address the cache. Token t belongs to sequence `sequences[t]` and stands at
`positions[t]`. Position p of sequence s is slot `p % page_size` of page
`page_table[s, p // page_size]`. Table entries that no token needs may hold anything.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from ggplug.graph._dtypes import DType
from ggplug.graph._graph import Op, Primitive, Work
from ggplug.graph._operands import Array, Counts, Extent, KVArrays, KVCache, Tensor, Weight
from ggplug.graph._rounding import rounded
from ggplug.graph.ops._rules import floats, has_rank, is_floats, is_indices, is_table, is_vector


@dataclass(frozen=True)
class Rope(Primitive):
    """Turns pair i of each head by θ = float32(position × frequencies[i]):
    (a, b) → magnitude × (a cos θ − b sin θ, a sin θ + b cos θ)

    With n frequencies, pair i is values (i, i + n), or (2i, 2i + 1) if `interleaved`. Values past
    2n pass through. Core folds a model's base and scaling into the frequencies.
    """

    x: Tensor
    positions: Tensor
    frequencies: Weight
    head_size: int
    interleaved: bool
    magnitude: float = 1.0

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
        x: Array,
        positions: Array,
        frequencies: Array,
        head_size: int,
        interleaved: bool,
        magnitude: float = 1.0,
    ) -> Array:
        n = len(frequencies)
        first = 2 * np.arange(n) if interleaved else np.arange(n)
        angles = np.multiply.outer(positions, frequencies, dtype=np.float32)
        return _turned(x, angles, head_size, first, 1 if interleaved else n, magnitude)


@dataclass(frozen=True)
class AxialRope(Primitive):
    """`rope` with several positions for each row: θ = float32(positions[axes[i]] × frequencies[i])

    `axes` holds a whole number for each frequency. Pair i is values (j, j + gap) of a head, where
    j = i + i // gap × gap. So a gap of 1 is interleaved, and a gap of all n pairs is not. Values
    past 2n pass through.
    """

    x: Tensor
    positions: Tensor
    frequencies: Weight
    axes: Weight
    head_size: int
    gap: int

    def results(self) -> tuple[Tensor, ...]:
        x, size, pairs = self.x, self.head_size, self.frequencies.shape[-1]
        self.require(is_floats(x) and is_table(self.positions, x.rows), "needs positions per row")
        paired = is_vector(self.frequencies, pairs) and is_vector(self.axes, pairs)
        self.require(paired, "needs vectors, with an axis for each frequency")
        self.require(2 * pairs <= size, "the pairs must fit in a head")
        self.require(self.gap > 0 == pairs % self.gap, "the gap must divide the pairs")
        self.require(x.width % size == 0, "a row must hold whole heads")
        return (x,)

    @staticmethod
    def reference(
        x: Array, positions: Array, frequencies: Array, axes: Array, head_size: int, gap: int
    ) -> Array:
        pairs = np.arange(len(frequencies))
        angles = np.multiply(positions[:, axes.astype(int)], frequencies, dtype=np.float32)
        return _turned(x, angles, head_size, pairs + pairs // gap * gap, gap, 1.0)


def _turned(x: Array, angles: Array, size: int, first: Array, gap: int, magnitude: float) -> Array:
    angles = angles.astype(x.dtype)[:, None]
    cos, sin = magnitude * np.cos(angles), magnitude * np.sin(angles)
    heads = x.reshape(len(x), x.shape[1] // size, size).copy()
    a, b = heads[..., first], heads[..., first + gap]
    heads[..., first], heads[..., first + gap] = a * cos - b * sin, a * sin + b * cos
    return heads.reshape(x.shape)


@dataclass(frozen=True)
class KVWrite(Primitive):
    """Stores k[t] and v[t] at token t's place in the cache, rounded to the cache's types

    docs/cache.md gives the rounding of each type.
    """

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

    def work(self, inputs: Mapping[Tensor, Array], live: Counts) -> Work:
        return Work(live[self.operands(Tensor)[0].rows] * self.cache.position_bytes, 0)

    @staticmethod
    def reference(
        cache: KVArrays, k: Array, v: Array, positions: Array, sequences: Array, page_table: Array
    ) -> None:
        halves = ((cache.keys, cache.key_type, k), (cache.values, cache.value_type, v))
        for stored, dtype, new in halves:
            pages, slots = np.divmod(positions, stored.shape[1])
            heads = new.reshape(len(new), *stored.shape[2:])
            is_numpy_type = dtype in (DType.F32, DType.F16)
            stored[page_table[sequences, pages], slots] = (
                heads if is_numpy_type else rounded(dtype, heads)
            )


@dataclass(frozen=True)
class Attention(Primitive):
    """y[t] = softmax(scale × q[t] · Kᵀ) · V for each head, over positions 0 to positions[t] of
    token t's sequence

    With a `window`, only the last `window` of those positions count. With G query heads for each
    of the cache's heads, query head h reads cache head h // G. With `sinks`, head h's softmax has
    one more score, sinks[h], whose value is zero.

    With `recent`, an F16 cache of the same shape that `recent_table` addresses, a token reads the
    positions in its own page from there, and only earlier pages from `cache`.

    With `last_positions`, which are never below `positions`, a token also reads ahead as far as its
    own, as the tokens of an image do. Its window still counts back from its position, and its own
    page is then that of its last position.

    With `value_q`, each head has a second query, which meets the values: the scores are
    scale × (q[t] · Kᵀ + value_q[t] · Vᵀ). That is latent attention, whose latent is stored once.
    """

    cache: KVCache
    q: Tensor
    positions: Tensor
    sequences: Tensor
    page_table: Tensor
    scale: float
    window: int | None = None
    sinks: Weight | None = None
    recent: KVCache | None = None
    recent_table: Tensor | None = None
    last_positions: Tensor | None = None
    value_q: Tensor | None = None

    def results(self) -> tuple[Tensor, ...]:
        cache, q = self.cache, self.q
        _require_addresses(self, cache, q.rows, self.positions, self.sequences, self.page_table)
        whole_groups = q.width % (cache.heads * cache.key_size) == 0
        self.require(is_floats(q) and whole_groups, "each cache head needs as many query heads")
        self.require(self.window is None or self.window > 0, "a window must be positive")
        heads = q.width // cache.key_size
        self.require(not self.sinks or is_vector(self.sinks, heads), "needs a sink per query head")
        require_recent(self, cache, self.page_table, self.recent, self.recent_table)
        lasts = self.last_positions
        self.require(not lasts or is_indices(lasts, q.rows), "needs a last position per row")
        y = floats(q.rows, heads * cache.value_size)
        fits = not self.value_q or is_floats(self.value_q, q.rows, y.width)
        self.require(fits, "value_q must have the shape of the result")
        return (y,)

    def work(self, inputs: Mapping[Tensor, Array], live: Counts) -> Work:
        """A sequence's tokens share one reading of its cache."""
        positions, sequences = inputs[self.positions], inputs[self.sequences]
        cache, ends = self.cache, positions.astype(np.int64) + 1
        starts = np.maximum(ends - self.window, 0) if self.window else 0 * ends
        ends = inputs[self.last_positions or self.positions].astype(np.int64) + 1
        own_page = np.maximum((ends - 1) // cache.page_size * cache.page_size, starts)
        reads = [(cache, starts, ends)]
        if self.recent:
            reads = [(cache, starts, own_page), (self.recent, own_page, ends)]
        order = np.argsort(sequences)
        _, firsts = np.unique(sequences[order], return_index=True)
        nbytes = 0
        for source, start, stop in reads:
            spans = np.maximum.reduceat(stop[order], firsts) - np.minimum.reduceat(
                start[order], firsts
            )
            nbytes += int(spans.sum()) * source.position_bytes
        products = self.q.width + self.results()[0].width * (2 if self.value_q else 1)
        return Work(nbytes, 2 * int((ends - starts).sum()) * products)

    @staticmethod
    def reference(
        cache: KVArrays,
        q: Array,
        positions: Array,
        sequences: Array,
        page_table: Array,
        scale: float,
        window: int | None = None,
        sinks: Array | None = None,
        recent: KVArrays | None = None,
        recent_table: Array | None = None,
        last_positions: Array | None = None,
        value_q: Array | None = None,
    ) -> Array:
        lasts = positions if last_positions is None else last_positions
        _, page_size, heads, key_size = cache.keys.shape
        y = np.empty((len(q), q.shape[1] // key_size * cache.values.shape[3]), q.dtype)
        sink = np.full(1, -np.inf, q.dtype) if sinks is None else sinks.reshape(heads, -1, 1)
        # Tokens of one sequence and one page read the same keys and values.
        groups = np.stack([sequences, lasts // page_size * (recent is not None)], axis=1)
        for sequence, page in np.unique(groups, axis=0):
            tokens = np.flatnonzero((groups == (sequence, page)).all(axis=1))
            ends = lasts[tokens] + 1
            starts = np.maximum(positions[tokens] + 1 - window, 0) if window else 0 * ends
            read = np.arange(starts.min(), ends.max())
            place = page_table[sequence, read // page_size], read % page_size
            keys, values = cache.keys[place].astype(q.dtype), cache.values[place].astype(q.dtype)
            if recent and recent_table is not None:
                own = read >= page * page_size
                place = recent_table[sequence, page], read[own] % page_size
                keys[own], values[own] = recent.keys[place], recent.values[place]
            keys = keys.transpose(1, 2, 0)  # head, size, position
            values = values.transpose(1, 0, 2)  # head, position, size
            for t, start, end in zip(tokens, starts - read[0], ends - read[0], strict=True):
                scores = scale * (q[t].reshape(heads, -1, key_size) @ keys[..., start:end])
                if value_q is not None:
                    second = value_q[t].reshape(heads, -1, values.shape[2])
                    scores += scale * (second @ values[:, start:end].swapaxes(1, 2))
                peak = np.maximum(scores.max(axis=2, keepdims=True), sink)
                shares = np.exp(scores - peak)
                total = shares.sum(axis=2, keepdims=True) + np.exp(sink - peak)
                y[t] = (shares @ values[:, start:end] / total).ravel()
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

    def work(self, inputs: Mapping[Tensor, Array], live: Counts) -> Work:
        pages = live[self.operands(Tensor)[0].rows]
        return Work(2 * pages * self.cache.page_size * self.cache.position_bytes, 0)

    @staticmethod
    def reference(cache: KVArrays, sources: Array, targets: Array) -> None:
        cache.keys[targets] = cache.keys[sources]
        cache.values[targets] = cache.values[sources]


def require_recent(
    op: Op, cache: KVCache, page_table: Tensor, recent: KVCache | None, table: Tensor | None
) -> None:
    op.require((recent is None) == (table is None), "recent and recent_table go together")
    if recent and table:
        _require_cache(op, recent)
        twin = replace(cache, pages=recent.pages, key_type=DType.F16, value_type=DType.F16)
        is_twin = recent != cache and recent == replace(twin, name=recent.name)
        op.require(is_twin, "recent must be another cache of the same shape, in F16")
        op.require(replace(table, name=page_table.name) == page_table, "the tables must match")


def _require_cache(op: Op, cache: KVCache) -> None:
    sizes = (cache.pages, cache.page_size, cache.heads, cache.key_size, cache.value_size)
    op.require(min(sizes) > 0, "the cache's sizes must be positive")


def _require_addresses(
    op: Op, cache: KVCache, rows: Extent, positions: Tensor, sequences: Tensor, page_table: Tensor
) -> None:
    _require_cache(op, cache)
    per_token = is_indices(positions, rows) and is_indices(sequences, rows)
    op.require(per_token, "needs a position and a sequence per row")
    op.require(is_table(page_table), "the page table must be an I32 matrix")
