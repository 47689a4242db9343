"""Messages to token ids, through a model's chat template."""

import json
import re
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from math import inf
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeGuard

from ggplug.chat import adapt
from ggplug.chat.messages import IMAGE_PART, joined_text
from ggplug.chat.probes import TAG, Turns
from ggplug.chat.stand_in_templates import CHATML
from ggplug.chat.template_traits import Traits
from ggplug.chat.tool_formats import unwritten
from ggplug.errors import InputError, TemplateError
from ggplug.formats.metadata import Metadata
from ggplug.tokenizer.tokenizer import Part, Tokenizer, check_length, check_text, joined_parts

if TYPE_CHECKING:
    from ggplug.chat.images import Pictures
    from ggplug.chat.tool_formats.description import CallFormat

Messages = Sequence[Mapping[str, Any]]

MAX_NESTING = 64

_NO_VARIABLES: Mapping[str, Any] = MappingProxyType({})
_TOKEN_VARIABLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# Rare letters, which have no case and which `repr` leaves as they are.
_STAND_INS = range(0x20000, 0x2A6D7)


def template_source(metadata: Metadata, for_tools: bool = False) -> str | None:
    """The file's chat template, if it has one. Some have a second for chats with tools."""
    source = metadata.text("tokenizer.chat_template.tool_use", "") if for_tools else ""
    source = source or metadata.text("tokenizer.chat_template", "")
    return CHATML if source == "chatml" else source if source.strip() else None


class ChatTemplate:
    """Renders as `transformers` does, in a sandbox. One may be shared between threads."""

    def __init__(self, tokenizer: Tokenizer, source: str) -> None:
        from ggplug.chat.sandbox import compile_template

        check_text(source)
        self._tokenizer = tokenizer
        self.source = source
        self._template = compile_template(source)
        self.traits = Traits(partial(self._tried, self._render_as_given))
        self.turns = Turns(source, partial(self._tried, self._render_adapted), self._until_stop)

    @cached_property
    def call_format(self) -> "CallFormat | None":
        """How its model calls tools, if the template shows that."""
        from ggplug.chat.tool_formats.choose import call_format

        if not ((form := self.traits.call_form) or unwritten.known_writer(self.source)):
            return None
        found = call_format(self.source, self.turns)
        return found._replace(next=None) if found and form and not form.takes_several else found

    def render(self, messages: Messages, variables: Mapping[str, Any] = _NO_VARIABLES) -> str:
        """The prompt for the next reply. It cannot tell control tokens from a message's text."""
        return self._render(*self._inputs(messages, variables))

    def encode(
        self,
        messages: Messages,
        variables: Mapping[str, Any] = _NO_VARIABLES,
        context: float = inf,
        continues: str | None = None,
        pictures: "Pictures | None" = None,
    ) -> list[int]:
        """The ids of the prompt for the next reply. Only the template makes control tokens.

        `continues` is a key of the last message, inside whose text the prompt then ends.
        """
        render = partial(self._parts, variables=variables, context=context, continues=continues)
        parts = pictures.parts(messages, render, context) if pictures else render(messages)
        return self._tokenizer.encode_chat(parts, context)

    def encode_with_reasoning(
        self,
        messages: Messages,
        variables: Mapping[str, Any],
        context: float,
        marks: tuple[str, str],
        begun: str,
        pictures: "Pictures | None" = None,
    ) -> list[int]:
        """The ids of a new turn whose text opens with reasoning, and goes on with `begun`.

        The template does not see `begun`, since its rules for past turns would drop the reasoning.
        """
        check_text(begun)
        check_length(len(begun), context)
        start, end = map(re.escape, marks)
        own_opening = re.compile(rf"({start}\s*({end}\s*)?|{end}\s*)\Z")
        reasoning, closing, answer = begun.partition(marks[1])
        split = self._tokenizer.split_controls
        trim = partial(own_opening.sub, "")
        render = partial(self._parts, variables=variables, context=context, trim=trim)
        parts = pictures.parts(messages, render, context) if pictures else render(messages)
        parts += [*split(marks[0]), reasoning, *split(closing), answer]
        return self._tokenizer.encode_chat(joined_parts(parts), context)

    def _parts(
        self,
        messages: Messages,
        variables: Mapping[str, Any],
        context: float,
        continues: str | None = None,
        trim: Callable[[str], str] = str,
    ) -> list[Part]:
        end = f"End{uuid.uuid4().hex}" if continues else None
        inputs, strings = self._inputs(messages, variables, continues, end)
        prompt = trim(self._render(inputs, strings, end))
        check_length(len(prompt), context)
        parts = self._tokenizer.split_controls(prompt)
        # A template may join, trim or edit strings, so looking for whole spellings in them is not
        # enough. A second rendering, of inputs that cannot spell a control token, shows which
        # ones the template made. It can differ in other ways, so it is used only when needed.
        disguise = _Disguise(self._tokenizer, self.source, "".join(strings), prompt)
        if disguise.is_needed:
            disguised = self._render(_copied(inputs, disguise.put_on), strings, end)
            safe_parts = self._tokenizer.split_controls(trim(disguised))
            if _controls(safe_parts) != _controls(parts):
                parts = [disguise.take_off(p) if isinstance(p, str) else p for p in safe_parts]
        return list(parts)

    def _inputs(
        self,
        messages: Messages,
        variables: Mapping[str, Any],
        continues: str | None = None,
        end: str | None = None,
    ) -> tuple[dict[str, Any], list[str]]:
        inputs, strings = _checked(messages, variables)
        if continues:
            last = inputs["messages"][-1]
            last[continues] = f"{joined_text(last[continues])}{end}"
        return inputs, strings

    def _render(
        self, inputs: Mapping[str, Any], strings: Sequence[str], end: str | None = None
    ) -> str:
        """Up to `end`, if that is given. The markers that this adds count as the template's."""
        tools, traits = inputs.get("tools"), self.traits
        if _are_tools(tools) and traits.needs_whole_tools:
            inputs = {**inputs, "tools": adapt.whole_tools(tools)}
        if _are_tools(tools) and not traits.shows_tools and self.call_format:
            messages = adapt.with_tools_described(inputs["messages"], tools, self.call_format)
            inputs = {**inputs, "messages": messages}
        prompt = self._render_adapted(inputs, strings)
        if end and end not in prompt:
            raise TemplateError("the chat template leaves out the text that is to be continued")
        return prompt.partition(end)[0] if end else prompt

    def _render_adapted(self, inputs: Mapping[str, Any], strings: Sequence[str]) -> str:
        write_calls = unwritten.known_writer(self.source) or unwritten.hermes
        messages = adapt.adapted_messages(inputs["messages"], self.traits, write_calls)
        return self._render_as_given({**inputs, "messages": messages}, strings)

    def _render_as_given(self, inputs: Mapping[str, Any], strings: Sequence[str]) -> str:
        from ggplug.chat.budget import Budget
        from ggplug.chat.sandbox import render_template

        defaults = {"add_generation_prompt": True, "tools": None, "documents": None} | {
            f"{name}_token": self._tokenizer.spelling(role)
            for name, role in _TOKEN_VARIABLES.items()
        }
        budget = Budget(sum(map(len, strings)), len(strings), len(inputs["messages"]))
        if ".append(" in self.source or ".pop(" in self.source:
            inputs = _copied(inputs, str)  # They may be rendered again.
        prompt = render_template(
            self._template, {**defaults, **self._aliases(inputs), **inputs}, budget
        )
        try:
            check_text(prompt)
        except InputError:
            raise TemplateError("the chat template writes text that is not Unicode") from None
        return prompt

    def _aliases(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """FireFunction's template has variables of its own for the tools and the date."""
        if "functools[" not in self.source:
            return {}
        offered = json.dumps(inputs.get("tools") or [], indent=2, ensure_ascii=False)
        return {"functions": offered, "datetime": time.strftime("%b %d %Y")}

    def _until_stop(self, text: str) -> str:
        found = (at for stop in self._tokenizer.stop_spellings if (at := text.find(stop)) >= 0)
        return text[: min(found, default=len(text))]

    @staticmethod
    def _tried(render: Callable[[Any, Sequence[str]], str], inputs: Any) -> str | None:
        for tools in (None, ()):  # A template for tools may fail without a list of them.
            with suppress(TemplateError):
                return render({"tools": tools} | inputs, ())
        return None


class _Disguise:
    """Swaps one character of every control token's spelling (mostly "<") for an unused one."""

    def __init__(self, tokenizer: Tokenizer, source: str, inputs: str, prompt: str) -> None:
        controls = tokenizer.control_tokens
        marks = {
            next((c for c in text if not c.isalnum() and c != "_"), text[0]) for text in controls
        }
        marks = {mark for mark in marks if mark in inputs}
        self.is_needed = bool(marks)
        if not marks:
            return
        used = set(inputs + prompt + source)
        unused = (character for character in map(chr, _STAND_INS) if character not in used)
        self._stand_ins = dict(zip(sorted(marks), unused, strict=False))
        if len(self._stand_ins) < len(marks):
            raise InputError("the messages use every character from U+20000 to U+2A6D6; drop some")
        # The template must still find the tags that it looks for, such as </think>.
        spellings = "\n".join(controls)
        tags = [
            tag
            for tag in sorted(set(re.findall(TAG, source)))
            if tag in inputs and tag not in spellings and marks.isdisjoint(tag[1:])
            if tokenizer.split_controls(tag) == [tag]
        ]
        self._pattern = re.compile("|".join(map(re.escape, [*tags, *marks])))

    def put_on(self, text: str) -> str:
        return self._pattern.sub(lambda match: self._stand_ins.get(match[0], match[0]), text)

    def take_off(self, text: str) -> str:
        for mark, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, mark)
            text = text.replace(json.dumps(stand_in)[1:-1], json.dumps(mark)[1:-1])
        return text


def _are_tools(tools: Any) -> TypeGuard[Sequence[Mapping[str, Any]]]:
    """Template variables may give that name to anything."""
    return (
        isinstance(tools, list | tuple)
        and bool(tools)
        and all(isinstance(tool, Mapping) and "function" in tool for tool in tools)
    )


def _controls(parts: Sequence[Part]) -> list[Part]:
    return [part for part in parts if not isinstance(part, str)]


def _checked(messages: Messages, variables: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The template's inputs as plain data, and every string in them."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise InputError('messages must be a list such as [{"role": "user", "content": "Hello"}]')
    if not isinstance(variables, Mapping) or not all(isinstance(key, str) for key in variables):
        raise InputError("the template's variables must be a mapping with strings as keys")
    if "messages" in variables:
        raise InputError('a template variable may not be named "messages"')
    for number, message in enumerate(messages, 1):
        check_message(message, number)
    strings: list[str] = []

    def collect(text: str) -> str:
        check_text(text)
        strings.append(text)
        return text

    return _copied({**variables, "messages": list(messages)}, collect), strings


def check_message(message: object, number: int) -> None:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError(f'message {number} must be a mapping with a string as its "role"')
    content = message.get("content")
    has_parts = isinstance(content, list | tuple) and all(map(_is_part, content))
    is_silent_reply = content is None and message["role"] == "assistant"
    if not (isinstance(content, str) or has_parts or is_silent_reply):
        raise InputError(
            f'the "content" of message {number} must be a string or a list of '
            f'{{"type": "text", "text": ...}} and image parts, not {content!r:.60}'
        )


def _is_part(part: object) -> bool:
    return part == IMAGE_PART or (
        isinstance(part, Mapping)
        and part.get("type") == "text"
        and isinstance(part.get("text"), str)
    )


def _copied(value: Any, change: Callable[[str], str], depth: int = 0) -> Any:
    """`value` with `change` applied to each string. A template gets no objects but JSON's."""
    if depth > MAX_NESTING:
        raise InputError(
            f"messages and template variables may be nested {MAX_NESTING} deep at most"
        )
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_copied(k, change, depth): _copied(v, change, depth + 1) for k, v in value.items()}
    if isinstance(value, list | tuple):
        items = [_copied(item, change, depth + 1) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if value is None or isinstance(value, int | float):
        return value
    raise InputError(
        f"messages and template variables must be JSON data, not a {type(value).__name__}"
    )
