"""The bytes and operations that a graph cannot do without, to hold against its time."""

from collections.abc import Mapping

from ggplug.graph import Array, Counts, Graph, Tensor
from ggplug.graph._graph import Primitive, Work


def graph_work(graph: Graph, inputs: Mapping[Tensor, Array], live: Counts) -> Work:
    nbytes = sum(tensor.nbytes(live) for tensor in (*graph.inputs, *graph.outputs))
    operations = 0
    for piece in (piece for node in graph.nodes for piece in node.primitives()):
        assert isinstance(piece.op, Primitive)
        work = piece.op.work(inputs, live)
        nbytes, operations = nbytes + work.nbytes, operations + work.operations
    return Work(nbytes, operations)
