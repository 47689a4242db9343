"""Continuous batching: schedule a step for the generations that have room, run it, accept it.

One thread is in here at a time. `Driver` decides which, and deals with waiting and Ctrl-C.
"""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ggplug.backend import Finished, Ticket
from ggplug.engine.generation import Generation
from ggplug.engine.kv_cache import Sequence
from ggplug.engine.runner import Chunk, Runner
from ggplug.errors import Error
from ggplug.graph import Extent

# Running replies wait for the prompt tokens in their step, so those get a part of a micro-batch.
PROMPT_SHARE = 4


@dataclass(frozen=True)
class _PendingStep:
    ticket: Ticket
    generations: list[Generation]
    rows: list[Generation]
    """The owner of each row of the outputs."""


class Loop:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._pending: deque[_PendingStep] = deque()
        self.admitted: dict[Sequence, Generation] = {}
        """The generations whose sequences fit in the cache together."""

    def step(self, queue: Callable[[], list[Generation]]) -> list[Generation]:
        """Finishes one step for the first of the `queue`, which may grow while a device works.

        Returns the generations that may have new deltas.
        """
        started, pending = time.perf_counter(), self._pending
        # Steps that give no token are queued one behind another, to keep every device busy.
        while len(pending) < self._runner.depth and not (pending and pending[-1].rows):
            if not self._run(self._schedule(queue())):
                break
        if pending:
            step = pending.popleft()
            self._accept(step, started)
            # The device works while the text is made, unless it does its work inside `run`.
            if step.rows and not isinstance(step.ticket, Finished):
                self._run(self._schedule(queue()))
        for generation in (served := queue()):
            _isolated(generation, generation.detokenize)
        return served

    def abandon_pending(self) -> None:
        self._pending.clear()

    def _schedule(self, queue: list[Generation]) -> list[Chunk]:
        """A token for each generation that decodes, and then a share of the prompts."""
        runner = self._runner
        candidates = [generation for generation in queue if generation.needs_tokens]
        del candidates[runner.step.sequences :]
        for generation in candidates:
            runner.cache.drop_if_outgrown(generation.sequence)
        budget = runner.program.plan.limits[Extent.TOKENS]
        if decoding := sum(generation.is_decoding for generation in candidates):
            budget = decoding + -(-budget // PROMPT_SHARE)
        self._admit(candidates, budget - decoding)
        if not decoding:
            budget = runner.step_tokens(
                generation.computed + len(sequence.tokens) - sequence.cached
                for sequence, generation in self.admitted.items()
            )
        ordered = sorted(self.admitted, key=lambda own: not self.admitted[own].is_decoding)
        return runner.micro_batch(dict.fromkeys(ordered, 1), budget)

    def _run(self, batch: list[Chunk]) -> bool:
        """Queues the batch on the devices, unless it is empty."""
        if not batch:
            return False
        generations, rows = [self.admitted[chunk.sequence] for chunk in batch], []
        for generation, chunk in zip(generations, batch, strict=True):
            generation.computed += chunk.stop - chunk.start
            rows += [generation] * chunk.outputs
        wanted = {tensor for generation in rows for tensor in generation.sampler.wanted}
        ticket = self._runner.queue(batch, wanted, self.admitted)
        self._pending.append(_PendingStep(ticket, generations, rows))
        return True

    def _accept(self, step: _PendingStep, started: float) -> None:
        outputs = step.ticket.result()
        for generation in step.generations:
            generation.add_time(time.perf_counter() - started)
        for row, generation in enumerate(step.rows):
            _isolated(generation, partial(generation.sample, outputs, row))

    def _admit(self, candidates: list[Generation], prompt_tokens: int) -> None:
        """Takes the oldest that fit. The others wait, and may lose their pages meanwhile."""
        cache = self._runner.cache
        for generation in candidates:
            if prompt_tokens > 0 and not generation.is_decoding:
                # Looking again before each chunk finds what an earlier prompt has just computed.
                sequence = generation.sequence
                cache.resume(sequence, len(sequence.tokens) - 1)
                prompt_tokens -= len(sequence.tokens) - sequence.cached
        admitted = {generation.sequence: generation for generation in candidates}
        while not cache.fit(admitted):
            admitted.popitem()
        self.admitted = admitted


def _isolated(generation: Generation, work: Callable[[], None]) -> None:
    """Does one generation's own work, whose failure ends no other."""
    try:
        work()
    except Exception as error:
        generation.end(error)
    except BaseException:
        # Its sampler and its parser cannot go back.
        generation.end(Error("the reply was interrupted in the middle of a token"))
        raise
