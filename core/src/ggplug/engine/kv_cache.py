"""Which sequence holds which pages and slots, and where a sequence can resume.

Sequences share full pages and recurrent slots, by counting holders. A released sequence keeps what
it has until that is needed, and a snapshot is a released copy of a sequence at a page's edge. So
all that can be reused is some sequence, and `Cache._can_resume` is the one rule for it.
"""

import heapq
from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field

from ggplug.models.kit.step import PAGE_SIZE, StepGraph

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
    scope: Hashable = None
    """Only sequences of one scope share what they have computed."""
    is_long: bool = False
    """Whether what it has was computed for more than the step's `short_length` tokens."""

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
        self._sequences = OrderedDict()
        self.pools = [Allocator(pool.pages) for pool in self._step.pools]
        self.slots = Allocator(self._step.slots)

    def fit(self, sequences: Collection[Sequence]) -> bool:
        """Whether all the tokens of these sequences can have pages at once."""
        size = self.pools[0].size
        needed = sum(pages_for(len(sequence.tokens)) for sequence in sequences)
        if needed <= size:
            return True
        held = [page for sequence in sequences for run in sequence.runs[:1] for page in run.pages]
        return needed - len(held) + len(set(held)) <= size

    def drop_if_outgrown(self, sequence: Sequence) -> None:
        """Under LongRoPE, a sequence that has become long must compute all its keys again."""
        if (is_long := len(sequence.tokens) > self._step.short_length) != sequence.is_long:
            self._copy(sequence, 0, sequence)
            sequence.is_long = is_long

    def resume(self, sequence: Sequence, limit: int) -> None:
        """Moves the sequence to the furthest position up to `limit` that any sequence offers."""
        self.drop_if_outgrown(sequence)
        best, donor, branch = 0, sequence, 0
        for other in dict.fromkeys([sequence, *reversed(self._sequences)]):
            if (other.scope, other.is_long) != (sequence.scope, sequence.is_long):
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

    def extend(self, sequence: Sequence, stop: int, spared: Collection[Sequence]) -> int | None:
        """Gives the sequence pages up to `stop`, and returns the slot that its step must write.

        What is missing comes from released sequences, then from any that are not `spared`.
        """
        self._touch(sequence)
        sequence.runs = sequence.runs or [Run() for _ in self.pools]
        for index, run in enumerate(sequence.runs):
            while run.end * PAGE_SIZE < stop:
                run.pages.append(self._take(index, spared))
        slot = sequence.slot
        if self._step.slots and (slot is None or self.slots.holders[slot] > 1):
            return self._take(None, spared)
        return slot

    def commit(self, sequence: Sequence, stop: int, slot: int | None) -> None:
        """Records that the step is queued, and gives back what later tokens will not read."""
        if sequence.slot is not None and sequence.slot != slot:
            self.slots.release([sequence.slot])
        sequence.cached, sequence.written, sequence.slot = stop, stop, slot
        for index, run in enumerate(sequence.runs):
            if behind := self._needed(index, stop).start - run.first:
                self.pools[index].release(run.pages[:behind])
                run.first, run.pages = run.first + behind, run.pages[behind:]
        if self._needs_snapshots and stop in sequence.snapshots:
            tokens, scope, is_long = sequence.tokens[:stop], sequence.scope, sequence.is_long
            self._copy(
                sequence, stop, Sequence(tokens, released=True, scope=scope, is_long=is_long)
            )

    def _needed(self, pool: int, position: int) -> range:
        """The pages of earlier tokens that the tokens from `position` on will read."""
        reach = self._step.pools[pool].reach
        first = 0 if reach is None else max(position - reach, 0) // PAGE_SIZE
        return range(first, pages_for(position))

    def _can_resume(self, donor: Sequence, position: int, is_own: bool) -> bool:
        if self._step.slots and position != donor.written:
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
        if sequence.slot is not None:
            self.slots.release([sequence.slot])
        self._sequences.setdefault(sequence)
        sequence.cached = sequence.written = position
        sequence.runs, sequence.slot = runs, slot
        if not position:
            del self._sequences[sequence]

    def _take(self, pool: int | None, spared: Collection[Sequence]) -> int:
        """A page of that pool, or else a slot. A victim goes back a page, or further if it must."""
        stock = self.slots if pool is None else self.pools[pool]
        while not stock.free:
            others = (sequence for sequence in self._sequences if sequence not in spared)
            holders = (other for other in others if pool is None or other.runs[pool].pages)
            victim = max(holders, key=lambda holder: holder.released)
            back = page_start(min(victim.cached, victim.written - 1))
            self._copy(victim, back if self._can_resume(victim, back, True) else 0, victim)
        return stock.take()

    def _touch(self, sequence: Sequence) -> None:
        self._sequences.setdefault(sequence)
        self._sequences.move_to_end(sequence)


def pages_for(positions: int) -> int:
    return -(-positions // PAGE_SIZE)


def page_start(position: int) -> int:
    return position - position % PAGE_SIZE


def _shared_prefix(one: list[int], other: list[int], limit: int) -> int:
    for start in range(0, limit, PAGE_SIZE):
        stop = min(start + PAGE_SIZE, limit)
        if one[start:stop] != other[start:stop]:
            return next(i for i in range(start, stop) if one[i] != other[i])
    return limit
