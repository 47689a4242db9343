"""A loaded model, as Python users see it."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack

import numpy as np
from numpy.typing import NDArray

from ggplug.api.reply import Reply
from ggplug.chat.lazy import LazyText
from ggplug.chat.markup import (
    LLAMA3_CALL_TOKEN,
    Markup,
    effort_variables,
    reply_markup,
)
from ggplug.chat.messages import Json, allowed_calls, ending, for_template
from ggplug.chat.parser import ReplyParser
from ggplug.engine.checks import require_ids, require_integer
from ggplug.engine.driver import Driver, Status
from ggplug.engine.generation import REWRITTEN_TOKENS, Generation, ReplyText, prompt_sequence
from ggplug.engine.kv_cache import CacheKey
from ggplug.engine.runner import Runner
from ggplug.engine.sampling import Sampler, Sampling, file_defaults
from ggplug.engine.scoring import score
from ggplug.engine.speculation.speculator import Speculator
from ggplug.errors import InputError, ModelError, PromptTooLong, TemplateError

if TYPE_CHECKING:
    from llguidance import LLTokenizer

    from ggplug.chat.grammar import Grammar
    from ggplug.chat.template import ChatTemplate
    from ggplug.tokenizer.tokenizer import Tokenizer


class ReplyOptions(TypedDict, total=False):
    """What ends or shapes a reply, then the fields of `Sampling`."""

    max_tokens: int | None
    stop: str | Sequence[str] | None
    json_schema: Json | None
    ignore_eos: bool
    cache_salt: str | None
    cache_prompt: bool
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repeat_penalty: float
    repeat_last_n: int
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float] | None
    seed: int | None
    logprobs: int | None


class Model:
    """Made by `ggplug.load`. Its open replies are generated together, and threads may share it."""

    def __init__(self, text: LazyText, runner: Runner) -> None:
        self._text = text
        self._runner = runner
        self._driver = Driver(runner, Speculator(runner) if runner.speculation else None)
        self._grammar_tokens: dict[frozenset[int], LLTokenizer] = {}
        self._grammar_lock = threading.Lock()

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
            logits = score(runner, {sequence: rows}, [runner.step.logits])[runner.step.logits]
        finally:
            sequence.release()
        return logits[0] if last_only else logits

    def chat(
        self,
        messages: Sequence[Json],
        *,
        tools: Sequence[Json] | None = None,
        tool_choice: str | Json = "auto",
        parallel_tool_calls: bool = True,
        reasoning_effort: str | None = None,
        continue_final_message: bool | None = None,
        add_generation_prompt: bool | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: Json | None = None,
        **options: Unpack[ReplyOptions],
    ) -> Reply:
        """The assistant's next turn. A conversation that goes on reuses its cache.

        Messages and tools are as in OpenAI's API. `chat_template` is Jinja source to use in place
        of the model's own. A last message of the assistant's is continued, unless
        `continue_final_message` or `add_generation_prompt` says otherwise.
        """
        from ggplug.chat.prompt import encode_prompt

        template = self._template(chat_template)
        calls = allowed_calls(tools, tool_choice, parallel_tool_calls)
        messages, key = ending(
            for_template(messages), continue_final_message, add_generation_prompt
        )
        if key == "content" and (
            options.get("json_schema") is not None or (calls and calls.required)
        ):
            raise InputError(
                "a JSON schema or a required tool call needs a new turn, and cannot continue the "
                "last message; leave that out, or set continue_final_message to false"
            )
        variables = chat_template_kwargs or {}
        if isinstance(variables, Mapping):  # The template refuses anything else.
            own: dict[str, Any] = {"tools": tools} if calls else {}
            if key or add_generation_prompt is not None:
                own["add_generation_prompt"] = bool(add_generation_prompt)
            variables = {**variables, **own, **effort_variables(template.source, reasoning_effort)}
        prompt = encode_prompt(template, messages, variables, self.context, key)
        prompt_end = self.detokenize(prompt[-REWRITTEN_TOKENS:], special=True)
        markup = reply_markup(template, prompt_end, calls, messages[-1] if key else None)
        return self._reply(prompt, markup, not key, **options)

    def complete(
        self, prompt: str | Iterable[int], *, special: bool = False, **options: Unpack[ReplyOptions]
    ) -> Reply:
        """The continuation of a text or of ids, with no template. `special` is as in `tokenize`."""
        if isinstance(prompt, str):
            prompt = self._tokenizer.encode(prompt, special=special, context=self.context)
        ids = require_ids(prompt)
        return self._reply(self._runner.checked(ids), Markup(), False, **options)

    def status(self) -> Status:
        """How many replies run and wait, and how full the cache is."""
        return self._driver.status()

    def warm_up(self, chat_template: str | None = None) -> None:
        """Builds what the first requests would hold up all other threads for.

        A vocabulary that cannot be read fails here, and so does `chat_template`.
        """
        self._tokenizer.load_whole()
        if self._tokenizer.stop_tokens:
            self._grammar_table(frozenset())
        if chat_template is not None:
            self._template(chat_template)

    def close(self) -> None:
        """Frees the devices, once any step in progress is over."""
        self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        tokenizer = self._text.tokenizer
        if tokenizer.size != self._runner.vocabulary:
            raise ModelError(
                f"the vocabulary has {tokenizer.size:,} tokens, but the embedding has "
                f"{self._runner.vocabulary:,} rows"
            )
        return tokenizer

    @cached_property
    def _sampling_defaults(self) -> dict[str, Any]:
        return file_defaults(self._text.metadata)

    def _template(self, source: str | None) -> ChatTemplate:
        template = self._text.template(source)
        if template.traits.drops_user:
            raise TemplateError(
                f"the chat template {template.source!r:.60} leaves out the user's message; give "
                "the model's Jinja template with --chat-template-file (chat_template in Python)"
            )
        return template

    def _reply(
        self,
        prompt: list[int],
        markup: Markup,
        starts_text: bool,
        /,
        *,
        max_tokens: int | None = None,
        stop: str | Sequence[str] | None = None,
        json_schema: Json | None = None,
        ignore_eos: bool = False,
        cache_salt: str | None = None,
        cache_prompt: bool = True,
        **sampling: Any,
    ) -> Reply:
        from ggplug.tokenizer.stream import TextStream

        tokenizer, limit = self._tokenizer, self._limit(prompt, max_tokens)
        # Some vocabularies make control tokens of the markers, and those would leave no text.
        parts = (part for marker in markup.markers for part in tokenizer.split_controls(marker))
        shown = frozenset(part for part in parts if isinstance(part, int))
        stops = [stop] if isinstance(stop, str) else () if stop is None else stop
        stream = TextStream(tokenizer, stops, starts_text=starts_text, shown=shown)
        grammar = None
        if json_schema is not None or markup.calls:
            if ignore_eos:
                raise InputError("ignore_eos cannot be used with a JSON schema or tools")
            grammar = self._grammar(markup, json_schema, shown)
        step, suppressed = self._runner.step, tokenizer.suppressed_tokens
        sampler = Sampler(Sampling(**self._sampling_defaults | sampling), step, grammar, suppressed)
        stop_tokens = () if ignore_eos else tokenizer.stop_tokens
        if not isinstance(cache_salt, str | None):
            raise InputError(f"cache_salt must be a string, not {cache_salt!r:.60}")
        key = CacheKey(scope=cache_salt if cache_prompt else object())
        text = ReplyText(stream, ReplyParser(markup), stop_tokens)
        sequence = prompt_sequence(prompt, key)
        generation = Generation(sequence, sampler, limit, text, shares_cache=cache_prompt)
        return Reply(self._driver, generation)

    def _limit(self, prompt: list[int], max_tokens: int | None) -> int:
        room = self.context - len(prompt)
        if not prompt:
            raise InputError("the prompt is empty, and this model has no token to start from")
        if room < 1:
            raise PromptTooLong(
                f"the prompt has {len(prompt):,} tokens, which leaves no room for a reply in a "
                f"context of {self.context:,}; shorten it or raise the context (-c)"
            )
        if max_tokens is None:
            return room
        require_integer("max_tokens", max_tokens, 0)
        return min(room, max_tokens)

    def _grammar(self, markup: Markup, schema: Json | None, shown: frozenset[int]) -> Grammar:
        from ggplug.chat.grammar import Grammar
        from ggplug.chat.lark import reply_grammar

        call_token = self._tokenizer.control_tokens.get(LLAMA3_CALL_TOKEN)
        source = reply_grammar(markup, schema, call_token)
        return Grammar(self._grammar_table(shown), source)

    def _grammar_table(self, shown: frozenset[int]) -> LLTokenizer:
        from ggplug.chat.grammar import grammar_tokens

        with self._grammar_lock:  # Making the table is slow enough for requests to pile up.
            if shown not in self._grammar_tokens:
                self._grammar_tokens[shown] = grammar_tokens(self._tokenizer, shown)
        return self._grammar_tokens[shown]
