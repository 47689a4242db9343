"""Cases of the ops with recurrent state. Its layout is opaque, so later steps read it back."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ggplug.graph import Array, DType, Graph, RecurrentState, Tensor, Weight, ops
from ggplug.models.kit.step import POSITIONS, SEQUENCES, SLOT_TABLE, TOKEN_SLOTS
from ggplug_conformance.cases.grid import case
from ggplug_conformance.draw import Draw, Pattern, floats, poisoned
from ggplug_conformance.scenario import Run, Scenario, graph_of
from ggplug_conformance.trial import OpCase

F32 = DType.F32
SLOTS = 6
DRAFT_SLOTS = 300  # More than a byte can count.
ADDRESSES = (POSITIONS, SEQUENCES, SLOT_TABLE)


class Span(NamedTuple):
    """One sequence's tokens in a step, and its row of the slot table. `kept` has the slots that
    save the state after each of its first tokens."""

    position: int
    tokens: int
    source: int
    target: int
    kept: tuple[int, ...] = ()


Steps = Sequence[Sequence[Span]]


def _alone(counts: Sequence[int]) -> Steps:
    """One sequence, which moves to another slot in its second step."""
    starts = np.cumsum([0, *counts]).tolist()
    return [[Span(starts[i], n, 1 + (i > 1), 1 + (i > 0))] for i, n in enumerate(counts)]


def _crowd(n: int) -> Steps:
    """Sequences that start, pause, leave a snapshot and fork. The first starts with n tokens."""
    junk = Span(0, 0, -1, 2**31 - 1)
    return [
        [Span(0, n, 0, 0), Span(0, 1, 5, 1), junk, Span(0, 2, 2, 2)],
        [Span(2, 5, 2, 2), Span(1, 1, 1, 1), Span(n, 1, 0, 3)],
        [Span(n, 0, 2, 0)],
        # Two forks of the snapshot in slot 0, and a row without tokens that names used slots.
        [Span(n, 2, 0, 4), Span(7, 0, 2, 1), Span(n + 1, 3, 3, 3), Span(n, 1, 0, 5)],
        [junk, Span(0, 2, 2, 2)],
        [Span(2, 1, 1, 1)],
        [Span(at, 1, slot, slot) for slot, at in enumerate((n, 3, 2, n + 4, n + 2, n + 1))],
    ]


def _many(count: int, n: int) -> Steps:
    """Sequences that start, move to other slots at a position whose low 16 bits are zeros, and
    move back. Then the last takes n tokens."""
    return [
        [Span(0, 1, slot, slot) for slot in range(count)],
        [Span(2**16, 1, slot, count + slot) for slot in range(count)],
        [Span(2**16 + 1, 1, count + slot, slot) for slot in range(count)],
        [Span(2**16 + 2, n * (slot == count - 1), slot, slot) for slot in range(count)],
    ]


def _drafts(n: int) -> Steps:
    """Sequences that keep the state after some tokens, and then go back to each of those."""
    kept = (2, 3, *[-1] * (n - 4), 4)
    return [
        [Span(0, 3, 0, 0), Span(0, 2, 1, 1, (5,))],
        [Span(3, n, 0, 0, kept), Span(2, 2, 1, 1, (-1, DRAFT_SLOTS - 1))],
        [Span(at, 1, slot, slot) for slot, at in ((0, n + 3), (2, 4), (3, 5), (4, n + 2), (5, 1))],
        [Span(4, 1, DRAFT_SLOTS - 1, DRAFT_SLOTS - 1), Span(4, 1, 1, 1)],
    ]


def addressed(draw: Draw, spans: Sequence[Span]) -> dict[Tensor, Array]:
    """The address inputs, with the sequences' tokens in another order than their rows."""
    tokens = [
        (spans[row].position + i, row, (*spans[row].kept[i:], -1)[0])
        for row in draw.rng.permutation(len(spans))
        for i in range(spans[row].tokens)
    ]
    positions, sequences, kept = np.array(tokens, np.int32).reshape(-1, 3).T.copy()
    table = np.array([(span.source, span.target) for span in spans], np.int32)
    return {POSITIONS: positions, SEQUENCES: sequences, SLOT_TABLE: table, TOKEN_SLOTS: kept}


def _steps(t: Sequence[int], crowd: int, sequences: int, draft: int) -> Steps:
    if draft:
        return _drafts(draft)
    return _many(sequences, *t) if sequences else _crowd(crowd) if crowd else _alone(t)


def _state(name: str, size: int, sequences: int, draft: int) -> RecurrentState:
    return RecurrentState(name, DRAFT_SLOTS if draft else 2 * sequences or SLOTS, size)


def _played(
    graph: Graph, draw: Draw, steps: Steps, activations: Callable[[Tensor, int], Array]
) -> Scenario:
    def run(spans: Sequence[Span]) -> Run:
        given = addressed(draw, spans)
        rows = len(given[POSITIONS])
        return Run(
            graph,
            {
                tensor: given[tensor] if tensor in given else activations(tensor, rows)
                for tensor in graph.inputs
            },
        )

    longest = max(sum(span.tokens for span in spans) for spans in steps)
    everywhere = [Span(0, longest // SLOTS + 1, slot, slot) for slot in range(SLOTS)]
    return Scenario(graph, (poisoned(graph, run(everywhere).inputs), *map(run, steps)))


def causal_conv(
    draw: Draw,
    dtype: DType,
    width: int,
    taps: int = 4,
    t: Sequence[int] = (),
    crowd: int = 0,
    sequences: int = 0,
    values: Pattern = "normal",
    name: str = "state",
    draft: int = 0,
    silu: bool = True,
    bias: bool = False,
) -> Scenario:
    state, kept = _state(name, (taps - 1) * width, sequences, draft), TOKEN_SLOTS if draft else None
    weight = draw.vector(width * taps, dtype)
    offsets = draw.vector(width, dtype) if bias else None
    op = ops.CausalConv(state, floats("x", width), weight, *ADDRESSES, kept, silu, offsets)
    steps = _steps(t, crowd, sequences, draft)
    return _played(graph_of(op), draw, steps, lambda _, rows: draw.rows(rows, width, values))


def gated_delta(
    draw: Draw,
    dtype: DType,
    size: int,
    value_size: int = 0,
    key_heads: int = 2,
    group: int = 2,
    t: Sequence[int] = (),
    crowd: int = 0,
    sequences: int = 0,
    values: Pattern = "normal",
    gates: float = 1,
    eps: float = 1e-6,
    draft: int = 0,
    grouped: bool = False,
) -> Scenario:
    """`gates` is the size of alpha and beta."""
    heads = key_heads * group
    width = heads * (value_size or size)
    qkv = floats("qkv", 2 * key_heads * size + width)
    rate = _rates(draw, heads)
    state, kept = _state("state", size * width, sequences, draft), TOKEN_SLOTS if draft else None
    gating = (floats("alpha", heads), floats("beta", heads), rate, draw.vector(heads))
    op = ops.GatedDelta(state, qkv, *gating, key_heads, size, eps, *ADDRESSES, kept, grouped)

    def activations(tensor: Tensor, rows: int) -> Array:
        if tensor == qkv:
            return draw.rows(rows, qkv.width, values)
        return draw.rows(rows, heads) * np.float32(gates)

    return _played(graph_of(op), draw, _steps(t, crowd, sequences, draft), activations)


def selective_scan(
    draw: Draw,
    dtype: DType,
    size: int,
    head_size: int,
    groups: int = 2,
    each: int = 3,
    t: Sequence[int] = (),
    crowd: int = 0,
    sequences: int = 0,
    values: Pattern = "normal",
    gates: float = 1,
    draft: int = 0,
) -> Scenario:
    """A group has `each` heads. `gates` is the size of dt."""
    heads = groups * each
    xbc = floats("xbc", heads * head_size + 2 * groups * size)
    state = _state("state", size * heads * head_size, sequences, draft)
    constants = (_rates(draw, heads), draw.vector(heads), draw.vector(heads))
    dt, kept = floats("dt", heads), TOKEN_SLOTS if draft else None
    op = ops.SelectiveScan(state, xbc, dt, *constants, groups, size, *ADDRESSES, kept)

    def activations(tensor: Tensor, rows: int) -> Array:
        if tensor == xbc:
            return draw.rows(rows, xbc.width, values)
        return draw.rows(rows, heads) * np.float32(gates)

    return _played(graph_of(op), draw, _steps(t, crowd, sequences, draft), activations)


def _rates(draw: Draw, heads: int) -> Weight:
    """Some heads forget within a token or two, and others remember a hundred."""
    return Weight.from_floats("rate", -draw.rng.permutation(np.geomspace(0.01, 2, heads)))


def cases() -> Iterator[OpCase]:
    decode = (1, 1, 1, 1, 1)
    for width in (1, 17, 211, 1024, 8192):
        yield case(width == 211, causal_conv, F32, width=width, crowd=37)
        yield case(width == 1024, causal_conv, F32, width=width, t=decode)
    for taps in (2, 3, 5):
        yield case(taps == 2, causal_conv, F32, width=211, taps=taps, crowd=9)
    for values in ("outliers", "large", "zeros"):
        yield case(values == "large", causal_conv, F32, width=211, t=(70, 2), values=values)
    yield case(False, causal_conv, DType.F16, width=211, crowd=9)
    yield case(False, causal_conv, F32, width=8192, t=(3, 513))
    for taps, draft in ((4, 4), (4, 9), (2, 5)):
        yield case(draft == 9, causal_conv, F32, width=211, taps=taps, draft=draft)
    yield case(True, causal_conv, F32, width=211, taps=2, crowd=9, silu=False)
    yield case(True, causal_conv, F32, width=211, t=(9, 1), bias=True)

    for size in (16, 32, 64, 128, 256):
        yield case(size == 32, gated_delta, F32, size=size, crowd=37)
        yield case(size == 128, gated_delta, F32, size=size, t=decode)
    yield case(True, gated_delta, F32, size=128, key_heads=1, crowd=3)
    yield case(True, gated_delta, F32, size=20, value_size=13, draft=6)
    yield case(False, gated_delta, F32, size=128, key_heads=1, group=1, draft=131)
    yield case(True, gated_delta, F32, size=32, key_heads=3, group=1, t=(131, 1))
    for size, value_size in ((20, 13), (64, 128), (128, 64), (96, 192)):
        sizes = {"size": size, "value_size": value_size}
        yield case(size == 20, gated_delta, F32, **sizes, group=3, crowd=5)
    yield case(True, gated_delta, F32, size=32, group=3, t=(3, 1), grouped=True)
    yield case(True, gated_delta, F32, size=32, t=(9, 2), gates=60)
    yield case(True, gated_delta, F32, size=32, t=(9, 2), values="tiny", eps=1e-4)
    for values in ("outliers", "large", "zeros"):
        yield case(False, gated_delta, F32, size=32, t=(9, 2), values=values)
    yield case(False, gated_delta, F32, size=128, key_heads=1, t=(63, 64, 65, 513))
    for t in (1, 16):  # Qwen3.5 35B-A3B.
        yield case(False, gated_delta, F32, size=128, key_heads=16, t=(2, t))

    odd = {"size": 20, "head_size": 45}
    yield case(True, selective_scan, F32, **odd, crowd=11)
    yield case(True, selective_scan, F32, **odd, groups=1, each=2, draft=9)
    yield case(True, selective_scan, F32, size=128, head_size=64, each=1, t=(9, 1), gates=60)
    for values in ("outliers", "large", "tiny", "zeros"):
        yield case(False, selective_scan, F32, **odd, t=(9, 2), values=values)
    for size, head_size in ((16, 1), (64, 128), (128, 80), (256, 64)):
        yield case(False, selective_scan, F32, size=size, head_size=head_size, crowd=37)
    yield case(False, selective_scan, F32, size=128, head_size=64, each=1, draft=131)
    yield case(False, selective_scan, F32, size=128, head_size=64, each=1, t=(63, 64, 65, 513))
    # Nemotron 3 Nano.
    yield case(False, selective_scan, F32, size=128, head_size=64, groups=8, each=8, t=(2, 1, 16))
