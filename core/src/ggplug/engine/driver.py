"""Decides which thread runs the loop, and keeps the queue of generations that threads share.

There is no thread of its own. Whoever needs a token runs steps for everyone, so a lone reply costs
no hand-over. Only an event loop, which must not block, has a thread step on its behalf.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ggplug.engine.generation import Generation
from ggplug.engine.loop import Loop
from ggplug.engine.runner import Runner
from ggplug.engine.speculation.speculator import Speculator
from ggplug.engine.waking import wake
from ggplug.errors import DeviceLost


@dataclass(frozen=True)
class Status:
    """How busy a model is. `lost` is the error of a device that stopped working."""

    running: int
    waiting: int
    pages_in_use: int
    pages: int
    lost: DeviceLost | None


class Driver:
    def __init__(self, runner: Runner, speculator: Speculator | None = None) -> None:
        self._runner = runner
        self._generations: list[Generation] = []  # The oldest comes first.
        self._sweep_at = 0
        self._loop = Loop(runner, speculator)
        self._lost: DeviceLost | None = None
        self._lock = threading.RLock()  # Unlike the condition's, its `with` is safe from Ctrl-C.
        self._changed = threading.Condition(self._lock)
        self._stepper: int | None = None
        self._background: threading.Thread | None = None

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
        unfinished, cache = self._unfinished(), self._runner.cache
        running = sum(each.sequence in self._loop.admitted for each in unfinished)
        pages = self._runner.step.pools[0].pages
        return Status(running, len(unfinished) - running, cache.in_use, pages, self._lost)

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
            # The thread clears this under the lock, in its last look for waiters.
            if not (self._background and self._background.is_alive()):
                self._background = threading.Thread(
                    target=self.run_until,
                    args=(self._background_may_stop,),
                    name="ggplug",
                    daemon=True,
                )
                self._background.start()

    def _background_may_stop(self) -> bool:
        unfinished = (each for each in self._generations if not each.is_over)
        if not any(each.waiter or each.runs_ahead for each in unfinished):
            self._background = None
        return not self._background

    def _unfinished(self) -> list[Generation]:
        with self._lock:
            return [generation for generation in self._generations if not generation.is_over]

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
            self._runner.in_turn(self._step_oldest)
        except BaseException as error:
            self._loop.abandon_pending()
            if not isinstance(error, Exception):
                raise  # After Ctrl-C, all that is unfinished can still be recomputed.
            if isinstance(error, DeviceLost):
                self._lost = error
            for generation in self._unfinished() if self._lost else self._oldest(batches=1):
                generation.end(error)

    def _step_oldest(self) -> None:
        # Two batches deep: a finished reply stays in the queue until its text is made.
        queue = partial(self._oldest, batches=2)
        self._loop.step(queue)
        wake(generation.waiter for generation in queue() if generation.deltas)
