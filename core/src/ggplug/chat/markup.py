"""How model families mark reasoning and tool calls, and which markup a template uses."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from statistics import mode
from typing import TYPE_CHECKING

from ggplug.chat.messages import Calls, Json
from ggplug.chat.tags import PARAMETER_END, PARAMETER_START
from ggplug.errors import InputError, TemplateError

if TYPE_CHECKING:
    from ggplug.chat.template import ChatTemplate


@dataclass(frozen=True)
class Thinking:
    """A reply opens with `start`, reasoning and `end`, or else with `skip`."""

    start: str
    end: str
    skip: str = ""


@dataclass(frozen=True)
class CallFormat:
    """A call is `start`, a head with the tool's name for NAME, the arguments, and `end`.

    A format without `start` has one call, as the whole reply. The arguments are JSON unless
    `tagged`, which puts each between PARAMETER_START and PARAMETER_END.
    """

    start: str
    heads: tuple[str, ...]
    end: str
    tagged: bool = False

    def heads_of(self, tool: str) -> list[str]:
        return [head.replace("NAME", tool) for head in self.heads]


_FINAL = "<|channel|>final<|message|>"
# Reasoning in channels, keyed by the marker that identifies a template that uses it.
_CHANNELS = {
    "<|channel>": Thinking("<|channel>thought", "<channel|>"),  # Gemma 4
    _FINAL: Thinking(
        "<|channel|>analysis<|message|>", f"<|end|><|start|>assistant{_FINAL}", _FINAL
    ),
}
# Tags that close reasoning, each with the way to spell the tag that opens it.
_NAME = r"[\w:]*(?i:think|thought|reasoning)\w*"
_CLOSING_TAGS = {
    rf"</({_NAME})>": "<{}>",
    rf"\[/({_NAME})\]": "[{}]",
    rf"<\|END_({_NAME})\|>": "<|START_{}|>",
}
QWEN_JSON = CallFormat("<tool_call>\n", ('{"name": "NAME", "arguments": ',), "}\n</tool_call>")
QWEN_TAGS = CallFormat("<tool_call>\n", ("<function=NAME>\n",), "</function>\n</tool_call>", True)
LLAMA3 = CallFormat(
    "",
    ('{"name": "NAME", "parameters": ', '{"type": "function", "name": "NAME", "parameters": '),
    "}",
)
LLAMA3_CALL_TOKEN = "<|python_tag|>"


@dataclass(frozen=True)
class Markup:
    """What one reply may hold. With `is_thinking`, its prompt has opened the reasoning."""

    thinking: Thinking | None = None
    is_thinking: bool = False
    calls: Calls | None = None
    format: CallFormat = QWEN_JSON

    @property
    def markers(self) -> list[str]:
        thinking = [self.thinking.start, self.thinking.end] if self.thinking else []
        return thinking + ([self.format.start, self.format.end] if self.calls else [])


def reply_markup(
    template: ChatTemplate, prompt_end: str, calls: Calls | None, begun: Json | None = None
) -> Markup:
    """`begun` is the assistant's message that the reply continues, if it does."""
    thinking, is_thinking = thinking_marks(template), False
    if thinking and begun:
        text = str(begun["content"])
        is_thinking = not text or text.rfind(thinking.start) > text.rfind(thinking.end)
        thinking = thinking if is_thinking else None
    elif thinking and prompt_end.rstrip().endswith(thinking.end):
        thinking = None  # The template has turned it off.
    elif thinking:
        is_thinking = prompt_end.rstrip().endswith(thinking.start)
    return Markup(thinking, is_thinking, calls, _call_format(template) if calls else QWEN_JSON)


def thinking_marks(template: ChatTemplate) -> Thinking | None:
    """The marks that the template writes around reasoning, or else those that it looks for."""
    for sign, thinking in _CHANNELS.items():
        if sign in template.source:
            return thinking
    if marks := template.traits.reasoning_marks:
        return Thinking(*marks)
    closings = [
        Thinking(opening.format(found[1]), found[0])
        for pattern, opening in _CLOSING_TAGS.items()
        for found in re.finditer(pattern, template.source)
    ]
    if closings:
        return mode(closings)
    # A template may only open the reasoning, and leave the rest to the model.
    opened = re.search(f"<({_NAME})>", template.source)
    return Thinking(opened[0], f"</{opened[1]}>") if opened else None


def effort_variables(source: str, effort: str | None) -> Json:
    """OpenAI's `reasoning_effort`, as the variables that this template reads."""
    if effort is None:
        return {}
    if not (isinstance(effort, str) and effort.isalpha()):
        raise InputError(f"reasoning_effort must be a word such as low, not {effort!r:.60}")
    if effort == "none" and "enable_thinking" in source:
        return {"enable_thinking": False}
    if effort == "none" and not re.search("think|thought|reason", source, re.IGNORECASE):
        return {}
    if "reasoning_effort" not in source:
        raise InputError(f"this chat template has no reasoning_effort {effort:.20}; leave it out")
    return {"reasoning_effort": effort}


def _call_format(template: ChatTemplate) -> CallFormat:
    """The format in which the template itself writes a call."""
    schema = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}}
    tool = {"name": "probe", "description": "Shows the tools", "parameters": schema}
    call = {"name": "probe", "arguments": {"key": "value"}}
    calls = [{"id": "abcdefghi", "type": "function", "function": call}]
    messages: list[Json] = [
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": "", "tool_calls": calls},
    ]
    try:
        prompt = template.render(messages, {"tools": [{"type": "function", "function": tool}]})
    except TemplateError:
        prompt = ""
    for format_ in (QWEN_JSON, QWEN_TAGS, LLAMA3):
        tagged = f"{PARAMETER_START.format('key')}value{PARAMETER_END}"
        arguments = tagged if format_.tagged else json.dumps(call["arguments"])
        spelled = format_.start + format_.heads_of("probe")[0] + arguments + format_.end
        if spelled in prompt and "Shows the tools" in prompt:
            return format_
    raise InputError(
        "this chat template does not write tool calls as Qwen's or Llama 3's do, so they could "
        "not be read; leave the tools out, or use another template (--chat-template-file)"
    )
