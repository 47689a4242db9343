"""Runs jobs as soon as what they need is ready, with one job at a time on each device.

A thread is not tied to a device. It goes on with the next job that is ready, so a chain of stages
crosses between devices with no hand-over, and another thread starts only when two jobs can run.
Threads end when they run out of work, so an idle program has none to stop or to lose in a fork.
"""

import threading
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from heapq import heappop, heappush
from itertools import count
from typing import Any


class Job:
    """Runs after its `sources`, and after every earlier job that has one of its `resources`."""

    def __init__(
        self,
        device: str,
        work: Callable[[], Any],
        sources: Sequence["Job"] = (),
        resources: Sequence[Hashable] = (),
    ) -> None:
        self.device, self.sources, self.resources = device, sources, resources
        self.followers: list[Job] = []
        self.blockers = self.rank = 0
        self.is_done = False
        self._work: Callable[[], Any] | None = work
        self._value: Any = None
        self._error: BaseException | None = None

    def run(self) -> None:
        # A job is kept for its result, and must not keep the jobs before it.
        work, self._work, self.sources = self._work, None, ()
        assert work
        try:
            self._value = work()
        except BaseException as error:
            self._error = error

    def result(self) -> Any:
        """What the work gave or raised, once it is done."""
        if self._error:
            raise self._error
        return self._value


class Dispatcher:
    def __init__(self) -> None:
        # Ctrl-C could leave the lock held in `with` on the condition, whose methods are Python.
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        # Only workers touch the rest, so Ctrl-C in a caller cannot leave it half changed.
        self._inbox: deque[Sequence[Job]] = deque()
        self._ranks = count()
        self._latest: dict[Hashable, Job] = {}
        self._ready: dict[str, list[tuple[int, Job]]] = {}
        self._busy: set[str] = set()

    def submit(self, jobs: Sequence[Job]) -> None:
        """Returns at once. A job comes after its sources."""
        self._inbox.append(jobs)
        self._add_worker()

    def wait(self, jobs: Sequence[Job]) -> None:
        with self._lock:
            self._changed.wait_for(lambda: all(job.is_done for job in reversed(jobs)))

    def drain(self) -> None:
        """Waits for all that was submitted.

        Ctrl-C is raised only afterwards, since the caller goes on to free what the jobs are using.
        """
        interrupt = None
        while True:
            try:
                if self._inbox:  # Ctrl-C in `submit` may have left it with no worker.
                    self._add_worker()
                with self._lock:
                    self._changed.wait_for(self._is_idle)
                break
            except KeyboardInterrupt as error:
                interrupt = error
        if interrupt:
            raise interrupt

    def is_idle(self) -> bool:
        with self._lock:
            return self._is_idle()

    def _is_idle(self) -> bool:
        return not (self._inbox or self._busy or self._free_devices())

    def _add_worker(self) -> None:
        try:
            threading.Thread(target=self._work, name="ggplug stages", daemon=True).start()
        except RuntimeError:  # Python is exiting, or the system has no thread to give.
            self._work()

    def _work(self) -> None:
        job = None
        while True:
            with self._lock:
                if job:
                    self._finish(job)
                job = self._take()
                has_more = bool(self._free_devices())
            if job is None:
                return
            if has_more:
                self._add_worker()
            job.run()

    def _take(self) -> Job | None:
        """The oldest job that can run, so that an early micro-batch does not wait for a later."""
        while self._inbox:
            for job in self._inbox.popleft():
                self._admit(job)
        device = min(self._free_devices(), key=lambda name: self._ready[name][0][0], default=None)
        if device is None:
            return None
        self._busy.add(device)
        return heappop(self._ready[device])[1]

    def _free_devices(self) -> list[str]:
        return [name for name, jobs in self._ready.items() if jobs and name not in self._busy]

    def _admit(self, job: Job) -> None:
        earlier = {*job.sources, *(self._latest.get(resource) for resource in job.resources)}
        self._latest.update(dict.fromkeys(job.resources, job))
        job.rank = next(self._ranks)
        for before in earlier:
            if before and not before.is_done:
                before.followers.append(job)
                job.blockers += 1
        self._queue_if_ready(job)

    def _finish(self, job: Job) -> None:
        job.is_done = True
        self._busy.remove(job.device)
        followers, job.followers = job.followers, []
        for follower in followers:
            follower.blockers -= 1
            self._queue_if_ready(follower)
        # Waking a caller for each stage would make it fight the worker for the interpreter.
        if not any(job in follower.sources for follower in followers):
            self._changed.notify_all()

    def _queue_if_ready(self, job: Job) -> None:
        if not job.blockers:
            heappush(self._ready.setdefault(job.device, []), (job.rank, job))
