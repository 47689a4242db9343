"""What the requests of all protocols have in common, and the replies that they ask of a model."""

import re
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, ValidationError, create_model

from ggplug.api.reply import Reply
from ggplug.engine.sampling import BANNED, LACKING_SAMPLERS, RANDOM_SEEDS, SAMPLERS
from ggplug.server.body import json_object
from ggplug.server.errors import Refusal, describe
from ggplug.server.protocols.exchange import Exchange, Json, event
from ggplug.server.served import Served

MAX_STOPS = 64
MAX_SALT = 1024
MAX_MESSAGES = 16_384
MAX_BIASES = 1 << 16
UNSEEN = "[The result has a part of type {!s:.60}, which you cannot see.]"
# A template may build a control token from a role, so a client cannot make up its own.
ROLES = ("system", "developer", "user", "assistant", "tool")
# Options of this and similar servers that would change the answer, with the values that do not.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **{name: (off,) for name, off in LACKING_SAMPLERS.items()},
    **dict.fromkeys(("best_of", "length_penalty"), (1,)),
    **dict.fromkeys(("use_beam_search", "grammar_lazy", "post_sampling_probs"), (False,)),
    **dict.fromkeys(("functions", "stop_token_ids", "bad_words", "documents"), ([],)),
    **dict.fromkeys(("guided_choice", "structured_outputs", "allowed_token_ids"), ()),
    **dict.fromkeys(("audio", "web_search_options"), ()),
    **dict.fromkeys(("truncate_prompt_tokens", "prompt_logprobs"), ()),
    "min_tokens": (0,),
    "min_keep": (0, 1),
    "chat_template": ("",),
    "function_call": ("none",),
    "modalities": (["text"],),
}
_ID = re.compile(r"-?[0-9]{1,18}")
_CONSTRAINTS = {"json_schema", "grammar", "regex"}
_AS_THEY_ARE = {
    *("max_tokens", "stop", "ignore_eos", "cache_prompt", "dry_sequence_breakers", "samplers"),
    *(*_CONSTRAINTS, *SAMPLERS),
}
# Where an empty value means something of its own.
_MAY_BE_EMPTY = ("prompt", "messages", "input", "content", "tokens", "dry_sequence_breakers")


class Strict(BaseModel, strict=True):
    pass


def aliased(*names: str) -> Any:
    return Field(None, validation_alias=AliasChoices(*names))


class Body(Strict):
    """A request's JSON."""

    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {}

    model: Any = ""
    """A server of one model takes anything here."""

    @classmethod
    def parse(cls, data: bytes | bytearray) -> Self:
        given = {name: value for name, value in json_object(data).items() if value is not None}
        for name in given.keys() & cls.unsupported.keys():
            if given[name] not in cls.unsupported[name]:
                raise unsupported(name)
        # Clients in typed languages send "" or [] for what is not set, and 5.0 for 5.
        given = {
            name: int(value) if isinstance(value, float) and value.is_integer() else value
            for name, value in given.items()
            if value not in ("", []) or name in _MAY_BE_EMPTY
        }
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"]))
            cause = first["msg"].partition(" or instance of")[0]
            raise Refusal(f"{place:.100}: {cause}", param=str(first["loc"][0])) from None


def content(parts: Iterable[str | Json]) -> str | list[Json]:
    """Texts and image parts as a message's content."""
    given = list(parts)
    if all(isinstance(part, str) for part in given):
        return "\n".join(map(str, given))
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in given]


def unsupported(name: str, param: str | None = None) -> Refusal:
    message = f"{name:.100} is not supported, and would change the answer; leave it out"
    return Refusal(message, code="unsupported_parameter", param=param or name)


def _stops(given: Any) -> Any:
    stops = [given] if isinstance(given, str) else given
    return [stop for stop in stops if stop != ""] if isinstance(stops, list) else stops


_SAMPLER_FIELDS: dict[str, Any] = {
    name: (declared.kind | None, aliased(name, *declared.aliases))
    for name, declared in SAMPLERS.items()
}
if TYPE_CHECKING:
    _Samplers = Body
else:
    _Samplers = create_model("Samplers", __base__=Body, **_SAMPLER_FIELDS)


class AdapterScale(Strict):
    id: int
    scale: float


AdapterScales = Annotated[list[AdapterScale], Field(max_length=256, fail_fast=True)]


class Request(_Samplers, BaseModel):
    """What every route takes that generates. The engine checks the ranges."""

    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = UNSUPPORTED

    stream: bool = False
    n: Annotated[int, Field(ge=1)] = Field(1, validation_alias=AliasChoices("n", "n_cmpl"))
    max_tokens: int | None = aliased(
        "max_completion_tokens", "max_output_tokens", "max_tokens", "n_predict"
    )
    stop: Annotated[list[str] | None, Field(max_length=MAX_STOPS), BeforeValidator(_stops)] = (
        aliased("stop", "stop_sequences")
    )
    json_schema: dict[str, Any] | None = aliased("json_schema", "guided_json")
    grammar: str | None = aliased("grammar", "guided_grammar")
    regex: str | None = aliased("regex", "guided_regex")
    ignore_eos: bool | None = None
    dry_sequence_breakers: list[Any] | None = None
    samplers: str | Annotated[list[Any], Field(max_length=64)] | None = None
    logit_bias: dict[str, Any] | list[Any] | None = None
    seed: int | None = None
    cache_salt: Annotated[str, Field(max_length=MAX_SALT)] = ""
    cache_prompt: bool | None = None
    lora: AdapterScales | None = None

    @property
    def size(self) -> int:
        """How many replies it asks for."""
        return self.n

    @property
    def has_grammar(self) -> bool:
        return any(self.model_dump(include={"grammar", "regex"}).values()) or (
            self.schema_of_reply() is not None
        )

    def schema_of_reply(self) -> Any:
        return self.json_schema

    def logprob_count(self) -> int | None:
        return None

    def start(self, served: Served, client: str) -> list[Reply]:
        raise NotImplementedError

    async def whole(self, exchange: Exchange) -> Any:
        raise NotImplementedError

    def events(self, exchange: Exchange) -> AsyncIterator[str]:
        raise NotImplementedError

    def failure(self, error: Exception) -> str:
        """The last event of a stream whose status is already sent."""
        return event(describe(error)[1])

    def options(self, served: Served, client: str) -> Json:
        """The request's own over the server's."""
        own = {name: getattr(self, name) for name in _AS_THEY_ARE}
        own |= {"json_schema": self.schema_of_reply(), "logprobs": self.logprob_count()}
        own |= {"logit_bias": self._bias(served), "cache_salt": repr((client, self.cache_salt))}
        own["lora"] = {given.id: given.scale for given in self.lora or ()} or served.scales.get(
            client
        )
        # To llama.cpp's clients, -1 means "none" in each of these.
        own["top_k"] = 0 if own["top_k"] == -1 else own["top_k"]
        own["max_tokens"] = None if self.max_tokens == -1 else self.max_tokens
        own = {name: value for name, value in own.items() if value is not None}
        if self.seed is not None:
            own["seed"] = None if self.seed in RANDOM_SEEDS else self.seed % 2**64
        replaced = _CONSTRAINTS if own.keys() & _CONSTRAINTS else ()
        return {key: value for key, value in served.defaults.items() if key not in replaced} | own

    def replies(self, makers: Iterable[Callable[..., Reply]], options: Json) -> list[Reply]:
        """`n` from each maker, or none if one fails. Each choice has a seed of its own."""
        seed = options.get("seed")
        seeds = [None if seed is None else seed + number for number in range(self.n)]
        with ExitStack() as opened:
            made = (make(**options | {"seed": own}) for make in makers for own in seeds)
            replies = list(map(opened.enter_context, made))
            opened.pop_all()
        return replies

    def _bias(self, served: Served) -> dict[Any, Any] | None:
        """llama.cpp's clients send pairs too, with texts for ids and false for a ban."""
        if not (given := self.logit_bias):
            return None
        pairs = [list(pair) for pair in given.items()] if isinstance(given, dict) else given
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            raise Refusal("logit_bias must map token ids to numbers", param="logit_bias")
        texts = [token for token, _ in pairs if isinstance(token, str) and not _ID.fullmatch(token)]
        if sum(len(text) + 16 for text in texts) > MAX_BIASES:
            raise Refusal("logit_bias has too much text; give token ids", param="logit_bias")
        biases: dict[Any, Any] = {}
        for token, bias in pairs:
            is_text = isinstance(token, str) and not _ID.fullmatch(token)
            ids = served.model.tokenize(token, add_bos=False) if is_text else [_as_id(token)]
            biases |= dict.fromkeys(ids, BANNED if bias is False else bias)
        return biases


def _as_id(token: object) -> object:
    return int(token) if isinstance(token, str) else token if isinstance(token, int) else str(token)


class ChatRequest(Request):
    """A protocol gives its conversation as OpenAI's chat completions have one."""

    tools: list[Any] | None = None
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_format: str | None = None
    reasoning_budget: int | None = aliased(
        "reasoning_budget", "reasoning_budget_tokens", "thinking_budget_tokens"
    )

    @property
    def has_grammar(self) -> bool:
        return super().has_grammar or bool(self.tools)

    def conversation(self, served: Served, client: str) -> tuple[list[Json], Json]:
        """The messages, and those of `PromptOptions` that the protocol spells in its own way."""
        raise NotImplementedError

    def prompt_ids(self, served: Served, client: str) -> list[int]:
        messages, options = self._chat(served, client)
        return served.model.chat_prompt(messages, **options)

    def start(self, served: Served, client: str) -> list[Reply]:
        messages, options = self._chat(served, client)
        options |= self.options(served, client)
        return self.replies([lambda **own: served.model.chat(messages, **own)], options)

    def _chat(self, served: Served, client: str) -> tuple[list[Json], Json]:
        messages, own = self.conversation(served, client)
        if len(messages) > MAX_MESSAGES:
            raise Refusal(f"a chat may have {MAX_MESSAGES:,} messages at most", param="messages")
        for number, message in enumerate(messages, 1):
            if (role := message.get("role")) not in ROLES:
                raise Refusal(
                    f'the "role" of message {number} must be one of {", ".join(ROLES)}, '
                    f"not {role!r:.60}",
                    param="messages",
                )
        shared = self.model_dump(include={"reasoning_format", "reasoning_budget"})
        own = {name: value for name, value in [*shared.items(), *own.items()] if value is not None}
        options = {**served.chat_defaults, **own}
        variables = served.chat_defaults.get("chat_template_kwargs") or {}
        if "enable_thinking" in self.chat_template_kwargs and "reasoning_effort" not in own:
            options.pop("reasoning_effort", None)  # The request's switch outranks the server's.
        return messages, options | {"chat_template_kwargs": variables | self.chat_template_kwargs}
