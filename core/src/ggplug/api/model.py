"""A loaded model, as Python users see it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np
from numpy.typing import NDArray

from ggplug.api.generations import Generations, adapter_key
from ggplug.api.options import ChatOptions, Json, PromptOptions, ReplyOptions, Scales, require_known
from ggplug.api.reply import Reply
from ggplug.chat.lazy import LazyText
from ggplug.chat.markup import Markup
from ggplug.engine.checks import require_ids
from ggplug.engine.driver import Driver, Status
from ggplug.engine.encoder import Encoder
from ggplug.engine.kv_cache import CacheKey
from ggplug.engine.runner import Runner
from ggplug.engine.sampling import SAMPLERS, Sampling, visible_ids
from ggplug.engine.scoring import score
from ggplug.engine.speculation.speculator import Speculator
from ggplug.errors import InputError

if TYPE_CHECKING:
    from ggplug.api.vectors import Vectors
    from ggplug.chat.images import Pictures
    from ggplug.tokenizer.tokenizer import Tokenizer

_REPLY_OPTIONS = ReplyOptions.__annotations__


class Model:
    """Made by `ggplug.load`. Its open replies are generated together, and threads may share it."""

    def __init__(self, text: LazyText, loaded: Runner | Encoder) -> None:
        self._text = text
        self._loaded = loaded
        if isinstance(loaded, Runner):
            self._driver = Driver(loaded, Speculator(loaded) if loaded.speculation else None)
        self._generations = Generations(text, loaded)

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its reply may have together, or a text to embed."""
        return self._loaded.context

    @property
    def devices(self) -> tuple[str, ...]:
        """The names of the devices that run some of the model."""
        return tuple(self._loaded.devices)

    @property
    def abilities(self) -> tuple[str, ...]:
        """Some of `chat`, `images`, `embed` and `rerank`."""
        if isinstance(self._loaded, Runner):
            return ("chat", "images") if self._loaded.tower else ("chat",)
        return ("rerank",) if self._loaded.step.pooling == "rank" else ("embed",)

    @property
    def adapters(self) -> tuple[tuple[str, float], ...]:
        """The name and the usual scale of each. A reply's `lora` goes by their places here."""
        own = self._loaded.adapters if isinstance(self._loaded, Runner) else ()
        return tuple((adapter.name, adapter.scale) for adapter in own)

    @property
    def chat_template(self) -> str:
        """The Jinja source that chats are written with."""
        return self._text.source()

    @property
    def sampling(self) -> dict[str, Any]:
        """The samplers' defaults: the file's, or else llama.cpp's."""
        return {name: getattr(Sampling, name) for name in SAMPLERS} | self._generations.defaults

    def piece(self, token: int) -> bytes:
        """A token's bytes, which may be part of a character. A control token is spelled out."""
        return self._tokenizer.piece(token, special=True)

    def tokenize(self, text: str, *, add_bos: bool = True, special: bool = False) -> list[int]:
        """The text's ids, after a BOS token if `add_bos` and the model wants one.

        The spelling of a control token stays text unless `special` is true.
        """
        return self._tokenizer.encode(text, add_bos=add_bos, special=special)

    def detokenize(self, ids: Iterable[int], *, special: bool = False) -> str:
        """The text of the ids. Control tokens are spelled out if `special` is true."""
        return self._tokenizer.decode(require_ids(ids), special=special)

    def logits(
        self, ids: Iterable[int], *, last_only: bool = False, lora: Scales | None = None
    ) -> NDArray[np.float32]:
        """The next-token logits after each token, one row each, or after the last alone."""
        runner, tokens = self._runner, require_ids(ids)
        if not tokens:
            raise InputError("logits need at least one token")
        rows = 1 if last_only else len(tokens)
        sequence = runner.start(tokens, rows, CacheKey(adapter=adapter_key(runner.step, lora)))
        try:
            logits = score(runner, {sequence: rows}, [runner.step.logits])[runner.step.logits]
        finally:
            sequence.release()
        return logits[0] if last_only else logits

    def embed(
        self,
        texts: str | Iterable[str | Iterable[int]],
        *,
        truncate: bool = False,
        dimensions: int | None = None,
        normalize: bool | None = None,
    ) -> NDArray[np.float32]:
        """A row for each text or list of ids, or for one text its vector.

        `dimensions` keeps the first few values. The rows then have the length 1, unless `normalize`
        or else the model says otherwise. A text that is too long is an error, unless `truncate`.
        """
        several = [texts] if isinstance(texts, str) else texts
        rows = self._vectors.embed(several, truncate, dimensions, normalize).values
        return rows[0] if isinstance(texts, str) else rows

    def rerank(
        self, query: str, documents: Iterable[str], *, truncate: bool = False
    ) -> NDArray[np.float32]:
        """A score for each document, in their order. The higher, the better it answers."""
        return self._vectors.rerank(query, documents, truncate).values

    def chat(self, messages: Sequence[Json], **options: Unpack[ChatOptions]) -> Reply:
        """The assistant's next turn. A conversation that goes on reuses its cache.

        Messages and tools are as in OpenAI's API. `chat_template` is Jinja source to use in place
        of the model's own. A last message of the assistant's is continued, unless
        `continue_final_message` or `add_generation_prompt` says otherwise.
        """
        require_known("chat", options, ChatOptions.__annotations__)
        prompt, markup, pictures = self._chat_prompt(messages, options)
        own = {name: value for name, value in options.items() if name in _REPLY_OPTIONS}
        return self._reply(prompt, markup, not markup.continues, own, pictures)

    def chat_prompt(self, messages: Sequence[Json], **options: Unpack[ChatOptions]) -> list[int]:
        """The ids that `chat` would give the model. An image's rows are its placeholder."""
        require_known("chat_prompt", options, ChatOptions.__annotations__)
        prompt, _, pictures = self._chat_prompt(messages, options)
        return list(visible_ids(prompt, pictures.stand_in).tolist()) if pictures else prompt

    def complete(
        self, prompt: str | Iterable[int], *, special: bool = False, **options: Unpack[ReplyOptions]
    ) -> Reply:
        """The continuation of a text or of ids, with no template. `special` is as in `tokenize`."""
        require_known("complete", options, _REPLY_OPTIONS)
        runner = self._runner
        if isinstance(prompt, str):
            prompt = self._tokenizer.encode(prompt, special=special, context=self.context)
        return self._reply(runner.checked(require_ids(prompt)), Markup(), False, options)

    def infill(
        self,
        prefix: str,
        suffix: str,
        *,
        begun: str = "",
        files: Mapping[str, str] = MappingProxyType({}),
        **options: Unpack[ReplyOptions],
    ) -> Reply:
        """What stands between two texts, after `begun`. `files` are other texts, by their names."""
        from ggplug.tokenizer.infill import infill_parts

        require_known("infill", options, _REPLY_OPTIONS)
        context = self._runner.context
        parts = infill_parts(self._tokenizer, prefix, suffix, begun, files)
        return self.complete(self._tokenizer.encode_parts(parts, context), **options)

    def status(self) -> Status:
        """How many replies run and wait, and how full the cache is."""
        return (self._loaded if isinstance(self._loaded, Encoder) else self._driver).status()

    def placement(self) -> dict[str, Any]:
        """What sits on which device, and how full each is, as docs/placement.md lists it."""
        from ggplug.measure.plan import describe_loaded

        return describe_loaded(self._loaded.planned)

    def warm_up(self, chat_template: str | None = None) -> None:
        """Builds what the first requests would hold up all other threads for.

        A vocabulary that cannot be read fails here, and so does `chat_template`.
        """
        self._tokenizer.load_whole()
        if self._tokenizer.stop_tokens and "chat" in self.abilities:
            self._generations.grammar_table(frozenset())
        if chat_template is not None:
            self._text.usable_template(chat_template)

    def close(self) -> None:
        """Frees the devices, once any step in progress is over."""
        self._loaded.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _tokenizer(self) -> Tokenizer:
        return self._generations.tokenizer

    @property
    def _runner(self) -> Runner:
        return self._generations.runner

    @property
    def _vectors(self) -> Vectors:
        """The server uses this too, since it also counts the tokens."""
        from ggplug.api.vectors import Vectors

        if isinstance(self._loaded, Runner):
            raise InputError(
                "this model writes text; load an embedding or reranking model, or this one with "
                "--pooling mean (pooling in Python)"
            )
        return Vectors(self._text, self._loaded)

    def _chat_prompt(
        self, messages: Sequence[Json], options: Json
    ) -> tuple[list[int], Markup, Pictures | None]:
        from ggplug.chat.images import take_pictures
        from ggplug.chat.prompt import chat_prompt

        projector = tower.projector if (tower := self._runner.tower) else None
        messages, pictures = take_pictures(messages, projector, self._tokenizer)
        own = {name: options[name] for name in PromptOptions.__annotations__ if name in options}
        return *chat_prompt(self._text, self.context, messages, pictures, **own), pictures

    def _reply(
        self,
        prompt: list[int],
        markup: Markup,
        starts_text: bool,
        options: Json,
        pictures: Pictures | None = None,
    ) -> Reply:
        generation = self._generations.new(prompt, markup, starts_text, pictures, **options)
        return Reply(self._driver, generation)
