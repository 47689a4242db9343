"""Runs sequences through a program, in ragged micro-batches."""

import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack
from typing import NamedTuple, Self

from ggplug.backend import Device, Ticket
from ggplug.engine.batch import Chunk, row_inputs, slot_inputs
from ggplug.engine.checks import require_integer
from ggplug.engine.kv_cache import Cache, Sequence
from ggplug.errors import InputError
from ggplug.graph import Extent, Tensor
from ggplug.models import StepGraph
from ggplug.scheduler import Program
from ggplug.scheduler.pipeline import Pipeline
from ggplug.scheduler.pool import DevicePool


class Speculation(NamedTuple):
    """What a model was loaded to draft with, beside a head among its own graphs."""

    most_tokens: int
    least_confidence: float = 0.0
    lookup: bool = True
    draft: "Runner | None" = None
    is_on_gpu: bool = False


class Runner:
    """A loaded model that takes and gives token ids. Threads and its pool's models take turns."""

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
        self.program = program
        self.step = step
        self.context = context
        self.devices = devices
        self._pipeline = pipeline
        self.speculation = speculation
        self.vocabulary = step.logits.width
        self.cache = Cache(step)
        self.depth = len(devices) + 1
        """How many micro-batches to have in flight: one on each device, and the next."""
        self._lock, self._line = pool.lock, pool.line
        self._user: int | None = None
        self._closing = False
        self._close = weakref.finalize(self, owned.close)
        # At exit a daemon thread may still be inside a kernel, and the system frees it all anyway.
        self._close.atexit = False

    def start(self, tokens: Iterable[int], outputs: int = 1) -> Sequence:
        """A sequence that reuses what it can of all but its last `outputs` tokens.

        Append to its tokens, and release it.
        """
        sequence = Sequence(self.checked(tokens))
        self.in_turn(lambda: self.cache.resume(sequence, max(len(sequence.tokens) - outputs, 0)))
        return sequence

    def checked(self, tokens: Iterable[int]) -> list[int]:
        ids = list(tokens)
        for token in ids:
            if type(token) is not int or not 0 <= token < self.vocabulary:
                require_integer("a token id", token, 0, self.vocabulary - 1)
        return list(map(int, ids))

    def close(self) -> None:
        self._closing = True
        with self._lock:
            if self._user is None:
                self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def in_turn(self, work: Callable[[], None]) -> None:
        """Does work that uses `cache` and `queue`.

        A signal handler can call in on the thread whose turn it is. Its `close` has to wait.
        Context managers written in Python are avoided, since Ctrl-C can skip their exits.
        """
        if self._user == (me := threading.get_ident()):
            raise InputError("the model was called from inside one of its own steps")
        try:
            # Locks are not fair. This way, a thread that runs step after step lets a waiter in.
            with self._line:
                self._lock.acquire()
            self._user = me
            if not self._close.alive:
                raise InputError("the model is closed")
            work()
        except BaseException:
            if self._user == me:
                self.cache.clear()  # No one knows how far the step got.
            raise
        finally:
            if self._user == me:
                self._user = None
            try:  # noqa: SIM105
                self._lock.release()
            except RuntimeError:  # Ctrl-C came while it waited.
                pass
            if self._closing:
                self.close()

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
            if stop > start:
                batch.append(Chunk(sequence, start, stop, max(stop - first_output, 0)))
                tokens, rows = tokens - (stop - start), rows - batch[-1].outputs
            if stop < end or len(batch) == limits[Extent.SEQUENCES]:
                break
        return batch

    def queue(
        self, batch: list[Chunk], wanted: Collection[Tensor], spared: Collection[Sequence]
    ) -> Ticket:
        """Starts a step. Its sequences are among `spared`, which fit in the cache together.

        A chunk with a draft is left for the caller to commit.
        """
        step, cache = self.step, self.cache
        for chunk in batch:
            cache.reserve(chunk.sequence, chunk.ends, spared)
        inputs = row_inputs(step, batch) | (slot_inputs(batch) if step.slots else {})
        ticket = self.program.run(inputs, {*wanted, step.log_sum_exp})
        for chunk in batch:
            if not chunk.draft:
                cache.commit(chunk.sequence, chunk.stop)
        return ticket
