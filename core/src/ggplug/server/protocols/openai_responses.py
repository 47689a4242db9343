"""OpenAI's responses."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import count
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field
from pydantic_core import from_json

from ggplug.server.errors import Refusal, describe
from ggplug.server.protocols import responses_input
from ggplug.server.protocols.exchange import Block, Exchange, Json, event, logprob_entries
from ggplug.server.protocols.openai_chat import Reasoning
from ggplug.server.protocols.request import MAX_MESSAGES, UNSUPPORTED, ChatRequest, Strict
from ggplug.server.served import Served


class _Format(Strict):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    given: dict[str, Any] | None = Field(None, alias="schema")


class _Text(Strict):
    format: _Format | None = None


class Responses(ChatRequest):
    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = UNSUPPORTED | {
        **dict.fromkeys(("conversation", "prompt"), ()),
        "background": (False,),
        **dict.fromkeys(("n", "n_cmpl"), (1,)),
    }

    input: str | Annotated[list[Json], Field(max_length=MAX_MESSAGES, fail_fast=True)] = Field([])
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: _Text = _Text()
    include: list[Any] = Field([])
    top_logprobs: int | None = None
    metadata: dict[str, str] = Field({})

    _items: list[Json]
    """The stored ones and the request's own."""

    def schema_of_reply(self) -> Any:
        if not (format_ := self.text.format) or format_.type == "text":
            return self.json_schema
        if format_.type == "json_schema" and format_.given is None:
            raise Refusal("text.format needs a schema", param="text")
        return {"type": "object"} if format_.given is None else format_.given

    def logprob_count(self) -> int | None:
        return self.top_logprobs or (0 if "message.output_text.logprobs" in self.include else None)

    def conversation(self, served: Served, client: str) -> tuple[list[Json], Json]:
        id_ = self.previous_response_id
        if (earlier := served.store.get(client, id_) if id_ else []) is None:
            raise Refusal(
                f"previous_response_id {id_:.100} is not among this client's latest responses; "
                "send the whole conversation as input",
                code="previous_response_not_found",
                param="previous_response_id",
            )
        own = (
            [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        )
        self._items = earlier + own
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return system + responses_input.chat_messages(self._items, served.sees), {
            "tools": [{"type": "function", "function": t.function} for t in self._offered] or None,
            "tool_choice": responses_input.tool_choice(self.tool_choice, self._offered),
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning.effort,
            "continue_final_message": False,
        }

    async def whole(self, exchange: Exchange) -> Json:
        blocks = exchange.blocks()
        output = [self._item(exchange, block) async for step, block, _ in blocks if step == "end"]
        return await self._finished(exchange, output)

    async def events(self, exchange: Exchange) -> AsyncIterator[str]:
        output, scored = [], 0
        for kind in ("created", "in_progress"):
            yield self._event(kind, {"response": self._response(exchange, "in_progress", [])})
        async for step, block, text in exchange.blocks():
            item = self._item(exchange, block, step == "end")
            output += [item] if step == "end" else []
            new, scored = block.logprobs[scored:], len(block.logprobs) * (step == "more")
            for kind, fields in _changes(step, item, text):
                fields |= {"logprobs": logprob_entries(new)} if kind == "output_text.delta" else {}
                yield self._event(kind, {"output_index": block.index, **fields})
        response = await self._finished(exchange, output)
        yield self._event(response["status"], {"response": response})

    def failure(self, error: Exception) -> str:
        """The official client raises at an "error" key, and others read the fields beside it."""
        body = describe(error)[1]
        number = {"sequence_number": next(self._numbers)}
        return event(body["error"] | body | number | {"type": "error"}, named=True)

    @cached_property
    def _offered(self) -> list[responses_input.Offered]:
        return list(responses_input.offered_tools(self.tools or ()))

    @cached_property
    def _numbers(self) -> Iterator[int]:
        return count()

    def _event(self, kind: str, fields: Json) -> str:
        header = {"type": f"response.{kind}", "sequence_number": next(self._numbers)}
        return event(header | fields, named=True)

    def _item(self, exchange: Exchange, block: Block, is_over: bool = True) -> Json:
        reply, suffix = exchange.replies[0], f"{exchange.id}{block.index}"
        is_cut = reply.finish_reason == "length" or (block.kind == "call" and reply.stop_string)
        status = "in_progress" if not is_over else "incomplete" if is_cut else "completed"
        if block.kind == "reasoning":
            content = [{"type": "reasoning_text", "text": block.text}] * is_over
            own: Json = {"id": f"rs_{suffix}", "type": "reasoning", "summary": []}
            return own | {"content": content, "status": status}
        if block.kind == "text":
            part: Json = {"type": "output_text", "text": block.text, "annotations": []}
            part["logprobs"] = logprob_entries(block.logprobs if is_over else ())
            own = {"id": f"msg_{suffix}", "type": "message", "role": "assistant"}
            return own | {"content": [part] * is_over, "status": status}
        tool = next(tool for tool in self._offered if tool.function["name"] == block.tool)
        own = {"id": f"fc_{suffix}", "call_id": block.call_id, "name": tool.name, "status": status}
        own |= {"namespace": tool.namespace} if tool.namespace else {}
        if not tool.is_custom:
            return own | {"type": "function_call", "arguments": block.text}
        given: Json = {}
        with suppress(ValueError):
            given = from_json(block.text, allow_partial="trailing-strings") if is_over else {}
        return own | {
            "type": "custom_tool_call",
            "input": given.get(responses_input.CUSTOM_KEY, ""),
        }

    async def _finished(self, exchange: Exchange, output: list[Json]) -> Json:
        is_cut, usage = exchange.replies[0].finish_reason == "length", exchange.usage()
        response = self._response(exchange, "incomplete" if is_cut else "completed", output)
        if self.store:
            stored = exchange.client, response["id"], self._items + output
            await asyncio.to_thread(exchange.served.store.put, *stored)
        return response | {
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "usage": {
                "input_tokens": usage["prompt_tokens"],
                "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
                "output_tokens": usage["completion_tokens"],
                "output_tokens_details": usage["completion_tokens_details"],
                "total_tokens": usage["total_tokens"],
            },
        }

    def _response(self, exchange: Exchange, status: str, output: list[Json]) -> Json:
        echoed = {"instructions", "previous_response_id", "store", "tool_choice", "metadata"}
        echoed |= {"parallel_tool_calls", "reasoning", "temperature", "top_p"}
        own = ("function", "custom", "namespace")
        return self.model_dump(include=echoed) | {
            "id": f"resp_{exchange.id}",
            "object": "response",
            "created_at": exchange.created,
            "model": exchange.served.name,
            "status": status,
            "output": output,
            "tools": [tool for tool in self.tools or () if tool.get("type") in own],
            "text": self.text.model_dump(by_alias=True, exclude_none=True),
            "max_output_tokens": self.max_tokens,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
        }


def input_tokens(body: ChatRequest, served: Served, client: str) -> Json:
    return {"object": "response.input_tokens", "input_tokens": len(body.prompt_ids(served, client))}


def _changes(step: str, item: Json, text: str) -> Iterator[tuple[str, Json]]:
    """The events of one step of an item."""
    at: Json = {"item_id": item["id"]}
    if step == "start":
        yield "output_item.added", {"item": item}
    if item["type"] == "function_call":
        if step == "more":
            yield "function_call_arguments.delta", at | {"delta": text}
        elif step == "end":
            yield "function_call_arguments.done", at | {k: item[k] for k in ("name", "arguments")}
    elif item["type"] == "custom_tool_call":
        if step == "end":
            yield "custom_tool_call_input.delta", at | {"delta": item["input"]}
            yield "custom_tool_call_input.done", at | {"input": item["input"]}
    else:
        yield from _text_changes(step, item, text, at | {"content_index": 0})
    if step == "end":
        yield "output_item.done", {"item": item}


def _text_changes(step: str, item: Json, text: str, at: Json) -> Iterator[tuple[str, Json]]:
    kind = "output_text" if item["type"] == "message" else "reasoning_text"
    lists: Json = {"annotations": [], "logprobs": []} if kind == "output_text" else {}
    if step == "start":
        yield "content_part.added", at | {"part": {"type": kind, "text": "", **lists}}
    elif step == "more":
        yield f"{kind}.delta", at | {"delta": text}
    else:
        (part,) = item["content"]
        yield f"{kind}.done", at | {key: part[key] for key in ("text", "logprobs") if key in part}
        yield "content_part.done", at | {"part": part}
