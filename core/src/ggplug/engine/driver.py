"""Continuous batching: every step serves all the generations that have room.

There is no thread of its own. Whoever needs a token runs steps for everyone, so a lone reply costs
no hand-over. Only an event loop, which must not block, has a thread read on its behalf.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import ParamSpec

from ggplug.backend import Finished, Ticket
from ggplug.engine.generation import Generation
from ggplug.engine.pages import Sequence
from ggplug.engine.runner import Runner
from ggplug.engine.waking import wake
from ggplug.errors import DeviceLost, Error
from ggplug.graph import Extent

# Running replies wait for the prompt tokens in their step, so those get a part of a micro-batch.
PROMPT_SHARE = 4

P = ParamSpec("P")


@dataclass(frozen=True)
class Status:
    """How busy a model is. `lost` is the error of a device that stopped working."""

    running: int
    waiting: int
    pages_in_use: int
    pages: int
    lost: DeviceLost | None


@dataclass(frozen=True)
class _Flight:
    """A queued step, with all whom it serves and those who get a row of its outputs."""

    ticket: Ticket
    served: list[Generation]
    rows: list[Generation]


class Batcher:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._generations: list[Generation] = []  # The oldest comes first.
        self._sweep_at = 0
        self._admitted: dict[Sequence, Generation] = {}
        self._flights: deque[_Flight] = deque()
        self._lost: DeviceLost | None = None
        self._lock = threading.RLock()  # Unlike the condition's, its `with` is safe from Ctrl-C.
        self._changed = threading.Condition(self._lock)
        self._stepper: int | None = None
        self._pump: threading.Thread | None = None

    def submit(self, generation: Generation) -> None:
        if self._lost:
            raise DeviceLost(f"{self._lost}; load the model again")
        with self._lock:
            # Steps forget only those at the front. A sweep at each doubling costs little.
            if len(self._generations) >= self._sweep_at:
                self._generations = self._unfinished()
                self._sweep_at = 2 * len(self._generations)
            self._generations.append(generation)

    def status(self) -> Status:
        unfinished, pool = self._unfinished(), self._runner.pool
        running = sum(it.sequence in self._admitted for it in unfinished)
        pages = self._runner.step.pools[0].pages
        return Status(running, len(unfinished) - running, pool.in_use, pages, self._lost)

    def run_until(self, is_enough: Callable[[], object]) -> None:
        """Runs steps, or waits for the thread that does."""
        me = threading.get_ident()
        while True:
            try:
                with self._lock:
                    while not (enough := is_enough()) and self._stepper not in (None, me):
                        self._changed.wait(1)  # Ctrl-C in the stepper can lose its notice.
                    if enough:
                        return
                    self._stepper = me
                self._step()
            finally:
                if self._stepper == me:
                    self._stepper = None
                    with self._lock:
                        self._changed.notify_all()

    def run_in_background(self) -> None:
        """Has a thread run steps while a generation that has a waiter, or runs ahead, is open."""
        with self._lock:
            # A pump is cleared under this lock, by its last look for waiters.
            if not (self._pump and self._pump.is_alive()):
                self._pump = threading.Thread(
                    target=self.run_until, args=(self._pump_may_stop,), name="ggplug", daemon=True
                )
                self._pump.start()

    def _pump_may_stop(self) -> bool:
        if not any((it.waiter or it.runs_ahead) and not it.is_over for it in self._generations):
            self._pump = None
        return not self._pump

    def _unfinished(self) -> list[Generation]:
        with self._lock:
            return [it for it in self._generations if not it.is_over]

    def _oldest(self, batches: int) -> list[Generation]:
        """The first of the unfinished, at a cost that does not grow with the queue."""
        count, found = batches * self._runner.step.sequences, 0
        with self._lock:
            while found < min(count, len(self._generations)):
                if self._generations[found].is_over:
                    del self._generations[found]
                else:
                    found += 1
            return self._generations[:found]

    def _step(self) -> None:
        try:
            self._runner.in_turn(self._land)
        except BaseException as error:
            self._flights.clear()
            if not isinstance(error, Exception):
                raise  # After Ctrl-C, all that is unfinished can still be recomputed.
            if isinstance(error, DeviceLost):
                self._lost = error
            for generation in self._unfinished() if self._lost else self._oldest(batches=1):
                generation.end(error)

    def _land(self) -> None:
        started, flights = time.perf_counter(), self._flights
        # Steps that give no token yet are queued one behind another.
        while len(flights) < self._runner.depth and not (flights and flights[-1].rows):
            if not self._launch():
                break
        if flights:
            flight = flights.popleft()
            outputs = flight.ticket.result()
            for generation in flight.served:
                generation.spend(time.perf_counter() - started)
            for row, generation in enumerate(flight.rows):
                _alone(generation, generation.choose, outputs, row)
            # Where `run` does the work, starting early would only hold the text back by a step.
            if flight.rows and not isinstance(flight.ticket, Finished):
                self._launch()
        for generation in (oldest := self._oldest(batches=2)):
            _alone(generation, generation.tell)
        wake(it.waiter for it in oldest if it.deltas)

    def _launch(self) -> bool:
        runner = self._runner
        # A whole batch may have its last tokens, and be yet to tell them.
        candidates = [it for it in self._oldest(batches=2) if not it.sequence.released]
        del candidates[runner.step.sequences :]
        for generation in candidates:
            runner.pool.drop_if_outgrown(generation.sequence)
        budget = runner.program.plan.limits[Extent.TOKENS]
        if decoding := sum(it.is_decoding for it in candidates):
            budget = decoding + -(-budget // PROMPT_SHARE)
        self._admit(candidates, budget - decoding)
        if not decoding:
            budget = runner.step_tokens(
                it.computed + len(own.tokens) - own.cached for own, it in self._admitted.items()
            )
        ordered = sorted(self._admitted.values(), key=lambda it: not it.is_decoding)
        batch = runner.micro_batch({it.sequence: 1 for it in ordered}, budget)
        if not batch:
            return False
        served, rows = [], []
        for chunk in batch:
            served.append(self._admitted[chunk.sequence])
            served[-1].computed += chunk.stop - chunk.start
            rows += [served[-1]] * chunk.outputs
        wanted = {tensor for it in rows for tensor in it.sampler.wanted}
        self._flights.append(_Flight(runner.queue(batch, wanted, self._admitted), served, rows))
        return True

    def _admit(self, candidates: list[Generation], prompt_tokens: int) -> None:
        """Takes the oldest that fit. The others wait, and may lose their pages meanwhile."""
        pool = self._runner.pool
        for generation in candidates:
            if prompt_tokens > 0 and not generation.is_decoding:
                # Looking again before each chunk finds what an earlier prompt has just computed.
                sequence = generation.sequence
                pool.resume(sequence, len(sequence.tokens) - 1)
                prompt_tokens -= len(sequence.tokens) - sequence.cached
        admitted = {it.sequence: it for it in candidates}
        while not pool.fit(admitted):
            admitted.popitem()
        self._admitted = admitted


def _alone(generation: Generation, work: Callable[P, None], *args: P.args, **kw: P.kwargs) -> None:
    """Does one generation's own work, whose failure ends no other."""
    try:
        work(*args, **kw)
    except Exception as error:
        generation.end(error)
    except BaseException:
        # Its sampler and its parser cannot go back.
        generation.end(Error("the reply was interrupted in the middle of a token"))
        raise
