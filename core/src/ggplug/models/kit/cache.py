"""A layer's cache, and the ops that write and read it. docs/cache.md gives the reasons."""

from copy import copy
from dataclasses import dataclass, replace
from typing import Any

from ggplug.errors import ModelError
from ggplug.graph import DType, Extent, KVCache, Tensor, Weight, ops
from ggplug.models.kit.step import (
    AXIAL_POSITIONS,
    LAST_POSITIONS,
    LONG_POSITIONS,
    OUTPUT_POSITIONS,
    OUTPUT_SEQUENCES,
    PAGE_SIZE,
    POSITIONS,
    SEQUENCES,
    Step,
)

MAX_HADAMARD = 128
# With these, a token reads its own page unquantized.
COARSE_TYPES = (DType.Q5_0, DType.Q4_0, DType.Q5_K, DType.Q4_K)
# Where each row of a tensor lies.
_PLACES = {
    Extent.TOKENS: (POSITIONS, SEQUENCES),
    Extent.OUTPUTS: (OUTPUT_POSITIONS, OUTPUT_SEQUENCES),
}


@dataclass(frozen=True)
class Rotary:
    """The arguments of `ops.Rope` that a model chooses. Under LongRoPE, `long_change` is what a
    long sequence adds to the frequencies. With `axes`, it is `ops.AxialRope`."""

    frequencies: Weight
    interleaved: bool = False
    magnitude: float = 1.0
    long_change: Weight | None = None
    axes: Weight | None = None

    def turn(self, g: Step, x: Tensor, head_size: int, positions: Tensor = POSITIONS) -> Tensor:
        if self.axes:
            gap = 1 if self.interleaved else self.axes.shape[0]
            x = g(ops.AxialRope(x, AXIAL_POSITIONS, self.frequencies, self.axes, head_size, gap))
            return x if self.magnitude == 1 else g(ops.Scale(x, self.magnitude))
        turn = self.frequencies, head_size, self.interleaved, self.magnitude
        return g(ops.Rope(x, positions, *turn))


# Turns one pair by no angle, so that one op still prepares the heads and writes the cache.
NO_ROPE = Rotary(Weight.from_floats("rope.none", [0]))


class LayerCache:
    """The current layer's cache. Later layers may read it too. An encoder's is only the step's
    own keys and values."""

    def __init__(
        self, g: Step, heads: int, key_size: int, value_size: int, window: int | None = None
    ) -> None:
        pool = g.pool(window - 1 if window else None)
        types = (g.settings.key_type, g.settings.value_type)
        sizes = (pool.pages, PAGE_SIZE, heads, key_size, value_size)
        self._g, self.heads, self.key_size, self.window = g, heads, key_size, window
        g.caches.append(self)
        self._cache = KVCache(g.state_name("cache"), *sizes, *types)
        self._table = pool.table
        self._key_hadamard = _hadamard_size(types[0], key_size)
        self._value_hadamard = _hadamard_size(types[1], value_size)
        self._recent: dict[str, Any] = {}
        self._own_rows: tuple[Tensor, ...] = ()
        if any(dtype in COARSE_TYPES for dtype in types):
            own = g.pool(0)
            f16 = replace(self._cache, pages=own.pages, key_type=DType.F16, value_type=DType.F16)
            recent = replace(f16, name=g.state_name("recent"))
            self._recent = {"recent": recent, "recent_table": own.table}

    def in_branch(self, g: Step) -> "LayerCache":
        """The same cache, for the ops of another graph."""
        other = copy(self)
        other._g = g
        return other

    def ahead(self, g: Step) -> "LayerCache":
        """For a branch whose rows only read, from one position past their address."""
        other = self.in_branch(g)
        # The page of the address may be complete, and then its unquantized twin is gone.
        other.window, other._recent = self.window and max(self.window - 1, 1), {}
        return other

    def write(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        rope: Rotary,
        norms: tuple[Weight, Weight, float] | tuple[()] = (),
    ) -> Tensor:
        """Stores k and v, and gives the queries for `attend`. `norms` is (q's, k's, eps)."""
        q_norm, k_norm, eps = norms or (None, None, None)
        if change := rope.long_change:
            if norms:
                raise ModelError("ggplug has no LongRoPE for heads that are normalized")
            # Turns add up, and position 0 turns nothing. So one batch can hold both kinds.
            turn = (LONG_POSITIONS, change, self._cache.key_size, rope.interleaved)
            q, k = (self._g(ops.Rope(x, *turn)) for x in (q, k))
        if self._g.pooling or rope.axes:
            if q_norm and k_norm and eps is not None:
                q, k = self._g(ops.RmsNorm(q, q_norm, eps)), self._g(ops.RmsNorm(k, k_norm, eps))
            self._store(self.queries(k, rope), self._mixed(v, self._value_hadamard))
            return self.queries(q, rope)
        return self._g(
            ops.RopeKVWrite(
                self._cache,
                q,
                k,
                v,
                *_PLACES[q.rows],
                self._table,
                rope.frequencies,
                rope.interleaved,
                q_norm,
                k_norm,
                eps,
                rope.magnitude,
                self._key_hadamard,
                self._value_hadamard,
                **self._recent,
            )
        )

    def queries(self, q: Tensor, rope: Rotary, positions: Tensor | None = None) -> Tensor:
        """The queries for `attend`, in a layer that has no keys of its own."""
        turned = rope.turn(self._g, q, self.key_size, positions or _PLACES[q.rows][0])
        return self._mixed(turned, self._key_hadamard)

    def attend(
        self, q: Tensor, scale: float, sinks: Weight | None = None, *, whole_images: bool = False
    ) -> Tensor:
        """With `whole_images`, the rows of an image also attend to its later rows."""
        g = self._g
        if g.pooling:
            if sinks:
                raise ModelError("a model with attention sinks cannot give embeddings")
            k, v = self._own_rows
            return g(ops.SpanAttention(q, k, v, g.spans(self.window), self.key_size, scale))
        addresses = (*_PLACES[q.rows], self._table)
        op = ops.Attention(self._cache, q, *addresses, scale, self.window, sinks, **self._recent)
        # No output is asked of a row inside an image.
        if whole_images and g.embeddings and q.rows is Extent.TOKENS:
            op = replace(op, last_positions=LAST_POSITIONS)
        return self._mixed(g(op), self._value_hadamard)

    def attend_latent(self, q: Tensor, value_q: Tensor, scale: float) -> Tensor:
        """For values that are also the larger part of each key. `value_q` meets that part."""
        if self._g.pooling:
            raise ModelError("a model with latent attention cannot give embeddings")
        addresses = (*_PLACES[q.rows], self._table)
        op = ops.Attention(self._cache, q, *addresses, scale, self.window, **self._recent)
        op = replace(op, value_q=self._mixed(value_q, self._value_hadamard))
        return self._mixed(self._g(op), self._value_hadamard)

    def _store(self, k: Tensor, v: Tensor) -> None:
        if self._g.pooling:
            self._own_rows = k, v
            return
        self._g.add(ops.KVWrite(self._cache, k, v, *_PLACES[k.rows], self._table))
        if self._recent:
            recent, table = self._recent.values()
            self._g.add(ops.KVWrite(recent, k, v, *_PLACES[k.rows], table))

    def _mixed(self, x: Tensor, size: int | None) -> Tensor:
        return self._g(ops.Hadamard(x, size)) if size else x


def _hadamard_size(dtype: DType, head_size: int) -> int | None:
    """The largest that tiles a head, for a quantized type."""
    size = min(head_size & -head_size, MAX_HADAMARD)
    return size if dtype.block_size > 1 and size > 1 else None
