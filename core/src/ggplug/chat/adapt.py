"""Recasts a conversation into the form that its template takes, so that nothing is left out."""

import json
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from hashlib import sha256
from typing import Any

from ggplug.chat.messages import Json, joined_text, written_id
from ggplug.chat.template_traits import CallForm, Traits, with_parts, with_reasoning
from ggplug.chat.tool_formats.description import ID, INDEX, NAME, CallFormat
from ggplug.chat.tool_formats.unwritten import Functions

Message = dict[str, Any]

_EXAMPLES = {ord(NAME): "tool_name", ord(ID): "a1b2c3d4e", ord(INDEX): "0"}
_SILENT: Message = {"role": "assistant", "content": ""}
_NO_PARAMETERS = {"type": "object", "properties": {}}


def adapted_messages(
    given: Sequence[Json], traits: Traits, write_calls: Callable[[Functions], str]
) -> list[Message]:
    """`write_calls` spells calls as text, where the template does not."""
    messages = [dict(message) for message in given]
    if any(message["role"] == "system" for message in messages[1:]):
        messages = messages if traits.takes_later_system else _without_later_system(messages)
    if messages[0]["role"] == "system" and messages[1:] and traits.drops_system:
        system = messages.pop(0)
        messages[0]["content"] = _joined(system, messages[0])
    if any(map(_interrupts, messages, messages[1:])) and traits.wants_turns:
        messages = list(_with_answered_results(messages))
    if any(map(_calls_in, messages)):
        if form := traits.call_form:
            messages = _with_calls(messages, form)
        else:
            messages = [_with_written_calls(message, write_calls) for message in messages]
    messages = [_message(message, traits) for message in messages]
    return [*map(with_parts, messages)] if traits.needs_parts else messages


def whole_tools(tools: Sequence[Json]) -> list[Json]:
    def whole(function: Json) -> Json:
        parameters = _NO_PARAMETERS | dict(function.get("parameters") or {})
        return {**function, "description": function.get("description") or ""} | {
            "parameters": parameters
        }

    return [{"type": "function", "function": whole(tool["function"])} for tool in tools]


def with_tools_described(
    messages: Sequence[Json], tools: Sequence[Json], format_: CallFormat
) -> list[Json]:
    """For a template that writes calls, but leaves it to the system message to offer tools."""
    lines = ["You can call these tools:"]
    lines += [json.dumps(tool["function"], ensure_ascii=False) for tool in tools]
    if not format_.tags:
        call = format_.openings[0].text + '{"argument": "value"}' + format_.last
        lines += ["", "Write a call in exactly this form:", call.translate(_EXAMPLES)]
    offer: Json = {"role": "system", "content": "\n".join(lines)}
    if messages[0]["role"] != "system":
        return [offer, *messages]
    return [{**messages[0], "content": _joined(messages[0], offer)}, *messages[1:]]


def _message(message: Message, traits: Traits) -> Message:
    if isinstance(message.get("content"), list | tuple) and not traits.reads_parts:
        message["content"] = joined_text(message["content"])
    reasoning = message.get("reasoning_content")
    if reasoning and isinstance(reasoning, str) and (key := traits.reasoning_key):
        # gpt-oss's template takes a call's content for its reasoning, and refuses both.
        is_taken = key == "thinking" and message.get("tool_calls") and message["content"]
        return message if is_taken else with_reasoning(message, key, reasoning)
    if message["role"] == "assistant" and traits.needs_reasoning:
        message["reasoning_content"] = ""
    return message


def _joined(*messages: Json) -> str:
    return "\n\n".join(joined_text(message.get("content") or "") for message in messages)


def _without_later_system(messages: list[Message]) -> list[Message]:
    """Each joins a neighbour, which keeps the order of the roles and the cache before it."""
    kept: list[Message] = []
    for message in messages:
        before = kept[-1]["role"] if kept else None
        is_after_rule = before == "system" and len(kept) > 1 and message["role"] == "user"
        if is_after_rule or (message["role"] == "system" and before not in (None, "assistant")):
            kept[-1]["content"] = _joined(kept[-1], message)
        else:
            kept.append(message)
    for message in kept[1:]:
        message["role"] = "user" if message["role"] == "system" else message["role"]
    return kept


def _interrupts(before: Json, message: Json) -> bool:
    return (before["role"], message["role"]) == ("tool", "user")


def _with_answered_results(messages: list[Message]) -> Iterator[Message]:
    for before, message in zip(messages[:1] + messages, messages, strict=False):
        if _interrupts(before, message):
            yield {"role": "assistant", "content": "..."}  # Such templates refuse an empty one.
        yield message


def _calls_in(message: Json) -> Sequence[Json]:
    return message.get("tool_calls") or ()


def _with_written_calls(message: Message, write_calls: Callable[[Functions], str]) -> Message:
    if calls := message.pop("tool_calls", None):
        text = write_calls([call["function"] for call in calls])
        message["content"] = joined_text(message.get("content") or "") + text
    return message


def _with_calls(messages: list[Message], form: CallForm) -> list[Message]:
    made: dict[str, Json] = {}  # The latest call with each of the client's ids
    count = 0
    for message in (messages := messages if form.takes_several else list(_one_by_one(messages))):
        if calls := _calls_in(message):
            message["content"] = message.get("content") or form.no_text
            message["tool_calls"] = [_call(c, n, form) for n, c in enumerate(calls, count)]
            made |= zip((str(call.get("id")) for call in calls), message["tool_calls"], strict=True)
            count += len(calls)
        elif message["role"] == "tool" and (call := made.get(str(message.get("tool_call_id")))):
            message["tool_call_id"] = call["id"]
    return messages


def _call(call: Json, number: int, form: CallForm) -> Json:
    function, id_ = call["function"], written_id(str(call.get("id") or f"call{number:05}"))
    if form.is_named_by_id:
        id_ = f"functions.{function['name']}:{number}"
    elif form.wants_short_ids and not re.fullmatch("[A-Za-z0-9]{9}", id_):
        id_ = sha256(id_.encode()).hexdigest()[:9]
    if form.has_json_text:
        function = {**function, "arguments": json.dumps(function["arguments"], ensure_ascii=False)}
    return {**call, "id": id_, "type": "function", "function": function}


def _one_by_one(messages: list[Message]) -> Iterator[Message]:
    """Parallel calls as turns of one call, each followed by its result."""
    rest = deque(messages)
    while rest:
        message = rest.popleft()
        if len(calls := _calls_in(message)) < 2:
            yield message
            continue
        results: list[Message] = []
        while rest and rest[0]["role"] == "tool":
            results.append(rest.popleft())
        order = {str(call.get("id")): number for number, call in enumerate(calls)}
        results.sort(key=lambda result: order.get(str(result.get("tool_call_id")), len(calls)))
        for number, call in enumerate(calls):
            yield (message if not number else _SILENT) | {"tool_calls": [call]}
            yield from results[number : number + 1]
        yield from results[len(calls) :]
