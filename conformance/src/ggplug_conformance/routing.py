"""Judges a graph that chooses experts.

Rounding may swap two experts whose scores nearly tie, and all that follows then differs by more
than any tolerance. So each choice is judged on the device's own scores, and everything else on the
device's own choices.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ggplug.graph import Graph, ops
from ggplug_conformance.oracle import PrecisionOf, judge
from ggplug_conformance.scenario import Arrays, Run


def with_choices(graph: Graph) -> Graph:
    """The graph, with each route's scores and results among its outputs."""
    found = (
        tensor
        for node in graph.nodes
        if isinstance(node.op, ops.Route)
        for tensor in (node.op.x, *node.outputs)
    )
    return replace(graph, outputs=(*graph.outputs, *found))


def judge_routed(
    graph: Graph, steps: Sequence[Arrays], precision_of: PrecisionOf, rng: np.random.Generator
) -> float:
    """`graph` comes from `with_choices`, and each step has its inputs and its observed outputs."""
    routes = tuple(node for node in graph.nodes if isinstance(node.op, ops.Route))
    chosen = tuple(tensor for node in routes for tensor in node.outputs)
    rest = Graph(
        tuple(node for node in graph.nodes if node not in routes),
        tuple(tensor for tensor in graph.outputs if tensor not in chosen),
    )
    parts = (Graph(routes, chosen), rest)
    return max(judge_alone(part, steps, precision_of, rng) for part in parts)


def judge_alone(
    graph: Graph, steps: Sequence[Arrays], precision_of: PrecisionOf, rng: np.random.Generator
) -> float:
    """Judges a part of a larger graph, on the inputs that the device itself gave it."""
    runs = [Run(graph, {tensor: step[tensor] for tensor in graph.inputs}) for step in steps]
    return judge(runs, steps, precision_of, rng)
