"""Cuts the placed nodes into runs on one device, and finds the tensors that cross between them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from ggplug.graph import Graph, Tensor
from ggplug.scheduler.place import Placed


@dataclass(frozen=True)
class Segment:
    """A device's run of nodes. The graph's outputs are all that is needed after it."""

    device: str
    graph: Graph


def split(placed: Sequence[Placed], outputs: Sequence[Tensor]) -> list[Segment]:
    runs = [
        (device, tuple(it.node for it in run))
        for device, run in groupby(placed, key=lambda it: it.device)
    ]
    needed_later = set(outputs)
    segments = []
    for device, nodes in reversed(runs):
        made = (output for node in nodes for output in node.outputs)
        graph = Graph(nodes, tuple(tensor for tensor in made if tensor in needed_later))
        needed_later.update(graph.inputs)
        segments.append(Segment(device, graph))
    return segments[::-1]
