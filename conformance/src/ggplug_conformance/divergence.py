"""Finds the first node of a model that a device gets wrong.

Each node is judged on the inputs that the device itself gave it. So rounding does not pile up over
the layers, and the last node is held to as tight a tolerance as the first.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from ggplug.backend import Device
from ggplug.graph import Array, Extent, Graph, Node, Tensor, Weight, ops
from ggplug.models import StepGraph
from ggplug.models.kit.pooling import Text, encoder_inputs
from ggplug.models.kit.step import (
    LONG_POSITIONS,
    OUTPUT_POSITIONS,
    OUTPUT_ROWS,
    OUTPUT_SEQUENCES,
    POSITIONS,
    SAMPLE_RULES,
    SEQUENCES,
    SLOT_TABLE,
    TOKENS,
)
from ggplug.scheduler import Program, make_plan
from ggplug_conformance.rig import copied
from ggplug_conformance.routing import judge_alone, judge_routed, with_choices
from ggplug_conformance.scenario import Arrays, Run, Wrong, limits_of

MAX_OUTPUT_ROWS = 8


@dataclass(frozen=True)
class Verdict:
    diverged: bool
    text: str


def steps_of(
    step: StepGraph,
    tokens: Sequence[int],
    decode: int,
    micro_batch: int,
    outputs: int = MAX_OUTPUT_ROWS,
) -> list[Run]:
    """One sequence: micro-batches of prefill, then its last `decode` tokens one at a time."""
    prefill = max(len(tokens) - decode, 0)
    # Near ties may swap the top ids, so those are judged only on the device's own logits.
    graph = replace(step.graph, outputs=(step.logits,))
    # A pool that is smaller than the context serves as a ring.
    tables = {pool.table: [np.arange(pool.table.width) % pool.pages] for pool in step.pools}
    runs = []
    edges = [*range(0, prefill, micro_batch), *range(prefill, len(tokens) + 1)]
    for start, stop in pairwise(edges):
        wanted = range(start, stop)[-min(outputs, MAX_OUTPUT_ROWS) :]
        inputs: dict[Tensor, ArrayLike] = {
            TOKENS: tokens[start:stop],
            POSITIONS: range(start, stop),
            LONG_POSITIONS: np.arange(start, stop) * (len(tokens) > step.short_length),
            SEQUENCES: [0] * (stop - start),
            OUTPUT_ROWS: [position - start for position in wanted],
            OUTPUT_POSITIONS: wanted,
            OUTPUT_SEQUENCES: [0] * len(wanted),
            SAMPLE_RULES: np.zeros((len(wanted), SAMPLE_RULES.width)),
            SLOT_TABLE: [(0, 0)],
            **tables,
        }
        arrays: dict[Tensor, Array] = {own: np.array(inputs[own], np.int32) for own in inputs}
        for strength in step.strengths:
            rows = stop - start if strength.rows is Extent.TOKENS else len(wanted)
            scale = step.scales[strength.adapter] * strength.factor
            arrays[strength.tensor] = np.full((rows, 1), scale, np.float32)
        runs.append(Run(graph, {tensor: arrays[tensor] for tensor in graph.inputs}))
    return runs


def texts_of(step: StepGraph, tokens: Sequence[int], most: int, outputs: int) -> list[Run]:
    """For an encoder: steps of `most` tokens, each with a long text and a short one."""
    runs = []
    for start in range(0, len(tokens), most):
        ids = tokens[start : start + most]
        cut = len(ids) * 3 // 4 if outputs > 1 else 0
        inputs = encoder_inputs(step, [Text(own) for own in (ids[:cut], ids[cut:]) if own])
        runs.append(Run(step.graph, {tensor: inputs[tensor] for tensor in step.graph.inputs}))
    return runs


def first_divergence(
    runs: Sequence[Run],
    devices: Mapping[str, Device],
    rng: np.random.Generator,
    report: Callable[[int, int], None] = lambda done, total: None,
) -> Verdict:
    """`devices` is in order of preference. `report` is told how many nodes have been judged."""
    plan = make_plan(runs[0].graph, devices, limits_of(runs))
    homes = {placed.node: placed.device for placed in plan.placed}
    precisions = {node: devices[name].offer(node).precision for node, name in homes.items()}
    nodes = tuple(homes)

    def play(graph: Graph) -> list[Arrays]:
        with Program(make_plan(graph, devices, limits_of(runs)), devices) as program:
            return [{**run.inputs, **program.run(copied(run.inputs)).result()} for run in runs]

    report(0, len(nodes) + 1)
    exposed = play(Graph(nodes, tuple(tensor for node in nodes for tensor in node.outputs)))
    errors = {}
    for index, node in enumerate(nodes):
        report(index, len(nodes) + 1)
        users = (
            earlier
            for earlier in nodes[:index]
            if set(node.op.states).intersection(earlier.op.states)
        )
        writers = [user for user in users if not isinstance(user.op, ops.Attention)]
        try:
            # The writers' outputs are left out, so that the node reads the device's, not theirs.
            silent = [_silenced(writer) for writer in writers]
            precisions.update(zip(silent, map(precisions.__getitem__, writers), strict=True))
            alone = Graph((*silent, node), node.outputs)
            errors[node] = judge_alone(alone, exposed, precisions.__getitem__, rng)
        except Wrong as wrong:
            lines = [f"{_described(node)} diverges on {homes[node]}, at {precisions[node]}", wrong]
            lines += [
                f"the fault may be in {writer.name}, which wrote its cache" for writer in writers
            ]
            return Verdict(True, "\n    ".join(map(str, lines)))

    whole = with_choices(Graph(nodes, runs[0].graph.outputs))
    try:
        judge_routed(whole, play(whole), precisions.__getitem__, rng)
    except Wrong as wrong:
        return Verdict(
            True,
            "every node is right while all results are kept, but the outputs diverge when they are "
            f"not; suspect reused slots, or fusion across nodes\n    {wrong}",
        )
    report(len(nodes) + 1, len(nodes) + 1)
    closest, first = max(errors, key=errors.__getitem__), next(iter(devices))
    return Verdict(
        False,
        f"no node diverges; {list(homes.values()).count(first)} of {len(nodes)} ran on {first}, "
        f"and {_described(closest)} came closest, with {errors[closest]:.0%} of its tolerance",
    )


def _silenced(node: Node) -> Node:
    return replace(
        node,
        outputs=tuple(replace(tensor, name=f"{tensor.name} unread") for tensor in node.outputs),
    )


def _described(node: Node) -> str:
    layer = [] if node.layer is None else [f"layer {node.layer}"]
    weights = [
        f"{weight.name} {weight.dtype.name} {weight.shape}" for weight in node.op.operands(Weight)
    ]
    return f"{node.name} ({', '.join(layer + weights) or 'after the layers'})"
