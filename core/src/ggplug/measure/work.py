"""The bytes and operations that a graph cannot do without, to hold against its time."""

from collections.abc import Mapping

from ggplug.graph import Array, Counts, Graph, Node, Tensor
from ggplug.graph._graph import Primitive, Work


def graph_work(graph: Graph, inputs: Mapping[Tensor, Array], live: Counts) -> Work:
    pieces = [
        piece_work(piece, inputs, live) for node in graph.nodes for piece in node.primitives()
    ]
    tensors = sum(tensor.nbytes(live) for tensor in (*graph.inputs, *graph.outputs))
    nbytes, operations = (
        sum(work.nbytes for work in pieces),
        sum(work.operations for work in pieces),
    )
    return Work(tensors + nbytes, operations)


def piece_work(node: Node, inputs: Mapping[Tensor, Array], live: Counts) -> Work:
    assert isinstance(node.op, Primitive)
    return node.op.work(inputs, live)
