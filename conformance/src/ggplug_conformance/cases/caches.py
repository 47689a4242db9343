"""Cases of the ops that use a cache. Its layout is opaque, so attention reads every write back."""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from ggplug.graph import CACHE_TYPES, DType, Extent, Graph, Weight, ops
from ggplug.models.kit.step import PAGE_SIZE
from ggplug_conformance.cases.grid import case
from ggplug_conformance.cases.pages import LAST_POSITIONS, Pages, Types
from ggplug_conformance.cases.rows import HEAD_SIZES, frequencies
from ggplug_conformance.draw import Draw, floats, indices
from ggplug_conformance.scenario import Run, Scenario, graph_of
from ggplug_conformance.ties import PLAIN_TYPES
from ggplug_conformance.trial import OpCase

F32, F16, Q8_0, Q4_0, Q4_K = DType.F32, DType.F16, DType.Q8_0, DType.Q4_0, DType.Q4_K
USUAL = (F16, F16)
# The quick tier has each type as keys and as values, at a head size of its own.
QUICK_SIZES = {
    (F32, F32): 100,
    (F32, F16): 64,
    (F16, F32): 80,
    (DType.BF16, DType.Q5_K): 96,
    (Q8_0, Q8_0): 100,
    (DType.Q5_0, DType.BF16): 80,
    (Q4_0, Q4_0): 64,
    (Q4_K, Q4_K): 100,
    (DType.Q5_K, DType.Q5_0): 128,
}
# Query heads per KV head, by head size.
GROUPS = dict(zip(HEAD_SIZES, (3, 1, 2, 7, 4, 8, 5), strict=True))

# Sequences, by the positions that each has cached and the tokens that the step adds to it.
RAGGED = {"past": (0, 31, 70, 5), "new": (9, 3, 1, 0)}
DECODE = {"past": (70,), "new": (1,)}
PREFILL = {"past": (27,), "new": (43,)}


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
    sinks: float = 0,
    recent: bool = False,
    ahead: bool = False,
    latent: bool = False,
    values: str = "normal",
) -> Scenario:
    """The heads' sinks run from −`sinks` to `sinks`."""
    lengths = [a + b for a, b in zip(past, new, strict=True)]
    if values == "normal" and max(lengths) > 256:
        values = "mild"  # Near-equal attention weights expose one position too many or too few.
    pages = Pages(draw, types, lengths, heads, size, value_size or size, recent=recent)
    scores = draw.rng.permutation(np.linspace(sinks, -sinks, heads * group))
    extra = pages.recent | ({"sinks": Weight.from_floats("sinks", scores)} if sinks else {})
    extra |= {"last_positions": LAST_POSITIONS} if ahead else {}
    if latent:
        extra |= {"value_q": floats("value_q", heads * group * pages.cache.value_size)}
        scale = scale or (size + pages.cache.value_size) ** -0.5
    subject, everything = pages.reader(group, scale, window=window, **extra), pages.first(lengths)
    runs = (
        pages.poison(pages.writer()),
        pages.run(pages.writer(), everything, values),
        pages.poison(subject, everything[-(sum(new) + 3) :]),
        pages.run(subject, pages.tokens(past, new), values),
    )
    return Scenario(subject, runs)


def _written(
    pages: Pages, subject: Graph, past: Sequence[int], new: Sequence[int], values: str
) -> Scenario:
    # A separate graph, made distinct by its input names, writes the past positions. So the
    # subject's rows past the live count keep their NaN, and the addresses of cached positions.
    filler = pages.writer("past_")
    everything = pages.first([a + b for a, b in zip(past, new, strict=True)])
    readers = dict.fromkeys((pages.reader(), pages.reader(**pages.recent)))
    runs = (
        pages.poison(filler),
        pages.poison(subject, everything[: sum(new) + 3]),
        pages.run(filler, pages.first(past)),
        pages.run(subject, pages.tokens(past, new), values),
        *(pages.run(reader, everything[-128:]) for reader in readers),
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
    return _written(pages, pages.writer(), past, new, values)


def rope_kv_write(
    draw: Draw,
    types: Types,
    size: int,
    past: Sequence[int],
    new: Sequence[int],
    interleaved: bool = False,
    norms: str = "",
    heads: int = 2,
    pairs: int = 0,
    value_size: int = 0,
    magnitude: float = 1.0,
    hadamards: Sequence[int] = (0, 0),
    recent: bool = False,
    values: str = "normal",
) -> Scenario:
    """`hadamards` has the sizes for keys and for values, or 0 for none."""
    lengths = np.add(past, new).tolist()
    pages = Pages(draw, types, lengths, heads, size, value_size or size, recent=recent)
    q_norm, k_norm = (draw.vector(size) if name in norms else None for name in "qk")
    op = ops.RopeKVWrite(
        pages.cache,
        floats("q", 3 * heads * size),
        pages.k,
        pages.v,
        *pages.addresses,
        frequencies(pairs or size // 2),
        interleaved,
        q_norm,
        k_norm,
        0.25 if norms else None,  # An eps this large shows whether it is used.
        magnitude,
        hadamards[0] or None,
        hadamards[1] or None,
        **pages.recent,
    )
    return _written(pages, graph_of(op), past, new, values)


def copy_pages(draw: Draw, types: Types, size: int, value_size: int = 0) -> Scenario:
    """Forks a sequence of three pages, then rewrites the original, and copies back one page."""
    length = 2 * PAGE_SIZE + 5
    pages = Pages(draw, types, (length, length), 3, size, value_size or size)
    sources, targets = indices("sources", Extent.COPIES), indices("targets", Extent.COPIES)
    subject, writer = graph_of(ops.CopyPages(pages.cache, sources, targets)), pages.writer()
    original, fork = pages.table.entries[:, :3]
    runs = (
        pages.poison(writer),
        pages.run(writer, pages.first((length, 0))),
        Run(subject, {sources: original, targets: fork}),
        pages.run(writer, pages.first((length, 0))),
        Run(subject, {sources: original[:0], targets: fork[:0]}),
        Run(subject, {sources: fork[:1], targets: original[:1]}),
        pages.run(pages.reader(), pages.tokens((length - 9, length - 9), (9, 9))),
    )
    return Scenario(subject, runs)


def cases() -> Iterator[OpCase]:
    yield from _argument_cases()
    yield from _latent_cases()
    # Contract cases reuse an op's last quick case, and floats are the quickest to check.
    for types in product(CACHE_TYPES[::-1], CACHE_TYPES[::-1]):
        yield from _pair_cases(types)
        if set(types) <= set(PLAIN_TYPES):
            yield from _rope_cases(types)
        if set(types) <= set(PLAIN_TYPES) or types[0] is types[1]:
            yield from _attention_cases(types)
            yield from _write_cases(types)


def _rotations(types: Types, size: int) -> dict[str, object]:
    """The hadamards that a model would ask for."""
    sizes = tuple(min(size & -size, 128) * (dtype.block_size > 1) for dtype in types)
    return {"hadamards": sizes} if any(sizes) else {}


def _pair_cases(types: Types) -> Iterator[OpCase]:
    """Every head size in attention. The other ops treat keys and values apart, and need fewer."""
    sizes = (64, 100) if types == USUAL else (QUICK_SIZES.get(types),)
    is_plain = set(types) <= set(PLAIN_TYPES)
    for size, group in GROUPS.items():
        quick = types == USUAL or (is_plain and size in sizes)
        yield case(quick, attention, types, size=size, group=group, **RAGGED)
        if types[0] is types[1] or size in sizes:
            yield case(size in sizes, kv_write, types, size=size, **RAGGED)
            yield case(size in sizes, copy_pages, types, size=size)
            if not is_plain:
                rotations = _rotations(types, size)
                yield case(size in sizes, rope_kv_write, types, size=size, **RAGGED, **rotations)
    size, quick = QUICK_SIZES.get(types, 64), types in QUICK_SIZES
    for batch in (DECODE, PREFILL):
        yield case(quick, attention, types, size=size, group=GROUPS[size], **batch)
    if types[0] is not types[1] and not quick:
        yield case(False, kv_write, types, size=80, **RAGGED)
        yield case(False, copy_pages, types, size=80)
        yield case(False, rope_kv_write, types, size=80, **PREFILL, **_rotations(types, 80))


def _rope_cases(types: Types) -> Iterator[OpCase]:
    sizes = (64, 100) if types == USUAL else (QUICK_SIZES[types],)
    for size, interleaved, norms in product(HEAD_SIZES, (False, True), ("", "qk")):
        quick = size in sizes and (interleaved == bool(norms)) == (size == 100)
        extra = {"interleaved": interleaved} | ({"norms": norms} if norms else {})
        quick = quick and (types == USUAL or not norms)
        yield case(quick, rope_kv_write, types, size=size, **RAGGED, **extra)


def _attention_cases(types: Types) -> Iterator[OpCase]:
    usual = types == USUAL
    edges = {"past": (0, 31, 32, 254, 255, 256, 511, 512), "new": (1,) * 8}
    yield case(usual or types == (Q8_0, Q8_0), attention, types, size=64, heads=1, **edges)
    yield case(usual, attention, types, size=64, heads=1, past=(0,), new=(70,))
    yield case(usual, attention, types, size=64, heads=1, past=(240,), new=(35,))
    yield case(usual, attention, types, size=64, past=(40,), new=(0,))
    yield case(usual, attention, types, size=192, value_size=128, **RAGGED)
    yield case(usual, attention, types, size=64, scale=0.3, **RAGGED)
    yield case(usual, attention, types, size=256, values="twenties", **RAGGED)
    for values in ("outliers", "peaked", "flat", "large"):
        yield case(usual, attention, types, size=128, values=values, **RAGGED)
    for group in (*range(1, 10), 12, 16, 32) if set(types) <= set(PLAIN_TYPES) else (1, 9, 16):
        quick = usual and group in (1, 6, 9, 16)
        yield case(quick, attention, types, size=64, group=group, past=(300,), new=(1,))
    for window in (1, 7, 31, 32, 33, 256, 300, 1000) if usual else (1, 33, 300):
        quick = usual and window in (1, 33, 300)
        batch = {"past": (0, 60, 600), "new": (37, 9, 1)}
        yield case(quick, attention, types, size=64, heads=1, window=window, **batch)
    for past in (1023, 1024, 4095, 4096) if usual else (4096,):
        yield case(past == 1024, attention, types, size=64, heads=3, past=(past,), new=(1,))
    yield case(False, attention, types, size=64, heads=3, past=(0,), new=(513,))
    yield case(False, attention, types, size=128, group=4, past=(1000, 0), new=(65, 64))
    if usual or types in ((Q8_0, Q8_0), (Q4_K, Q4_K)):
        yield case(False, attention, types, size=128, heads=8, group=4, past=(2050,), new=(1,))
        yield case(False, attention, types, size=64, heads=1, past=(33_000,), new=(2,))


def _write_cases(types: Types) -> Iterator[OpCase]:
    usual = types == USUAL
    for past, new in ((31, 1), (32, 1), (40, 0), (0, 97), (1000, 65)):
        quick, batch = usual and past < 100, {"past": (past,), "new": (new,)}
        yield case(quick, kv_write, types, size=64, heads=3, **batch)
        yield case(quick, rope_kv_write, types, size=64, heads=3, interleaved=True, **batch)
    for values in ("outliers", "large"):
        yield case(usual, kv_write, types, size=128, values=values, **RAGGED)
    if types[0].block_size > 1:
        size, coarse = QUICK_SIZES.get(types, 64), types[0] in (Q4_0, Q4_K)
        for values in ("zeros", "lopsided"):
            yield case(coarse, kv_write, types, size=size, values=values, **PREFILL)
        # A K-quant's blocks end inside a head, and the last is mostly padding.
        yield case(types[0] is Q4_K, kv_write, types, size=96, heads=3, **PREFILL)
        yield case(False, kv_write, types, size=128, heads=8, **PREFILL)
        huge = {"size": 128, "values": "outliers", "hadamards": (128, 128)}
        yield case(types[0] is Q4_0, rope_kv_write, types, **huge, **PREFILL)
    yield case(usual, kv_write, types, size=192, value_size=128, **RAGGED)
    yield case(usual, copy_pages, types, size=192, value_size=128)
    for interleaved, norms in ((False, "q"), (True, "k")):
        rope = {"interleaved": interleaved, "norms": norms, "pairs": 13}
        yield case(usual, rope_kv_write, types, size=80, value_size=64, **rope, **RAGGED)


def _argument_cases() -> Iterator[OpCase]:
    coarse, far = (Q4_0, Q4_0), {"past": (600,), "new": (1,)}
    # A sink counts once, however the positions are split, and may dwarf every score.
    yield case(True, attention, USUAL, size=64, sinks=4, **RAGGED)
    yield case(True, attention, USUAL, size=64, sinks=7, **far)
    yield case(True, attention, USUAL, size=64, sinks=100, window=33, **PREFILL)
    images = {"past": (3, 70, 45), "new": (97, 1, 9), "ahead": True}
    for window in (None, 7, 40):
        yield case(window != 40, attention, USUAL, size=64, window=window, **images)
        yield case(False, attention, (Q8_0, Q8_0), size=256, window=window, **images)
        twins = {"window": window, "recent": True}
        yield case(window == 40, attention, (Q4_0, Q4_0), size=64, **twins, **images)
    yield case(True, attention, USUAL, size=64, window=7, past=(30,), new=(3,), ahead=True)
    yield case(False, attention, USUAL, size=64, group=8, sinks=4, past=(0,), new=(131,))

    # Each height of a tile of queries, for quants of each width.
    heights = {"heads": 1, "group": 1, "past": (3,) * 8, "new": range(1, 9)}
    for dtype in (Q8_0, DType.Q5_0, Q4_0):
        yield case(True, attention, (dtype, dtype), size=32, **heights)

    edges = {"past": (0, 31, 32, 63, 256, 287), "new": (1,) * 6}
    for types in (coarse, (Q4_K, Q4_K), (Q8_0, DType.Q5_0), (DType.Q5_K, F16), USUAL):
        size, quick = QUICK_SIZES.get(types, 128), types == coarse
        twin = {"size": size, "group": GROUPS[size], "recent": True}
        yield case(types[0] is Q4_K, attention, types, **twin, **RAGGED)
        yield case(quick, attention, types, **twin, **PREFILL)
        yield case(quick, attention, types, **twin, **edges)
        yield case(quick, attention, types, **twin, **far)
        yield case(False, attention, types, **twin, past=(0,), new=(131,))
        for window in (7, 40):
            both = {"window": window, "sinks": 4}
            yield case(quick and window == 7, attention, types, **twin, **both, **RAGGED)
        for batch in (RAGGED, DECODE, PREFILL):
            rope = {"size": size, "recent": True, **_rotations(types, size), **batch}
            yield case(quick and batch is RAGGED, rope_kv_write, types, **rope, norms="qk")

    # An F32 cache has no quantization error that could hide a wrong rotation.
    exact = (F32, F32)
    yield case(True, rope_kv_write, exact, size=80, pairs=13, magnitude=1.35, **RAGGED)
    for size, hadamards in ((64, (64, 0)), (96, (0, 32)), (256, (128, 64)), (80, (16, 2))):
        rope = {"size": size, "hadamards": hadamards, "interleaved": size == 96}
        yield case(size == 256, rope_kv_write, exact, **rope, norms="qk", **PREFILL)
    everything = {"pairs": 16, "magnitude": 0.7, "hadamards": (64, 128), "recent": True}
    yield case(False, rope_kv_write, coarse, size=192, value_size=128, **everything, **RAGGED)


def _latent_cases() -> Iterator[OpCase]:
    deepseek = {"size": 64, "value_size": 512, "heads": 1, "group": 20, "latent": True}
    yield case(True, attention, USUAL, **deepseek, past=(140,), new=(1,))
    yield case(True, attention, USUAL, **deepseek, past=(27,), new=(7,))
    yield case(False, attention, USUAL, **deepseek, **RAGGED)
    yield case(False, attention, USUAL, **deepseek | {"group": 128}, past=(600,), new=(2,))
    yield case(False, attention, USUAL, **deepseek, values="overflow", **DECODE)
    yield case(False, attention, USUAL, **deepseek, values="overflow", past=(27,), new=(7,))
    odd = {"size": 20, "value_size": 70, "latent": True}
    yield case(False, attention, USUAL, **odd, window=33, sinks=4, **RAGGED)
    heights = {"heads": 1, "group": 1, "past": (3,) * 8, "new": range(1, 9)}
    for dtype in (F32, F16, DType.BF16):
        yield case(False, attention, (F16, dtype), **odd, **heights)
    for dtype in CACHE_TYPES:
        twin = {"recent": True} if dtype in (Q4_0, Q4_K) else {}
        yield case(dtype is Q4_K, attention, (dtype, dtype), **odd, **twin, **RAGGED)
        yield case(False, attention, (F16, dtype), **odd, **twin, **PREFILL)
