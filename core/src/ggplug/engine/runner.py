"""Runs sequences through a program, in ragged micro-batches."""

import threading
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Self

import numpy as np

from ggplug.backend import Device
from ggplug.engine.checks import require_integer
from ggplug.engine.pages import PagePool, Sequence
from ggplug.errors import InputError, NumericError
from ggplug.graph import Array, Extent, Tensor
from ggplug.models import StepGraph
from ggplug.models.step import OUTPUT_ROWS, POSITIONS, SEQUENCES, TOKENS
from ggplug.scheduler import Program


@dataclass(frozen=True)
class _Chunk:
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
    ) -> None:
        self.program = program
        self.step = step
        self.context = context
        self.devices = devices
        self.vocabulary = step.logits.width
        self.pool = PagePool(step.page_table.width)
        self._lock = threading.RLock()
        self._busy = self._closing = False
        self._close = weakref.finalize(self, owned.close)
        # At exit a daemon thread may still be inside a kernel, and the system frees it all anyway.
        self._close.atexit = False

    def start(self, tokens: Iterable[int]) -> Sequence:
        """A sequence that reuses what it can of the last. Append to its tokens, and release it."""
        ids = list(tokens)
        for token in ids:
            require_integer("a token id", token, 0, self.vocabulary - 1)
        with self._turn():
            return self.pool.start(ids)

    def advance(
        self, outputs: Mapping[Sequence, int], wanted: Collection[Tensor]
    ) -> dict[Tensor, Array]:
        """Runs the uncached tokens of each sequence.

        Returns the `wanted` outputs of `step` for the last `outputs[sequence]` tokens of each
        sequence, one sequence after another.
        """
        for sequence, count in outputs.items():
            require_integer("the number of outputs", count, 0, len(sequence.tokens))
            if len(sequence.tokens) > self.context:
                raise InputError(
                    f"{len(sequence.tokens):,} tokens do not fit in a context of {self.context:,}"
                )
        total = {Extent.OUTPUTS: sum(outputs.values())}
        results = {it: np.empty(it.shape(total), it.numpy_dtype) for it in wanted}
        row = 0
        with self._turn():
            if not self._close.alive:
                raise InputError("the model is closed")
            self.pool.reserve(outputs)
            for sequence, count in outputs.items():
                sequence.cached = min(sequence.cached, len(sequence.tokens) - count)
            for batch in self._micro_batches(outputs):
                arrays = self._run(batch, wanted)
                count = sum(chunk.outputs for chunk in batch)
                for tensor in wanted:
                    results[tensor][row : row + count] = arrays[tensor]
                row += count
        return results

    def close(self) -> None:
        with self._lock:
            self._closing = True
            if not self._busy:
                self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """A signal handler can call in on the thread whose turn it is. Its `close` has to wait."""
        with self._lock:
            if self._busy:
                raise InputError("the model was called from inside one of its own steps")
            try:
                self._busy = True
                yield
            finally:
                self._busy = False
                if self._closing:
                    self._close()

    def _micro_batches(self, outputs: Mapping[Sequence, int]) -> Iterator[list[_Chunk]]:
        limits = self.program.plan.limits
        batch: list[_Chunk] = []
        room = dict(limits)
        for sequence, count in outputs.items():
            start, end = sequence.cached, len(sequence.tokens)
            while start < end:
                first_output = max(start, end - count)
                stop = min(end, start + room[Extent.TOKENS], first_output + room[Extent.OUTPUTS])
                if stop == start or len(batch) == limits[Extent.SEQUENCES]:
                    yield batch
                    batch, room = [], dict(limits)
                    continue
                batch.append(_Chunk(sequence, start, stop, max(stop - first_output, 0)))
                room[Extent.TOKENS] -= stop - start
                room[Extent.OUTPUTS] -= batch[-1].outputs
                start = stop
        if batch:
            yield batch

    def _run(self, batch: list[_Chunk], wanted: Collection[Tensor]) -> Mapping[Tensor, Array]:
        step = self.step
        columns: dict[Tensor, list[int]] = {
            TOKENS: [],
            POSITIONS: [],
            SEQUENCES: [],
            OUTPUT_ROWS: [],
        }
        page_table = np.zeros((len(batch), step.page_table.width), np.int32)
        for index, chunk in enumerate(batch):
            columns[TOKENS] += chunk.sequence.tokens[chunk.start : chunk.stop]
            columns[POSITIONS] += range(chunk.start, chunk.stop)
            columns[SEQUENCES] += [index] * (chunk.stop - chunk.start)
            columns[OUTPUT_ROWS] += range(
                len(columns[TOKENS]) - chunk.outputs, len(columns[TOKENS])
            )
            page_table[index, : len(chunk.sequence.pages)] = chunk.sequence.pages
        inputs = {tensor: np.array(column, np.int32) for tensor, column in columns.items()}
        inputs[step.page_table] = page_table

        arrays = self.program.run(inputs, {*wanted, step.log_sum_exp}).result()
        if not np.isfinite(arrays[step.log_sum_exp]).all():
            raise NumericError(
                "the model's logits are not finite: its weights are damaged, or its keys or "
                "values overflow the cache's type (try -ctk f32 -ctv f32)"
            )
        for chunk in batch:
            chunk.sequence.cached = chunk.stop
        return arrays
