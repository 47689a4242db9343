"""The bytes and operations that a graph cannot do without, to hold against its time."""

from collections.abc import Mapping
from math import prod
from typing import NamedTuple

import numpy as np

from ggplug.graph import Array, Counts, DType, Graph, Node, Tensor, Weight, ops


class Work(NamedTuple):
    nbytes: int
    operations: int


def graph_work(graph: Graph, inputs: Mapping[Tensor, Array], live: Counts) -> Work:
    """Outside products, a value counts as one operation."""
    pieces = [piece_work(it, inputs, live) for node in graph.nodes for it in node.primitives()]
    tensors = sum(it.nbytes(live) for it in (*graph.inputs, *graph.outputs))
    return Work(tensors + sum(it.nbytes for it in pieces), sum(it.operations for it in pieces))


def piece_work(node: Node, inputs: Mapping[Tensor, Array], live: Counts) -> Work:
    """A primitive's work, without the bytes of its tensors. `inputs` has the state's addresses."""
    op = node.op
    first = op.operands(Tensor)[0]
    rows, weights = live[first.rows], sum(it.nbytes for it in op.operands(Weight))
    match op:
        case ops.Lookup():
            return Work(rows * op.table.row_bytes, 0)
        case ops.Gather() | ops.Slice():
            return Work(node.outputs[0].nbytes(live) - op.x.nbytes(live), 0)
        case ops.KVWrite():
            return Work(rows * op.cache.position_bytes, 0)
        case ops.CopyPages():
            return Work(2 * rows * op.cache.page_size * op.cache.position_bytes, 0)
        case ops.Attention():
            return _attention_work(op, inputs[op.positions], inputs[op.sequences])
        case ops.Matmul():
            return Work(weights * (rows > 0), 2 * rows * prod(op.weight.shape))
        case ops.ExpertMatmul():
            experts, *matrix = op.weight.shape
            # Where the device routes, the count is that of tokens which choose evenly.
            expected = experts * (1 - (1 - op.ids.width / experts) ** rows)
            read = len(np.unique(inputs[op.ids])) if op.ids in inputs else expected
            return Work(round(weights // experts * read), 2 * rows * op.ids.width * prod(matrix))
        case ops.CausalConv() | ops.GatedDelta():
            slots = 2 * len(np.unique(inputs[op.sequences]))  # Each is read and written.
            # The delta rule multiplies its state by the key, by the update and by the query.
            products = op.weight.shape[0] if isinstance(op, ops.CausalConv) else 3 * op.state.size
            return Work(weights + slots * DType.F32.nbytes(op.state.size), 2 * rows * products)
    return Work(weights, rows * first.width)


def _attention_work(op: ops.Attention, positions: Array, sequences: Array) -> Work:
    """A sequence's tokens share one reading of its cache."""
    cache, ends = op.cache, positions.astype(np.int64) + 1
    starts = np.maximum(ends - op.window, 0) if op.window else 0 * ends
    own_page = np.maximum((ends - 1) // cache.page_size * cache.page_size, starts)
    reads = [(cache, starts, ends)]
    if op.recent:
        reads = [(cache, starts, own_page), (op.recent, own_page, ends)]
    order = np.argsort(sequences)
    _, firsts = np.unique(sequences[order], return_index=True)
    nbytes = 0
    for source, start, stop in reads:
        spans = np.maximum.reduceat(stop[order], firsts) - np.minimum.reduceat(start[order], firsts)
        nbytes += int(spans.sum()) * source.position_bytes
    return Work(nbytes, 2 * int((ends - starts).sum()) * (op.q.width + op.results()[0].width))
