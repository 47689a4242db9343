"""Gives a model's outputs for tokens that are known, through the loop that serves replies."""

from collections.abc import Collection, Mapping

import numpy as np

from ggplug.engine.batch import Chunk
from ggplug.engine.checks import require_finite, require_integer
from ggplug.engine.job import Job
from ggplug.engine.kv_cache import Sequence
from ggplug.engine.loop import Loop
from ggplug.engine.runner import Runner
from ggplug.errors import InputError
from ggplug.graph import Array, Extent, Tensor
from ggplug.models.kit.step import PAGE_SIZE, StepGraph, pages_for


def score(
    runner: Runner, outputs: Mapping[Sequence, int], wanted: Collection[Tensor]
) -> dict[Tensor, Array]:
    """Runs the uncached tokens of each sequence.

    Returns the `wanted` outputs for the last `outputs[sequence]` tokens of each sequence, one
    sequence after another. When pages run out, other sequences lose theirs, and are recomputed at
    their next step.
    """
    _require_room(runner, outputs)
    total = {Extent.OUTPUTS: sum(outputs.values())}
    results = {tensor: np.empty(tensor.shape(total), tensor.numpy_dtype) for tensor in wanted}
    jobs: list[Job] = []
    row = 0
    for sequence, count in outputs.items():
        own = {tensor: array[row:] for tensor, array in results.items()}
        jobs.append(_Scoring(sequence, runner.step, count, own))
        row += count

    def unfinished() -> list[Job]:
        for job in jobs:
            if job.error:
                raise job.error
        return [job for job in jobs if not job.is_over]

    def run() -> None:
        loop = Loop(runner)
        while unfinished():
            loop.step(unfinished)

    runner.in_turn(run)
    return results


class _Scoring(Job):
    def __init__(
        self, sequence: Sequence, step: StepGraph, outputs: int, results: Mapping[Tensor, Array]
    ) -> None:
        super().__init__(sequence, results.keys(), outputs)
        self._step, self._results = step, results
        self._filled = self._pending = 0

    def queued(self, chunk: Chunk) -> None:
        super().queued(chunk)
        self._pending += 1
        self.outputs -= chunk.outputs
        self.needs_steps = chunk.stop < len(self.sequence.tokens)

    def accept(self, chunk: Chunk, outputs: Mapping[Tensor, Array], row: int) -> int:
        rows = slice(row, row + chunk.outputs)
        require_finite(outputs[self._step.log_sum_exp][rows].ravel().tolist(), self._step.graph)
        for tensor, array in self._results.items() if chunk.outputs else ():
            array[self._filled : self._filled + chunk.outputs] = outputs[tensor][rows]
        self._filled += chunk.outputs
        self._pending -= 1
        return 0

    def report(self) -> None:
        sequence = self.sequence
        is_cached = sequence.cached == sequence.written == len(sequence.tokens)
        if not (self._pending or self.outputs) and (is_cached or not self.needs_steps):
            self.end()


def _require_room(runner: Runner, outputs: Mapping[Sequence, int]) -> None:
    needed, pages = 0, runner.step.pools[0].pages
    for sequence, count in outputs.items():
        require_integer("the number of outputs", count, 0, len(sequence.tokens))
        if len(sequence.tokens) > runner.context:
            raise InputError(
                f"{len(sequence.tokens):,} tokens do not fit in a context of {runner.context:,}"
            )
        needed += pages_for(len(sequence.tokens))
    if needed > pages:
        raise InputError(
            f"the sequences need {needed * PAGE_SIZE:,} positions together, and the context "
            f"holds {pages * PAGE_SIZE:,}; raise it (-c)"
        )
