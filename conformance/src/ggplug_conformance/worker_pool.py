"""Runs cases in several workers at once."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile
from queue import SimpleQueue
from threading import Event

from ggplug_conformance.reports.results import Result
from ggplug_conformance.session import Request
from ggplug_conformance.worker import Worker

# Longer batches would leave most workers idle while the last one ends.
MAX_BATCH = 24


class WorkerPool:
    """Workers that each have the device open."""

    def __init__(self, request: Request, timeout: float, size: int) -> None:
        self._threads, self._closing = ThreadPoolExecutor(size), Event()
        self._idle: SimpleQueue[Worker] = SimpleQueue()
        try:
            starts = [self._threads.submit(self._start, request, timeout) for _ in range(size)]
            self.subject, *_ = (start.result().subject for start in starts)
        except BaseException:
            self.close()
            raise

    def run_all(self, ids: Sequence[str]) -> Iterator[Result]:
        """The results in no fixed order."""
        finished: SimpleQueue[Result | BaseException] = SimpleQueue()
        for batch in _batches(ids):
            self._threads.submit(self._run, batch, finished)
        for _ in ids:
            if isinstance(result := finished.get(), BaseException):
                raise result
            yield result

    def close(self) -> None:
        """Waits for the cases that are running, and raises if a worker does not exit cleanly."""
        self._closing.set()
        self._threads.shutdown(cancel_futures=True)
        workers = [self._idle.get() for _ in range(self._idle.qsize())]
        # A driver can take a second to let go of a process.
        with ThreadPoolExecutor(len(workers) or 1) as threads:
            endings = [threads.submit(worker.close) for worker in workers]
        for ending in endings:
            ending.result()

    def _start(self, request: Request, timeout: float) -> Worker:
        self._idle.put(worker := Worker(request, timeout))
        return worker

    def _run(self, ids: Sequence[str], finished: SimpleQueue[Result | BaseException]) -> None:
        worker = self._idle.get()
        try:
            for id in takewhile(lambda _: not self._closing.is_set(), ids):
                finished.put(worker.run(id))
        except BaseException as error:
            finished.put(error)
        finally:
            self._idle.put(worker)


def _batches(ids: Sequence[str]) -> Iterator[list[str]]:
    """Cases of one op and type stay together, so that few workers compile the same kernels."""
    kinds: dict[tuple[str, ...], list[str]] = {}
    for id in ids:
        kinds.setdefault(tuple(id.split("/")[:2]), []).append(id)
    for kind in kinds.values():
        for start in range(0, len(kind), MAX_BATCH):
            yield kind[start : start + MAX_BATCH]
