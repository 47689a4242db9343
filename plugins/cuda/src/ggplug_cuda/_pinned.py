"""Pinned memory that a run's inputs and outputs pass through."""

import struct
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from ggplug.graph import Array, Extent, Tensor
from ggplug_cuda._queue import EXTENTS, Call, Queue, quietly
from ggplug_cuda._steps import ALIGNMENT, THREADS, module, round_up

# Buffer sizes double from MIN_BYTES to STEP_BYTES, and then grow by STEP_BYTES.
MIN_BYTES, STEP_BYTES = 1 << 16, 16 << 20
# A buffer starts with the kernels' `Step` struct, and then the flag that it points to.
STEP = struct.Struct("4iQ")
# Each copy costs microseconds on both sides, so one kernel makes all those up to this size.
SMALL_COPY_BYTES = 1 << 14

# As in the kernel.
COPY, MAX_COPIES = struct.Struct("3Q"), 16


class Transfer(NamedTuple):
    """The tensors that one run copies in and out. In decoding, it is the same for every run."""

    live: dict[Extent, int]
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    locate: Callable[[Tensor], int]

    def offsets(self) -> list[int]:
        """The offset in the buffer of each tensor, and of the end."""
        sizes = (
            round_up(tensor.nbytes(self.live), ALIGNMENT)
            for tensor in (*self.inputs, *self.outputs)
        )
        return list(accumulate(sizes, initial=ALIGNMENT))


class Buffer:
    """A pinned buffer. `event` is recorded after the card's last use of it."""

    def __init__(self, queue: Queue, nbytes: int) -> None:
        self._queue, self._gpu = queue, queue.gpu
        unit = min(max(1 << (nbytes - 1).bit_length(), MIN_BYTES), STEP_BYTES)
        self._data = self._gpu.pin(round_up(nbytes, unit))
        self.event = self._gpu.create_event()
        self.outputs: dict[Tensor, Array] = {}
        self._transfer: Transfer | None = None

    def arrange(self, transfer: Transfer) -> bool:
        """Lays the buffer out for the transfer. Returns False if that does not fit."""
        if transfer == self._transfer:
            return True
        *offsets, end = transfer.offsets()
        if end > self._data.size:
            return False
        self._transfer = None
        start, count, live = self._data.ctypes.data, len(transfer.inputs), transfer.live
        STEP.pack_into(
            self._data.data, 0, *(live.get(extent, 0) for extent in EXTENTS), start + STEP.size
        )
        views, copies = [], []
        for tensor, at in zip((*transfer.inputs, *transfer.outputs), offsets, strict=True):
            views.append(np.ndarray(tensor.shape(live), tensor.numpy_dtype, self._data.data, at))
            copies.append((transfer.locate(tensor), start + at, views[-1].nbytes))
        self._inputs = views[:count]
        self.outputs = dict(zip(transfer.outputs, views[count:], strict=True))
        self._sending = self._calls([(self._queue.step, start, STEP.size), *copies[:count]])
        self._fetching = self._calls([(host, card, size) for card, host, size in copies[count:]])
        self._transfer = transfer
        return True

    def carry(self, arrays: Sequence[Array], work: Sequence[Call]) -> None:
        """Queues the copies in, the work, and the copies out."""
        self._data[STEP.size] = 0
        for view, array in zip(self._inputs, arrays, strict=True):
            view[:] = array
        for call in (*self._sending, *work, *self._fetching):
            call()
        self._gpu.record(self.event, self._queue.stream)

    @property
    def has_fault(self) -> bool:
        return bool(self._data[STEP.size])

    def release(self) -> None:
        quietly(self._gpu.unpin, self._data)
        quietly(self._gpu.destroy_event, self.event)

    def _calls(self, copies: Sequence[tuple[int, int, int]]) -> list[Call]:
        """Each copy is a target, a source and a size."""
        gpu, stream = self._gpu, self._queue.stream
        calls: list[Call] = [
            partial(gpu.copy, *copy, stream) for copy in copies if copy[2] > SMALL_COPY_BYTES
        ]
        small = [COPY.pack(*copy) for copy in copies if 0 < copy[2] <= SMALL_COPY_BYTES]
        kernel = self._queue.kernels.function(module("rows"), "copy_each")
        for first in range(0, len(small), MAX_COPIES):
            batch = small[first : first + MAX_COPIES]
            table = b"".join(batch).ljust(MAX_COPIES * COPY.size, b"\0")
            shape = (len(batch), THREADS, 0)
            calls.append(gpu.launcher(kernel, shape, [table], stream, overlap=False))
        return calls
