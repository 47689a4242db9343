"""Cases of the ops that use a cache. Its layout is opaque, so attention reads every write back."""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from ggplug.graph import Array, DType, Extent, Graph, KVCache, Tensor, ops
from ggplug.models.step import PAGE_SIZE, POSITIONS, SEQUENCES
from ggplug_conformance.cases.grid import CACHE_TYPES, case
from ggplug_conformance.cases.rows import HEAD_SIZES, frequencies
from ggplug_conformance.draw import Draw, floats, indices, poisoned
from ggplug_conformance.scenario import Run, Scenario, graph_of
from ggplug_conformance.trial import OpCase

Types = tuple[DType, DType]

# Four sequences, by the positions that each has cached and the tokens that the step adds to it.
RAGGED = {"past": (0, 31, 70, 5), "new": (9, 3, 1, 0)}


class Pages:
    """A cache whose pages are dealt at random to sequences of these lengths.

    Tokens are given as an array of (sequence, position) rows.
    """

    def __init__(
        self,
        draw: Draw,
        types: Types,
        lengths: Sequence[int],
        heads: int,
        key_size: int,
        value_size: int,
        name: str = "cache",
    ) -> None:
        self.draw = draw
        self._held = -(-np.array(lengths) // PAGE_SIZE)
        pages = int(self._held.sum())
        self.cache = KVCache(name, pages, PAGE_SIZE, heads, key_size, value_size, *types)
        self.table = np.zeros((len(lengths), self._held.max() + 1), np.int32)
        self.table[np.arange(self.table.shape[1]) < self._held[:, None]] = draw.rng.permutation(
            pages
        )
        self.page_table = Tensor("page_table", DType.I32, Extent.SEQUENCES, self.table.shape[1:])
        self.addresses = (POSITIONS, SEQUENCES, self.page_table)
        self.k, self.v = floats("k", heads * key_size), floats("v", heads * value_size)
        self.writer = graph_of(ops.KVWrite(self.cache, self.k, self.v, *self.addresses))

    def tokens(self, starts: Sequence[int], counts: Sequence[int]) -> Array:
        """A run of each sequence, in order, with the sequences interleaved at random."""
        sequences = self.draw.rng.permutation(np.repeat(np.arange(len(counts)), counts))
        positions = np.empty_like(sequences)
        for sequence, (start, count) in enumerate(zip(starts, counts, strict=True)):
            positions[sequences == sequence] = np.arange(start, start + count)
        return np.stack([sequences, positions], axis=1).astype(np.int32)

    def first(self, counts: Sequence[int]) -> Array:
        return self.tokens([0] * len(counts), counts)

    def reader(self, group: int = 1, window: int | None = None, scale: float = 0) -> Graph:
        cache = self.cache
        q = floats("q", cache.heads * group * cache.key_size)
        scale = scale or cache.key_size**-0.5
        return graph_of(ops.Attention(cache, q, *self.addresses, scale, window))

    def addressed(self, tokens: Array, reach: int | None = None) -> dict[Tensor, Array]:
        """The three address inputs, with junk in each table entry that the tokens do not need.

        A token needs the last `reach` positions up to its own, or else all of them.
        """
        table = self.draw.rng.choice(np.array([-1, 2**31 - 1], np.int32), self.table.shape)
        for sequence, position in tokens.tolist():
            start = max(position + 1 - reach, 0) if reach else 0
            needed = sequence, slice(start // PAGE_SIZE, position // PAGE_SIZE + 1)
            table[needed] = self.table[needed]
        sequences, positions = tokens.T.copy()
        return {POSITIONS: positions, SEQUENCES: sequences, self.page_table: table}

    def run(self, graph: Graph, tokens: Array, values: str = "normal") -> Run:
        """A run for the tokens, with random activations."""
        op = graph.nodes[0].op
        inputs = self.addressed(tokens, op.window if isinstance(op, ops.Attention) else 1)
        for tensor in graph.inputs:
            if tensor not in inputs:
                inputs[tensor] = self._activations(tensor, len(tokens), values)
        return Run(graph, inputs)

    def poison(self, graph: Graph, tokens: Array | None = None) -> Run:
        """A run on NaN, by default for every position of every page."""
        tokens = self.first(list(self._held * PAGE_SIZE)) if tokens is None else tokens
        return poisoned(graph, self.run(graph, tokens).inputs)

    def _activations(self, tensor: Tensor, rows: int, values: str) -> Array:
        x = self.draw.rows(rows, tensor.width)
        match values, tensor.name:
            case "outliers", "k":  # A few huge channels, as in Qwen2.5.
                x[:, 3 :: self.cache.key_size] += 100
            case ("peaked", "q") | ("large", "v"):
                x *= 40 if values == "peaked" else 3000
            case "mild", "q":
                x /= 4
            case "flat", "q":
                x[:] = 0
            case "twenties", "q" | "k":
                x = 20 + x / 100
        return x


def attention(
    draw: Draw,
    types: Types,
    size: int,
    past: Sequence[int],
    new: Sequence[int],
    heads: int = 2,
    group: int = 3,
    value_size: int = 0,
    window: int | None = None,
    scale: float = 0,
    values: str = "normal",
) -> Scenario:
    lengths = [a + b for a, b in zip(past, new, strict=True)]
    if values == "normal" and max(lengths) > 256:
        values = "mild"  # Near-equal shares, so that one position too many or too few shows.
    pages = Pages(draw, types, lengths, heads, size, value_size or size)
    subject, everything = pages.reader(group, window, scale), pages.first(lengths)
    runs = (
        pages.poison(pages.writer),
        pages.run(pages.writer, everything, values),
        pages.poison(subject, everything[-(sum(new) + 3) :]),
        pages.run(subject, pages.tokens(past, new), values),
    )
    return Scenario(subject, runs)


def _written(
    pages: Pages, subject: Graph, past: Sequence[int], new: Sequence[int], values: str
) -> Scenario:
    # The past comes through a graph of its own, whose names make it a different one. So the
    # subject's rows past the live count keep their NaN, and the addresses of cached positions.
    k, v = floats("past_k", pages.k.width), floats("past_v", pages.v.width)
    filler = graph_of(ops.KVWrite(pages.cache, k, v, *pages.addresses))
    everything = pages.first([a + b for a, b in zip(past, new, strict=True)])
    runs = (
        pages.poison(filler),
        pages.poison(subject, everything[: sum(new) + 3]),
        pages.run(filler, pages.first(past)),
        pages.run(subject, pages.tokens(past, new), values),
        pages.run(pages.reader(), everything[-128:]),
    )
    return Scenario(subject, runs)


def kv_write(
    draw: Draw,
    types: Types,
    size: int,
    past: Sequence[int],
    new: Sequence[int],
    heads: int = 2,
    value_size: int = 0,
    values: str = "normal",
) -> Scenario:
    pages = Pages(draw, types, np.add(past, new).tolist(), heads, size, value_size or size)
    return _written(pages, pages.writer, past, new, values)


def rope_kv_write(
    draw: Draw,
    types: Types,
    size: int,
    past: Sequence[int],
    new: Sequence[int],
    interleaved: bool,
    norms: str = "",
    heads: int = 2,
    pairs: int = 0,
    value_size: int = 0,
) -> Scenario:
    pages = Pages(draw, types, np.add(past, new).tolist(), heads, size, value_size or size)
    q_norm, k_norm = (draw.vector(size) if it in norms else None for it in "qk")
    tensors = (floats("q", 3 * heads * size), pages.k, pages.v, *pages.addresses)
    rope = (frequencies(pairs or size // 2), interleaved)
    # An eps this large shows whether it is used.
    op = ops.RopeKVWrite(pages.cache, *tensors, *rope, q_norm, k_norm, 0.25 if norms else None)
    return _written(pages, graph_of(op), past, new, "normal")


def copy_pages(draw: Draw, types: Types, size: int, value_size: int = 0) -> Scenario:
    """Forks a sequence of three pages, then rewrites the original, and copies back one page."""
    length = 2 * PAGE_SIZE + 5
    pages = Pages(draw, types, (length, length), 3, size, value_size or size)
    sources, targets = indices("sources", Extent.COPIES), indices("targets", Extent.COPIES)
    subject = graph_of(ops.CopyPages(pages.cache, sources, targets))
    original, fork = pages.table[:, :3]
    runs = (
        pages.poison(pages.writer),
        pages.run(pages.writer, pages.first((length, 0))),
        Run(subject, {sources: original, targets: fork}),
        pages.run(pages.writer, pages.first((length, 0))),
        Run(subject, {sources: original[:0], targets: fork[:0]}),
        Run(subject, {sources: fork[:1], targets: original[:1]}),
        pages.run(pages.reader(), pages.tokens((length - 9, length - 9), (9, 9))),
    )
    return Scenario(subject, runs)


def cases() -> Iterator[OpCase]:
    for types in product(CACHE_TYPES, CACHE_TYPES):
        for index, size in enumerate(HEAD_SIZES):
            some, group = size in (64, 100), (3, 1, 2, 7, 4, 8, 5)[index]
            yield case(True, attention, types, size=size, group=group, **RAGGED)
            yield case(some, kv_write, types, size=size, **RAGGED)
            yield case(some, copy_pages, types, size=size)
            for interleaved, norms in product((False, True), ("", "qk")):
                quick = some and (interleaved == bool(norms)) == (size == 100)
                extra = {"interleaved": interleaved} | ({"norms": norms} if norms else {})
                yield case(quick, rope_kv_write, types, size=size, **RAGGED, **extra)
        yield from _attention_cases(types)
        yield from _write_cases(types)


def _attention_cases(types: Types) -> Iterator[OpCase]:
    usual = types == (DType.F16, DType.F16)
    edges = (0, 31, 32, 254, 255, 256, 511, 512)
    yield case(True, attention, types, size=64, heads=1, past=edges, new=(1,) * len(edges))
    yield case(True, attention, types, size=64, heads=1, past=(0,), new=(70,))
    yield case(usual, attention, types, size=64, heads=1, past=(240,), new=(35,))
    yield case(usual, attention, types, size=64, past=(40,), new=(0,))
    yield case(usual, attention, types, size=192, value_size=128, **RAGGED)
    yield case(usual, attention, types, size=64, scale=0.3, **RAGGED)
    yield case(usual, attention, types, size=256, values="twenties", **RAGGED)
    for values in ("outliers", "peaked", "flat", "large"):
        yield case(usual, attention, types, size=128, values=values, **RAGGED)
    for group in (*range(1, 10), 12, 16, 32):
        quick = usual and group in (1, 6, 9, 16)
        yield case(quick, attention, types, size=64, group=group, past=(300,), new=(1,))
    for window in (1, 7, 31, 32, 33, 256, 300, 1000):
        quick = window == 33 or (usual and window in (1, 300))
        batch = {"past": (0, 60, 600), "new": (37, 9, 1)}
        yield case(quick, attention, types, size=64, heads=1, window=window, **batch)
    for past in (1023, 1024, 4095, 4096):
        quick = usual and past == 1024
        yield case(quick, attention, types, size=64, heads=3, past=(past,), new=(1,))
    yield case(False, attention, types, size=128, heads=8, group=4, past=(2050,), new=(1,))
    yield case(False, attention, types, size=64, heads=3, past=(0,), new=(513,))
    yield case(False, attention, types, size=128, group=4, past=(1000, 0), new=(65, 64))
    if usual:
        yield case(False, attention, types, size=64, heads=1, past=(33_000,), new=(2,))


def _write_cases(types: Types) -> Iterator[OpCase]:
    usual = types == (DType.F16, DType.F16)
    for past, new in ((31, 1), (32, 1), (40, 0), (0, 97), (1000, 65)):
        quick, batch = usual and past < 100, {"past": (past,), "new": (new,)}
        yield case(quick, kv_write, types, size=64, heads=3, **batch)
        yield case(quick, rope_kv_write, types, size=64, heads=3, interleaved=True, **batch)
    for values in ("outliers", "large"):
        yield case(usual, kv_write, types, size=128, values=values, **RAGGED)
    yield case(usual, kv_write, types, size=192, value_size=128, **RAGGED)
    yield case(usual, copy_pages, types, size=192, value_size=128)
    for interleaved, norms in ((False, "q"), (True, "k")):
        rope = {"interleaved": interleaved, "norms": norms, "pairs": 13}
        yield case(usual, rope_kv_write, types, size=80, value_size=64, **rope, **RAGGED)
