"""Which sequence holds which pages and slots, and where a sequence can resume.

Sequences share full pages and recurrent slots, by counting holders. A released sequence keeps what
it has until that is needed, and a snapshot is a released copy of a sequence at a page's edge. So
all that can be reused is some sequence, and `Cache._can_resume` is the one rule for it.

A sequence reserves positions, has them run, and commits the first few. That is how pages, windows
and recurrent state alike go back over a wrong draft.
"""

import heapq
from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ggplug.graph import Array
from ggplug.models.kit.step import PAGE_SIZE, StepGraph, page_start, pages_for

# Looking for a prefix compares a prompt with each released sequence, and they hold touched memory.
RELEASED_PER_SEQUENCE = 4
# A snapshot costs a step, so one is left where prompts branch only if it would save this much.
WORTH_A_SNAPSHOT = 4 * PAGE_SIZE


@dataclass
class Run:
    """A sequence's pages in one pool. The first holds positions from `first` × PAGE_SIZE on."""

    first: int = 0
    pages: list[int] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.first + len(self.pages)


class CacheKey(NamedTuple):
    """All that shaped a sequence's cache or owns it, other than its tokens."""

    scope: Hashable = None
    """The clients that may see each other's prompts."""
    adapter: tuple[float, ...] | None = None
    """The scale of each adapter, unless they are those that the model was loaded with."""
    is_long: bool = False
    """Whether it was computed for more than the step's `short_length` tokens."""


class Image(NamedTuple):
    """The embeddings that stand among a sequence's tokens from `start`, `columns` to a line."""

    start: int
    columns: int
    embeddings: Array

    @property
    def stop(self) -> int:
        return self.start + len(self.embeddings)


@dataclass(eq=False)
class Sequence:
    """A run of tokens, of which the first `cached` need no computing. Lower that to go back.

    Windows and recurrent state cannot go back, so they leave a snapshot at each position in
    `snapshots`, which are multiples of PAGE_SIZE.
    """

    tokens: list[int]
    cached: int = 0
    snapshots: set[int] = field(default_factory=set)
    written: int = 0
    """The position that `runs` and `slot` stand at."""
    runs: list[Run] = field(default_factory=list)
    slot: int | None = None
    released: bool = False
    key: CacheKey = field(default_factory=CacheKey)
    """Only sequences with one key share what they have computed."""
    reserved: dict[int, int | None] = field(default_factory=dict)
    """The positions that it can commit to, each with the slot that will have its state."""
    images: list[Image] = field(default_factory=list)
    """Their places in `tokens` hold negative ids, by which the cache tells images apart."""

    def release(self) -> None:
        """Gives up the pages, whose contents may yet serve another prompt.

        Takes no lock, so the garbage collector may call it at any time.
        """
        self.released = True


class Allocator:
    """Numbered pages or slots. The lowest goes out first, so that little memory is touched."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.holders: list[int] = []
        self._returned: list[int] = []

    @property
    def free(self) -> int:
        return self.size - len(self.holders) + len(self._returned)

    def take(self) -> int:
        if not self._returned:
            self.holders.append(1)
            return len(self.holders) - 1
        self.holders[self._returned[0]] = 1
        return heapq.heappop(self._returned)

    def share(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self.holders[number] += 1

    def release(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self.holders[number] -= 1
            if not self.holders[number]:
                heapq.heappush(self._returned, number)


class Cache:
    """Tracks which sequences hold each page and slot. One thread uses it at a time.

    A device runs its steps in order, so what a queued step reads may be handed out for the next.
    """

    def __init__(self, step: StepGraph) -> None:
        self._step = step
        self._needs_snapshots = bool(step.slots) or any(pool.reach for pool in step.pools)
        # The least recently used comes first. All that hold anything are here at every moment, so
        # that `clear` finds them after Ctrl-C.
        self._sequences = OrderedDict[Sequence, None]()
        self.clear()

    @property
    def in_use(self) -> int:
        """The pages of the first pool that sequences hold and have not released."""
        runs = [sequence.runs[:1] for sequence in list(self._sequences) if not sequence.released]
        return len({page for first in runs for run in first for page in run.pages})

    def clear(self) -> None:
        """Forgets everything. Each sequence is computed afresh at its next step."""
        for sequence in self._sequences:
            sequence.cached, sequence.written, sequence.runs, sequence.slot = 0, 0, [], None
            sequence.reserved = {}
        self._sequences = OrderedDict()
        self.pools = [Allocator(pool.pages) for pool in self._step.pools]
        self.slots = Allocator(self._step.slots)

    def fit(self, sequences: Collection[Sequence], more: int = 0) -> bool:
        """Whether these sequences' tokens, and `more` for each, can all have pages at once."""
        size = self.pools[0].size
        needed = sum(pages_for(len(sequence.tokens) + more) for sequence in sequences)
        if needed <= size:
            return True
        held = [page for sequence in sequences for run in sequence.runs[:1] for page in run.pages]
        return needed - len(held) + len(set(held)) <= size

    def drop_if_stale(self, sequence: Sequence) -> None:
        """Under LongRoPE, a sequence that has become long must compute all its keys again.

        So must one whose step was abandoned before its commit, since its slot has moved on.
        """
        is_long = len(sequence.tokens) > self._step.short_length
        if is_long != sequence.key.is_long or sequence.reserved:
            self._copy(sequence, 0, sequence)
            sequence.key = sequence.key._replace(is_long=is_long)

    def resume(self, sequence: Sequence, limit: int) -> None:
        """Moves the sequence to the furthest position up to `limit` that any sequence offers."""
        self.drop_if_stale(sequence)
        best, donor, branch = 0, sequence, 0
        for other in dict.fromkeys([sequence, *reversed(self._sequences)]):
            if other.key != sequence.key:
                continue
            shared = min(other.cached, limit)
            if other is not sequence:
                shared = _shared_prefix(other.tokens, sequence.tokens, shared)
            branch = max(branch, page_start(shared))
            for position in (shared, page_start(shared)):
                if position > best and self._can_resume(other, position, other is sequence):
                    best, donor = position, other
        if branch - best >= WORTH_A_SNAPSHOT:
            sequence.snapshots.add(branch)
        if donor is not sequence:
            self._touch(donor)
        self._copy(donor, best, sequence)
        if donor is not sequence and best % PAGE_SIZE:
            self._copy(donor, 0, donor)
        released = [sequence for sequence in self._sequences if sequence.released]
        for stale in released[: -RELEASED_PER_SEQUENCE * self._step.sequences]:
            self._copy(stale, 0, stale)

    def next_stop(self, sequence: Sequence) -> int:
        """How far the sequence can go in one step."""
        marks = sequence.snapshots if self._needs_snapshots else ()
        return min([len(sequence.tokens), *(mark for mark in marks if mark > sequence.cached)])

    def give_pages(self, sequence: Sequence, end: int, spared: Collection[Sequence]) -> None:
        """What is missing comes from released sequences, then from any that are not `spared`."""
        self._touch(sequence)
        sequence.runs = sequence.runs or [Run() for _ in self.pools]
        for index, run in enumerate(sequence.runs):
            while run.end * PAGE_SIZE < end:
                run.pages.append(self._take(index, spared))

    def reserve(self, sequence: Sequence, ends: range, spared: Collection[Sequence]) -> None:
        """Makes room for a step after which the sequence can commit to any of `ends`.

        The step may start from the last position that an earlier one reserved.
        """
        self.give_pages(sequence, ends[-1], spared)
        own = sequence.slot
        is_in_place = own is not None and self.slots.holders[own] == 1 and not sequence.reserved
        for end in ends:
            if not self._step.slots:
                sequence.reserved[end] = None
            elif own is not None and is_in_place and end == ends[-1]:
                self.slots.share([own])
                sequence.reserved[end] = own
            else:
                sequence.reserved[end] = self._take(None, spared)

    def commit(self, sequence: Sequence, end: int) -> None:
        """Keeps what was run up to `end`, and gives back all that later tokens will not read.

        Nothing is kept for a sequence that has lost its reservation to another meanwhile.
        """
        if end not in sequence.reserved:
            return
        slot = sequence.reserved.pop(end)
        self._release_slots(sequence)
        sequence.cached, sequence.written, sequence.slot = end, end, slot
        for index, run in enumerate(sequence.runs):
            needed = self._needed(index, end)
            if (needed.start, needed.stop) != (run.first, run.end):
                start, stop = needed.start - run.first, needed.stop - run.first
                self.pools[index].release(run.pages[:start] + run.pages[stop:])
                run.first, run.pages = needed.start, run.pages[start:stop]
        if self._needs_snapshots and end in sequence.snapshots:
            self._copy(
                sequence, end, Sequence(sequence.tokens[:end], released=True, key=sequence.key)
            )

    def _release_slots(self, sequence: Sequence) -> None:
        held = (sequence.slot, *sequence.reserved.values())
        self.slots.release(slot for slot in held if slot is not None)
        sequence.slot, sequence.reserved = None, {}

    def _needed(self, pool: int, position: int) -> range:
        """The pages of earlier tokens that the tokens from `position` on will read."""
        reach = self._step.pools[pool].reach
        first = 0 if reach is None else max(position - reach, 0) // PAGE_SIZE
        return range(first, pages_for(position))

    def _can_resume(self, donor: Sequence, position: int, is_own: bool) -> bool:
        if self._step.slots and (position != donor.written or donor.reserved):
            return False
        for index, run in enumerate(donor.runs):
            needed = self._needed(index, position)
            if needed and needed.start < run.first:
                return False
            if position % PAGE_SIZE:
                # The rest of this page will be written over, which must cost no one a later page.
                is_spare = is_own or (donor.released and needed.stop == run.end)
                if not is_spare or self.pools[index].holders[run.pages[needed[-1] - run.first]] > 1:
                    return False
        return True

    def _copy(self, donor: Sequence, position: int, sequence: Sequence) -> None:
        """Has `sequence` hold what `donor` has for `position`, in place of what it held."""
        runs, slot = [], donor.slot if position else None
        for index, run in enumerate(donor.runs if position else ()):
            needed = self._needed(index, position)
            pages = run.pages[needed.start - run.first : needed.stop - run.first] if needed else []
            self.pools[index].share(pages)
            runs.append(Run(needed.start, pages))
        if slot is not None:
            self.slots.share([slot])
        for pool, run in zip(self.pools, sequence.runs, strict=False):
            pool.release(run.pages)
        self._release_slots(sequence)
        self._sequences.setdefault(sequence)
        sequence.cached = sequence.written = position
        sequence.runs, sequence.slot = runs, slot
        if not position:
            del self._sequences[sequence]

    def _take(self, pool: int | None, spared: Collection[Sequence]) -> int:
        """A page of that pool, or else a slot. A victim goes back a page, or further if it must."""
        allocator = self.slots if pool is None else self.pools[pool]
        while not allocator.free:
            others = (sequence for sequence in self._sequences if sequence not in spared)
            holders = (other for other in others if pool is None or other.runs[pool].pages)
            victim = max(holders, key=lambda holder: holder.released)
            back = page_start(max(min(victim.cached, victim.written - 1), 0))
            self._copy(victim, back if self._can_resume(victim, back, True) else 0, victim)
        return allocator.take()

    def _touch(self, sequence: Sequence) -> None:
        self._sequences.setdefault(sequence)
        self._sequences.move_to_end(sequence)


def will_share(donor: Sequence, sequence: Sequence, limit: int) -> bool:
    """Whether the donor has yet to compute the sequence's next page, which ends before `limit`."""
    end = page_start(sequence.cached) + PAGE_SIZE
    is_ahead = donor.key == sequence.key and donor.cached < end <= min(limit, len(donor.tokens))
    return is_ahead and _shared_prefix(donor.tokens, sequence.tokens, end) == end


def _shared_prefix(one: list[int], other: list[int], limit: int) -> int:
    for start in range(0, limit, PAGE_SIZE):
        stop = min(start + PAGE_SIZE, limit)
        if one[start:stop] != other[start:stop]:
            return next(i for i in range(start, stop) if one[i] != other[i])
    return limit
