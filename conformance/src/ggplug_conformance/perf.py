"""Times a scenario's subject, against the bytes and operations that it cannot do without."""

from dataclasses import dataclass
from math import prod
from statistics import median
from time import perf_counter

import numpy as np

from ggplug.graph import Tensor, Weight, ops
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
    live, graph = run.live, run.graph
    nbytes = sum(it.nbytes(live) for it in (*graph.inputs, *graph.outputs))
    flops = 0
    for node in (piece for whole in graph.nodes for piece in whole.primitives()):
        op = node.op
        if isinstance(op, ops.Lookup):
            nbytes += live[op.ids.rows] * op.table.row_bytes
        elif isinstance(op, ops.Gather):
            nbytes += node.outputs[0].nbytes(live) - op.x.nbytes(live)
        elif isinstance(op, ops.KVWrite):
            nbytes += live[op.k.rows] * op.cache.position_bytes
        elif isinstance(op, ops.CopyPages):
            nbytes += 2 * live[op.sources.rows] * op.cache.page_size * op.cache.position_bytes
        elif isinstance(op, ops.Attention):
            ends, sequences = run.inputs[op.positions] + 1, run.inputs[op.sequences]
            starts = np.maximum(ends - op.window, 0) if op.window else 0 * ends
            for own in (sequences == it for it in np.unique(sequences)):
                nbytes += int(ends[own].max() - starts[own].min()) * op.cache.position_bytes
            flops += 2 * int((ends - starts).sum()) * (op.q.width + node.outputs[0].width)
        else:
            nbytes += sum(weight.nbytes for weight in op.operands(Weight))
            values = prod(op.operands(Tensor)[0].shape(live))
            flops += 2 * values * op.weight.shape[0] if isinstance(op, ops.Matmul) else values
    return nbytes, flops
