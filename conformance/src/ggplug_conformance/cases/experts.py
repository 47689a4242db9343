"""Cases of a mixture of experts. Each token makes `top` choices among `experts`."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Literal

import numpy as np

from ggplug.graph import Activation, Array, DType, Extent, Tensor, ops
from ggplug_conformance.cases.grid import WEIGHT_TYPES, case, odd_width, of_type
from ggplug_conformance.cases.rows import TOKENS, logits
from ggplug_conformance.draw import Draw, Pattern, floats
from ggplug_conformance.scenario import Arrays, Scenario, graph_of
from ggplug_conformance.trial import OpCase

Routing = Literal["even", "skewed", "same"]

F32, Q8_0 = DType.F32, DType.Q8_0


def route(
    draw: Draw,
    dtype: DType,
    experts: int,
    top: int,
    scales: bool = False,
    values: str = "normal",
    t: Sequence[int] = TOKENS,
    sigmoid: bool = False,
    bias: bool = False,
    normalized: bool = True,
    groups: tuple[int, int] = (1, 1),
) -> Scenario:
    """`groups` has how many there are, and how many are used."""
    x = floats("logits", experts)
    factors, lifts = (draw.vector(experts) if present else None for present in (scales, bias))
    graph = graph_of(ops.Route(x, top, factors, sigmoid, lifts, normalized, *groups))
    # The sigmoids of large values are so close that rounding would decide between groups.
    spread = 0.25 if sigmoid else 1.0
    return draw.replays(
        graph, t, given=lambda rows: {x: spread * logits(draw, rows, experts, values)}
    )


def weighted_sum(
    draw: Draw, dtype: DType, width: int, top: int, t: Sequence[int] = TOKENS
) -> Scenario:
    graph = graph_of(ops.WeightedSum(floats("x", top * width), floats("shares", top)))
    return draw.replays(graph, t)


def _choices(
    draw: Draw, experts: int, top: int, routing: Routing
) -> tuple[Tensor, Callable[[int], Arrays]]:
    """The tensor of expert ids, and a function that draws its values for a row count."""
    ids = Tensor("ids", DType.I32, Extent.TOKENS, (top,))
    favour: Array = np.zeros(experts)
    if routing == "skewed":  # Every token wants the last expert, and none wants every third.
        favour = -1.5 * np.log1p(draw.rng.permutation(experts))
        favour[1::3], favour[-1] = -100, 100
    if routing == "same":
        favour = 100.0 * draw.rng.permutation(experts)

    def given(rows: int) -> Arrays:
        chosen = np.argsort(favour + draw.rng.gumbel(size=(rows, experts)))[:, -top:]
        return {ids: draw.rng.permuted(chosen, axis=1).astype(np.int32)}

    return ids, given


def expert_matmul(
    draw: Draw,
    dtype: DType,
    n: int,
    k: int,
    t: Sequence[int],
    experts: int = 5,
    top: int = 2,
    inputs: Literal["one", "each"] = "each",
    routing: Routing = "skewed",
    bias: bool = False,
    values: Pattern = "normal",
    spare: int = 3,
) -> Scenario:
    ids, given = _choices(draw, experts, top, routing)
    x, weight = floats("x", k if inputs == "one" else top * k), draw.stack(dtype, experts, n, k)
    op = ops.ExpertMatmul(x, weight, ids, draw.vector(experts * n) if bias else None)
    return draw.replays(graph_of(op), t, values, given=given, spare=spare)


def expert_glu(
    draw: Draw,
    dtype: DType,
    n: int,
    k: int,
    t: Sequence[int],
    experts: int = 5,
    top: int = 2,
    inputs: Literal["one", "each"] = "one",
    routing: Routing = "skewed",
    activation: Activation = Activation.SILU,
    biases: Sequence[int] = (0, 0),
    up: DType | None = None,
    values: Pattern = "normal",
) -> Scenario:
    """`biases` says whether the gate and the up weight have one."""
    ids, given = _choices(draw, experts, top, routing)
    x = floats("x", k if inputs == "one" else top * k)
    gate_weight, up_weight = (draw.stack(stored, experts, n, k) for stored in (dtype, up or dtype))
    vectors = (draw.vector(experts * n) if present else None for present in biases)
    op = ops.ExpertGlu(x, gate_weight, up_weight, ids, activation, *vectors)
    return draw.replays(graph_of(op), t, values, given=given)


def cases() -> Iterator[OpCase]:
    for experts, top in ((1, 1), (5, 5), (32, 4), (60, 6), (128, 8), (256, 8), (512, 10)):
        yield case(experts in (5, 256), route, F32, experts=experts, top=top)
        yield case(experts == 128, route, F32, experts=experts, top=top, scales=True)
    for values in ("ties", "equal", "rising", "large"):
        yield case(values in ("ties", "large"), route, F32, experts=256, top=8, values=values)
    yield from _router_cases()
    for width, top in ((1, 1), (17, 10), (512, 8), (211, 3), (2048, 8), (2880, 4)):
        yield case(width in (211, 512), weighted_sum, F32, width=width, top=top)
    for dtype in WEIGHT_TYPES:
        yield from of_type(dtype, _type_cases(dtype))
    yield from _argument_cases()
    # Qwen3 30B-A3B and gpt-oss 20B, with fewer experts to spare the oracle's memory.
    for t in ((1,), (64,)):
        yield case(False, expert_glu, DType.Q4_K, n=768, k=2048, t=t, experts=12, top=8)
        yield case(False, expert_matmul, DType.Q6_K, n=2048, k=768, t=t, experts=12, top=8)
        yield case(False, expert_matmul, DType.MXFP4, n=720, k=2880, t=t, experts=6, top=4)


def _router_cases() -> Iterator[OpCase]:
    # By whether they have sigmoids and a bias: DeepSeek V3's, V2's, and the two that are left.
    for sigmoid, bias in product((True, False), repeat=2):
        rules = {"sigmoid": sigmoid, "bias": bias, "normalized": sigmoid}
        yield case(True, route, F32, experts=264, top=6, **rules, groups=(8, 3))
        yield case(False, route, F32, experts=6, top=4, **rules, groups=(3, 2))
        yield case(False, route, F32, experts=384, top=8, **rules, scales=True)
    for values in ("equal", "large"):
        deepseek = {"experts": 64, "top": 4, "sigmoid": True, "groups": (4, 2)}
        yield case(values == "equal", route, F32, **deepseek, values=values)


def _type_cases(dtype: DType) -> Iterator[OpCase]:
    odd, paths = odd_width(dtype), (1, 0, 5, 29)
    yield case(True, expert_matmul, dtype, n=37, k=odd, t=paths)
    yield case(True, expert_glu, dtype, n=21, k=odd, t=paths)
    yield case(False, expert_matmul, dtype, n=64, k=odd, t=range(1, 14), inputs="one", bias=True)
    yield case(False, expert_matmul, dtype, n=131, k=256, t=(131,), routing="same")
    yield case(False, expert_matmul, dtype, n=19, k=512, t=(1, 256), values="spikes")
    yield case(False, expert_matmul, dtype, n=19, k=256, t=(1, 70), experts=128, top=8)
    yield case(False, expert_glu, dtype, n=64, k=256, t=(1, 131), biases=(1, 1))


def _argument_cases() -> Iterator[OpCase]:
    yield case(True, expert_matmul, Q8_0, n=19, k=64, t=(300,), routing="same")
    yield case(False, expert_matmul, Q8_0, n=19, k=64, t=(1, 3), spare=509)
    for experts in (128, 256):
        for routing in ("even", "skewed"):
            many = {"n": 19, "k": 64, "experts": experts, "top": 8, "routing": routing}
            quick = (experts == 256) == (routing == "even")
            yield case(quick and experts == 256, expert_matmul, Q8_0, **many, t=(1, 4, 70))
            yield case(quick and experts == 128, expert_glu, Q8_0, **many, t=(1, 4, 70))
            yield case(False, expert_matmul, Q8_0, **many, t=(513,))
    for up in (Q8_0, DType.F16):
        yield case(up is Q8_0, expert_glu, DType.Q4_K, n=21, k=256, t=(1, 29), up=up)

    small = {"n": 37, "k": odd_width(Q8_0), "t": (1, 29)}
    yield case(True, expert_matmul, Q8_0, **small, inputs="one", bias=True)
    yield case(False, expert_matmul, Q8_0, **small, bias=True)
    yield case(False, expert_matmul, Q8_0, **small, experts=1, top=1)
    yield case(False, expert_matmul, Q8_0, **small, experts=3, top=3)
    for values in ("even", "outliers", "zeros", "large", "tiny"):
        yield case(values == "even", expert_matmul, Q8_0, **small, values=values)
    clamped = {"activation": Activation.CLAMPED_SILU, "values": "wide"}
    yield case(True, expert_glu, DType.MXFP4, **small, **clamped, biases=(1, 1))
    yield case(True, expert_glu, Q8_0, **small, activation=Activation.GELU, inputs="each")
    yield case(False, expert_glu, F32, **small, activation=Activation.GELU)
    yield case(False, expert_glu, Q8_0, **small, activation=Activation.SIGMOID)
    for biases in ((1, 0), (0, 1)):
        yield case(False, expert_glu, Q8_0, **small, biases=biases)
