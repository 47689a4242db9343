"""Continuous batching: schedule a step for the jobs that have room, run it, accept it.

One thread is in here at a time. `Driver` decides which, and deals with waiting and Ctrl-C.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from ggplug.backend import Finished, Ticket
from ggplug.engine import ahead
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
    feeds_next: bool
    """Whether the device draws its tokens, for a step that is queued before they are read."""

    @property
    def feeds_back(self) -> bool:
        return any(chunk.outputs and job.feeds_back for job, chunk in self.chunks.items())


class Loop:
    def __init__(self, runner: Runner, speculator: Speculator | None = None) -> None:
        self._runner, self._speculator = runner, speculator
        self._runs_ahead = runner.runs_ahead and not (speculator and speculator.needs_every_token)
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
            is_ahead = step.feeds_next and self._run_ahead(step, queue())
            self._accept(step, started)
            if is_ahead:
                self._catch_up(step.ticket)
            # The device works while the text is made, unless it does its work inside `run`.
            elif not isinstance(step.ticket, Finished) and step.feeds_back:
                accepted = time.perf_counter()
                if self._run(self._schedule(queue())):
                    for job in pending[-1].chunks:
                        job.add_time(time.perf_counter() - accepted)
        for job in queue():
            _isolated(job, job.report)

    def abandon_pending(self) -> None:
        self._pending.clear()
        if self._speculator:
            self._speculator.clear()

    def _candidates(self, queue: Iterable[Job]) -> list[Job]:
        return [job for job in queue if job.needs_steps][: self._runner.step.sequences]

    def _schedule(self, queue: Iterable[Job]) -> list[Chunk]:
        """A token for each job that decodes, and then a share of the prompts, or else drafts."""
        runner, candidates = self._runner, self._candidates(queue)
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

    def _run(self, batch: list[Chunk], feeder: Ticket | None = None) -> bool:
        """Queues the batch on the devices, unless it is empty. A `feeder` is drawing its tokens."""
        if not batch:
            return False
        chunks = {self.admitted[chunk.sequence]: chunk for chunk in batch}
        wanted = {tensor for job, chunk in chunks.items() if chunk.outputs for tensor in job.wanted}
        for job, chunk in chunks.items():
            job.queued(chunk)
        started, speculator = time.perf_counter(), self._speculator
        wanted.update(speculator.wanted if speculator else ())
        rules = ahead.rules_for(chunks, unread=int(bool(feeder))) if self._runs_ahead else []
        ticket = self._runner.queue(batch, wanted, self.admitted, rules, feeder)
        if speculator and isinstance(ticket, Finished):
            speculator.timed(batch, time.perf_counter() - started)
        self._pending.append(_PendingStep(ticket, chunks, bool(rules)))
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

    def _run_ahead(self, step: _PendingStep, queue: Iterable[Job]) -> bool:
        """Queues the next step on the tokens that this one is drawing, unless the batch changes."""
        is_steady = {*self._candidates(queue)} == {*self.admitted.values()} == step.chunks.keys()
        return is_steady and self._run(ahead.following(self._runner, step.chunks), step.ticket)

    def _catch_up(self, feeder: Ticket) -> None:
        """Does for the step that ran ahead what had to wait for its tokens."""
        step, speculator = self._pending[-1], self._speculator
        # Where one step could have had a draft the next often can, so that one waits for its token.
        if speculator and step.feeds_next and all(job.needs_steps for job in step.chunks):
            drafts = speculator.would_draft([*step.chunks.values()], self.admitted)
            self._pending[-1] = step._replace(feeds_next=not drafts)
        ahead.commit(self._runner, step.chunks, feeder.result()[self._runner.step.sampled])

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
