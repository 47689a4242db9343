"""Reads tool calls in any described format, and passes their arguments on as JSON as they come."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from ggplug.chat.cursor import Add, Cursor, Reading
from ggplug.chat.messages import Tool
from ggplug.chat.tool_formats.description import (
    ID,
    NAME,
    PATTERNS,
    PLACEHOLDER,
    PYTHON,
    CallFormat,
    Syntax,
    Tags,
)
from ggplug.chat.tool_formats.parameters import (
    ANYTHING,
    FREE_KEY,
    WORDS,
    Parameter,
    Schemas,
    json_type,
)

_JSON_WORDS = {"True": "true", "False": "false", "None": "null"}
_ALL_WORDS = [word for words in WORDS.values() for word in words]
_ESCAPE = r"\\(?:u\w{4}|x\w{2}|U\w{8}|[^uxU])"


def read_calls(
    cursor: Cursor,
    format_: CallFormat,
    tools: Sequence[Tool],
    start: Callable[[str, str | None], None],
    add: Add,
) -> Reading[None]:
    """`start` is told each call's tool, and its id if the model writes one before the arguments."""
    by_name = {tool.name: tool for tool in tools}
    heads = [opening.text for opening in format_.openings]
    has_id = ID in heads[0]
    while heads and (found := (yield from cursor.expect(_head_pattern(heads, by_name)))):
        parts = {key.partition("_")[0]: text for key, text in found.groupdict().items() if text}
        start(parts["name"], parts.get("id") if has_id else None)
        if format_.tags:
            yield from _tagged(cursor, format_, format_.tags, by_name[parts["name"]], add)
        else:
            yield from _value(cursor, format_.syntax, add)
        heads = [format_.next] if format_.next else []


def _head_pattern(heads: Sequence[str], names: Iterable[str]) -> re.Pattern[str]:
    groups = {NAME: ("name", _any_of(names)), ID: ("id", PATTERNS[ID])}

    def piece(text: str, place: str) -> str:
        if text in groups:
            return "(?P<{}_{place}>{})".format(*groups[text], place=place)
        return PATTERNS.get(text) or re.escape(text)

    patterns = [
        "".join(piece(text, f"{number}_{at}") for at, text in enumerate(PLACEHOLDER.split(head)))
        + (r"(?=[^\w.:-])" if head.endswith(NAME) else "")  # One name may start another.
        for number, head in enumerate(heads)
    ]
    return re.compile(rf"\s*(?:{'|'.join(patterns)})")


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(set(texts), key=len, reverse=True)))


def _tagged(cursor: Cursor, format_: CallFormat, tags: Tags, tool: Tool, add: Add) -> Reading[None]:
    known, extra = Schemas(tool).parameters()
    ends = _any_of(PLACEHOLDER.split(text)[0] for text in (format_.last, format_.next) if text)
    keys = f"{_any_of(known)}|{FREE_KEY}" if known else FREE_KEY
    lead, close, separator = tags.first, tags.empty, ""
    add("{")
    while True:
        pattern = (
            rf"\s*{re.escape(close)}(?=\s*(?:{ends}))|"
            rf"{re.escape(lead)}(?P<key>{keys})(?P<assign>{_any_of(tags.assign.values())})"
        )
        if not (found := (yield from cursor.expect(re.compile(pattern)))):
            return
        if (key := found["key"]) is None:
            return add("}")
        add(f"{separator}{_quoted(key)}: ")
        parameter = known.get(key) or extra or Parameter(ANYTHING)
        is_bare = tags.has_bare_text and parameter.is_bare
        if tags.marks_text:
            is_bare = is_bare and found["assign"] == tags.assign["string"]
            parameter = parameter._replace(other_types=frozenset())
        if is_bare:
            is_whole = yield from _bare(cursor, parameter, tags.end, add)
        else:
            is_whole = yield from _value(cursor, format_.syntax, add)
        if not (is_whole and (yield from cursor.expect(re.compile(re.escape(tags.end))))):
            return
        lead, close, separator = tags.next, tags.close, ", "


def _bare(cursor: Cursor, parameter: Parameter, end: str, add: Add) -> Reading[bool]:
    """Text, unless it spells a value of another type that the parameter may have."""
    words = [word + end for kind in parameter.other_types for word in WORDS.get(kind, ())]
    if parameter.other_types <= WORDS.keys() and not (yield from cursor.peek(words)):
        if cursor.is_last and any(word.startswith(cursor.text) for word in words):
            return False
        return (yield from _raw_string(cursor, end, add))
    pieces: list[str] = []
    if not (yield from cursor.until([end], pieces.append, is_due=True)):
        return False
    text, pieces = "".join(pieces), []
    with suppress(ValueError, OverflowError, RecursionError):
        next(_value(rest := Cursor(f"{text} ", is_last=True), PYTHON, pieces.append), None)
        value = json.loads("".join(pieces))
        is_other = json_type(value) in parameter.other_types and text not in parameter.choices
        if is_other and rest.text == " " and not text[0].isspace():
            add(json.dumps(value, ensure_ascii=False, allow_nan=False))
            return True
    add(_quoted(text))
    return True


def _value(cursor: Cursor, syntax: Syntax, add: Add) -> Reading[bool]:
    """Whether it was whole."""
    quotes = _any_of(syntax.quotes)
    token = re.compile(rf"(\s*)(?:({quotes})|([][{{}},:])|([\w.+-]+)(?=[^\w.+-]))")
    key = re.compile(rf"(?s)\s*(?=\}})|(.+?)(?=: ?(?:{quotes}|[-0-9[{{]|{_any_of(_ALL_WORDS)}))")
    brackets: list[str] = []
    while found := (yield from cursor.expect(token)):
        space, quote, mark, word = found.groups()
        if quote:
            add(space)
            read = _escaped_string if syntax.has_escapes else _raw_string
            if not (yield from read(cursor, quote, add)):
                return False
            cursor.cut(len(quote))
        else:
            add(space + (mark or _JSON_WORDS.get(word, word)))
        if mark in ("[", "{"):
            brackets.append(mark)
        elif mark in ("]", "}") and brackets:
            brackets.pop()
        if not brackets:
            return True
        if syntax.has_bare_keys and brackets[-1] == "{" and mark in ("{", ","):
            if not (found := (yield from cursor.expect(key))):
                return False
            add(_quoted(found[1].removeprefix(" " * (mark == ","))) if found[1] else "")
    return False


def _raw_string(cursor: Cursor, end: str, add: Add) -> Reading[bool]:
    add('"')
    found = yield from cursor.until([end], lambda text: add(_quoted(text)[1:-1]), is_due=True)
    add('"' if found else "")
    return bool(found)


def _escaped_string(cursor: Cursor, quote: str, add: Add) -> Reading[bool]:
    piece = re.compile(rf"([^\\{quote}]+)|({_ESCAPE})|(?={quote})")
    add('"')
    while (found := (yield from cursor.expect(piece))) and found[0]:
        text, escape = found.groups()
        if text or escape == "\\'":
            add(_quoted(text or "'")[1:-1])
        else:
            add(json.dumps(chr(int(escape[2:], 16)))[1:-1] if escape[1] in "xU" else escape)
    add('"' if found else "")
    return bool(found)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
