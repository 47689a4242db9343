"""Request bodies, and the replies that they ask of a model."""

import re
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, cast

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, ValidationError, create_model

from ggplug.api.model import Model, ReplyOptions
from ggplug.api.reply import Reply
from ggplug.engine.sampling import LACKING_SAMPLERS, SAMPLERS
from ggplug.server.body import json_object
from ggplug.server.errors import Refusal

MAX_STOPS = 64
MAX_SALT = 1024
MAX_MESSAGES = 16_384
# A template may build a control token from a role, so a client cannot make up its own.
ROLES = ("system", "developer", "user", "assistant", "tool")
# Options of this and similar servers that would change the answer, with the values that do not.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **{name: (off,) for name, off in LACKING_SAMPLERS.items()},
    **dict.fromkeys(("n", "best_of", "length_penalty"), (1,)),
    **dict.fromkeys(("echo", "use_beam_search"), (False,)),
    "min_tokens": (0,),
    **dict.fromkeys(
        ("suffix", "grammar", "chat_template", "guided_grammar", "guided_regex"), ("",)
    ),
    **dict.fromkeys(("functions", "stop_token_ids", "bad_words", "documents", "lora"), ([],)),
    **dict.fromkeys(("json_schema", "guided_json", "guided_choice", "structured_outputs"), ()),
    **dict.fromkeys(("audio", "web_search_options", "samplers", "allowed_token_ids"), ()),
    **dict.fromkeys(("truncate_prompt_tokens", "prompt_logprobs", "reasoning"), ()),
    "function_call": ("none",),
    "modalities": (["text"],),
    "verbosity": ("medium",),
}
_ID = re.compile(r"-?[0-9]{1,18}")
_AS_THEY_ARE = {"max_tokens", "stop", "ignore_eos", "cache_prompt", *SAMPLERS}


@dataclass(frozen=True)
class Served:
    """A model, and what its chats take unless a request says otherwise."""

    name: str
    model: Model
    chat_template: str | None = None
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)


class _Strict(BaseModel, strict=True):
    pass


class _StreamOptions(_Strict):
    include_usage: bool | None = None


class _ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] | None = None
    beside: dict[str, Any] | None = Field(None, alias="schema")  # llama.cpp's place for it

    def schema_of_reply(self) -> Any:
        if self.type == "text":
            return None
        schema = (self.json_schema or {}).get("schema", self.beside)
        if schema is None and self.type == "json_schema":
            raise Refusal("response_format needs json_schema.schema", param="response_format")
        return {"type": "object"} if schema is None else schema


def _stops(given: Any) -> Any:
    stops = [given] if isinstance(given, str) else given
    return [stop for stop in stops if stop != ""] if isinstance(stops, list) else stops


_SAMPLER_FIELDS: dict[str, Any] = {
    name: (
        declared.kind | None,
        Field(None, validation_alias=AliasChoices(name, *declared.aliases)),
    )
    for name, declared in SAMPLERS.items()
}
if TYPE_CHECKING:
    _Samplers = _Strict
else:
    _Samplers = create_model("Samplers", __base__=_Strict, **_SAMPLER_FIELDS)


class Body(_Samplers, BaseModel):
    """What both endpoints take. The engine checks the ranges, and has the defaults."""

    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    response_format: _ResponseFormat = _ResponseFormat(type="text", schema=None)
    max_tokens: int | None = Field(
        None, validation_alias=AliasChoices("max_completion_tokens", "max_tokens", "n_predict")
    )
    stop: Annotated[
        list[str], Field(max_length=MAX_STOPS, fail_fast=True), BeforeValidator(_stops)
    ] = []
    ignore_eos: bool | None = None
    logit_bias: dict[str, Any] = {}
    seed: int = -1
    cache_salt: Annotated[str, Field(max_length=MAX_SALT)] = ""
    cache_prompt: bool = True

    @classmethod
    def parse(cls, data: bytes | bytearray) -> Self:
        given = {name: value for name, value in json_object(data).items() if value is not None}
        for name in given.keys() & UNSUPPORTED.keys():
            if given[name] not in UNSUPPORTED[name]:
                message = f"{name} is not supported, and would change the answer; leave it out"
                raise Refusal(message, code="unsupported_parameter", param=name)
        # Clients in typed languages send "" or [] for what is not set, and 5.0 for 5.
        given = {
            name: int(value) if isinstance(value, float) and value.is_integer() else value
            for name, value in given.items()
            if value not in ("", []) or name in ("prompt", "messages")
        }
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"]))
            cause = first["msg"].partition(" or instance of")[0]
            raise Refusal(f"{place:.100}: {cause}", param=str(first["loc"][0])) from None

    @property
    def size(self) -> int:
        """How many replies it asks for."""
        return 1

    @property
    def has_grammar(self) -> bool:
        return self.response_format.type != "text"

    def start(self, served: Served, client: str) -> list[Reply]:
        raise NotImplementedError

    def _options(self, logprobs: int | None, client: str) -> ReplyOptions:
        options = self.model_dump(include=_AS_THEY_ARE, exclude_none=True)
        options["logprobs"], options["cache_salt"] = logprobs, repr((client, self.cache_salt))
        options["json_schema"] = self.response_format.schema_of_reply()
        options["logit_bias"] = {
            int(token) if _ID.fullmatch(token) else token: bias
            for token, bias in self.logit_bias.items()
        }
        # To llama.cpp's clients, -1 means "none" in each of these.
        options["seed"] = None if self.seed == -1 else self.seed % 2**64
        if options.get("top_k") == -1:
            options["top_k"] = 0
        if self.max_tokens == -1:
            del options["max_tokens"]
        return cast(ReplyOptions, options)


class ChatBody(Body):
    messages: Annotated[list[dict[str, Any]], Field(max_length=MAX_MESSAGES, fail_fast=True)]
    tools: list[Any] | None = None
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    logprobs: bool = False
    top_logprobs: int = 0

    @property
    def has_grammar(self) -> bool:
        return super().has_grammar or bool(self.tools)

    def start(self, served: Served, client: str) -> list[Reply]:
        if self.top_logprobs and not self.logprobs:
            raise Refusal("top_logprobs needs logprobs to be true", param="top_logprobs")
        for number, message in enumerate(self.messages, 1):
            if (role := message.get("role")) not in ROLES:
                raise Refusal(
                    f'the "role" of message {number} must be one of {", ".join(ROLES)}, '
                    f"not {role!r:.60}",
                    param="messages",
                )
        reply = served.model.chat(
            self.messages,
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning_effort,
            continue_final_message=self.continue_final_message,
            add_generation_prompt=self.add_generation_prompt,
            chat_template=served.chat_template,
            chat_template_kwargs={**served.chat_template_kwargs, **self.chat_template_kwargs},
            **self._options(self.top_logprobs if self.logprobs else None, client),
        )
        return [reply]


class CompletionBody(Body):
    prompt: str | list[Any]
    parse_special: bool = True
    logprobs: int | Literal[False] | None = None

    @property
    def prompts(self) -> list[Any]:
        several = isinstance(self.prompt, list) and self.prompt
        return (
            list(self.prompt) if several and isinstance(several[0], str | list) else [self.prompt]
        )

    @property
    def size(self) -> int:
        return len(self.prompts)

    def start(self, served: Served, client: str) -> list[Reply]:
        options = self._options(None if self.logprobs is False else self.logprobs, client)
        complete = partial(served.model.complete, special=self.parse_special, **options)
        with ExitStack() as opened:
            replies = [opened.enter_context(complete(prompt)) for prompt in self.prompts]
            opened.pop_all()
        return replies
