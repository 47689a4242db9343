"""A reply, as its reader sees it."""

import weakref
from collections.abc import AsyncIterator, Iterator
from typing import Any, Literal, Self

from ggplug.chat.deltas import Delta, Logprob
from ggplug.engine.driver import Driver
from ggplug.engine.generation import Generation
from ggplug.engine.sampling import visible_ids


class Reply:
    """The pieces of an answer's text, for `for` or `async for`. From `Model.chat` or `complete`.

    Reading any reply of a model generates all of its open ones. Closing or dropping one half read
    frees its cache pages.

    Attributes:
        text: The answer so far.
        reasoning: What the model thought before it answered.
        tool_calls: Its calls, as an assistant's message holds them.
        logprobs: One for each token but the end of the turn, if they were asked for.
        finish_reason: `stop`, `length` or `tool_calls` once all is read; None until then.
    """

    def __init__(self, driver: Driver, generation: Generation) -> None:
        self._driver = driver
        self._generation = generation
        self._end = weakref.finalize(self, generation.end)
        self.text = self.reasoning = ""
        self.tool_calls: list[dict[str, Any]] = []
        self.logprobs: list[Logprob] = []
        self.finish_reason: Literal["stop", "length", "tool_calls"] | None = None
        driver.submit(generation)

    @property
    def tokens(self) -> list[int]:
        """The generated ids, with the end-of-turn token if there was one."""
        return list(self._generation.tokens)

    @property
    def prompt_tokens(self) -> int:
        return self._generation.prompt_tokens

    @property
    def cached_tokens(self) -> int:
        """How many of the prompt's tokens came from the cache. Known with the first token."""
        return self._generation.cached_tokens

    @property
    def completion_tokens(self) -> int:
        return len(self._generation.tokens)

    @property
    def reasoning_tokens(self) -> int:
        """How many of those it took to the end of the reasoning."""
        return self._generation.reasoning_tokens

    @property
    def stop_string(self) -> str | None:
        """The one that ended it, if one did."""
        return self._generation.stop_string

    @property
    def prompt(self) -> list[int]:
        """The ids that the model was given."""
        ids = self._generation.sequence.tokens[: self.prompt_tokens]
        return list(visible_ids(ids, self._generation.sampler.image_token).tolist())

    @property
    def prompt_logprobs(self) -> list[Logprob]:
        """If asked for, those of the prompt's tokens but the first. Known with the first delta."""
        return self._generation.prompt_logprobs

    @property
    def end_logprob(self) -> Logprob | None:
        """That of the token that ended the turn, which `logprobs` leaves out."""
        return self._generation.end_logprob

    @property
    def drafted_tokens(self) -> int:
        """How many guesses at its tokens the model has verified."""
        return self._generation.drafted_tokens

    @property
    def accepted_tokens(self) -> int:
        """How many of those were right, and each saved a step."""
        return self._generation.accepted_tokens

    @property
    def prompt_seconds(self) -> float:
        """The time taken by the steps up to the first token."""
        return self._generation.prompt_seconds

    @property
    def generation_seconds(self) -> float:
        """The time taken by the other steps, without the reader's own."""
        return self._generation.generation_seconds

    def read(self) -> str:
        """Generates the rest, and returns the whole text."""
        for _ in self.deltas():
            pass
        return self.text

    async def aread(self) -> str:
        async for _ in self.adeltas():
            pass
        return self.text

    def deltas(self) -> Iterator[Delta]:
        """All that is added to the reply, as it comes: reasoning and calls as well as text."""
        while True:
            self._driver.run_until(self._has_news)
            if not (delta := self._take()):
                return
            yield delta

    async def adeltas(self) -> AsyncIterator[Delta]:
        """As `deltas`. Cancelling the task that waits here closes the reply."""
        generation = self._generation
        try:
            while True:
                await self._news()
                if not (delta := self._take()):
                    return
                yield delta
        finally:
            # After a `break`, steps must not go on in the background, unless another loop reads.
            if generation.waiter and generation.waiter.done():
                generation.waiter = None

    @property
    def is_generated(self) -> bool:
        """Whether the model is done with it, though some may be yet to read."""
        return self._generation.is_over

    def run_ahead(self) -> None:
        """Has a background thread generate the rest, however slowly it is read."""
        self._generation.runs_ahead = True
        self._driver.run_in_background()

    def close(self) -> None:
        """Ends the reply where it is. Any thread may call this."""
        self._end()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        return next(delta.text for delta in self.deltas() if delta.text)

    async def __aiter__(self) -> AsyncIterator[str]:
        async for delta in self.adeltas():
            if delta.text:
                yield delta.text

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _has_news(self) -> bool:
        return bool(self._generation.deltas) or self._generation.is_over

    async def _news(self) -> None:
        import asyncio

        try:
            if self._has_news():
                await asyncio.sleep(0)  # A reader that has fallen behind must not hold the loop.
            while not self._has_news():
                self._generation.waiter = waiter = asyncio.get_running_loop().create_future()
                self._driver.run_in_background()
                if self._has_news():  # News that came before the waiter woke no one.
                    waiter.set_result(None)
                await waiter
        except asyncio.CancelledError:
            self.close()
            raise

    def _take(self) -> Delta | None:
        generation = self._generation
        if not self._end.alive:
            return None
        if not generation.deltas:
            if generation.error:
                raise generation.error
            has_called = self.tool_calls and generation.has_ended_turn
            self.finish_reason = "tool_calls" if has_called else generation.finish_reason
            return None
        delta = generation.deltas[0]
        if delta.tool:
            function = {"name": delta.tool, "arguments": ""}
            self.tool_calls += [{"id": delta.call_id, "type": "function", "function": function}]
        # Ctrl-C comes only at a call, so from here on it can neither lose the delta nor double it.
        self.text += delta.text
        self.reasoning += delta.reasoning
        if delta.arguments:
            self.tool_calls[-1]["function"]["arguments"] += delta.arguments
        if delta.logprob:
            self.logprobs += [delta.logprob]
        del generation.deltas[0]
        return delta
