"""The card's memory in which an output waits for the later runs that read it.

It cannot stay in its slot, which the runs in between and a reader's other inputs may overwrite.
All copies are on one stream, so a block is free again as soon as its last read is queued.
"""

import weakref

from ggplug.backend import OutOfMemory
from ggplug_cuda._queue import Queue

# It comes from the card's reserve, in blocks whose sizes are powers of two.
SHELF_BYTES, MIN_BLOCK_BYTES = 128 << 20, 1 << 16


class Shelf:
    def __init__(self, queue: Queue) -> None:
        self._queue, self._room = queue, SHELF_BYTES
        # Sizes and addresses. Any thread may append to it.
        self._free: list[tuple[int, int]] = []

    def take(self, nbytes: int, reads: int) -> "Kept | None":
        """None if there is no room."""
        if block := min((block for block in self._free if block[0] >= nbytes), default=None):
            self._free.remove(block)
        else:
            size = max(1 << (nbytes - 1).bit_length(), MIN_BLOCK_BYTES)
            if size > self._room:
                return None
            try:
                block = size, self._queue.reserve(size)
            except OutOfMemory:
                self._room = 0
                return None
            self._room -= size
        return Kept(self._queue, self._free, block, nbytes, reads)


class Kept:
    """One output. Its block is given back after its reads, or when a step that failed drops it."""

    def __init__(
        self,
        queue: Queue,
        free: list[tuple[int, int]],
        block: tuple[int, int],
        nbytes: int,
        reads: int,
    ) -> None:
        self._queue, self._address, self._nbytes, self._reads = queue, block[1], nbytes, reads
        self._give_back = weakref.finalize(self, free.append, block)

    def fill(self, source: int) -> None:
        self._copy(self._address, source)

    def read(self, target: int, queue: Queue) -> bool:
        """Queues a copy to `target`, unless that is on another queue or all reads are used up."""
        if queue is not self._queue or not self._reads:
            return False
        self._copy(target, self._address)
        self._reads -= 1
        if not self._reads:
            self._give_back()
        return True

    def _copy(self, target: int, source: int) -> None:
        if self._nbytes:
            self._queue.gpu.copy(target, source, self._nbytes, self._queue.stream)
