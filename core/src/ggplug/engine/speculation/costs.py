"""What a step costs by its number of rows, in steps of one row.

A step reads the weights once and multiplies each row by them, and the two overlap in part. At
`knee` rows they take equally long. So its time is (read^SHARPNESS + (rows / knee)^SHARPNESS) to the
power of 1 / SHARPNESS, where `read` is 1 unless more rows use more experts.
"""

from collections import Counter
from math import log

import numpy as np

from ggplug.graph import Array, Graph, ops
from ggplug.scheduler.place import matrices

# It fits SmolLM2-1.7B in Q4_K_M both on Zen 1, whose knee is near 2, and on Zen 4, at 9.
SHARPNESS = 1.5
KNEES = 2 ** np.arange(0, 6.01, 0.25)
# For devices that may not be timed, and to start from. The GPU's is from decoding 1, 8 and 32
# sequences on an H200.
GPU_KNEE, OTHER_KNEE = 12, 4
# One step's time may be far off, as when another program runs.
WORST_ERROR, MEMORY = 0.3, 0.98


class StepCosts:
    def __init__(self, graph: Graph, most_rows: int, knee: float) -> None:
        rows = np.arange(1, most_rows + 1)
        read = bytes_read(graph, rows) / bytes_read(graph, 1)
        times = (read**SHARPNESS + (rows / KNEES[:, None]) ** SHARPNESS) ** (1 / SHARPNESS)
        self._times = times / times[:, :1]
        self._logs = np.log(self._times).T.copy()
        self._errors = np.abs(np.log(KNEES / knee)) * WORST_ERROR / 10
        self._last: tuple[int, float] | None = None
        self._choose()

    def observe(self, rows: int, seconds: float) -> None:
        """Learns the knee from steps that follow each other, so that a slow drift does no harm."""
        last, self._last = self._last, (rows, seconds)
        if last and last[0] != rows:
            expected = self._logs[rows - 1] - self._logs[last[0] - 1]
            error = np.minimum(np.abs(expected - log(seconds / last[1])), WORST_ERROR)
            self._errors = self._errors * MEMORY + error
            self._choose()

    def pause(self) -> None:
        """The next step may be of other replies, at other depths."""
        self._last = None

    def _choose(self) -> None:
        self.by_rows: list[float] = [0.0, *self._times[self._errors.argmin()].tolist()]


def bytes_read(graph: Graph, rows: int | Array) -> Array:
    """Of matrices, in a step of so many rows, if each row draws its experts at random."""
    by_share: Counter[float] = Counter()
    for node in graph.nodes:
        for matrix in () if isinstance(node.op, ops.Lookup) else matrices(node):
            share = 1.0
            if isinstance(node.op, ops.ExpertMatmul | ops.ExpertGlu):
                share = node.op.ids.width / matrix.shape[0]
            by_share[share] += matrix.nbytes
    return np.asarray(sum(size * (1 - (1 - share) ** rows) for share, size in by_share.items()))
