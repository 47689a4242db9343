"""Splits a reply's text into reasoning, answer and tool calls, wherever token boundaries are.

A grammar enforces the format of calls, so this only has to find where they start and end. The
parser is a generator that yields whenever it needs more text.
"""

import json
from collections.abc import Callable, Collection, Generator
from typing import Any, TypeVar

from ggplug.chat.deltas import Delta
from ggplug.chat.markup import Markup, Thinking
from ggplug.chat.messages import Tool
from ggplug.chat.tags import PARAMETER_END, PARAMETER_START, parameters

T = TypeVar("T")
Reading = Generator[None, None, T]

# What is left of a character that the end of a reply cut in two.
_HALF_CHARACTER = "\ufffd"


class ReplyParser:
    def __init__(self, markup: Markup) -> None:
        self._markup = markup
        self._text = ""
        self._is_last = False
        self._deltas: list[Delta] = []
        self._reading = self._reply()

    def push(self, text: str, is_last: bool = False) -> list[Delta]:
        """The deltas that later text cannot change. With `is_last`, all the remaining ones."""
        self._text, self._is_last, self._deltas = self._text + text, is_last, []
        next(self._reading, None)
        return self._deltas

    def _reply(self) -> Reading[None]:
        markup, format_ = self._markup, self._markup.format
        if markup.thinking:
            yield from self._reasoning(markup.thinking)
        tools = markup.calls.tools if markup.calls else ()
        heads = {head: tool for tool in tools for head in format_.heads_of(tool.name)}
        if heads and format_.start:
            while (yield from self._until(format_.start, self._adder("text"), trim=True)):
                if head := (yield from self._take(heads)):
                    yield from self._call(heads[head])
                else:
                    self._text = ""  # The reply was cut short inside a head.
                yield from self._skip_space()
        elif heads and (head := (yield from self._take(heads, after_space=True))):
            yield from self._call(heads[head])
        while True:
            self._adder("text")(self._cut(len(self._text)))
            yield

    def _reasoning(self, thinking: Thinking) -> Reading[None]:
        opening: str | None = thinking.start
        if not self._markup.is_thinking:
            openings = [mark for mark in (thinking.start, thinking.skip) if mark]
            opening = yield from self._take(openings, after_space=True)
        if opening == thinking.start:
            yield from self._skip_space()
            yield from self._until(thinking.end, self._adder("reasoning"), trim=True, is_due=True)
            yield from self._skip_space()

    def _call(self, tool: Tool) -> Reading[None]:
        format_, add = self._markup.format, self._adder("arguments")
        self._deltas.append(Delta(tool=tool.name))
        if format_.tagged:
            yield from self._tagged_arguments(tool)
        elif format_.start:
            yield from self._until(format_.end, add, is_due=True)
        else:
            # The call's closing brace is known to be the last only when the reply ends.
            while True:
                add(self._cut(len(self._text.rstrip(_HALF_CHARACTER).removesuffix(format_.end))))
                yield

    def _tagged_arguments(self, tool: Tool) -> Reading[None]:
        add, end, known = self._adder("arguments"), self._markup.format.end, parameters(tool)
        names = {PARAMETER_START.format(name): name for name in known}
        separator = ""
        add("{")
        while (tag := (yield from self._take([*names, end]))) and tag != end:
            pieces: list[str] = []
            is_whole = yield from self._until(PARAMETER_END, pieces.append, is_due=True)
            parameter, text = known[names[tag]], "".join(pieces)
            value = parameter.as_json(text) if is_whole else parameter.start_of_json(text)
            add(f"{separator}{json.dumps(names[tag], ensure_ascii=False)}: {value}")
            separator = ", "
        if tag:
            add("}")
        else:
            self._text = ""  # The reply was cut short inside a tag.

    def _take(self, options: Collection[str], after_space: bool = False) -> Reading[str | None]:
        """The option that comes next, if one does."""
        while True:
            text = self._text.lstrip() if after_space else self._text
            if found := next(filter(text.startswith, options), None):
                self._text = text[len(found) :]
                return found
            if self._is_last or not any(option.startswith(text) for option in options):
                return None
            yield

    def _until(
        self, marker: str, add: Callable[[str], None], trim: bool = False, is_due: bool = False
    ) -> Reading[bool]:
        """Passes on the text before the marker, if `trim` without the space that leads up to it.

        Where a marker `is_due`, a reply that ends without it was cut short, and only what is
        certain is passed on.
        """
        while (at := self._text.find(marker)) < 0:
            if self._is_last and not is_due:
                add(self._cut(len(self._text)))
                return False
            text = self._text.rstrip(_HALF_CHARACTER) if self._is_last else self._text
            starts = range(max(len(text) - len(marker), 0), len(text) + 1)
            safe = text[: next(start for start in starts if marker.startswith(text[start:]))]
            add(self._cut(len(safe.rstrip() if trim else safe)))
            if self._is_last:
                self._text = ""
                return False
            yield
        before = self._cut(at + len(marker))[:at]
        add(before.rstrip() if trim else before)
        return True

    def _skip_space(self) -> Reading[None]:
        while not self._text.strip() and not self._is_last:
            yield
        self._text = self._text.lstrip()

    def _cut(self, length: int) -> str:
        first, self._text = self._text[:length], self._text[length:]
        return first

    def _adder(self, field: str) -> Callable[[str], None]:
        def add(text: Any) -> None:
            if text:
                self._deltas.append(Delta(**{field: text}))

        return add
