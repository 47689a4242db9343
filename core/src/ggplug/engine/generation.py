"""One reply as the loop sees it: it samples its tokens, and turns them into deltas."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Literal, NamedTuple

from ggplug.chat.deltas import Delta, Logprob
from ggplug.engine.batch import Chunk
from ggplug.engine.checks import require_finite
from ggplug.engine.job import Job
from ggplug.engine.kv_cache import CacheKey, Sequence
from ggplug.engine.sampling import Sampler
from ggplug.engine.waking import wake
from ggplug.graph import Array, SampleRule, Tensor
from ggplug.models.kit.step import page_start

if TYPE_CHECKING:
    from asyncio import Future

    from ggplug.chat.parser import ReplyParser
    from ggplug.tokenizer.stream import TextStream

# A chat's next turn may spell the end of this prompt differently, as by dropping its "<think>".
REWRITTEN_TOKENS = 24


class ReplyText(NamedTuple):
    """What turns a reply's tokens into deltas, and the tokens that end its turn."""

    stream: TextStream
    parser: ReplyParser
    stop_tokens: Collection[int]


def prompt_sequence(prompt: list[int], key: CacheKey) -> Sequence:
    snapshot = page_start(len(prompt) - REWRITTEN_TOKENS)
    return Sequence(prompt, snapshots={snapshot}, key=key)


class Generation(Job):
    """The thread that steps writes to it. Any thread may take its deltas, or end it.

    Once it is over, `deltas`, `finish_reason` and `error` are final.
    """

    feeds_back = True

    def __init__(
        self,
        sequence: Sequence,
        sampler: Sampler,
        limit: int,
        text: ReplyText | None = None,
        *,
        keeps_sequence: bool = False,
        shares_cache: bool = True,
    ) -> None:
        """Without `text`, it gives only ids. With `keeps_sequence`, the caller releases that."""
        super().__init__(sequence, sampler.wanted, 1)
        self.sampler = sampler
        self._limit = limit
        self._text = text
        self._keeps_sequence = keeps_sequence
        self.shares_cache = shares_cache
        """Whether later replies may be in its scope."""
        self._stop_tokens = text.stop_tokens if text else ()
        self._undecoded: deque[tuple[int, list[tuple[int, float]]]] = deque()

        self.deltas: deque[Delta] = deque()
        self.waiter: Future[None] | None = None
        """What a task last waited on for its deltas, if a task reads them."""
        self.runs_ahead = False
        """Whether a background thread generates it even while no one reads."""
        self.finish_reason: Literal["stop", "length"] | None = None
        self.has_ended_turn = False
        self.stop_string: str | None = None
        self.prompt_logprobs: list[Logprob] = []
        self.end_logprob: Logprob | None = None
        self.tokens: list[int] = []
        self.prompt_tokens = len(sequence.tokens)
        self.cached_tokens = self.reasoning_tokens = self.drafted_tokens = self.accepted_tokens = 0
        self.prompt_seconds = self.generation_seconds = 0.0
        if not limit:
            self._end_without_tokens()

    @property
    def is_decoding(self) -> bool:
        return bool(self.tokens) and len(self.sequence.tokens) - self.sequence.cached == 1

    @property
    def tokens_left(self) -> int:
        return self._limit - len(self.tokens)

    def rule(self, unread: int) -> SampleRule | None:
        return self.sampler.rule(unread) if self.tokens_left > unread + 1 else None

    def queued(self, chunk: Chunk) -> None:
        super().queued(chunk)
        if not self.tokens and chunk.stop == self.prompt_tokens:
            self.cached_tokens = max(self.prompt_tokens - self.computed, 0)

    def add_time(self, seconds: float) -> None:
        if self.is_over:  # A step that ran ahead may end after the reply.
            return
        if self.tokens:
            self.generation_seconds += seconds
        else:
            self.prompt_seconds += seconds

    def accept(self, chunk: Chunk, outputs: Mapping[Tensor, Array], row: int) -> int:
        """Samples each row as plain decoding would, for as long as the draft guessed the same."""
        self.drafted_tokens += len(chunk.draft)
        kept = 0
        while chunk.outputs and self.needs_steps:
            token = self._sample(outputs, row + kept)
            if kept == len(chunk.draft) or token != chunk.draft[kept]:
                break
            self.report()  # Its text may complete a stop string, past which nothing is sampled.
            if self.needs_steps:
                kept += 1
                self.accepted_tokens += 1
        return kept

    def _sample(self, outputs: Mapping[Tensor, Array], row: int) -> int:
        step = self.sampler.step
        require_finite([outputs[step.log_sum_exp].item(row)], step.graph)
        token = self.sampler.choose(outputs, self.sequence.tokens, row)
        self._undecoded.append((token, self.sampler.logprobs(outputs, token, row)))
        self.sequence.tokens.append(token)
        self.tokens.append(token)
        if token in self._stop_tokens or len(self.tokens) == self._limit:
            self._stop_sampling()
        return token

    def report(self) -> None:
        """Turns its new tokens into deltas."""
        while self._undecoded and not self.is_over:
            token, logprobs = self._undecoded.popleft()
            ends_turn = token in self._stop_tokens
            is_last = ends_turn or len(self.tokens) - len(self._undecoded) == self._limit
            if self._text:
                deltas = _deltas(self._text, None if ends_turn else token, logprobs, is_last)
                if any(delta.reasoning for delta in deltas):
                    self.reasoning_tokens = len(self.tokens) - len(self._undecoded)
                if ends_turn and logprobs:
                    self.end_logprob = _logprob(self._text.stream, logprobs)
                self.stop_string = self._text.stream.stopped
                self.deltas += deltas
            is_stopped = ends_turn or bool(self.stop_string)
            if is_last or is_stopped:
                self.has_ended_turn = ends_turn
                self.finish_reason = "stop" if is_stopped else "length"
                self.end()

    def end(self, error: Exception | None = None) -> None:
        """Takes no lock, so the garbage collector or a signal handler may call it."""
        self._stop_sampling()
        super().end(error)
        wake([self.waiter])

    def _end_without_tokens(self) -> None:
        self.finish_reason = "length"
        self.end()

    def _stop_sampling(self) -> None:
        self.needs_steps = False
        if not self._keeps_sequence:
            self.sequence.release()


class ScoredGeneration(Generation):
    """It also gives the log-probabilities of its prompt, and so finds none of that in the cache."""

    def __init__(
        self, sequence: Sequence, sampler: Sampler, limit: int, text: ReplyText, **options: bool
    ) -> None:
        super().__init__(sequence, sampler, max(limit, 1), text, **options)
        self._limit, self._stream = limit, text.stream
        self.outputs, self.wanted = self.prompt_tokens, (*self.wanted, sampler.step.logits)

    def accept(self, chunk: Chunk, outputs: Mapping[Tensor, Array], row: int) -> int:
        if self.tokens or not chunk.outputs:
            return super().accept(chunk, outputs, row)
        step, first = self.sampler.step, chunk.stop - chunk.outputs + 1
        require_finite(outputs[step.log_sum_exp][row : row + chunk.outputs, 0].tolist(), step.graph)
        tokens = self.sequence.tokens[first : chunk.stop + 1]
        for own, token in enumerate(tokens, row):
            logprobs = self.sampler.logprobs(outputs, token, own, is_given=True)
            self.prompt_logprobs.append(_logprob(self._stream, logprobs))
        self.outputs -= len(tokens)
        if chunk.stop == self.prompt_tokens and not self._limit:
            self._end_without_tokens()
        elif chunk.stop == self.prompt_tokens:
            self._sample(outputs, row + chunk.outputs - 1)
        return chunk.outputs - 1


def _logprob(stream: TextStream, logprobs: list[tuple[int, float]]) -> Logprob:
    own, *likeliest = (Logprob(id, stream.spelling(id), value) for id, value in logprobs)
    return replace(own, likeliest=tuple(likeliest))


def _deltas(
    text: ReplyText, token: int | None, logprobs: list[tuple[int, float]], is_last: bool
) -> list[Delta]:
    """`token` is None at the end of the turn."""
    stream = text.stream
    piece = "" if token is None else stream.push(token)
    if is_last := is_last or bool(stream.stopped):
        piece += stream.finish()
    deltas = text.parser.push(piece, is_last)
    if logprobs and token is not None:
        deltas = deltas or [Delta()]
        deltas[0] = replace(deltas[0], logprob=_logprob(stream, logprobs))
    return deltas
