"""Puts a reply's generation together from its options: sampler, grammar, parser and limits."""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ggplug.api.options import Scales
from ggplug.chat.lazy import LazyText
from ggplug.chat.markup import Markup
from ggplug.chat.messages import IMAGE_ROW, Json
from ggplug.chat.parser import ReplyParser
from ggplug.engine import kv_cache
from ggplug.engine.checks import require_integer, require_number
from ggplug.engine.encoder import Encoder, not_for_text
from ggplug.engine.generation import Generation, ReplyText, ScoredGeneration, prompt_sequence
from ggplug.engine.kv_cache import CacheKey
from ggplug.engine.runner import Runner
from ggplug.engine.sampling import Sampler, Sampling, file_defaults
from ggplug.engine.settings import MAX_SCALE
from ggplug.errors import InputError, ModelError, PromptTooLong
from ggplug.models import StepGraph

if TYPE_CHECKING:
    from llguidance import LLTokenizer

    from ggplug.chat.grammar.matcher import Grammar
    from ggplug.chat.images import Pictures
    from ggplug.chat.reasoning_budget import ReasoningBudget
    from ggplug.tokenizer.tokenizer import Tokenizer


class Generations:
    def __init__(self, text: LazyText, loaded: Runner | Encoder) -> None:
        self._text, self._loaded = text, loaded
        self._grammar_tokens: dict[frozenset[int], LLTokenizer] = {}
        self._grammar_lock = threading.Lock()

    @property
    def runner(self) -> Runner:
        if isinstance(self._loaded, Encoder):
            raise InputError(not_for_text(ranks=self._loaded.step.pooling == "rank"))
        return self._loaded

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = self._text.tokenizer
        if tokenizer.size != self._loaded.vocabulary:
            raise ModelError(
                f"the vocabulary has {tokenizer.size:,} tokens, but the embedding has "
                f"{self._loaded.vocabulary:,} rows"
            )
        return tokenizer

    @cached_property
    def defaults(self) -> dict[str, Any]:
        """The file's own settings for the samplers."""
        return file_defaults(self._text.metadata)

    def new(
        self,
        prompt: list[int],
        markup: Markup,
        starts_text: bool,
        pictures: Pictures | None,
        /,
        *,
        max_tokens: int | None = None,
        stop: str | Sequence[str] | None = None,
        json_schema: Json | None = None,
        grammar: str | None = None,
        regex: str | None = None,
        ignore_eos: bool = False,
        prompt_logprobs: bool = False,
        cache_salt: str | None = None,
        cache_prompt: bool = True,
        lora: Scales | None = None,
        **sampling: Any,
    ) -> Generation:
        from ggplug.tokenizer.stream import TextStream

        tokenizer, limit = self.tokenizer, self._limit(prompt, max_tokens)
        # Some vocabularies make control tokens of the markers, and those would leave no text.
        markers = "\0".join(markup.markers).strip("\0")
        parts = tokenizer.split_controls(markers) if markers else ()
        shown = frozenset(part for part in parts if isinstance(part, int)) - tokenizer.stop_tokens
        stops = [stop] if isinstance(stop, str) else () if stop is None else stop
        stream = TextStream(tokenizer, stops, starts_text=starts_text, shown=shown)
        matcher, constraint = None, (json_schema, grammar, regex)
        if markup.calls or constraint != (None, None, None):
            if ignore_eos:
                raise InputError("ignore_eos cannot be used with a JSON schema, a grammar or tools")
            matcher = self._grammar(markup, constraint, shown)
        if prompt_logprobs and sampling.get("logprobs") is None:
            sampling["logprobs"] = 0
        sampler = Sampler(
            Sampling(**self.defaults | sampling),
            self.runner.step,
            matcher,
            tokenizer.suppressed_tokens,
            piece=stream.spelling,
            budget=self._budget(markup),
        )
        if not isinstance(cache_salt, str | None):
            raise InputError(f"cache_salt must be a string, not {cache_salt!r:.60}")
        key = CacheKey(
            cache_salt if cache_prompt else object(), adapter_key(self.runner.step, lora)
        )
        sequence, started = prompt_sequence(prompt, key), time.perf_counter()
        if pictures:
            if prompt_logprobs:
                raise InputError("prompt_logprobs cannot be used with images")
            self._add_images(sequence, pictures)
            sampler.image_token = pictures.stand_in
        text = ReplyText(stream, ReplyParser(markup), () if ignore_eos else tokenizer.stop_tokens)
        kind = ScoredGeneration if prompt_logprobs else Generation
        generation = kind(sequence, sampler, limit, text, shares_cache=cache_prompt)
        generation.prompt_seconds += time.perf_counter() - started if pictures else 0
        return generation

    def grammar_table(self, shown: frozenset[int]) -> LLTokenizer:
        from ggplug.chat.grammar.matcher import grammar_tokens

        with self._grammar_lock:  # Making the table is slow enough for requests to pile up.
            if shown not in self._grammar_tokens:
                self._grammar_tokens[shown] = grammar_tokens(self.tokenizer, shown)
        return self._grammar_tokens[shown]

    def _add_images(self, sequence: kv_cache.Sequence, pictures: Pictures) -> None:
        """Encodes them, and puts their ids in the places that the prompt has kept."""
        runner, tokens = self.runner, sequence.tokens
        assert runner.tower
        runner.require_room_for_image(
            max(grid.rows * grid.columns for own in pictures.grids for grid in own)
        )
        encoded, at = runner.tower.encode(runner, pictures.sources, sequence.key.scope), 0
        for picture, grids in zip(encoded, pictures.grids, strict=True):
            first = 0
            for grid in grids:
                at, rows = (
                    tokens.index(IMAGE_ROW, at),
                    slice(first, first + grid.rows * grid.columns),
                )
                image = kv_cache.Image(at, grid.columns, picture.embeddings[rows])
                tokens[at : image.stop] = picture.ids[rows]
                sequence.images.append(image)
                at, first = image.stop, rows.stop

    def _limit(self, prompt: list[int], max_tokens: int | None) -> int:
        context = self.runner.context
        if not prompt:
            raise InputError("the prompt is empty, and this model has no token to start from")
        if (room := context - len(prompt)) < 1:
            raise PromptTooLong(
                f"the prompt has {len(prompt):,} tokens, which leaves no room for a reply in a "
                f"context of {context:,}; shorten it or raise the context (-c)"
            )
        if max_tokens is None:
            return room
        require_integer("max_tokens", max_tokens, 0)
        return min(room, max_tokens)

    def _grammar(self, markup: Markup, parts: tuple[Any, ...], shown: frozenset[int]) -> Grammar:
        from ggplug.chat.grammar.matcher import Grammar
        from ggplug.chat.grammar.reply import Constraint, reply_grammar

        is_required = bool(markup.calls and markup.calls.required)
        if markup.continues == "content" and (is_required or parts != Constraint()):
            raise InputError(
                "a JSON schema, a grammar or a required tool call needs a new turn, and cannot "
                "continue the last message; leave that out, or set continue_final_message to false"
            )
        return Grammar(self.grammar_table(shown), reply_grammar(markup, Constraint(*parts)))

    def _budget(self, markup: Markup) -> ReasoningBudget | None:
        if markup.budget is None or not markup.thinking:
            return None
        from ggplug.chat.reasoning_budget import ReasoningBudget

        return ReasoningBudget(self.tokenizer, markup, markup.budget, markup.budget_message)


def adapter_key(step: StepGraph, lora: Scales | None) -> tuple[float, ...] | None:
    """The scale of each adapter, unless they are the usual ones. One that is left out is off."""
    if lora is None:
        return None
    if not isinstance(lora, Mapping):
        raise InputError(f"lora must map adapters' numbers to scales, not {lora!r:.60}")
    for index, scale in lora.items():
        if index not in range(len(step.scales)):
            raise InputError(
                f"there is no adapter {index!r:.60}; the model was loaded with {len(step.scales)}"
            )
        require_number("an adapter's scale", scale, -MAX_SCALE, MAX_SCALE)
    scales = tuple(float(lora.get(index, 0)) for index in range(len(step.scales)))
    return None if scales == step.scales else scales
