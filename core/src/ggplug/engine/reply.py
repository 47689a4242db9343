"""A reply, generated as it is read."""

from __future__ import annotations

import time
import weakref
from collections.abc import Collection
from typing import TYPE_CHECKING, Literal, Self

from ggplug.engine.checks import require_integer
from ggplug.engine.runner import Runner
from ggplug.engine.sampling import Sampler
from ggplug.errors import InputError

if TYPE_CHECKING:
    from ggplug.text.stream import TextStream


class Reply:
    """An iterator of text pieces, from `Model.chat` or `Model.complete`.

    Its attributes grow as it is read. Closing or dropping it half read frees its cache pages.

    Attributes:
        text: The pieces so far, joined.
        tokens: The generated ids, with the end-of-turn token if there was one.
        finish_reason: `stop` or `length` once the model is done; None until then.
        prompt_tokens: The prompt's length.
        cached_tokens: How many of those came from the cache.
        prompt_seconds: The time taken by the prompt and the first token.
        generation_seconds: The time taken by the other tokens, without the reader's own.
    """

    def __init__(
        self,
        runner: Runner,
        prompt: list[int],
        sampler: Sampler,
        stream: TextStream,
        stop_tokens: Collection[int],
        max_tokens: int | None,
    ) -> None:
        room = runner.context - len(prompt)
        if not prompt:
            raise InputError("the prompt is empty, and this model has no token to start from")
        if room < 1:
            raise InputError(
                f"the prompt has {len(prompt):,} tokens, which leaves no room for a reply in a "
                f"context of {runner.context:,}; shorten it or raise the context (-c)"
            )
        if max_tokens is not None:
            require_integer("max_tokens", max_tokens, 0)
        self._runner = runner
        self._sampler = sampler
        self._stream = stream
        self._stop_tokens = stop_tokens
        self._limit = room if max_tokens is None else min(room, max_tokens)
        self._sequence = runner.start(prompt)
        self._release = weakref.finalize(self, self._sequence.release)

        self.text = ""
        self.tokens: list[int] = []
        self.finish_reason: Literal["stop", "length"] | None = None
        self.prompt_tokens = len(prompt)
        self.cached_tokens = 0
        self.prompt_seconds = 0.0
        self.generation_seconds = 0.0
        if self._limit == 0:
            self._finish("length")

    @property
    def completion_tokens(self) -> int:
        """How many tokens were generated."""
        return len(self.tokens)

    def read(self) -> str:
        """Generates the rest, and returns the whole text."""
        for _ in self:
            pass
        return self.text

    def close(self) -> None:
        """Ends the reply where it is."""
        self._release()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        while self._release.alive:
            if piece := self._next_piece():
                self.text += piece
                return piece
        raise StopIteration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _next_piece(self) -> str:
        token = self._next_token()
        if token in self._stop_tokens:
            return self._finish("stop")
        piece = self._stream.push(token)
        if self._stream.stopped:
            return piece + self._finish("stop")
        if len(self.tokens) == self._limit:
            return piece + self._finish("length")
        return piece

    def _next_token(self) -> int:
        started, sequence = time.perf_counter(), self._sequence
        try:
            outputs = self._runner.advance({sequence: 1}, self._sampler.wanted)
        except Exception:
            self.close()
            raise
        token = self._sampler.choose(outputs, sequence.tokens)
        if self.tokens:
            self.generation_seconds += time.perf_counter() - started
        else:
            self.cached_tokens = sequence.reused
            self.prompt_seconds = time.perf_counter() - started
        sequence.tokens.append(token)
        self.tokens.append(token)
        return token

    def _finish(self, reason: Literal["stop", "length"]) -> str:
        self.finish_reason = reason
        self.close()
        return self._stream.finish()
