"""Brings weights to the card in pieces: threads read them into pinned memory, a stream of its own
copies them, and a kernel repacks each."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np

from ggplug.graph import Array, Weight
from ggplug_cuda._layout import runs, weight_planes
from ggplug_cuda._queue import Queue, quietly
from ggplug_cuda._steps import THREADS, Address, Launch, ceil_div, module

PIECE_BYTES = 4 << 20
# One thread reads a cached file at a tenth of the rate of the bus.
READERS = min(os.cpu_count() or 1, 8)
# One for each reader, and four more for the copies in flight.
BUFFERS = READERS + 4


@dataclass(frozen=True)
class _Piece:
    read_into: Callable[[Array], Array]
    target: int
    repack: Launch | None = None


class Uploader:
    def __init__(self, queue: Queue) -> None:
        self._queue, gpu = queue, queue.gpu
        self._stream = gpu.create_stream()
        queue.defer(gpu.destroy_stream, self._stream)
        # The stream runs in order, so one buffer on the card is enough.
        self._landing = queue.reserve(PIECE_BYTES)
        pinned = gpu.pin(BUFFERS * PIECE_BYTES)
        queue.defer(gpu.unpin, pinned)
        self._buffers = [(part, gpu.create_event()) for part in np.split(pinned, BUFFERS)]
        for _, event in self._buffers:
            queue.defer(gpu.destroy_event, event)

    def upload(self, addresses: Mapping[Weight, int]) -> None:
        """Returns when the weights are in place."""
        gpu, stream = self._queue.gpu, self._stream
        pieces = [piece for entry in addresses.items() for piece in self._pieces(*entry)]
        self._queue.kernels.load(piece.repack.module for piece in pieces if piece.repack)
        reading: deque[tuple[_Piece, Future[Array], int]] = deque()

        def send() -> None:
            piece, future, event = reading.popleft()
            data = future.result()
            gpu.copy(piece.target, data.ctypes.data, data.nbytes, stream)
            gpu.record(event, stream)
            if piece.repack:
                self._queue.launcher(piece.repack, addresses.__getitem__, stream)()  # type: ignore[arg-type]

        try:
            with ThreadPoolExecutor(READERS) as pool:
                for index, piece in enumerate(pieces):
                    buffer, event = self._buffers[index % len(self._buffers)]
                    gpu.wait(event)
                    reading.append((piece, pool.submit(piece.read_into, buffer), event))
                    if len(reading) > READERS:
                        send()
                while reading:
                    send()
        except BaseException:
            quietly(gpu.synchronize, stream)
            raise
        gpu.synchronize(stream)

    def _pieces(self, weight: Weight, address: int) -> Iterator[_Piece]:
        if len(weight.shape) == 1:
            values = weight.floats().view(np.uint8)
            for start in range(0, values.size, PIECE_BYTES):
                yield _Piece(partial(_put, values[start : start + PIECE_BYTES]), address + start)
            return
        kernels, width = module("weights", FORMAT=weight.dtype.name), weight.shape[-1]
        planes, step = weight_planes(weight), PIECE_BYTES // weight.row_bytes
        for first in range(0, weight.row_count, step):
            count = min(step, weight.row_count - first)
            arguments = (planes, Address(self._landing), first, count, width)
            repack = Launch(kernels, "repack", ceil_div(count * runs(width), THREADS), arguments)
            yield _Piece(partial(weight.read, first, first + count), self._landing, repack)


def _put(data: Array, buffer: Array) -> Array:
    buffer[: data.size] = data
    return buffer[: data.size]
