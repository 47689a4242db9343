"""Caches with shuffled pages, and runs that address them.

Tokens are given as an array of (sequence, position) rows.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ggplug.graph import Array, DType, Extent, Graph, KVCache, Op, Tensor, ops
from ggplug.models.kit.step import PAGE_SIZE, POSITIONS, SEQUENCES
from ggplug_conformance.draw import Draw, floats, poisoned
from ggplug_conformance.scenario import Run, graph_of
from ggplug_conformance.ties import settled

Types = tuple[DType, DType]
LAST_POSITIONS = Tensor("last_positions", DType.I32, Extent.TOKENS)


class PageTable:
    """Assigns `held` random pages to each sequence, from a pool of `pages`."""

    def __init__(self, draw: Draw, tensor: Tensor, held: Array, pages: int) -> None:
        self._rng, self.tensor = draw.rng, tensor
        self.entries = np.zeros((len(held), tensor.width), np.int32)
        dealt = draw.rng.permutation(pages)[: held.sum()]
        self.entries[np.arange(tensor.width) < held[:, None]] = dealt

    def needed(self, tokens: Array, reach: int | None) -> Array:
        """The table, with junk in each entry that the tokens do not need.

        A token needs its own position and the `reach` before it, or else all before it.
        """
        table = self._rng.choice(np.array([-1, 2**31 - 1], np.int32), self.entries.shape)
        sequences, positions = tokens.T
        starts = 0 * positions if reach is None else np.maximum(positions - reach, 0)
        spans = np.stack([sequences, starts // PAGE_SIZE, positions // PAGE_SIZE + 1], axis=1)
        for sequence, start, stop in set(map(tuple, spans.tolist())):
            table[sequence, start:stop] = self.entries[sequence, start:stop]
        return table


def pages_held(lengths: Sequence[int]) -> Array:
    return np.array([-(-length // PAGE_SIZE) for length in lengths])


def interleaved(draw: Draw, starts: Sequence[int], counts: Sequence[int]) -> Array:
    """A run of each sequence, in order, with the sequences interleaved at random."""
    sequences = draw.rng.permutation(np.repeat(np.arange(len(counts)), counts))
    positions = np.empty_like(sequences)
    for sequence, (start, count) in enumerate(zip(starts, counts, strict=True)):
        positions[sequences == sequence] = np.arange(start, start + count)
    return np.stack([sequences, positions], axis=1).astype(np.int32)


def _image_ends(tokens: Array) -> Array:
    """In each 50 positions, the first 40 read ahead to the last of them that is in the step."""
    sequences, positions = tokens.T
    ends = np.array([positions[sequences == own].max() for own in sequences], np.int32)
    lasts = np.maximum(positions, np.minimum(positions // 50 * 50 + 39, ends))
    return np.stack([sequences, lasts], axis=1)


class Pages:
    """A cache for sequences of these lengths. `recent` adds an F16 cache for the recent page."""

    def __init__(
        self,
        draw: Draw,
        types: Types,
        lengths: Sequence[int],
        heads: int,
        key_size: int,
        value_size: int,
        name: str = "cache",
        recent: bool = False,
    ) -> None:
        self.draw, self._held = draw, pages_held(lengths)
        pages = int(self._held.sum())
        self.cache = KVCache(name, pages, PAGE_SIZE, heads, key_size, value_size, *types)
        table = Tensor("page_table", DType.I32, Extent.SEQUENCES, (int(self._held.max()) + 1,))
        self.table = PageTable(draw, table, self._held, pages)
        self.addresses = (POSITIONS, SEQUENCES, table)
        self.k, self.v = floats("k", heads * key_size), floats("v", heads * value_size)
        self.recent: dict[str, Any] = {}
        if recent:
            twin = KVCache("recent", pages + 1, PAGE_SIZE, heads, key_size, value_size)
            table = replace(table, name="recent_table")
            self._recent_table = PageTable(draw, table, self._held, twin.pages)
            self.recent = {"recent": twin, "recent_table": table}

    def tokens(self, starts: Sequence[int], counts: Sequence[int]) -> Array:
        return interleaved(self.draw, starts, counts)

    def first(self, counts: Sequence[int]) -> Array:
        return self.tokens([0] * len(counts), counts)

    def writer(self, prefix: str = "") -> Graph:
        """Writes different values to the recent cache, so that reading the wrong cache fails."""

        def write(cache: KVCache, table: Tensor, prefix: str) -> Op:
            k, v = (replace(tensor, name=prefix + tensor.name) for tensor in (self.k, self.v))
            return ops.KVWrite(cache, k, v, POSITIONS, SEQUENCES, table)

        writes = [write(self.cache, self.table.tensor, prefix)]
        if self.recent:
            writes.append(write(self.recent["recent"], self._recent_table.tensor, "recent_"))
        return graph_of(*writes)

    def reader(self, group: int = 1, scale: float = 0, **arguments: Any) -> Graph:
        cache = self.cache
        q = floats("q", cache.heads * group * cache.key_size)
        scale = scale or cache.key_size**-0.5
        return graph_of(ops.Attention(cache, q, *self.addresses, scale, **arguments))

    def run(self, graph: Graph, tokens: Array, values: str = "normal") -> Run:
        """A run for the tokens, with random activations."""
        inputs = self._addressed(graph, tokens)
        for tensor in graph.inputs:
            if tensor not in inputs:
                inputs[tensor] = self._activations(tensor, len(tokens), values)
        return Run(graph, inputs)

    def poison(self, graph: Graph, tokens: Array | None = None) -> Run:
        """A run on NaN, by default for every position of every page."""
        tokens = self.first(list(self._held * PAGE_SIZE)) if tokens is None else tokens
        blank = {
            tensor: np.empty((len(tokens), tensor.width), np.float32) for tensor in graph.inputs
        }
        return poisoned(graph, blank | self._addressed(graph, tokens))

    def _addressed(self, graph: Graph, tokens: Array) -> dict[Tensor, Array]:
        op, reach = graph.nodes[0].op, None
        if not isinstance(op, ops.Attention):
            reach = 0
        elif op.window:
            reach = op.window - 1
        sequences, positions = tokens.T.copy()
        inputs = {POSITIONS: positions, SEQUENCES: sequences}
        inputs[self.table.tensor] = self.table.needed(tokens, reach)
        if LAST_POSITIONS in graph.inputs:
            tokens = _image_ends(tokens)
            inputs[LAST_POSITIONS] = tokens[:, 1].copy()
        if self.recent.get("recent_table") in graph.inputs:
            inputs[self._recent_table.tensor] = self._recent_table.needed(tokens, 0)
        return inputs

    def _activations(self, tensor: Tensor, rows: int, values: str) -> Array:
        x, cache = self.draw.rows(rows, tensor.width), self.cache
        role = tensor.name.rpartition("_")[2]
        match values, role:
            case "outliers", "k":  # A few huge channels, as in Qwen2.5.
                x[:, 3 :: cache.key_size] += 100
            case ("peaked", "q") | ("large", "v"):
                x *= 40 if values == "peaked" else 3000
            case "overflow", "q":
                x[::2] *= 2**17
            case "mild", "q":
                x /= 4
            case "flat", "q":
                x[:] = 0
            case "twenties", "q" | "k":
                x = 20 + x / 100
            case "zeros", "k" | "v":
                x = self.draw.rows(rows, tensor.width, "zeros")
            case "lopsided", "k" | "v":  # Runs with nothing below zero, or above, or in between.
                run = np.arange(tensor.width) // 32 + np.arange(rows)[:, None]
                x = np.choose(run % 4, [1 + np.abs(x), -1 - np.abs(x), x, x / 300])
        if role == "q":
            return x
        heads = x.reshape(rows, cache.heads, tensor.width // cache.heads)
        dtype = cache.key_type if role == "k" else cache.value_type
        return settled(dtype, heads, self.draw.rng).reshape(x.shape)


class FarPages(Pages):
    """Sequences whose cached positions begin at `start`, in pages at both ends of a pool of over
    `pool`. Both are powers of two, so an index that loses its high bits collides with another."""

    def __init__(
        self, draw: Draw, types: Types, lengths: Sequence[int], size: int, start: int, pool: int
    ) -> None:
        super().__init__(draw, types, lengths, 1, size, size)
        self._start, half, table = start, self.cache.pages // 2, self.table
        self.cache = replace(self.cache, pages=pool + self.cache.pages - half)
        entries = np.where(table.entries < half, table.entries, table.entries - half + pool)
        table.entries = np.pad(entries, ((0, 0), (start // PAGE_SIZE, 0)))
        table.tensor = replace(table.tensor, row_shape=table.entries.shape[1:])
        self.addresses = (POSITIONS, SEQUENCES, table.tensor)

    def tokens(self, starts: Sequence[int], counts: Sequence[int]) -> Array:
        return super().tokens([self._start + start for start in starts], counts)
