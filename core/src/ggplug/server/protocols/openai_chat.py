"""OpenAI's chat completions, and what its plain completions share with them."""

from collections.abc import AsyncIterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from ggplug.api.reply import Reply
from ggplug.chat.deltas import Logprob
from ggplug.server.errors import Refusal
from ggplug.server.protocols.exchange import Exchange, Json, event, logprob_entries, timings
from ggplug.server.protocols.request import MAX_MESSAGES, ChatRequest, Request, Strict
from ggplug.server.served import Served


class _StreamOptions(Strict):
    include_usage: bool | None = None


class _ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] | None = None
    beside: dict[str, Any] | None = Field(None, alias="schema")  # llama.cpp's place for it


class Reasoning(Strict):
    effort: str | None = None


class Choices(Request):
    """A response with a choice for each reply."""

    names: ClassVar[tuple[str, str, str]]
    """The start of its id, its kind, and the kind of its events."""

    stream_options: _StreamOptions = _StreamOptions()
    response_format: _ResponseFormat | None = None

    def schema_of_reply(self) -> Any:
        if not (given := self.response_format) or given.type == "text":
            return self.json_schema
        schema = (given.json_schema or {}).get("schema", given.beside)
        if schema is None and given.type == "json_schema":
            raise Refusal("response_format needs json_schema.schema", param="response_format")
        return {"type": "object"} if schema is None else schema

    def choice(self, exchange: Exchange, index: int) -> Json:
        raise NotImplementedError

    def changes(self, exchange: Exchange, index: int) -> AsyncIterator[Json]:
        """A choice's fields for each of its events. The last is for the one that ends it."""
        raise NotImplementedError

    async def whole(self, exchange: Exchange) -> Json:
        await exchange.read()
        choices = [
            _choice(index, self.choice(exchange, index), reply)
            for index, reply in enumerate(exchange.replies)
        ]
        return self._envelope(exchange, choices, exchange.usage(), exchange.replies[0])

    async def events(self, exchange: Exchange) -> AsyncIterator[str]:
        for index, reply in enumerate(exchange.replies):
            async for fields in self.changes(exchange, index):
                timed = reply if reply.finish_reason else None
                yield event(self._envelope(exchange, [_choice(index, fields, reply)], None, timed))
        if self.stream_options.include_usage:
            yield event(self._envelope(exchange, [], exchange.usage(), exchange.replies[0]))
        yield "data: [DONE]\n\n"

    def _envelope(
        self, exchange: Exchange, choices: list[Json], usage: Json | None, timed: Reply | None
    ) -> Json:
        header = {"id": f"{self.names[0]}-{exchange.id}", "object": self.names[1 + self.stream]}
        header |= {"model": exchange.served.name}
        body = {**header, "created": exchange.created, "choices": choices, "usage": usage}
        return body | ({"timings": timings(timed)} if timed else {})


class ChatCompletion(Choices, ChatRequest):
    names = ("chatcmpl", "chat.completion", "chat.completion.chunk")

    messages: Annotated[list[dict[str, Any]], Field(max_length=MAX_MESSAGES, fail_fast=True)]
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    reasoning: Reasoning = Reasoning()
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    logprobs: bool = False
    top_logprobs: int = 0

    def logprob_count(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise Refusal("top_logprobs needs logprobs to be true", param="top_logprobs")
        return self.top_logprobs if self.logprobs else None

    def conversation(self, served: Served, client: str) -> tuple[list[Json], Json]:
        names = ("tools", "tool_choice", "parallel_tool_calls")
        own = {name: getattr(self, name) for name in names}
        own |= self.model_dump(include={"continue_final_message", "add_generation_prompt"})
        effort = self.reasoning_effort or self.reasoning.effort
        return self.messages, own | {"reasoning_effort": effort}

    def choice(self, exchange: Exchange, index: int) -> Json:
        reply = exchange.replies[index]
        content = None if reply.tool_calls and not reply.text else reply.text
        others = {"reasoning_content": reply.reasoning, "tool_calls": reply.tool_calls}
        message = {"role": "assistant", "content": content}
        return {
            "message": message | {key: value for key, value in others.items() if value},
            "logprobs": _logprobs(reply.logprobs),
        }

    async def changes(self, exchange: Exchange, index: int) -> AsyncIterator[Json]:
        reply = exchange.replies[index]
        yield {"delta": {"role": "assistant", "content": ""}}
        async for delta in exchange.deltas(reply):
            texts = {"content": delta.text, "reasoning_content": delta.reasoning}
            change: Json = {name: text for name, text in texts.items() if text}
            if delta.tool or delta.arguments:
                call = {"function": {"arguments": delta.arguments}}
                call = reply.tool_calls[-1] if delta.tool else call
                change["tool_calls"] = [{"index": len(reply.tool_calls) - 1, **call}]
            yield {"delta": change, "logprobs": _logprobs([delta.logprob] if delta.logprob else [])}
        yield {"delta": {}}


def _choice(index: int, fields: Json, reply: Reply) -> Json:
    return {"index": index, "logprobs": None, **fields, "finish_reason": reply.finish_reason}


def _logprobs(logprobs: Sequence[Logprob]) -> Json | None:
    return {"content": logprob_entries(logprobs)} if logprobs else None
