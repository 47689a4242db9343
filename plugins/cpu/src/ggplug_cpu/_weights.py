"""Lays a device's weights out in one block: matrices as panels, vectors as float32."""

from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ggplug.graph import DType, Weight
from ggplug_cpu._native import Block, ffi

MATRIX_TYPES = frozenset(
    DType[name]
    for name in (
        *("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"),
        *("Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS"),
    )
)
ALIGNMENT = 64
# Small enough that a piece is still in cache when it is repacked.
PIECE_BYTES = 1 << 20
# A thread fills this much in order, so that two seldom fault in the same huge page.
RUN_BYTES = 16 << 20


def lay_out(weights: Iterable[Weight], kernels: Any) -> tuple[dict[Weight, int], int]:
    """Each weight's offset, in order of use, and the total size."""
    offsets, end = {}, 0
    for weight in weights:
        offsets[weight] = end
        if len(weight.shape) == 1:
            nbytes = DType.F32.nbytes(weight.shape[0])
        else:
            nbytes = _round_up(weight.row_count, kernels.panel_rows) * weight.row_bytes
        end += _round_up(nbytes, ALIGNMENT)
    return offsets, end


class Weights:
    def __init__(self, block: Block, offsets: Mapping[Weight, int]) -> None:
        self._block = block
        self._start = ffi.cast("uint8_t *", block.pointer)
        self._offsets = offsets

    def vector(self, weight: Weight | None) -> Any:
        if weight is None:
            return ffi.NULL
        return ffi.cast("float *", self._start + self._offsets[weight])

    def matrix(self, weight: Weight) -> Any:
        panels = self._start + self._offsets[weight]
        return ffi.new("Matrix *", (panels, weight.dtype.value, *weight.shape))

    def fill(self, kernels: Any, threads: int) -> None:
        """Reads and repacks piece by piece, so that no weight is ever in memory twice."""
        runs: dict[int, list[tuple[Weight, int, int]]] = {}
        for weight, offset in self._offsets.items():
            rows = _round_up(PIECE_BYTES // weight.row_bytes + 1, kernels.panel_rows)
            for first in range(0, weight.row_count, rows):
                run = (offset + first * weight.row_bytes) // RUN_BYTES
                runs.setdefault(run, []).append((weight, first, first + rows))

        # An interrupt can leave a thread running past `close`, so each holds on to the memory.
        def store(run: list[tuple[Weight, int, int]], memory: Any = self._block.pointer) -> None:
            for weight, first, stop in run:
                if len(weight.shape) == 1:
                    values = weight.floats()
                    ffi.memmove(self.vector(weight), values, values.nbytes)
                else:
                    data = weight.read(first, stop)
                    source = ffi.from_buffer("uint8_t[]", data)
                    kernels.repack(self.matrix(weight), source, first, len(data))

        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(store, runs.values()))


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
