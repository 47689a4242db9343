"""Splits a reply's text into reasoning, answer and tool calls, wherever token boundaries are.

A grammar enforces the format of calls, so this only has to find where their parts start and end.
"""

from typing import Any

from ggplug.chat.cursor import Add, Cursor, Reading
from ggplug.chat.deltas import Delta
from ggplug.chat.markup import Markup
from ggplug.chat.messages import new_call_id


class ReplyParser:
    def __init__(self, markup: Markup) -> None:
        self._markup = markup
        self._cursor = Cursor()
        self._deltas: list[Delta] = []
        self._reading = self._reply()

    def push(self, text: str, is_last: bool = False) -> list[Delta]:
        """The deltas that later text cannot change. With `is_last`, all the remaining ones."""
        self._cursor.text += text
        self._cursor.is_last, self._deltas = is_last, []
        next(self._reading, None)
        return self._deltas

    def _reply(self) -> Reading[None]:
        markup, cursor = self._markup, self._cursor
        triggers = markup.triggers(follows_text=False) if self._markup.tools else []
        thinking = [markup.thinking.start] if markup.thinking else []
        if markup.is_thinking:
            yield from self._reasoning()
            thinking = thinking if markup.text_starts else []
        while options := [*thinking, *markup.text_starts, *triggers]:
            found = yield from cursor.peek(options, after_space=True)
            if found in triggers:
                return (yield from self._calls())
            if found:
                cursor.skip(found)
            elif markup.text_starts and cursor.is_last:
                begun = cursor.text.lstrip()
                cursor.text *= not any(option.startswith(begun) for option in options)
            if found not in thinking:
                break
            yield from self._reasoning()
            # Where each part has a mark of its own, reasoning may come in several.
            thinking = thinking if markup.text_starts else []
        return (yield from self._text())

    def _reasoning(self) -> Reading[None]:
        assert self._markup.thinking
        cursor, (start, end) = self._cursor, self._markup.thinking
        style = self._markup.reasoning_format
        # llama.cpp's names for leaving it in the text, with its marks, and for giving it twice.
        in_text = self._adder("text" if style in ("none", "deepseek-legacy") else None)
        apart = self._adder("reasoning" if style != "none" else None)

        def add(text: str) -> None:
            apart(text)
            in_text(text)

        in_text("" if self._markup.continues else start)
        if style != "none":
            yield from cursor.skip_space()
        if (yield from cursor.until([end], add, trim=style != "none", is_due=True)):
            cursor.skip(end)
            in_text(end)
        if style != "none":
            yield from cursor.skip_space()

    def _text(self) -> Reading[None]:
        cursor, add, end = self._cursor, self._adder("text"), self._markup.text_end
        triggers = self._markup.triggers(follows_text=True) if self._markup.tools else []
        while end or triggers:
            markers = [*triggers, end] if end else triggers
            if not (found := (yield from cursor.until(markers, add, trim=bool(triggers)))):
                return
            # The end of the text is no marker if more follows, and it may start a trigger.
            while found == end and not cursor.is_last and cursor.text.strip() == end:
                yield
            if (yield from cursor.peek(triggers, after_space=True)):
                return (yield from self._calls())
            if cursor.text.strip() == end:
                return
            add(cursor.cut(cursor.text.index(found) + 1))
        while True:
            add(cursor.cut(len(cursor.text)))
            yield

    def _calls(self) -> Reading[None]:
        from ggplug.chat.call_parser import read_calls

        format_, tools = self._markup.format, self._markup.tools
        assert format_

        def start(name: str, written_id: str | None) -> None:
            self._deltas.append(Delta(tool=name, call_id=new_call_id(written_id)))

        yield from read_calls(self._cursor, format_, tools, start, self._adder("arguments"))

    def _adder(self, field: str | None) -> Add:
        def add(text: Any) -> None:
            if text and field:
                self._deltas.append(Delta(**{field: text}))

        return add
