"""Lays a device's weights out in one block: matrices as panels, vectors as float32.

A stack of experts is its matrices one after another, each padded to whole panels. Paged
matrices are left out: the kernels read them from their mapped files. So they do with deferred
ones, until a thread has filled their panels.
"""

import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from math import prod
from typing import Any, NamedTuple

from ggplug.backend import ModelError, OutOfMemory, WeightSet
from ggplug.graph import DType, FileRange, Weight
from ggplug_cpu._codebooks import packed_codebook
from ggplug_cpu._mapping import MappedFiles
from ggplug_cpu._native import Block, ffi, lib

ALIGNMENT = 64
# Small enough that a piece is still in cache when it is repacked.
PIECE_BYTES = 1 << 20
# Each thread fills this many contiguous bytes, so that two seldom fault in the same huge page.
RUN_BYTES = 16 << 20
# Fewer bytes than this load too quickly for deferring to pay.
DEFERRED_BYTES = 1 << 30
# Deferred weights leave the cores to the first step, but wait no longer than this for it.
FILL_DELAY_SECONDS = 3

log = logging.getLogger("ggplug")


class _Piece(NamedTuple):
    weight: Weight
    offset: int
    """Where its panels start in the weight."""
    rows: range


class _Deferred(NamedTuple):
    address: Any
    is_filled: Any


def can_map(weight: Weight) -> bool:
    return len(weight.shape) > 1 and isinstance(weight.source, FileRange)


def footprint(weights: WeightSet, kernels: Any) -> int:
    locked = sum(weight.nbytes for weight in weights.paged) if weights.locked else 0
    return lay_out(weights, kernels)[1] + locked


def lay_out(weights: WeightSet, kernels: Any) -> tuple[dict[Weight, int], int]:
    """Each resident weight's offset, in order of use, and the total size."""
    offsets, end = {}, 0
    for weight in (weight for weight in weights.uses if weight not in weights.paged):
        offsets[weight] = end
        if len(weight.shape) == 1:
            nbytes = DType.F32.nbytes(weight.shape[0])
        else:
            nbytes = prod(weight.shape[:-2]) * _matrix_bytes(weight, kernels)
        end += _round_up(nbytes, ALIGNMENT)
    return offsets, end


class Weights:
    def __init__(self, block: Block, offsets: Mapping[Weight, int], kernels: Any) -> None:
        self._block = block
        self._start = ffi.cast("uint8_t *", block.pointer)
        self._offsets = offsets
        self._kernels = kernels
        paths = {weight.source.path for weight in offsets if isinstance(weight.source, FileRange)}
        self._paths = {path: ffi.new("char[]", os.fsencode(path)) for path in paths}
        self._paged_files, self._deferred_files = MappedFiles(), MappedFiles()
        self.paged: dict[Weight, Any] = {}
        """Each one's address in its file's mapping."""
        self._deferred: dict[Weight, _Deferred] = {}
        self._may_fill, self._is_closed = threading.Event(), False

    def load(self, weights: WeightSet, threads: int) -> None:
        self.paged = {weight: self._paged_files.address(weight) for weight in weights.paged}
        if weights.deferred and not weights.locked and self._block.nbytes >= DEFERRED_BYTES:
            self._defer()
        self._fill(threads)
        if self._deferred:
            # The thread holds on to the memory and the files, since `close` does not wait for it.
            held = (self._deferred_files, self._block.pointer)
            threading.Thread(target=self._fill_deferred, args=held, daemon=True).start()
        spans = [(self._start, self._block.nbytes)]
        spans += [(address, weight.nbytes) for weight, address in self.paged.items()]
        if weights.locked and not all(lib.ggplug_lock(*span) for span in spans):
            log.warning("the system refused to lock the weights in memory; raise ulimit -l")

    def close(self) -> None:
        self._is_closed = True
        self._may_fill.set()
        self._paged_files = self._deferred_files = MappedFiles()

    def vector(self, weight: Weight | None) -> Any:
        if weight is None:
            return ffi.NULL
        return ffi.cast("float *", self._start + self._offsets[weight])

    def matrix(self, weight: Weight, offset: int = 0) -> Any:
        return ffi.new("Matrix *", self._matrix_fields(weight, offset))

    def run(self, kernels: Callable[[], int]) -> int:
        """Calls what reads the weights, and fails if it may have read them from a changed file."""
        if not (files := [*self._paged_files, *self._deferred_files]):
            return kernels()
        lib.ggplug_catch_faults()
        result = kernels()
        self._may_fill.set()
        for file in files:
            file.require_unchanged()
        return result

    def _defer(self) -> None:
        files = MappedFiles()
        # What cannot be mapped is read now, and that reports a file that cannot be read either.
        with suppress(ModelError, OutOfMemory):
            self._deferred = {
                weight: _Deferred(files.address(weight), ffi.new("bool *"))
                for weight in filter(can_map, self._offsets)
            }
            self._deferred_files = files

    def _fill_deferred(self, files: MappedFiles, memory: Any) -> None:
        """Moves one matrix after another into its panels, while steps read the rest in place."""
        self._may_fill.wait(FILL_DELAY_SECONDS)
        for weight, (address, is_filled) in self._deferred.items():
            lib.ggplug_catch_faults()
            for _, offset, rows in _pieces(weight, self._kernels, RUN_BYTES):
                if self._is_closed:
                    return
                first = address + rows.start * weight.row_bytes
                self._kernels.repack(self.matrix(weight, offset), first, len(rows))
            try:
                for file in files:
                    file.require_unchanged()
            except ModelError:  # The next step reports it.
                return
            is_filled[0] = True
            lib.ggplug_release_pages(address, weight.nbytes)
        self._deferred_files = MappedFiles()

    def _fill(self, threads: int) -> None:
        """Reads and repacks piece by piece, so that no weight is ever in memory twice."""
        kernels = self._kernels
        runs: dict[int, list[_Piece]] = {}
        for weight, start in self._offsets.items():
            for piece in () if weight in self._deferred else _pieces(weight, kernels, PIECE_BYTES):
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
        kind = weight.dtype.value, *weight.shape[-2:], packed_codebook(weight.dtype)
        if weight in self.paged:
            return ffi.NULL, *kind, self.paged[weight]
        return self._start + self._offsets[weight] + offset, *kind, *self._deferred.get(weight, ())


def _matrix_bytes(weight: Weight, kernels: Any) -> int:
    return _round_up(weight.shape[-2], kernels.panel_rows) * weight.row_bytes


def _pieces(weight: Weight, kernels: Any, nbytes: int) -> Iterator[_Piece]:
    if len(weight.shape) == 1:
        return
    height = weight.shape[-2]
    step = _round_up(nbytes // weight.row_bytes + 1, kernels.panel_rows)
    for matrix in range(weight.row_count // height):
        rows = range(matrix * height, (matrix + 1) * height)
        for first in range(0, height, step):
            offset = matrix * _matrix_bytes(weight, kernels) + first * weight.row_bytes
            yield _Piece(weight, offset, rows[first : first + step])


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
