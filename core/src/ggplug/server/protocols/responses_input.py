"""The items and tools of OpenAI's responses, as a chat's messages and functions."""

import json
import logging
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from ggplug.server.errors import Refusal
from ggplug.server.protocols.exchange import Json
from ggplug.server.protocols.request import UNSEEN, content, unsupported

_TEXT_KEYS = dict.fromkeys(("input_text", "output_text", "reasoning_text", "summary_text"), "text")
_TEXT_KEYS |= {"text": "text", "refusal": "refusal"}
# A custom tool takes free text, which the model gives as the one argument of a function.
CUSTOM_KEY = "input"
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {CUSTOM_KEY: {"type": "string"}},
    "required": [CUSTOM_KEY],
}


class Offered(NamedTuple):
    """A tool as the client named it, and the function that stands for it."""

    name: Any
    namespace: Any
    is_custom: bool
    function: Json


def offered_tools(tools: Sequence[Any], namespace: Any = None) -> Iterator[Offered]:
    for tool in tools:
        if not isinstance(tool, dict):
            raise Refusal("a tool must be an object", param="tools")
        kind, name = tool.get("type", "function"), tool.get("name")
        if kind == "namespace" and not namespace and isinstance(tool.get("tools"), list):
            yield from offered_tools(tool["tools"], name)
        elif kind in ("function", "custom"):
            keys = ("description", "parameters", "strict")
            own = {key: tool[key] for key in keys if tool.get(key) not in (None, False)}
            own |= _custom(tool) if kind == "custom" else {}
            function = {"name": _function_name(name, namespace), **own}
            yield Offered(name, namespace, kind == "custom", function)
        else:
            _note_left_out(f"{kind!s:.60}")


def tool_choice(choice: Any, offered: Sequence[Offered]) -> Any:
    def named(tool: Any) -> Json:
        if not (isinstance(tool, dict) and tool.get("type") in ("function", "custom")):
            raise unsupported("a tool_choice that is no function or custom tool", "tool_choice")
        same = [own for own in offered if own.name == tool.get("name")]
        same.sort(key=lambda own: own.namespace != tool.get("namespace"))
        return {"function": {"name": same[0].function["name"] if same else tool.get("name")}}

    if not isinstance(choice, dict):
        return choice
    if choice.get("type") == "allowed_tools" and isinstance(choice.get("tools"), list):
        return choice | {"tools": list(map(named, choice["tools"][: len(offered)]))}
    return named(choice)


def chat_messages(items: Sequence[Json], sees: bool) -> list[Json]:
    """The items of one of the assistant's turns become one message."""
    messages: list[Json] = []

    def turn(starts_anew: Sequence[str]) -> Json:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(map(last.get, starts_anew)):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for item in items:
        match item.get("type") or ("message" if "role" in item else "item_reference"):
            case "message" if item.get("role") == "assistant":
                turn(["content"])["content"] = _content(item.get("content"))
            case "message":
                messages.append(
                    {"role": item.get("role"), "content": _content(item.get("content"), True)}
                )
            case "reasoning":
                if text := _content(item.get("content") or item.get("summary")):
                    turn(["content", "tool_calls", "reasoning_content"])["reasoning_content"] = text
            case "function_call" | "custom_tool_call" as kind:
                arguments = item.get("arguments")
                if kind == "custom_tool_call":
                    arguments = json.dumps({CUSTOM_KEY: item.get("input")})
                name = _function_name(item.get("name"), item.get("namespace"))
                call = {"id": item.get("call_id"), "type": "function"}
                call["function"] = {"name": name, "arguments": arguments}
                turn([]).setdefault("tool_calls", []).append(call)
            case "function_call_output" | "custom_tool_call_output":
                result = {
                    "role": "tool",
                    "content": _content(item.get("output"), sees, is_result=True),
                }
                messages.append(result | {"tool_call_id": item.get("call_id")})
            case "web_search_call" | "file_search_call":
                pass  # In a conversation that OpenAI began. Its findings are in the next message.
            case kind:
                raise unsupported(f"an item of type {kind}", "input")
    return messages


def _custom(tool: Json) -> Json:
    """The model is shown the grammar of its input, but not held to it."""
    format_, description = tool.get("format"), str(tool.get("description") or "")
    if isinstance(format_, dict) and format_.get("definition"):
        description += f"\nThe input follows this grammar:\n{format_['definition']}"
    return {"description": description, "parameters": _CUSTOM_PARAMETERS}


def _function_name(name: Any, namespace: Any) -> Any:
    return f"{namespace}__{name}" if namespace else name


def _content(given: Any, sees: bool = False, is_result: bool = False) -> str | list[Json]:
    if isinstance(given, str | None):
        return given or ""
    if not (isinstance(given, list) and all(isinstance(part, dict) for part in given)):
        raise Refusal("content must be a text or a list of parts", param="input")
    parts: list[str | Json] = []
    for part in given:
        text, url = part.get(_TEXT_KEYS.get(str(part.get("type")))), part.get("image_url")
        if sees and url and not (is_result and not str(url).startswith("data:")):
            parts.append({"type": "image_url", "image_url": url})
        elif isinstance(text, str) or is_result:
            parts.append(text if isinstance(text, str) else UNSEEN.format(part.get("type")))
        else:
            raise unsupported(f"a part of type {part.get('type')} without text", "input")
    return content(parts)


@lru_cache(64)
def _note_left_out(kind: str) -> None:
    """Agents offer OpenAI's web search by default, and must work without it."""
    logging.getLogger("ggplug").warning(
        "a request offers a tool of type %r, which only OpenAI has; the model does not see it", kind
    )
