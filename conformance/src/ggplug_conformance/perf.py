"""Times a scenario's subject, against the bytes and operations that it cannot do without."""

from dataclasses import dataclass
from math import prod
from statistics import median
from time import perf_counter

import numpy as np

from ggplug.graph import DType, Node, Tensor, Weight, ops
from ggplug_conformance.rig import Rig
from ggplug_conformance.scenario import Run, Scenario

MIN_SECONDS = 0.05
MIN_REPEATS = 5


@dataclass(frozen=True)
class Speed:
    microseconds: float
    gb_per_s: float
    gflop_per_s: float


def measure(rig: Rig, scenario: Scenario) -> Speed:
    """The median time of the subject's last run, from host arrays in to host arrays out."""
    run = [it for it in scenario.checked if it.graph == scenario.subject][-1]
    times: list[float] = []
    while len(times) < MIN_REPEATS or sum(times) < MIN_SECONDS:
        start = perf_counter()
        rig.queue(run, run.inputs).result()
        times.append(perf_counter() - start)
    seconds = median(times)
    nbytes, flops = work(run)
    return Speed(seconds * 1e6, nbytes / seconds / 1e9, flops / seconds / 1e9)


def work(run: Run) -> tuple[int, int]:
    """The bytes that a run must move, and its operations. Outside products, a value counts one."""
    graph = run.graph
    pieces = [_piece_work(it, run) for node in graph.nodes for it in node.primitives()]
    tensors = sum(it.nbytes(run.live) for it in (*graph.inputs, *graph.outputs))
    return tensors + sum(nbytes for nbytes, _ in pieces), sum(flops for _, flops in pieces)


def _piece_work(node: Node, run: Run) -> tuple[int, int]:
    """The bytes beyond the graph's inputs and outputs, and the operations."""
    op, live = node.op, run.live
    first = op.operands(Tensor)[0]
    rows, weights = live[first.rows], sum(it.nbytes for it in op.operands(Weight))
    match op:
        case ops.Lookup():
            return rows * op.table.row_bytes, 0
        case ops.Gather() | ops.Slice():
            return node.outputs[0].nbytes(live) - op.x.nbytes(live), 0
        case ops.KVWrite():
            return rows * op.cache.position_bytes, 0
        case ops.CopyPages():
            return 2 * rows * op.cache.page_size * op.cache.position_bytes, 0
        case ops.Attention():
            return _attention_work(op, run)
        case ops.Matmul():
            return weights, 2 * rows * prod(op.weight.shape)
        case ops.ExpertMatmul():
            ids, (experts, *matrix) = run.inputs[op.ids], op.weight.shape
            return weights // experts * len(np.unique(ids)), 2 * ids.size * prod(matrix)
        case ops.CausalConv() | ops.GatedDelta():
            slots = 2 * len(np.unique(run.inputs[op.sequences]))  # Each is read and written.
            # The delta rule multiplies its state by the key, by the update and by the query.
            products = op.weight.shape[0] if isinstance(op, ops.CausalConv) else 3 * op.state.size
            return weights + slots * DType.F32.nbytes(op.state.size), 2 * rows * products
    return weights, rows * first.width


def _attention_work(op: ops.Attention, run: Run) -> tuple[int, int]:
    cache, sequences = op.cache, run.inputs[op.sequences]
    ends = run.inputs[op.positions] + 1
    starts = np.maximum(ends - op.window, 0) if op.window else 0 * ends
    own_page = np.maximum((ends - 1) // cache.page_size * cache.page_size, starts)
    reads = [(cache, starts, ends)]
    if op.recent:
        reads = [(cache, starts, own_page), (op.recent, own_page, ends)]
    nbytes = sum(
        int(stop[own].max() - start[own].min()) * source.position_bytes
        for source, start, stop in reads
        for own in (sequences == it for it in np.unique(sequences))
    )
    return nbytes, 2 * int((ends - starts).sum()) * (op.q.width + op.results()[0].width)
