"""Which sequence holds which pages of the cache."""

import heapq
from collections.abc import Collection
from dataclasses import dataclass, field

from ggplug.errors import InputError
from ggplug.models.step import PAGE_SIZE


@dataclass(eq=False)
class Sequence:
    """A run of tokens, of which the first `cached` have their keys and values in `pages`."""

    tokens: list[int]
    cached: int = 0
    pages: list[int] = field(default_factory=list)
    released: bool = False

    def release(self) -> None:
        """Gives up the pages, whose contents may yet serve the next prompt.

        Takes no lock, so the garbage collector may call it at any time.
        """
        self.released = True


class PagePool:
    def __init__(self, pages: int) -> None:
        self._pages = pages
        # The lowest page goes out first, so that memory is touched only as far as it is needed.
        self._returned: list[int] = []
        self._untouched = 0
        self._holders: list[Sequence] = []

    @property
    def in_use(self) -> int:
        return sum(len(it.pages) for it in self._holders if not it.released)

    def start(self, tokens: list[int]) -> Sequence:
        """A new sequence, which inherits the longest matching prefix from a released one."""
        sequence = Sequence(tokens)
        released = [it for it in self._holders if it.released]
        if released:
            donor = max(released, key=lambda it: _shared_prefix(it, tokens))
            sequence.cached = _shared_prefix(donor, tokens)
            kept = pages_for(sequence.cached)
            sequence.pages, donor.pages = donor.pages[:kept], donor.pages[kept:]
            self._holders.append(sequence)
        for it in released:
            self._evict(it)
        return sequence

    def reserve(self, sequences: Collection[Sequence]) -> None:
        """Gives the sequences pages for all their tokens.

        When pages run out, other sequences lose theirs, and are recomputed at their next step.
        """
        needed = sum(pages_for(len(it.tokens)) for it in sequences)
        if needed > self._pages:
            raise InputError(
                f"the sequences need {needed * PAGE_SIZE:,} positions together, and the context "
                f"holds {self._pages * PAGE_SIZE:,}; raise it (-c)"
            )
        self._holders = [it for it in self._holders if it not in sequences] + list(sequences)
        for sequence in sequences:
            while len(sequence.pages) < pages_for(len(sequence.tokens)):
                sequence.pages.append(self._take(sequences))

    def _take(self, spared: Collection[Sequence]) -> int:
        while not self._returned:
            if self._untouched < self._pages:
                self._untouched += 1
                return self._untouched - 1
            others = (it for it in self._holders if it not in spared)
            self._evict(max(others, key=lambda it: it.released))
        return heapq.heappop(self._returned)

    def _evict(self, sequence: Sequence) -> None:
        self._holders.remove(sequence)
        pages, sequence.pages, sequence.cached = sequence.pages, [], 0
        for page in pages:
            heapq.heappush(self._returned, page)


def pages_for(positions: int) -> int:
    return -(-positions // PAGE_SIZE)


def _shared_prefix(sequence: Sequence, tokens: list[int]) -> int:
    length = min(sequence.cached, len(tokens))
    return next((i for i in range(length) if sequence.tokens[i] != tokens[i]), length)
