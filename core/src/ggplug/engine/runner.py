"""Runs sequences through a program, in ragged micro-batches."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from math import inf
from typing import Self

import numpy as np

from ggplug.backend import Device, Ticket
from ggplug.engine.checks import require_finite, require_integer
from ggplug.engine.kv_cache import Cache, Sequence, pages_for
from ggplug.errors import InputError
from ggplug.graph import Array, Extent, Tensor
from ggplug.models import StepGraph
from ggplug.models.kit.step import (
    LONG_POSITIONS,
    OUTPUT_POSITIONS,
    OUTPUT_ROWS,
    OUTPUT_SEQUENCES,
    PAGE_SIZE,
    POSITIONS,
    SEQUENCES,
    SLOT_TABLE,
    TOKENS,
)
from ggplug.scheduler import Program
from ggplug.scheduler.pipeline import Pipeline


@dataclass(frozen=True)
class Chunk:
    """Positions `start` to `stop` of a sequence. The last `outputs` of them give logits."""

    sequence: Sequence
    start: int
    stop: int
    outputs: int


class Runner:
    """A loaded model that takes and gives token ids. Threads may share it: calls take turns."""

    def __init__(
        self,
        program: Program,
        step: StepGraph,
        context: int,
        devices: Mapping[str, Device],
        owned: ExitStack,
        pipeline: Pipeline | None = None,
    ) -> None:
        self.program = program
        self.step = step
        self.context = context
        self.devices = devices
        self._pipeline = pipeline
        self.vocabulary = step.logits.width
        self.cache = Cache(step)
        self.depth = len(devices) + 1
        """How many micro-batches to have in flight: one on each device, and the next."""
        self._lock, self._line = threading.RLock(), threading.RLock()
        self._user: int | None = None
        self._closing = False
        self._close = weakref.finalize(self, owned.close)
        # At exit a daemon thread may still be inside a kernel, and the system frees it all anyway.
        self._close.atexit = False

    def start(self, tokens: Iterable[int], outputs: int = 1) -> Sequence:
        """A sequence that reuses what it can of all but its last `outputs` tokens.

        Append to its tokens, and release it.
        """
        sequence = Sequence(self.checked(tokens))
        self.in_turn(lambda: self.cache.resume(sequence, max(len(sequence.tokens) - outputs, 0)))
        return sequence

    def checked(self, tokens: Iterable[int]) -> list[int]:
        ids = list(tokens)
        for token in ids:
            if type(token) is not int or not 0 <= token < self.vocabulary:
                require_integer("a token id", token, 0, self.vocabulary - 1)
        return list(map(int, ids))

    def advance(
        self, outputs: Mapping[Sequence, int], wanted: Collection[Tensor]
    ) -> dict[Tensor, Array]:
        """Runs the uncached tokens of each sequence.

        Returns the `wanted` outputs of `step` for the last `outputs[sequence]` tokens of each
        sequence, one sequence after another. When pages run out, other sequences lose theirs, and
        are recomputed at their next step.
        """
        self._require_room(outputs)
        total = {Extent.OUTPUTS: sum(outputs.values())}
        results = {tensor: np.empty(tensor.shape(total), tensor.numpy_dtype) for tensor in wanted}

        def fill() -> None:
            row = 0
            for ticket in _ahead(self._tickets(outputs, wanted), self.depth):
                arrays = ticket.result()
                sums = arrays[self.step.log_sum_exp]
                require_finite(sums.ravel().tolist(), self.step.graph)
                for tensor in wanted:
                    results[tensor][row : row + len(sums)] = arrays[tensor]
                row += len(sums)

        self.in_turn(fill)
        return results

    def close(self) -> None:
        self._closing = True
        with self._lock:
            if self._user is None:
                self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def in_turn(self, work: Callable[[], None]) -> None:
        """Does work that uses `cache` and `queue`.

        A signal handler can call in on the thread whose turn it is. Its `close` has to wait.
        Context managers written in Python are avoided, since Ctrl-C can skip their exits.
        """
        if self._user == (me := threading.get_ident()):
            raise InputError("the model was called from inside one of its own steps")
        try:
            # Locks are not fair. This way, a thread that runs step after step lets a waiter in.
            with self._line:
                self._lock.acquire()
            self._user = me
            if not self._close.alive:
                raise InputError("the model is closed")
            work()
        except BaseException:
            if self._user == me:
                self.cache.clear()  # No one knows how far the step got.
            raise
        finally:
            if self._user == me:
                self._user = None
            try:  # noqa: SIM105
                self._lock.release()
            except RuntimeError:  # Ctrl-C came while it waited.
                pass
            if self._closing:
                self.close()

    def step_tokens(self, prompts: Iterable[int]) -> int:
        """The size of the micro-batches in which to read prompts of these lengths together."""
        most = self.program.plan.limits[Extent.TOKENS]
        # A lone token is a step of decoding, and those are never parted.
        total = sum(length for length in prompts if length > 1)
        return min(self._pipeline.step_tokens(total), most) if self._pipeline and total else most

    def micro_batch(self, outputs: Mapping[Sequence, int], most_tokens: int) -> list[Chunk]:
        """The next step's share of the uncached tokens. Outputs come in the sequences' order."""
        limits = self.program.plan.limits
        tokens, rows = min(limits[Extent.TOKENS], most_tokens), limits[Extent.OUTPUTS]
        batch: list[Chunk] = []
        for sequence, count in outputs.items():
            start, end = sequence.cached, len(sequence.tokens)
            if start == end:
                continue
            first_output = max(start, end - count)
            stop = min(self.cache.next_stop(sequence), start + tokens, first_output + rows)
            if stop > start:
                batch.append(Chunk(sequence, start, stop, max(stop - first_output, 0)))
                tokens, rows = tokens - (stop - start), rows - batch[-1].outputs
            if stop < end or len(batch) == limits[Extent.SEQUENCES]:
                break
        return batch

    def queue(
        self, batch: list[Chunk], wanted: Collection[Tensor], spared: Collection[Sequence]
    ) -> Ticket:
        """Starts a step. Its sequences are among `spared`, which fit in the cache together."""
        step = self.step
        slots = [self.cache.extend(chunk.sequence, chunk.stop, spared) for chunk in batch]
        tokens: list[int] = []
        positions: list[int] = []
        owners: list[int] = []
        rows: list[int] = []
        inputs = {
            pool.table: np.zeros((len(batch), pool.table.width), np.int32) for pool in step.pools
        }
        for index, chunk in enumerate(batch):
            tokens += chunk.sequence.tokens[chunk.start : chunk.stop]
            positions += range(chunk.start, chunk.stop)
            owners += [index] * (chunk.stop - chunk.start)
            rows += range(len(tokens) - chunk.outputs, len(tokens))
            for table, run in zip(inputs.values(), chunk.sequence.runs, strict=True):
                table[index, run.first : run.end] = run.pages
        columns = {TOKENS: tokens, POSITIONS: positions, SEQUENCES: owners, OUTPUT_ROWS: rows}
        columns[OUTPUT_POSITIONS] = [positions[row] for row in rows]
        columns[OUTPUT_SEQUENCES] = [owners[row] for row in rows]
        inputs |= {tensor: np.array(column, np.int32) for tensor, column in columns.items()}
        if step.short_length < inf:
            are_long = np.array([chunk.sequence.is_long for chunk in batch])
            inputs[LONG_POSITIONS] = inputs[POSITIONS] * are_long[owners]
        if step.slots:
            sources = (chunk.sequence.slot for chunk in batch)
            pairs = [
                (to if source is None else source, to)
                for source, to in zip(sources, slots, strict=True)
            ]
            inputs[SLOT_TABLE] = np.array(pairs, np.int32)

        ticket = self.program.run(inputs, {*wanted, step.log_sum_exp})
        for chunk, slot in zip(batch, slots, strict=True):
            self.cache.commit(chunk.sequence, chunk.stop, slot)
        return ticket

    def _require_room(self, outputs: Mapping[Sequence, int]) -> None:
        needed, pages = 0, self.step.pools[0].pages
        for sequence, count in outputs.items():
            require_integer("the number of outputs", count, 0, len(sequence.tokens))
            if len(sequence.tokens) > self.context:
                raise InputError(
                    f"{len(sequence.tokens):,} tokens do not fit in a context of {self.context:,}"
                )
            needed += pages_for(len(sequence.tokens))
        if needed > pages:
            raise InputError(
                f"the sequences need {needed * PAGE_SIZE:,} positions together, and the context "
                f"holds {pages * PAGE_SIZE:,}; raise it (-c)"
            )

    def _tickets(
        self, outputs: Mapping[Sequence, int], wanted: Collection[Tensor]
    ) -> Iterator[Ticket]:
        step, items = self.step, list(outputs.items())
        size = step.sequences if step.slots or step.pools[1:] else max(len(items), 1)
        for first in range(0, len(items), size):
            group = dict(items[first : first + size])
            for sequence, count in group.items():
                self.cache.drop_if_outgrown(sequence)
                limit = min(sequence.cached, len(sequence.tokens) - count)
                if limit < sequence.written:
                    self.cache.resume(sequence, limit)
            tokens = self.step_tokens(len(sequence.tokens) - sequence.cached for sequence in group)
            while batch := self.micro_batch(group, tokens):
                yield self.queue(batch, wanted, group)


def _ahead(tickets: Iterable[Ticket], depth: int) -> Iterator[Ticket]:
    """The same tickets, with `depth` of them queued before the first is given."""
    queued: deque[Ticket] = deque()
    for ticket in tickets:
        queued.append(ticket)
        if len(queued) == depth:
            yield queued.popleft()
    yield from queued
