"""Lays a device's weights out in one block: matrices as panels, vectors as float32.

A stack of experts is its matrices one after another, each padded to whole panels.
"""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from math import prod
from typing import Any, NamedTuple

from ggplug.graph import DType, FileRange, Weight
from ggplug_cpu._codebooks import packed_codebook
from ggplug_cpu._native import Block, ffi

ALIGNMENT = 64
# Small enough that a piece is still in cache when it is repacked.
PIECE_BYTES = 1 << 20
# Each thread fills this many contiguous bytes, so that two seldom fault in the same huge page.
RUN_BYTES = 16 << 20


class _Piece(NamedTuple):
    weight: Weight
    offset: int
    """Where its panels start in the weight."""
    rows: range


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
        paths = {weight.source.path for weight in offsets if isinstance(weight.source, FileRange)}
        self._paths = {path: ffi.new("char[]", os.fsencode(path)) for path in paths}

    def vector(self, weight: Weight | None) -> Any:
        if weight is None:
            return ffi.NULL
        return ffi.cast("float *", self._start + self._offsets[weight])

    def matrix(self, weight: Weight, offset: int = 0) -> Any:
        return ffi.new("Matrix *", self._matrix_fields(weight, offset))

    def fill(self, kernels: Any, threads: int) -> None:
        """Reads and repacks piece by piece, so that no weight is ever in memory twice."""
        runs: dict[int, list[_Piece]] = {}
        for weight, start in self._offsets.items():
            for piece in _pieces(weight, kernels):
                runs.setdefault((start + piece.offset) // RUN_BYTES, []).append(piece)

        # An interrupt can leave a thread running past `close`, so each holds on to the memory.
        def store(run: Sequence[_Piece], memory: Any = self._block.pointer) -> None:
            if filed := self._in_files(run):
                spare = ffi.new("uint8_t[]", max(nbytes for *_, nbytes in filed))
                # One long native call releases the GIL for the thread that builds the tokenizer.
                if kernels.load(filed, len(filed), spare):
                    for weight in {piece.weight for piece in run}:
                        weight.read(0, 0)  # Fails if the path now names another file.
                    return
            # `Weight.read` handles every kind of source, and reports why a file cannot be read.
            for weight, offset, rows in run:
                data = ffi.from_buffer("uint8_t[]", weight.read(rows.start, rows.stop))
                kernels.repack(self.matrix(weight, offset), data, len(rows))

        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(store, runs.values()))
        for weight in (weight for weight in self._offsets if len(weight.shape) == 1):
            values = weight.floats()
            ffi.memmove(self.vector(weight), values, values.nbytes)

    def _in_files(self, run: Sequence[_Piece]) -> list[Any]:
        """The pieces as the library takes them, or none unless all are in files."""
        found = []
        for weight, offset, rows in run:
            if not isinstance(source := weight.source, FileRange):
                return []
            first, nbytes = (count * weight.row_bytes for count in (rows.start, len(rows)))
            matrix, path = self._matrix_fields(weight, offset), self._paths[source.path]
            found.append((matrix, len(rows), path, source.offset + first, nbytes))
        return found

    def _matrix_fields(self, weight: Weight, offset: int) -> tuple[Any, ...]:
        panels = self._start + self._offsets[weight] + offset
        return panels, weight.dtype.value, *weight.shape[-2:], packed_codebook(weight.dtype)


def _matrix_bytes(weight: Weight, kernels: Any) -> int:
    return _round_up(weight.shape[-2], kernels.panel_rows) * weight.row_bytes


def _pieces(weight: Weight, kernels: Any) -> Iterator[_Piece]:
    if len(weight.shape) == 1:
        return
    height = weight.shape[-2]
    step = _round_up(PIECE_BYTES // weight.row_bytes + 1, kernels.panel_rows)
    for matrix in range(weight.row_count // height):
        rows = range(matrix * height, (matrix + 1) * height)
        for first in range(0, height, step):
            offset = matrix * _matrix_bytes(weight, kernels) + first * weight.row_bytes
            yield _Piece(weight, offset, rows[first : first + step])


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
