"""Carries a run's inputs and outputs through pinned memory, so that `run` waits for nothing."""

import threading
from collections import deque
from collections.abc import Callable, Collection, Mapping
from functools import partial

import numpy as np

from ggplug.backend import DeviceError, InputError, Pending, Ticket
from ggplug.graph import Array, Counts, Tensor
from ggplug_cuda._pinned import Buffer, Transfer
from ggplug_cuda._queue import Queue
from ggplug_cuda._shelf import Kept, Shelf

# Beyond this many, `run` waits for the oldest, which bounds the pinned memory.
MAX_QUEUED = 4


class Tickets:
    def __init__(self, queue: Queue) -> None:
        self._queue, self._gpu = queue, queue.gpu
        self._shelf = Shelf(queue)
        self._queued: deque[_Ticket] = deque()
        self._buffers: set[Buffer] = set()
        # Any thread may append to it.
        self._spare: deque[Buffer] = deque()

    def issue(
        self,
        live: Counts,
        inputs: Mapping[Tensor, Array | Pending],
        work: Callable[[], None],
        wanted: list[Tensor],
        locate: Callable[[Tensor], int],
        uses: Collection[object] = (),
        reads: Mapping[Tensor, int] | None = None,
    ) -> Ticket:
        """`reads` has the outputs to keep on the card, and how many later runs read each."""
        while len(self._queued) >= MAX_QUEUED:
            self._queued[0].finish()
            self._queued.popleft()
        arrays, sources = {}, []
        for tensor, value in inputs.items():
            if source := self._relay(value, tensor, live, locate(tensor)):
                sources.append(source)
            else:
                arrays[tensor] = np.asarray(value)
        kept: dict[Tensor, Kept] = {}
        for tensor, count in (reads or {}).items():
            if place := self._shelf.take(tensor.nbytes(live), count):
                kept[tensor] = place
            elif tensor not in wanted:
                wanted = [*wanted, tensor]
        buffer = self._take(Transfer(dict(live), list(arrays), wanted, locate))
        keeping = (partial(place.fill, locate(tensor)) for tensor, place in kept.items())
        buffer.carry(list(arrays.values()), [work, *keeping])
        outputs = buffer.outputs

        def collect() -> dict[Tensor, Array]:
            self._gpu.wait(buffer.event)
            for source in sources:
                source.result()
            sources.clear()  # A chain of runs must not keep all of its tickets.
            if buffer.has_fault:
                raise InputError("a step was given an index out of range")
            return {tensor: view.copy() for tensor, view in outputs.items()}

        self._queued.append(_Ticket(collect, buffer, outputs, kept, uses, self._spare))
        return self._queued[-1]

    def is_busy(self) -> bool:
        return not all(ticket.is_finished for ticket in self._queued)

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
        """If `value` was kept on this card, or is on its way to an unfinished run's pinned buffer,
        queues its copy from there to `target`, and returns its ticket."""
        if not isinstance(value, Pending) or not isinstance(source := value.ticket, _Ticket):
            return None
        if (kept := source.kept.get(value.tensor)) and kept.read(target, self._queue):
            return source
        if source not in self._queued or source.is_finished:
            return None
        view = source.views[value.tensor]
        if not view.size or (view.shape, view.dtype) != (tensor.shape(live), tensor.numpy_dtype):
            return None
        self._gpu.copy(target, view.ctypes.data, view.nbytes, self._queue.stream)
        self._gpu.record(source.buffer.event, self._queue.stream)
        return source

    def _take(self, transfer: Transfer) -> Buffer:
        if self._spare:
            buffer = self._spare.pop()
            # A relay may still be reading it, if another thread freed it just as that was queued.
            self._gpu.wait(buffer.event)
            if buffer.arrange(transfer):
                return buffer
            self._release(buffer)
        self._buffers.add(buffer := Buffer(self._queue, transfer.offsets()[-1]))
        buffer.arrange(transfer)
        return buffer

    def _release(self, buffer: Buffer) -> None:
        self._buffers.remove(buffer)
        buffer.release()


class _Ticket(Ticket):
    """`views` are the outputs' places in `buffer`, which this run owns until it is finished."""

    def __init__(
        self,
        collect: Callable[[], Mapping[Tensor, Array]],
        buffer: Buffer,
        views: Mapping[Tensor, Array],
        kept: Mapping[Tensor, Kept],
        uses: Collection[object],
        spare: deque[Buffer],
    ) -> None:
        self.buffer, self.views, self.kept, self.uses = buffer, views, kept, uses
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
