"""Cases of the ops that text encoders and vision towers add."""

from collections.abc import Iterator, Sequence

import numpy as np

from ggplug.graph import Array, DType, Extent, Tensor, Weight, ops
from ggplug_conformance.cases.grid import case
from ggplug_conformance.cases.rows import QUICK_WIDTHS, TOKENS, WIDTHS, frequencies
from ggplug_conformance.cases.sizes import TOKENS as ENGINE_TOKENS
from ggplug_conformance.draw import Draw, Pattern, floats
from ggplug_conformance.scenario import Arrays, Scenario, graph_of
from ggplug_conformance.trial import OpCase

F32 = DType.F32


def layer_norm(
    draw: Draw,
    dtype: DType,
    width: int,
    values: Pattern = "normal",
    mean: float = 1,
    t: Sequence[int] = TOKENS,
) -> Scenario:
    """A large mean ruins a variance that is taken as mean(x²) − mean(x)²."""
    x = floats("x", width)
    op = ops.LayerNorm(x, draw.vector(width, dtype), draw.vector(width, dtype), 1e-5)
    return draw.replays(graph_of(op), t, given=lambda n: {x: draw.rows(n, width, values) + mean})


def gelu(
    draw: Draw,
    dtype: DType,
    width: int,
    exact: bool,
    values: Pattern = "normal",
    t: Sequence[int] = TOKENS,
) -> Scenario:
    return draw.replays(graph_of(ops.Gelu(floats("x", width), exact)), t, values)


def clamp(draw: Draw, dtype: DType, width: int, t: Sequence[int] = TOKENS) -> Scenario:
    return draw.replays(graph_of(ops.Clamp(floats("x", width), -0.5, 1.25)), t)


def axial_rope(
    draw: Draw,
    dtype: DType,
    size: int,
    pairs: int,
    gap: int,
    axes: int,
    below: int = 4096,
    t: Sequence[int] = TOKENS,
) -> Scenario:
    x, positions = floats("x", 3 * size), Tensor("positions", DType.I32, Extent.TOKENS, (axes,))
    chosen = Weight.from_floats("axes", draw.rng.permutation(np.arange(pairs) % axes))
    op = ops.AxialRope(x, positions, frequencies(pairs), chosen, size, gap)

    def given(rows: int) -> Arrays:
        return {positions: draw.rng.integers(below, size=(rows, axes), dtype=np.int32)}

    return draw.replays(graph_of(op), t, given=given)


def _texts(draw: Draw, rows: int, texts: int) -> Array:
    """Spans that tile the rows. The first has one row, if there are several."""
    cuts = [1, *draw.rng.integers(rows + 1, size=texts - 2)] if texts > 1 and rows else []
    edges = np.unique([0, *cuts, rows])
    return np.stack([edges[:-1], edges[1:]], axis=1).astype(np.int32)


def span_attention(
    draw: Draw,
    dtype: DType,
    size: int,
    spans: str,
    heads: int = 2,
    group: int = 1,
    texts: int = 4,
    scale: float = 0,
    values: Pattern = "normal",
    t: Sequence[int] = (1, 0, 7, 83),
) -> Scenario:
    """`spans` is `whole` texts, `causal` ones, a `window` on both sides, or `any`."""
    q, k, v = floats("q", heads * group * size), *(floats(name, heads * size) for name in "kv")
    table = Tensor("spans", DType.I32, Extent.TOKENS, (2,))

    def given(rows: int) -> Arrays:
        edges, own = _texts(draw, rows, texts), np.arange(rows)
        starts, stops = np.repeat(edges, edges[:, 1] - edges[:, 0], axis=0).T
        match spans:
            case "causal":
                stops = own + 1
            case "window":
                starts, stops = np.maximum(starts, own - 9), np.minimum(stops, own + 10)
            case "any":
                starts, stops = np.sort(draw.rng.integers(max(rows, 1), size=(2, rows)), axis=0)
                stops += 1
        pairs = np.stack([starts, stops], axis=1).astype(np.int32)
        return {table: pairs, v: draw.rows(rows, v.width, values)}

    op = ops.SpanAttention(q, k, v, table, size, scale or size**-0.5)
    return draw.replays(graph_of(op), t, given=given)


def span_mean(
    draw: Draw, dtype: DType, width: int, texts: int = 5, t: Sequence[int] = TOKENS
) -> Scenario:
    table = Tensor("spans", DType.I32, Extent.OUTPUTS, (2,))
    graph = graph_of(ops.SpanMean(floats("x", width), table))
    return draw.replays(
        graph, t, given=lambda rows: {table: _texts(draw, rows, texts)[::-1].copy()}
    )


def cases() -> Iterator[OpCase]:
    big = {"t": ENGINE_TOKENS}
    yield case(True, layer_norm, F32, width=7, **big)
    yield case(True, gelu, F32, width=7, exact=True, **big)
    yield case(True, clamp, F32, width=7, **big)
    yield case(True, axial_rope, F32, size=4, pairs=2, gap=2, axes=2, below=262_144, **big)
    yield case(True, span_attention, F32, size=8, spans="whole", texts=2, **big)
    yield case(True, span_mean, F32, width=7, texts=600, **big)
    yield case(False, span_mean, F32, width=3, texts=2, t=(65_537,))
    for width in WIDTHS:
        quick = width in QUICK_WIDTHS
        yield case(quick, layer_norm, F32, width=width)
        yield case(quick, span_mean, F32, width=width)
        yield case(width == 211, clamp, F32, width=width)
        for exact in (False, True):
            yield case(width == 211, gelu, F32, width=width, exact=exact)
    for dtype in (DType.F16, DType.BF16):
        yield case(False, layer_norm, dtype, width=211)
    for values in ("outliers", "large", "tiny", "zeros"):
        yield case(values == "tiny", layer_norm, F32, width=384, values=values, mean=0)
        for exact in (False, True):
            yield case(values == "large", gelu, F32, width=211, exact=exact, values=values)
    yield case(True, layer_norm, F32, width=384, mean=3000)
    for size, pairs, gap, axes in (
        (128, 64, 64, 3),
        (256, 32, 32, 3),
        (72, 36, 18, 2),
        (6, 2, 1, 4),
    ):
        yield case(size < 256, axial_rope, F32, size=size, pairs=pairs, gap=gap, axes=axes)
    yield from _attention_cases()


def _attention_cases() -> Iterator[OpCase]:
    quick = {"whole": (32, 72), "causal": (128,), "window": (256,), "any": (20,)}
    for spans, sizes in quick.items():
        for size in (20, 32, 64, 72, 80, 128, 256, 512):
            group = 3 if size > 80 else 1
            yield case(size in sizes, span_attention, F32, size=size, spans=spans, group=group)
    yield case(False, span_attention, F32, size=64, spans="whole", heads=12, texts=1, t=(1024,))
    yield case(False, span_attention, F32, size=16, spans="causal", texts=1, t=(2100,))
    yield case(True, span_attention, F32, size=64, spans="whole", values="overflow")
    yield case(True, span_attention, F32, size=64, spans="whole", scale=20)
