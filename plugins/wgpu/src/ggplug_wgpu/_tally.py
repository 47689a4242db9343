"""Proof that the GPU ran all that it was given.

macOS ends a submission that takes too long or runs short of memory, and no runtime reports that.
So the host writes a step's number after its inputs, and the last dispatch of each submission adds
that number to a sum, which is read with the results. Lost inputs, and a submission that was dropped
or cut short, leave the sum wrong for good.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import numpy as np

from ggplug.graph import Array
from ggplug_wgpu._native import READBACK, SHARED_RESULTS, STORAGE, Gpu, View

NBYTES = 8
WORD = 2**32


class Tally:
    def __init__(self, gpu: Gpu, unified_memory: bool) -> None:
        self._gpu = gpu
        self.view = gpu.buffer(NBYTES, SHARED_RESULTS if unified_memory else STORAGE)
        self.readable = self.view if unified_memory else gpu.buffer(NBYTES, READBACK)
        self.copies = [] if unified_memory else [(self.view, self.readable)]
        """To follow those of a step's results."""
        self._relay = gpu.buffer(NBYTES, STORAGE)
        self._step = 0
        self.expected: int | None = None

    @contextmanager
    def counting(
        self, submissions: int, feeds: Collection[tuple[View, View]] = ()
    ) -> Iterator[None]:
        """Around the submitting of a step. If that is interrupted, the next starts a new sum.

        It first makes the copies in `feeds`, which are inputs too, so the number comes after them.
        """
        earlier, self.expected = self.expected, None
        self._step = self._step % (WORD - 1) + 1
        words = [self._step, 0] if earlier is None else [self._step]
        self._gpu.write(self._relay if feeds else self.view, np.array(words, np.uint32))
        if feeds:
            number = self._relay.part(0, 4 * len(words)), self.view
            self._gpu.submit(self._gpu.encode([], [*feeds, number]))
        yield
        self.expected = ((earlier or 0) + submissions * self._step) % WORD

    def verify(self, data: Array, expected: int | None) -> None:
        """Takes its bytes after a step, and what was `expected` once that had been submitted."""
        if expected not in (None, int(data.view(np.uint32)[1])):
            self._gpu.lose("the system ended a step early, for its length or for lack of memory")

    def release(self) -> None:
        for view in {self.view, self.readable, self._relay}:
            view.buffer.release()
