"""Lays a device's weights out in one block: matrices as panels, vectors as float32.

A stack of experts is its matrices one after another, each padded to whole panels.
"""

from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from math import prod
from typing import Any

import numpy as np

from ggplug.graph import DType, Weight
from ggplug_cpu._native import Block, ffi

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
            nbytes = prod(weight.shape[:-2]) * _matrix_bytes(weight, kernels)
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

    def matrix(self, weight: Weight, offset: int = 0) -> Any:
        panels = self._start + self._offsets[weight] + offset
        return ffi.new("Matrix *", (panels, weight.dtype.value, *weight.shape[-2:]))

    def fill(self, kernels: Any, threads: int) -> None:
        """Reads and repacks piece by piece, so that no weight is ever in memory twice."""
        runs: dict[int, list[tuple[Weight, int, range]]] = {}
        for weight, start in self._offsets.items():
            for offset, rows in _pieces(weight, kernels):
                runs.setdefault((start + offset) // RUN_BYTES, []).append((weight, offset, rows))

        # An interrupt can leave a thread running past `close`, so each holds on to the memory.
        def store(run: list[tuple[Weight, int, range]], memory: Any = self._block.pointer) -> None:
            spare = np.empty(max(it.row_bytes * len(rows) for it, _, rows in run), np.uint8)
            for weight, offset, rows in run:
                if len(weight.shape) == 1:
                    values = weight.floats()
                    ffi.memmove(self.vector(weight), values, values.nbytes)
                else:
                    data = weight.read(rows.start, rows.stop, spare)
                    source = ffi.from_buffer("uint8_t[]", data)
                    kernels.repack(self.matrix(weight, offset), source, len(rows))

        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(store, runs.values()))


def _matrix_bytes(weight: Weight, kernels: Any) -> int:
    return _round_up(weight.shape[-2], kernels.panel_rows) * weight.row_bytes


def _pieces(weight: Weight, kernels: Any) -> Iterator[tuple[int, range]]:
    """The rows of each piece, after where its panels start in the weight."""
    if len(weight.shape) == 1:
        yield 0, range(1)
        return
    height = weight.shape[-2]
    step = _round_up(PIECE_BYTES // weight.row_bytes + 1, kernels.panel_rows)
    for matrix in range(weight.row_count // height):
        rows = range(matrix * height, (matrix + 1) * height)
        for first in range(0, height, step):
            offset = matrix * _matrix_bytes(weight, kernels) + first * weight.row_bytes
            yield offset, rows[first : first + step]


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
