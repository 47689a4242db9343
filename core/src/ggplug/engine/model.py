"""A loaded model, as Python users see it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack

import numpy as np
from numpy.typing import NDArray

from ggplug.engine.checks import require_ids
from ggplug.engine.reply import Reply
from ggplug.engine.runner import Runner
from ggplug.engine.sampling import Sampler, Sampling
from ggplug.errors import InputError, ModelError
from ggplug.formats.metadata import Metadata

if TYPE_CHECKING:
    from ggplug.text.tokenizer import Tokenizer


class SamplingOptions(TypedDict, total=False):
    """The fields of `Sampling`, as keywords."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repeat_penalty: float
    presence_penalty: float
    seed: int | None


class Model:
    """Made by `ggplug.load`. Threads may share one."""

    def __init__(self, metadata: Metadata, runner: Runner) -> None:
        self._metadata = metadata
        self._runner = runner

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its reply may have together."""
        return self._runner.context

    @property
    def devices(self) -> tuple[str, ...]:
        """The names of the devices that run some of the model."""
        return tuple(self._runner.devices)

    def tokenize(self, text: str, *, add_bos: bool = True, special: bool = False) -> list[int]:
        """The text's ids, after a BOS token if `add_bos` and the model wants one.

        The spelling of a control token stays text unless `special` is true.
        """
        return self._tokenizer.encode(text, add_bos=add_bos, special=special)

    def detokenize(self, ids: Iterable[int], *, special: bool = False) -> str:
        """The text of the ids. Control tokens are spelled out if `special` is true."""
        return self._tokenizer.decode(require_ids(ids), special=special)

    def logits(self, ids: Iterable[int], *, last_only: bool = False) -> NDArray[np.float32]:
        """The next-token logits after each token, one row each, or after the last alone."""
        runner, tokens = self._runner, require_ids(ids)
        if not tokens:
            raise InputError("logits need at least one token")
        rows = 1 if last_only else len(tokens)
        sequence = runner.start(tokens, rows)
        try:
            logits = runner.advance({sequence: rows}, [runner.step.logits])[runner.step.logits]
        finally:
            sequence.release()
        return logits[0] if last_only else logits

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        max_tokens: int | None = None,
        stop: str | Sequence[str] | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **sampling: Unpack[SamplingOptions],
    ) -> Reply:
        """The assistant's next turn. A conversation that goes on reuses its cache.

        `chat_template` is Jinja source to use in place of the model's own.
        """
        from ggplug.text.template import ChatTemplate, template_source

        source = template_source(self._metadata) if chat_template is None else chat_template
        prompt = ChatTemplate(self._tokenizer, source).encode(messages, chat_template_kwargs or {})
        return self._reply(prompt, max_tokens, stop, Sampling(**sampling), starts_text=True)

    def complete(
        self,
        prompt: str | Iterable[int],
        *,
        max_tokens: int | None = None,
        stop: str | Sequence[str] | None = None,
        **sampling: Unpack[SamplingOptions],
    ) -> Reply:
        """The continuation of a text, or of token ids, with no template."""
        ids = self.tokenize(prompt) if isinstance(prompt, str) else require_ids(prompt)
        return self._reply(ids, max_tokens, stop, Sampling(**sampling), starts_text=False)

    def close(self) -> None:
        """Frees the devices, once any step in progress is over."""
        self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        from ggplug.text.tokenizer import Tokenizer

        tokenizer = Tokenizer(self._metadata)
        if tokenizer.size != self._runner.vocabulary:
            raise ModelError(
                f"the vocabulary has {tokenizer.size:,} tokens, but the embedding has "
                f"{self._runner.vocabulary:,} rows"
            )
        return tokenizer

    def _reply(
        self,
        prompt: list[int],
        max_tokens: int | None,
        stop: str | Sequence[str] | None,
        sampling: Sampling,
        *,
        starts_text: bool,
    ) -> Reply:
        from ggplug.text.stream import TextStream

        stops = [stop] if isinstance(stop, str) else () if stop is None else stop
        stream = TextStream(self._tokenizer, stops, starts_text=starts_text)
        sampler = Sampler(sampling, self._runner.step)
        return Reply(self._runner, prompt, sampler, stream, self._tokenizer.stop_tokens, max_tokens)
