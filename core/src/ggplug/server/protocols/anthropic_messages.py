"""Anthropic's messages."""

import json
import re
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field
from pydantic_core import from_json

from ggplug.server.errors import Refusal, describe_for_anthropic
from ggplug.server.protocols.exchange import Block, Exchange, Json, event
from ggplug.server.protocols.request import (
    MAX_MESSAGES,
    UNSEEN,
    UNSUPPORTED,
    ChatRequest,
    Strict,
    content,
    unsupported,
)
from ggplug.server.served import Served

# Claude Code opens its system prompt with a line that changes each time, and would spoil the cache.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class _Message(Strict):
    role: Literal["user", "assistant", "system"]
    content: str | list[dict[str, Any]]


class _Tool(Strict):
    name: str
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None


class _ToolChoice(Strict):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(Strict):
    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: int | None = None


class _Format(Strict):
    type: Literal["json_schema"]
    given: dict[str, Any] = Field(alias="schema")


class _OutputConfig(Strict):
    effort: str | None = None
    format: _Format | None = None


class Messages(ChatRequest):
    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = UNSUPPORTED | {
        **dict.fromkeys(("n", "n_cmpl"), (1,)),
        "container": (),
        "mcp_servers": ([],),
    }

    messages: Annotated[list[_Message], Field(max_length=MAX_MESSAGES, fail_fast=True)]
    system: str | list[dict[str, Any]] | None = None
    tools: Annotated[list[_Tool], Field(fail_fast=True)] | None = None
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None

    def schema_of_reply(self) -> Any:
        found = self.output_config.format or self.output_format
        return found.given if found else self.json_schema

    def conversation(self, served: Served, client: str) -> tuple[list[Json], Json]:
        system = _BILLING.sub("", "\n".join(map(str, _parts(self.system or [], False))))
        messages = [{"role": "system", "content": system}] if system else []
        for message in self.messages:
            messages += _chat_messages(message, served.sees)
        choice, thinking, effort = self.tool_choice, self.thinking, self.output_config.effort
        if thinking:
            effort = "none" if thinking.type == "disabled" else effort or "medium"
        named = {"type": "function", "function": {"name": choice.name}}
        return messages, {
            "tools": self.tools and list(map(_function, self.tools)),
            "tool_choice": {"any": "required", "tool": named}.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "reasoning_effort": effort,
            "reasoning_budget": thinking and thinking.budget_tokens,
        }

    async def whole(self, exchange: Exchange) -> Json:
        content = [_block(block) async for step, block, _ in exchange.blocks() if step == "end"]
        return _message(exchange, content) | _ending(exchange)

    async def events(self, exchange: Exchange) -> AsyncIterator[str]:
        yield _event("message_start", message=_message(exchange, []))
        async for step, block, text in exchange.blocks():
            if step == "start":
                yield _event("content_block_start", index=block.index, content_block=_block(block))
            elif step == "more":
                kind, field = _DELTAS[block.kind]
                delta = {"type": kind, field: text}
                yield _event("content_block_delta", index=block.index, delta=delta)
            else:
                yield _event("content_block_stop", index=block.index)
        yield _event("message_delta", delta=_ending(exchange), usage=_usage(exchange))
        yield _event("message_stop")

    def failure(self, error: Exception) -> str:
        return event(describe_for_anthropic(error)[1], named=True)


def count_tokens(body: ChatRequest, served: Served, client: str) -> Json:
    return {"input_tokens": len(body.prompt_ids(served, client))}


def _function(tool: _Tool) -> Json:
    if tool.type not in (None, "custom") or tool.input_schema is None:
        raise Refusal(
            f"the tool {tool.name:.100} needs an input_schema: the server has no tools of its own",
            param="tools",
        )
    own = tool.model_dump(include={"name", "description"}, exclude_none=True)
    own |= {"parameters": tool.input_schema} | ({"strict": True} if tool.strict else {})
    return {"type": "function", "function": own}


def _chat_messages(message: _Message, sees: bool) -> Iterator[Json]:
    """A user's results of tools are messages of their own, before the rest."""
    if isinstance(message.content, str):
        yield message.model_dump()
        return
    own: Json = {"role": message.role}
    others = []
    for block in message.content:
        match block.get("type"):
            case "tool_result":
                parts = _parts(block.get("content") or [], sees, is_result=True)
                if block.get("is_error"):
                    is_text = parts and isinstance(parts[0], str)
                    parts.insert(0, f"Error: {parts.pop(0) if is_text else ''}")
                result = {"role": "tool", "tool_call_id": block.get("tool_use_id")}
                yield result | {"content": content(parts)}
            case "tool_use":
                function = {"name": block.get("name"), "arguments": block.get("input")}
                call = {"id": block.get("id"), "type": "function", "function": function}
                own.setdefault("tool_calls", []).append(call)
            case "thinking":
                text = _text_of(block, "thinking")
                own["reasoning_content"] = own.get("reasoning_content", "") + text
            case "redacted_thinking":
                pass  # Only its author can read it.
            case _:
                others.append(block)
    if others or len(own) > 1 or not message.content:
        yield own | {"content": content(_parts(others, sees=True))}


def _parts(given: Any, sees: bool, is_result: bool = False) -> list[str | Json]:
    """A tool's result stays in an agent's history, so one that cannot be read is only noted."""
    if isinstance(given, str):
        return [given]
    if not (isinstance(given, list) and all(isinstance(block, dict) for block in given)):
        raise Refusal("content must be a text or a list of blocks", param="messages")
    texts: list[str | Json] = []
    for block in given:
        match block:
            case {"type": "text"}:
                texts.append(_text_of(block, "text"))
            case {"type": "image", "source": {"type": "base64", "data": str(data)}} if sees:
                texts.append({"type": "image_url", "image_url": f"data:;base64,{data}"})
            case {"type": "image", "source": {"url": url}} if sees and not is_result:
                texts.append({"type": "image_url", "image_url": url})
            case {"source": {"type": "text"} as source}:
                texts.append(_text_of(source, "data"))
            case {"source": {"type": "content", "content": inner}}:
                texts += _parts(inner, sees, is_result)
            case {"type": "search_result", "content": inner}:
                texts += [
                    f"{block.get('title')} ({block.get('source')})",
                    *_parts(inner, sees, is_result),
                ]
            case {"type": "tool_reference"}:
                texts.append(_text_of(block, "tool_name"))
            case _ if is_result:
                texts.append(UNSEEN.format(block.get("type")))
            case _:
                raise unsupported(f"a block of type {block.get('type')}", "messages")
    return texts


def _text_of(block: Json, key: str) -> str:
    if not isinstance(text := block.get(key), str):
        raise Refusal(f'a block of type {block["type"]} needs a text as "{key}"', param="messages")
    return text


def _block(block: Block) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    arguments = {}
    with suppress(ValueError, RecursionError):
        try:
            arguments = json.loads(block.text)
        except json.JSONDecodeError:  # It was cut short.
            arguments = from_json(block.text, allow_partial=True)
    return {"type": "tool_use", "id": block.call_id, "name": block.tool, "input": arguments}


def _message(exchange: Exchange, content: list[Json]) -> Json:
    header = {"id": f"msg_{exchange.id}", "type": "message", "role": "assistant"}
    body = {"model": exchange.served.name, "content": content, "usage": _usage(exchange)}
    return header | body | {"stop_reason": None, "stop_sequence": None}


def _ending(exchange: Exchange) -> Json:
    (reply,) = exchange.replies
    reasons = {"length": "max_tokens", "tool_calls": "tool_use"}
    reason = "stop_sequence" if reply.stop_string else reasons.get(str(reply.finish_reason))
    return {"stop_reason": reason or "end_turn", "stop_sequence": reply.stop_string}


def _usage(exchange: Exchange) -> Json:
    (reply,) = exchange.replies
    cached, is_read = reply.cached_tokens, bool(reply.finish_reason)
    return {
        "input_tokens": reply.prompt_tokens - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": reply.completion_tokens if is_read else 0,
    }


def _event(kind: str, **fields: Any) -> str:
    return event({"type": kind, **fields}, named=True)
