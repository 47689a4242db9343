"""Cases of the ops that need neither a matrix nor a cache."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence

import numpy as np

from ggplug.graph import Activation, Array, DType, Extent, SampleRule, Tensor, Weight, ops
from ggplug_conformance.cases.grid import case
from ggplug_conformance.draw import Draw, Pattern, floats, indices
from ggplug_conformance.scenario import Arrays, Scenario, graph_of
from ggplug_conformance.trial import OpCase

F32 = DType.F32
WIDTHS = (1, 7, 15, 16, 17, 211, 576, 1025, 4096, 12_288)
QUICK_WIDTHS = (1, 211, 4096)
HEAD_SIZES = (64, 80, 96, 100, 128, 256, 512)
TOKENS = (1, 0, 7, 37)
# So many draws of a run fall at the edge between two candidates, where a weight that is off shows.
EDGE_ROWS = 12


def add(draw: Draw, dtype: DType, width: int, addend: str, t: Sequence[int] = TOKENS) -> Scenario:
    other = draw.vector(width, dtype) if addend == "bias" else floats(addend, width)
    return draw.replays(graph_of(ops.Add(floats("x", width), other)), t)


def mul(draw: Draw, dtype: DType, width: int, factor: str, t: Sequence[int] = TOKENS) -> Scenario:
    other = draw.vector(width, dtype) if factor == "vector" else floats(factor, width)
    return draw.replays(graph_of(ops.Mul(floats("x", width), other)), t)


def glu(
    draw: Draw,
    dtype: DType,
    width: int,
    activation: Activation = Activation.SILU,
    gates: int = 0,
    values: Pattern = "normal",
    t: Sequence[int] = TOKENS,
) -> Scenario:
    graph = graph_of(ops.Glu(floats("gate", gates or width), floats("up", width), activation))
    return draw.replays(graph, t, values)


def scale(
    draw: Draw,
    dtype: DType,
    width: int,
    factor: float,
    cap: float | None = None,
    t: Sequence[int] = TOKENS,
) -> Scenario:
    return draw.replays(graph_of(ops.Scale(floats("x", width), factor, cap)), t)


def slice(
    draw: Draw, dtype: DType, run: int, start: int, size: int, runs: int, t: Sequence[int] = TOKENS
) -> Scenario:
    return draw.replays(graph_of(ops.Slice(floats("x", run * runs), run, start, size)), t)


def hadamard(draw: Draw, dtype: DType, size: int, runs: int, t: Sequence[int] = TOKENS) -> Scenario:
    return draw.replays(graph_of(ops.Hadamard(floats("x", size * runs), size)), t)


def rms_norm(
    draw: Draw,
    dtype: DType,
    width: int,
    runs: int = 1,
    values: Pattern = "normal",
    eps: float = 1e-5,
    t: Sequence[int] = TOKENS,
) -> Scenario:
    op = ops.RmsNorm(floats("x", width * runs), draw.vector(width, dtype), eps)
    return draw.replays(graph_of(op), t, values)


def gather(draw: Draw, dtype: DType, width: int, t: Sequence[int] = TOKENS) -> Scenario:
    x, picked = floats("x", width), indices("rows", Extent.OUTPUTS)

    def given(rows: int) -> Arrays:
        """From more rows than are picked: the last, then others in any order, some twice."""
        chosen = [rows + 1, *draw.rng.integers(rows + 2, size=rows)][:rows]
        return {x: draw.rows(rows + 2, width), picked: np.array(chosen, np.int32)}

    return draw.replays(graph_of(ops.Gather(x, picked)), t, given=given)


def frequencies(pairs: int) -> Weight:
    return Weight.from_floats("frequencies", 10_000.0 ** -(np.arange(pairs) / pairs))


def rope(
    draw: Draw,
    dtype: DType,
    size: int,
    interleaved: bool,
    pairs: int = 0,
    below: int = 4096,
    magnitude: float = 1.0,
    t: Sequence[int] = TOKENS,
) -> Scenario:
    x, positions = floats("x", 3 * size), indices("positions")
    op = ops.Rope(x, positions, frequencies(pairs or size // 2), size, interleaved, magnitude)

    def given(rows: int) -> Arrays:
        chosen = [below - 1, 0, *draw.rng.integers(below, size=rows)][:rows]
        return {positions: np.array(chosen, np.int32)}

    return draw.replays(graph_of(op), t, given=given)


def logits(draw: Draw, rows: int, width: int, values: str) -> Array:
    x, rng = 4 * draw.rows(rows, width), draw.rng
    # The last place, where a loop's remainder falls, holds the first row's largest value.
    x[:1, -1] = x[:1].max(initial=0) + 1
    match values:
        case "ties":
            x = np.round(x / 4) + np.float32(0)  # Adding zero turns −0 into 0.
        case "equal":
            x[:] = -3
        case "rising":
            x.sort(axis=1)
        case "large":
            x = 30 * x + np.float32(5000) * rng.choice(np.array([-1, 1], np.float32), (rows, 1))
        case "masked":
            x[:, :-2][rng.random((rows, width - 2)) < 0.9] = -np.inf
        case "nan" | "inf":
            odd = np.arange(0, rows, 2)
            x[odd, [width - 1, 0, *rng.integers(width, size=rows)][: len(odd)]] = float(values)
    return x


def top_k(
    draw: Draw,
    dtype: DType,
    width: int,
    k: int,
    values: str = "normal",
    t: Sequence[int] = (1, 0, 5),
) -> Scenario:
    x = floats("logits", width, Extent.OUTPUTS)
    return draw.replays(
        graph_of(ops.TopK(x, k)), t, given=lambda n: {x: logits(draw, n, width, values)}
    )


def log_sum_exp(
    draw: Draw, dtype: DType, width: int, values: str = "normal", t: Sequence[int] = (1, 0, 7)
) -> Scenario:
    x = floats("logits", width, Extent.OUTPUTS)
    return draw.replays(
        graph_of(ops.LogSumExp(x)), t, given=lambda n: {x: logits(draw, n, width, values)}
    )


def sample(
    draw: Draw, dtype: DType, width: int, values: str = "normal", t: Sequence[int] = (1, 0, 40)
) -> Scenario:
    x, rng = floats("logits", width, Extent.OUTPUTS), draw.rng
    ids, rules = (
        Tensor(name, DType.I32, x.rows, (size,)) for name, size in (("ids", width), ("rules", 5))
    )

    def rule(row: int, ranked: Array) -> SampleRule:
        own = SampleRule.of(
            int(rng.choice((0, 2, 40, width, 1000))),
            rng.choice((0, 0.5, 0.95, 0.95, 1, 1)),
            rng.choice((0, 0, 0.001, 0.05, 1)),
            rng.choice((0.001, 0.1, 0.8, 1, 5, 1000)),
        )
        if row >= EDGE_ROWS:
            return own.at(rng.random())
        numbers = range(2**30)

        def rank(number: int) -> int:
            return own._replace(number=number).rank(ranked)

        edge = bisect_left(numbers, int(rng.integers(rank(numbers[-1]) + 1)), key=rank)
        return own._replace(number=max(edge - int(rng.integers(2)), 0))

    def given(rows: int) -> Arrays:
        best, order = ops.TopK.reference(logits(draw, rows, 2 * width + 1, values), width)
        table = np.array([rule(*row) for row in enumerate(best)], np.int32).reshape(
            rows, rules.width
        )
        return {x: best, ids: order, rules: table}

    return draw.replays(graph_of(ops.Sample(x, ids, rules)), t, given=given)


def cases() -> Iterator[OpCase]:
    yield from _elementwise_cases()
    yield from _head_cases()
    yield from _reduction_cases()


def _elementwise_cases() -> Iterator[OpCase]:
    for width in WIDTHS:
        quick = width in QUICK_WIDTHS
        yield case(quick, add, F32, width=width, addend="residual")
        yield case(quick, add, F32, width=width, addend="bias")
        for other in ("gate", "vector"):
            yield case(width == 211, mul, F32, width=width, factor=other)
        yield case(quick, glu, F32, width=width)
        yield case(quick, rms_norm, F32, width=width)
        yield case(quick, gather, F32, width=width)
        yield case(width == 211, scale, F32, width=width, factor=-1.7)
    yield case(True, add, F32, width=100, addend="x")
    yield case(True, mul, F32, width=100, factor="x")
    yield case(False, add, F32, width=3, addend="bias", t=(65_537,))
    for dtype in (DType.F16, DType.BF16):
        yield case(False, add, dtype, width=211, addend="bias")
        yield case(False, rms_norm, dtype, width=211)
    for values in ("outliers", "large", "tiny", "zeros"):
        yield case(True, glu, F32, width=211, values=values)
        yield case(True, rms_norm, F32, width=576, values=values)
    yield case(True, rms_norm, F32, width=576, values="tiny", eps=1e-6)
    for activation in (Activation.GELU, Activation.SIGMOID, Activation.CLAMPED_SILU):
        yield case(True, glu, F32, width=211, activation=activation, values="wide")
        yield case(False, glu, F32, width=4096, activation=activation)
        for values in ("outliers", "large", "tiny", "zeros"):
            quick = activation is Activation.GELU and values == "large"
            yield case(quick, glu, F32, width=211, activation=activation, values=values)
    for width in (1, 211, 2048):
        yield case(width == 211, glu, F32, width=width, activation=Activation.SIGMOID, gates=1)
    # The second factor overflows a tanh that is made of exponentials.
    for width, factor in ((211, 15), (211, 900), (262_144, 15)):
        yield case(width == 211, scale, F32, width=width, factor=factor, cap=30)


def _head_cases() -> Iterator[OpCase]:
    for size in (2, 4, 8, 16, 32, 64, 128):
        yield case(size in (2, 16, 128), hadamard, F32, size=size, runs=5)
        yield case(False, hadamard, F32, size=size, runs=4096 // size)
    for run, start, size, runs in ((23, 5, 11, 3), (512, 256, 256, 4), (1, 0, 1, 1), (7, 6, 1, 9)):
        yield case(size > 1, slice, F32, run=run, start=start, size=size, runs=runs)
    yield case(False, slice, F32, run=8960, start=0, size=256, runs=1)
    for size in HEAD_SIZES:
        yield case(size in (100, 128), rms_norm, F32, width=size, runs=5)
        for interleaved in (False, True):
            yield case(size in (64, 100), rope, F32, size=size, interleaved=interleaved)
    for interleaved in (False, True):
        yield case(True, rope, F32, size=80, interleaved=interleaved, pairs=13)
        yield case(True, rope, F32, size=128, interleaved=interleaved, below=131_072)
        yield case(False, rope, F32, size=2, interleaved=interleaved)
        partial = {"size": 80, "interleaved": interleaved, "pairs": 13}
        yield case(interleaved, rope, F32, **partial, magnitude=1.35)


def _reduction_cases() -> Iterator[OpCase]:
    for width in (1, 17, 64, 1031, 49_152, 151_936):
        quick = width in (1, 17, 1031, 49_152)
        yield case(quick, log_sum_exp, F32, width=width)
        for k in sorted({1, min(width, 64)}):
            yield case(quick and (k > 1 or width < 2000), top_k, F32, width=width, k=k)
    for values in ("ties", "equal", "rising", "large", "masked"):
        yield case(True, top_k, F32, width=521, k=64, values=values)
        yield case(False, top_k, F32, width=32_000, k=40, values=values)
    for values in ("equal", "rising", "large", "masked", "nan", "inf"):
        yield case(True, log_sum_exp, F32, width=521, values=values)
        yield case(False, log_sum_exp, F32, width=32_000, values=values)
    for values in ("ties", "equal", "large", "masked"):
        yield case(values != "equal", sample, F32, width=64, values=values)
    for width in (1, 17, 64):
        yield case(width > 1, sample, F32, width=width)
