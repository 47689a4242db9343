"""Continuous batching: schedule a step for the jobs that have room, run it, accept it.

One thread is in here at a time. `Driver` decides which, and deals with waiting and Ctrl-C.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from ggplug.backend import Finished, Ticket
from ggplug.engine.batch import Chunk
from ggplug.engine.job import Job
from ggplug.engine.kv_cache import Sequence, will_share
from ggplug.engine.runner import Runner
from ggplug.engine.speculation.speculator import Speculator
from ggplug.errors import Error
from ggplug.graph import Extent

# Running replies wait for the prompt tokens in their step, so those get a part of a micro-batch.
PROMPT_SHARE = 4


class _PendingStep(NamedTuple):
    ticket: Ticket
    chunks: dict[Job, Chunk]

    @property
    def feeds_back(self) -> bool:
        return any(chunk.outputs and job.feeds_back for job, chunk in self.chunks.items())


class Loop:
    def __init__(self, runner: Runner, speculator: Speculator | None = None) -> None:
        self._runner, self._speculator = runner, speculator
        self._pending: deque[_PendingStep] = deque()
        self.admitted: dict[Sequence, Job] = {}
        """The jobs whose sequences fit in the cache together."""

    def step(self, queue: Callable[[], Iterable[Job]]) -> None:
        """Finishes one step for the first of the `queue`, which may grow while a device works."""
        started, pending = time.perf_counter(), self._pending
        # Steps that decide no token are queued one behind another, to keep every device busy.
        while len(pending) < self._runner.depth and not (pending and pending[-1].feeds_back):
            if not self._run(self._schedule(queue())):
                break
        if pending:
            step = pending.popleft()
            self._accept(step, started)
            # The device works while the text is made, unless it does its work inside `run`.
            if not isinstance(step.ticket, Finished) and step.feeds_back:
                accepted = time.perf_counter()
                self._run(self._schedule(queue()))
                for job in step.chunks:
                    job.add_time(time.perf_counter() - accepted)
        for job in queue():
            _isolated(job, job.report)

    def abandon_pending(self) -> None:
        self._pending.clear()
        if self._speculator:
            self._speculator.clear()

    def _schedule(self, queue: Iterable[Job]) -> list[Chunk]:
        """A token for each job that decodes, and then a share of the prompts, or else drafts."""
        runner = self._runner
        candidates = [job for job in queue if job.needs_steps][: runner.step.sequences]
        for job in candidates:
            runner.cache.drop_if_stale(job.sequence)
        budget = runner.program.plan.limits[Extent.TOKENS]
        if decoding := sum(job.is_decoding for job in candidates):
            budget = decoding + -(-budget // PROMPT_SHARE)
        self._admit(candidates, budget - decoding)
        if not decoding:
            budget = runner.step_tokens(
                job.computed + len(sequence.tokens) - sequence.cached
                for sequence, job in self.admitted.items()
            )
        ordered = sorted(self.admitted.values(), key=lambda job: not job.is_decoding)
        batch = runner.micro_batch({job.sequence: job.outputs for job in ordered}, budget)
        return self._speculator.extended(batch, self.admitted) if self._speculator else batch

    def _run(self, batch: list[Chunk]) -> bool:
        """Queues the batch on the devices, unless it is empty."""
        if not batch:
            return False
        chunks = {self.admitted[chunk.sequence]: chunk for chunk in batch}
        wanted = {tensor for job, chunk in chunks.items() if chunk.outputs for tensor in job.wanted}
        for job, chunk in chunks.items():
            job.queued(chunk)
        started, speculator = time.perf_counter(), self._speculator
        wanted.update(speculator.wanted if speculator else ())
        ticket = self._runner.queue(batch, wanted, self.admitted)
        if speculator and isinstance(ticket, Finished):
            speculator.timed(batch, time.perf_counter() - started)
        self._pending.append(_PendingStep(ticket, chunks))
        return True

    def _accept(self, step: _PendingStep, started: float) -> None:
        outputs, row = step.ticket.result(), 0
        seconds = time.perf_counter() - started
        for job, chunk in step.chunks.items():
            job.add_time(seconds)
            kept = _isolated(job, partial(job.accept, chunk, outputs, row)) or 0
            if chunk.draft:
                self._runner.cache.commit(chunk.sequence, chunk.stop + kept)
            if self._speculator and chunk.outputs:
                self._speculator.verified(job, outputs, row + kept)
            row += chunk.outputs

    def _admit(self, candidates: list[Job], prompt_tokens: int) -> None:
        """Takes the oldest that fit, but for those whose next page an older one will compute.

        The others wait, and may lose their pages meanwhile.
        """
        cache, admitted = self._runner.cache, dict[Sequence, Job]()
        for job in candidates:
            sequence = job.sequence
            if prompt_tokens > 0 and not job.is_decoding:
                # Looking again before each chunk finds what an earlier prompt has just computed.
                cache.resume(sequence, limit := len(sequence.tokens) - job.outputs)
                if any(will_share(earlier, sequence, limit) for earlier in admitted):
                    continue
                prompt_tokens -= len(sequence.tokens) - sequence.cached
            admitted[sequence] = job
        while not cache.fit(admitted):
            admitted.popitem()
        for sequence in self.admitted:
            if sequence.released and sequence not in admitted:
                sequence.images = []  # The cache keeps the sequence, and needs only their ids.
        self.admitted = admitted


def _isolated(job: Job, work: Callable[[], int | None]) -> int | None:
    """Does one job's own work, whose failure ends no other."""
    try:
        return work()
    except Exception as error:
        job.end(error)
        return None
    except BaseException:
        # Its sampler and its parser cannot go back.
        job.end(Error("the reply was interrupted in the middle of a token"))
        raise
