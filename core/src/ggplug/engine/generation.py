"""One reply as the batcher sees it: it chooses its tokens, and turns them into deltas."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from ggplug.chat.deltas import Delta, Logprob
from ggplug.engine.checks import require_finite
from ggplug.engine.pages import Sequence, page_start
from ggplug.engine.sampling import Sampler
from ggplug.engine.waking import wake
from ggplug.graph import Array, Tensor

if TYPE_CHECKING:
    from asyncio import Future

    from ggplug.chat.parser import ReplyParser
    from ggplug.tokenizer.stream import TextStream

# A chat's next turn may spell the end of this prompt differently, as by dropping its "<think>".
REWRITTEN_TOKENS = 24


class Generation:
    """The thread that steps writes to it. Any thread may take its deltas, or end it."""

    def __init__(
        self,
        prompt: list[int],
        sampler: Sampler,
        stream: TextStream,
        parser: ReplyParser,
        stop_tokens: Collection[int],
        limit: int,
        scope: Hashable = None,
    ) -> None:
        checkpoints = {page_start(len(prompt) - REWRITTEN_TOKENS)}
        self.sequence = Sequence(prompt, checkpoints=checkpoints, scope=scope)
        self.sampler = sampler
        self._stream = stream
        self._parser = parser
        self._stop_tokens = stop_tokens
        self._limit = limit
        self._untold: deque[tuple[int, list[tuple[int, float]]]] = deque()

        self.deltas: deque[Delta] = deque()
        self.waiter: Future[None] | None = None
        """What a task last waited on for its deltas, if a task reads them."""
        self.runs_ahead = False
        """Whether a background thread generates it even while no one reads."""
        self.is_over = False
        """Whether `deltas`, `finish_reason` and `error` are final."""
        self.finish_reason: Literal["stop", "length"] | None = None
        self.has_ended_turn = False
        self.error: Exception | None = None
        self.tokens: list[int] = []
        self.prompt_tokens = len(prompt)
        self.cached_tokens = self.computed = 0
        self.prompt_seconds = self.generation_seconds = 0.0
        if not limit:
            self.finish_reason = "length"
            self.end()

    @property
    def is_decoding(self) -> bool:
        return bool(self.tokens) and len(self.sequence.tokens) - self.sequence.cached == 1

    def spend(self, seconds: float) -> None:
        if self.tokens:
            self.generation_seconds += seconds
        else:
            self.prompt_seconds += seconds

    def choose(self, outputs: Mapping[Tensor, Array], row: int) -> None:
        """Does only what the next step waits for. `tell` does the rest."""
        if self.is_over:
            return
        step = self.sampler.step
        require_finite([outputs[step.log_sum_exp].item(row)], step.graph)
        token = self.sampler.choose(outputs, self.sequence.tokens, row)
        if not self.tokens:
            self.cached_tokens = max(self.prompt_tokens - self.computed, 0)
        self._untold.append((token, self.sampler.logprobs(outputs, token, row)))
        self.sequence.tokens.append(token)
        self.tokens.append(token)
        if token in self._stop_tokens or len(self.tokens) == self._limit:
            self.sequence.release()

    def tell(self) -> None:
        while self._untold and not self.is_over:
            token, logprobs = self._untold.popleft()
            ends_turn = token in self._stop_tokens
            text = "" if ends_turn else self._stream.push(token)
            is_full = len(self.tokens) - len(self._untold) == self._limit
            if is_last := ends_turn or is_full or self._stream.stopped:
                text += self._stream.finish()
            deltas = self._parser.push(text, is_last)
            if logprobs and not ends_turn:
                deltas = deltas or [Delta()]
                deltas[0] = replace(deltas[0], logprob=self._logprob(logprobs))
            self.deltas += deltas
            if is_last:
                self.has_ended_turn = ends_turn
                self.finish_reason = "stop" if ends_turn or self._stream.stopped else "length"
                self.end()

    def end(self, error: Exception | None = None) -> None:
        """Takes no lock, so the garbage collector or a signal handler may call it."""
        self.sequence.release()
        self.error = self.error or error
        self.is_over = True
        wake([self.waiter])

    def _logprob(self, logprobs: list[tuple[int, float]]) -> Logprob:
        chosen, *likeliest = (Logprob(it, self._stream.spelling(it), p) for it, p in logprobs)
        return replace(chosen, likeliest=tuple(likeliest))
