"""Cuts the placed nodes into runs on one device, and finds the tensors that cross between them."""

from collections.abc import Collection, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from ggplug.graph import Graph, Node, Tensor
from ggplug.scheduler.place import Placed, matrices


class Segment(NamedTuple):
    """A device's run of nodes. The graph's outputs are all that is needed after it."""

    device: str
    graph: Graph


def split(
    placed: Sequence[Placed], outputs: Sequence[Tensor], streamed: Collection[str] = ()
) -> list[Segment]:
    """The nodes named in `streamed` are kept apart from the rest, and from other layers."""

    def kind(each: Placed) -> tuple[object, ...]:
        return (each.device, each.node.layer) if each.node.name in streamed else (each.device,)

    runs = [list(run) for _, run in groupby(placed, key=kind)]
    nodes = [[], *([each.node for each in run] for run in runs), []]
    pieces = [
        (run[0].device, piece)
        for index, run in enumerate(runs)
        for piece in _cut(*nodes[index : index + 3])
    ]
    needed_later = set(outputs)
    segments = []
    for device, piece in reversed(pieces):
        made = (output for node in piece for output in node.outputs)
        graph = Graph(piece, tuple(tensor for tensor in made if tensor in needed_later))
        needed_later.update(graph.inputs)
        segments.append(Segment(device, graph))
    return segments[::-1]


def _cut(before: list[Node], run: list[Node], after: list[Node]) -> list[tuple[Node, ...]]:
    """Cuts off a start or an end that can work beside its neighbour."""
    edges = {0, len(run)}
    if before:
        given = {tensor for node in before for tensor in node.outputs}
        waits = (i for i, node in enumerate(run) if given.intersection(node.op.operands(Tensor)))
        start = next(waits, 0)
        if any(map(matrices, run[:start])):
            edges.add(start)
    if after:
        awaited = {tensor for node in after for tensor in node.op.operands(Tensor)}
        feeds = (i + 1 for i, node in enumerate(run) if awaited.intersection(node.outputs))
        stop = max(feeds, default=0)
        if any(map(matrices, run[stop:])):
            edges.add(stop)
    return [tuple(run[start:stop]) for start, stop in pairwise(sorted(edges))]
