"""Checks messages and tools in OpenAI's format, and converts them to what templates expect."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ggplug.errors import InputError

MAX_TOOLS = 512
# What keeps the place of each row of an image in a prompt, until it is encoded.
IMAGE_ROW = -1
IMAGE_PART = {"type": "image"}

Json = Mapping[str, Any]

_NAME = re.compile(r"[\w.:-]{1,128}", re.ASCII)


class Tool(NamedTuple):
    """`strict` refuses a schema that cannot be enforced in full."""

    name: str
    parameters: Json
    strict: bool = False


class Calls(NamedTuple):
    """The tools that a reply may call, whether it must, and whether it may call several."""

    tools: tuple[Tool, ...]
    offered: tuple[str, ...]
    """The names of all that the prompt shows."""
    required: bool = False
    parallel: bool = True


def for_template(messages: Sequence[Json]) -> Sequence[Json]:
    """Normalizes roles, reasoning and tool calls. The template's checks catch other errors."""
    if not isinstance(messages, list | tuple):
        return messages
    return [
        _message(message, number) if isinstance(message, Mapping) else message
        for number, message in enumerate(messages, 1)
    ]


def ending(
    messages: Sequence[Json],
    continue_final_message: bool | None,
    add_generation_prompt: bool | None,
) -> tuple[Sequence[Json], str | None]:
    """The messages to render, and the key of the last one's text, if the reply continues that.

    As in llama-server, an assistant's last message is continued unless an option says otherwise.
    """
    if continue_final_message and add_generation_prompt:
        raise InputError("continue_final_message and add_generation_prompt cannot both be true")
    last = messages[-1] if isinstance(messages, list) and messages else None
    is_open = isinstance(last, Mapping) and not last.get("tool_calls")
    if continue_final_message is None:
        is_assistants = is_open and messages[-1].get("role") == "assistant"
        continue_final_message = is_assistants and add_generation_prompt is None
    if not continue_final_message:
        return messages, None
    if not (is_open and "content" in messages[-1]):
        raise InputError("continue_final_message needs a last message with text and no tool calls")
    key = next((key for key in ("content", "reasoning_content") if messages[-1].get(key)), None)
    # An empty message is a placeholder for the reply.
    return (messages, key) if key else (messages[:-1], None)


def allowed_calls(tools: Sequence[Json] | None, choice: str | Json, parallel: bool) -> Calls | None:
    if not (tools is None or (isinstance(tools, list | tuple) and len(tools) <= MAX_TOOLS)):
        raise InputError(f"tools must be a list of at most {MAX_TOOLS}")
    offered = {tool.name: tool for tool in map(_tool, tools or ())}
    if len(offered) < len(tools or ()):
        raise InputError("two tools have the same name")
    allowed = offered
    if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
        choice, allowed = _allowed_tools(choice, offered)
    if not isinstance(choice, str):
        return Calls((_named(choice, offered),), tuple(offered), required=True, parallel=False)
    if choice not in ("auto", "none", "required"):
        raise InputError(f"tool_choice must be auto, none, required or a tool, not {choice!r:.60}")
    if not allowed and choice == "required":
        raise InputError("tool_choice is required, but there are no tools")
    callable_ = () if choice == "none" else tuple(allowed.values())
    return Calls(callable_, tuple(offered), choice == "required", parallel) if offered else None


def new_call_id(written: str | None) -> str:
    """An id that the model wrote is kept in ours, so that the next prompt spells the same call."""
    return f"call_{os.urandom(12).hex()}" + (f"_{written}" if written else "")


def written_id(call_id: str) -> str:
    return re.sub("^call_[0-9a-f]{24}_", "", call_id)


def joined_text(content: str | Sequence[Mapping[str, str]]) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content if part != IMAGE_PART)


def _allowed_tools(choice: Json, offered: Mapping[str, Tool]) -> tuple[Any, dict[str, Tool]]:
    given = choice.get("allowed_tools", choice)
    if not (isinstance(given, Mapping) and isinstance(given.get("tools"), list | tuple)):
        raise InputError('allowed_tools must be {"mode": ..., "tools": [...]}')
    tools = [_named(tool, offered) for tool in given["tools"]]
    return given.get("mode", "auto"), {tool.name: tool for tool in tools}


def _named(choice: object, offered: Mapping[str, Tool]) -> Tool:
    if (name := _function(choice, "tool_choice")["name"]) not in offered:
        raise InputError(f"tool_choice names {name}, which is not among the tools")
    return offered[name]


def _message(given: Json, number: int) -> Json:
    # Clients send null for what is absent, and templates test for a key's presence.
    message = {key: value for key, value in given.items() if value is not None}
    if (role := message.get("role")) == "developer":
        message["role"] = "system"
    if role == "assistant":
        message.setdefault("content", "")
        if reasoning := message.get("reasoning") or message.get("thinking"):
            message["reasoning_content"] = message.get("reasoning_content") or reasoning
    if calls := message.pop("tool_calls", None):
        if role != "assistant" or not isinstance(calls, list | tuple):
            raise InputError(f"message {number}: only an assistant has tool_calls, as a list")
        message["tool_calls"] = [_call(call, f"a call in message {number}") for call in calls]
    return message


def _call(call: Json, what: str) -> Json:
    function = _function(call, what)
    arguments = given = function.get("arguments") or {}
    with suppress(ValueError, RecursionError):
        arguments = json.loads(given) if isinstance(given, str) else given
    if not isinstance(arguments, Mapping):
        # A call that was cut short is part of the history too, and templates want an object.
        arguments = {"invalid_arguments": given}
    return {**call, "function": {**function, "arguments": arguments}}


def _tool(tool: Json) -> Tool:
    function = _function(tool, "a tool")
    schema = function.get("parameters") or {"properties": {}, "additionalProperties": False}
    if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
        raise InputError(f"the parameters of {function['name']} must be the schema of an object")
    return Tool(function["name"], {**schema, "type": "object"}, bool(function.get("strict")))


def _function(holder: object, what: str) -> Json:
    is_function = isinstance(holder, Mapping) and holder.get("type", "function") == "function"
    function = holder.get("function") if isinstance(holder, Mapping) and is_function else None
    if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str):
        raise InputError(f'{what} must be {{"type": "function", "function": {{"name": ...}}}}')
    if not _NAME.fullmatch(name):
        raise InputError(f"the name of {what} must be letters, digits and _.:-, not {name!r:.60}")
    return function
