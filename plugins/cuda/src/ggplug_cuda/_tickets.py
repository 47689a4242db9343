"""Carries a run's inputs and outputs through pinned memory, so that `run` waits for nothing."""

import struct
import threading
from collections import deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import numpy as np

from ggplug.backend import DeviceError, InputError, Pending, Ticket
from ggplug.graph import Array, Counts, Tensor
from ggplug_cuda._queue import EXTENTS, Queue, quietly
from ggplug_cuda._steps import ALIGNMENT, round_up

# Beyond this many, `run` waits for the oldest, which bounds the pinned memory.
MAX_QUEUED = 4
# Buffers double from the first size to the second, and then grow by it.
MIN_PINNED_BYTES, PINNED_STEP_BYTES = 1 << 16, 16 << 20
# A buffer starts with the kernels' `Step` struct, and then the flag that it points to.
STEP = struct.Struct("4iQ")


@dataclass(frozen=True, eq=False)
class _Buffer:
    """`event` follows the card's last use of `data`."""

    data: Array
    event: int


class Tickets:
    def __init__(self, queue: Queue) -> None:
        self._queue, self._gpu = queue, queue.gpu
        self._queued: deque[_Ticket] = deque()
        self._buffers: set[_Buffer] = set()
        # Any thread may append to it.
        self._spare: deque[_Buffer] = deque()

    def issue(
        self,
        live: Counts,
        inputs: Mapping[Tensor, Array | Pending],
        work: Callable[[], None],
        wanted: list[Tensor],
        locate: Callable[[Tensor], int],
        uses: Collection[object] = (),
    ) -> Ticket:
        """Queues the copies in, the work, and the copies out."""
        gpu, stream = self._gpu, self._queue.stream
        while len(self._queued) >= MAX_QUEUED:
            self._queued[0].finish()
            self._queued.popleft()
        arrays, sources = {}, []
        for tensor, value in inputs.items():
            if source := self._relay(value, tensor, live, locate(tensor)):
                sources.append(source)
            else:
                arrays[tensor] = np.asarray(value)
        sizes = [round_up(it.nbytes(live), ALIGNMENT) for it in (*arrays, *wanted)]
        buffer, offset = self._take(ALIGNMENT + sum(sizes)), ALIGNMENT
        start, outputs = buffer.data.ctypes.data, {}

        def next_view(tensor: Tensor) -> tuple[Array, int]:
            nonlocal offset
            at, offset = offset, offset + round_up(tensor.nbytes(live), ALIGNMENT)
            return np.ndarray(
                tensor.shape(live), tensor.numpy_dtype, buffer.data.data, at
            ), start + at

        STEP.pack_into(buffer.data.data, 0, *(live.get(it, 0) for it in EXTENTS), start + STEP.size)
        buffer.data[STEP.size : ALIGNMENT] = 0
        gpu.copy(self._queue.step, start, STEP.size, stream)
        for tensor, array in arrays.items():
            view, address = next_view(tensor)
            view[:] = array
            if view.size:
                gpu.copy(locate(tensor), address, view.nbytes, stream)
        work()
        for tensor in wanted:
            outputs[tensor], address = next_view(tensor)
            if outputs[tensor].size:
                gpu.copy(address, locate(tensor), outputs[tensor].nbytes, stream)
        gpu.record(buffer.event, stream)

        def collect() -> dict[Tensor, Array]:
            gpu.wait(buffer.event)
            for source in sources:
                source.result()
            sources.clear()  # A chain of runs must not keep all of its tickets.
            if buffer.data[STEP.size]:
                raise InputError("a step was given an index out of range")
            return {tensor: view.copy() for tensor, view in outputs.items()}

        self._queued.append(_Ticket(collect, buffer, outputs, uses, self._spare))
        return self._queued[-1]

    def is_busy(self) -> bool:
        return not all(it.is_finished for it in self._queued)

    def finish(self, used: object = None) -> None:
        """Waits for the runs that use a handle, or for all."""
        for ticket in self._queued:
            if used is None or used in ticket.uses:
                ticket.finish()

    def close(self) -> None:
        self.finish()
        self._queued.clear()
        self._spare.clear()
        for buffer in list(self._buffers):
            self._release(buffer)

    def _relay(
        self, value: Array | Pending, tensor: Tensor, live: Counts, target: int
    ) -> Ticket | None:
        """Copies an output that is still on its way from where it will land, and gives its ticket.

        It cannot stay in its slot, which the runs in between and this run's inputs may overwrite.
        """
        if not isinstance(value, Pending):
            return None
        source = next((it for it in self._queued if it is value.ticket), None)
        if source is None or source.is_finished:
            return None
        view = source.views[value.tensor]
        if not view.size or (view.shape, view.dtype) != (tensor.shape(live), tensor.numpy_dtype):
            return None
        self._gpu.copy(target, view.ctypes.data, view.nbytes, self._queue.stream)
        self._gpu.record(source.buffer.event, self._queue.stream)
        return source

    def _take(self, nbytes: int) -> _Buffer:
        if self._spare:
            buffer = self._spare.pop()
            # Another thread may have collected it just before it was relayed from.
            self._gpu.wait(buffer.event)
            if buffer.data.size >= nbytes:
                return buffer
            self._release(buffer)
        unit = min(max(1 << (nbytes - 1).bit_length(), MIN_PINNED_BYTES), PINNED_STEP_BYTES)
        buffer = _Buffer(self._gpu.pin(round_up(nbytes, unit)), self._gpu.create_event())
        self._buffers.add(buffer)
        return buffer

    def _release(self, buffer: _Buffer) -> None:
        self._buffers.remove(buffer)
        quietly(self._gpu.unpin, buffer.data)
        quietly(self._gpu.destroy_event, buffer.event)


class _Ticket(Ticket):
    """`views` are where the outputs land in `buffer`, which is this run's until it is finished."""

    def __init__(
        self,
        collect: Callable[[], Mapping[Tensor, Array]],
        buffer: _Buffer,
        views: Mapping[Tensor, Array],
        uses: Collection[object],
        spare: deque[_Buffer],
    ) -> None:
        self.buffer, self.views, self.uses = buffer, views, uses
        self._collect, self._spare = collect, spare
        self._lock = threading.Lock()
        self._outcome: Mapping[Tensor, Array] | Exception | None = None

    @property
    def is_finished(self) -> bool:
        return self._outcome is not None

    def finish(self) -> Mapping[Tensor, Array] | Exception:
        with self._lock:
            if self._outcome is None:
                try:
                    self._outcome = self._collect()
                except (DeviceError, InputError) as error:
                    self._outcome = error
                self._spare.append(self.buffer)
            return self._outcome

    def result(self) -> Mapping[Tensor, Array]:
        outcome = self.finish()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome
