"""Carries a run's inputs and outputs through pinned memory, so that `run` waits for nothing."""

import struct
import threading
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from ggplug.backend import DeviceError, InputError, Ticket
from ggplug.graph import Array, Counts, Tensor
from ggplug_cuda._queue import EXTENTS, Queue, quietly
from ggplug_cuda._steps import ALIGNMENT, round_up

# Beyond this many, `run` waits for the oldest, which bounds the pinned memory.
MAX_QUEUED = 4
MIN_PINNED_BYTES = 1 << 16
# A buffer starts with the kernels' `Step` struct, and then the flag that it points to.
STEP = struct.Struct("4iQ")


@dataclass(frozen=True, eq=False)
class _Buffer:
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
        inputs: Mapping[Tensor, Array],
        work: Callable[[], None],
        wanted: list[Tensor],
        locate: Callable[[Tensor], int],
    ) -> Ticket:
        """Queues the copies in, the work, and the copies out."""
        gpu, stream = self._gpu, self._queue.stream
        while len(self._queued) >= MAX_QUEUED:
            self._queued.popleft().finish()
        sizes = [round_up(it.nbytes(live), ALIGNMENT) for it in (*inputs, *wanted)]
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
        for tensor, array in inputs.items():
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
            is_faulty = buffer.data[STEP.size]
            results = {tensor: view.copy() for tensor, view in outputs.items()}
            self._spare.append(buffer)
            if is_faulty:
                raise InputError("a step was given an index out of range")
            return results

        self._queued.append(_Ticket(collect))
        return self._queued[-1]

    def close(self) -> None:
        while self._queued:
            self._queued.popleft().finish()
        self._spare.clear()
        for buffer in list(self._buffers):
            self._release(buffer)

    def _take(self, nbytes: int) -> _Buffer:
        if self._spare:
            buffer = self._spare.pop()
            if buffer.data.size >= nbytes:
                return buffer
            self._release(buffer)
        size = max(1 << (nbytes - 1).bit_length(), MIN_PINNED_BYTES)
        buffer = _Buffer(self._gpu.pin(size), self._gpu.create_event())
        self._buffers.add(buffer)
        return buffer

    def _release(self, buffer: _Buffer) -> None:
        self._buffers.remove(buffer)
        quietly(self._gpu.unpin, buffer.data)
        quietly(self._gpu.destroy_event, buffer.event)


class _Ticket(Ticket):
    def __init__(self, collect: Callable[[], Mapping[Tensor, Array]]) -> None:
        self._collect = collect
        self._lock = threading.Lock()
        self._outcome: Mapping[Tensor, Array] | Exception | None = None

    def finish(self) -> Mapping[Tensor, Array] | Exception:
        with self._lock:
            if self._outcome is None:
                try:
                    self._outcome = self._collect()
                except (DeviceError, InputError) as error:
                    self._outcome = error
            return self._outcome

    def result(self) -> Mapping[Tensor, Array]:
        outcome = self.finish()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome
