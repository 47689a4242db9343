"""Runs sequences through a program, in ragged micro-batches."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ggplug.backend import Device, Pending, Ticket
from ggplug.engine.batch import Chunk, row_inputs, slot_inputs
from ggplug.engine.kv_cache import Cache, CacheKey, Sequence
from ggplug.engine.loaded import Loaded
from ggplug.errors import InputError
from ggplug.graph import Array, Extent, SampleRule, Tensor
from ggplug.models import StepGraph
from ggplug.models.kit.step import LAST_POSITIONS, SAMPLE_RULES, TOKENS
from ggplug.scheduler import Program
from ggplug.scheduler.pipeline import Pipeline
from ggplug.scheduler.pool import DevicePool

if TYPE_CHECKING:
    from ggplug.engine.tower import Tower
    from ggplug.models.kit.adapters import Adapter


class Speculation(NamedTuple):
    """What a model was loaded to draft with, beside a head among its own graphs."""

    most_tokens: int
    least_confidence: float = 0.0
    lookup: bool = True
    draft: Runner | None = None
    is_on_gpu: bool = False


class Runner(Loaded):
    """A loaded model that takes and gives token ids."""

    def __init__(
        self,
        program: Program,
        step: StepGraph,
        context: int,
        devices: Mapping[str, Device],
        pool: DevicePool,
        owned: ExitStack,
        pipeline: Pipeline | None = None,
        speculation: Speculation | None = None,
    ) -> None:
        super().__init__(program, step, context, devices, pool, owned)
        self._pipeline = pipeline
        self.speculation = speculation
        self.vocabulary = step.logits.width
        self.cache = Cache(step)
        self.depth = len(devices) + 1
        """How many micro-batches to have in flight: one on each device, and the next."""
        first, *others = devices.values()
        self.runs_ahead = step.settings.samples and first.runs_ahead and not others
        """Whether a step can take its tokens from the last. Between devices, they would wait."""
        self.tower: Tower | None = None
        self.adapters: tuple[Adapter, ...] = ()
        self._reads_ahead = bool(step.embeddings) and LAST_POSITIONS in step.graph.inputs

    def start(
        self, tokens: Iterable[int], outputs: int = 1, key: CacheKey | None = None
    ) -> Sequence:
        """A sequence that reuses what it can of all but its last `outputs` tokens.

        Append to its tokens, and release it.
        """
        sequence = Sequence(self.checked(tokens), key=key or CacheKey())
        self.in_turn(lambda: self.cache.resume(sequence, max(len(sequence.tokens) - outputs, 0)))
        return sequence

    def require_room_for_image(self, rows: int) -> None:
        if self._reads_ahead and rows > (most := self.program.plan.limits[Extent.TOKENS]):
            raise InputError(
                f"an image needs a step of {rows:,} tokens, and a device takes {most:,}"
            )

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
            if self._reads_ahead:
                room = limits[Extent.TOKENS] - sum(chunk.end - chunk.start for chunk in batch)
                stop = _outside_images(sequence, stop, start + room)
            if stop > start:
                batch.append(Chunk(sequence, start, stop, max(stop - first_output, 0)))
                tokens, rows = max(tokens - (stop - start), 0), rows - batch[-1].outputs
            if stop < end or len(batch) == limits[Extent.SEQUENCES]:
                break
        return batch

    def queue(
        self,
        batch: list[Chunk],
        wanted: Collection[Tensor],
        spared: Collection[Sequence],
        rules: Collection[SampleRule] = (),
        feeder: Ticket | None = None,
    ) -> Ticket:
        """Starts a step. Its sequences are among `spared`, which fit in the cache together.

        With `rules`, it draws a token for each output. A `feeder` is a step that draws this one's
        tokens. The caller commits the chunks that are fed so, and those that have a draft.
        """
        step, cache = self.step, self.cache
        for chunk in batch:
            cache.reserve(chunk.sequence, chunk.ends, spared)
        inputs: dict[Tensor, Array | Pending] = {
            **row_inputs(step, batch),
            **(slot_inputs(batch) if step.slots else {}),
        }
        if rules:
            inputs[SAMPLE_RULES], wanted = np.array(rules, np.int32), {*wanted, step.sampled}
        elif step.settings.samples:
            rows = sum(chunk.outputs for chunk in batch)
            inputs[SAMPLE_RULES] = np.zeros((rows, SAMPLE_RULES.width), np.int32)
        if feeder:
            inputs[TOKENS] = Pending(feeder, step.sampled)
        ticket = self.program.run(inputs, {*wanted, step.log_sum_exp})
        for chunk in batch:
            if not (chunk.draft or feeder):
                cache.commit(chunk.sequence, chunk.stop)
        return ticket

    def _forget(self) -> None:
        self.cache.clear()


def _outside_images(sequence: Sequence, stop: int, furthest: int) -> int:
    """Rows that attend to all of their image must be in one step with it."""
    for image in sequence.images:
        if max(image.start, sequence.cached) < stop < image.stop:
            return image.stop if image.stop <= furthest else image.start
    return stop
