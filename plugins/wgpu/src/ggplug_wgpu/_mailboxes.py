"""Buffers that hold a run's few results apart, so that the next run can be queued behind it.

The host can map no buffer that queued work uses, and the next run overwrites the arenas. So the
results are copied to a buffer that may feed that run, and from there to one that the host reads.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import accumulate
from threading import RLock

import numpy as np

from ggplug.backend import DeviceLost, Ticket
from ggplug.graph import Array, Counts, Tensor
from ggplug_wgpu._native import READBACK, STORAGE, Gpu, View
from ggplug_wgpu._tally import NBYTES, Tally

# Enough for the candidates of 128 sequences.
MAILBOX_BYTES = 1 << 17


def fits(results: Mapping[Tensor, View]) -> bool:
    sizes = [view.nbytes for view in results.values()]
    return all(sizes) and NBYTES + sum(sizes) <= MAILBOX_BYTES


class Mailbox:
    """It serves one run at a time. Whoever uses it holds `lock`."""

    def __init__(self, gpu: Gpu, tally: Tally, lock: RLock) -> None:
        self.gpu, self.tally, self.lock = gpu, tally, lock
        self._kept = gpu.buffer(MAILBOX_BYTES, STORAGE)
        self._readable = gpu.buffer(MAILBOX_BYTES, READBACK)
        self._may_be_mapped = False
        self._awaited: tuple[Posted, View, int] | None = None

    def post(
        self, results: Mapping[Tensor, View], live: Counts, require_files: Callable[[], None]
    ) -> "Posted":
        """Queues the copies of the latest run's results, and gives that run's ticket."""
        self.empty()
        if self._may_be_mapped:  # After Ctrl-C. Submitting a mapped buffer would end the process.
            stale, self._readable = self._readable, self.gpu.buffer(MAILBOX_BYTES, READBACK)
            stale.buffer.release()
        views = [self.tally.view, *results.values()]
        *starts, end = accumulate((view.nbytes for view in views), initial=0)
        places = [self._kept.part(at, view.nbytes) for at, view in zip(starts, views, strict=True)]
        readable = self._readable.part(0, end)
        copies = [*zip(views, places, strict=True), (self._kept.part(0, end), readable)]
        submission = self.gpu.submit(self.gpu.encode([], copies))
        ticket = Posted(self, dict(zip(results, places[1:], strict=True)), live, require_files)
        self._may_be_mapped = True
        self._awaited = ticket, readable, self.gpu.start_read(readable, submission)
        return ticket

    def empty(self) -> None:
        """Waits for its own run alone, and hands that its results."""
        if self._awaited:
            ticket, view, number = self._awaited
            ticket.receive(self.gpu.finish_read(view, number))
            self._awaited = None
            self.gpu.unmap(view)
            self._may_be_mapped = False

    def close(self) -> None:
        with suppress(DeviceLost):
            self.empty()
        self._kept.buffer.release()
        self._readable.buffer.release()


class Posted(Ticket):
    """A run whose results go to a mailbox. `places` has them there, until the host reads them."""

    def __init__(
        self,
        mailbox: Mailbox,
        places: Mapping[Tensor, View],
        live: Counts,
        require_files: Callable[[], None],
    ) -> None:
        self.mailbox, self.places, self.live = mailbox, places, live
        self._require_files = require_files
        self._proof = mailbox.tally.expected
        self._outputs: dict[Tensor, Array] = {}

    def receive(self, data: Array) -> None:
        self.mailbox.tally.verify(data[:NBYTES], self._proof)
        for tensor, place in self.places.items():
            shape = tensor.shape(self.live)
            self._outputs[tensor] = np.ndarray(shape, tensor.numpy_dtype, data.data, place.offset)
        self.places = {}

    def result(self) -> Mapping[Tensor, Array]:
        if self.places:
            with self.mailbox.lock:
                if self.places:
                    self.mailbox.empty()
        self._require_files()
        return self._outputs
