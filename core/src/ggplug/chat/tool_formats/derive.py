"""Derives a format from the differences between calls that a template renders."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ggplug.chat.probes import (
    ANSWER,
    IDS,
    KEYS,
    NAMES,
    Turns,
    atoms,
    common_end,
    common_start,
)
from ggplug.chat.tool_formats.description import (
    ID,
    INDEX,
    JSON,
    NAME,
    PLACEHOLDER,
    PYTHON,
    CallFormat,
    Opening,
    Syntax,
    Tags,
)

_TEXT = "AProbingValue"
# For each type but the string, a value and all the ways in which a template might spell it.
_VALUES: dict[str, tuple[Any, str]] = {
    "integer": (7341, "7341"),
    "number": (73.25, r"73\.25"),
    "boolean": (False, "[Ff]alse"),
    "null": (None, "null|None"),
    "array": ([7341], r"\[\s*7341\s*\]"),
    "object": ({"inner": 7341}, r"\{\s*.inner.:\s*7341\s*\}"),
}
_ONE = {KEYS[0]: _TEXT}


class _Unlike(Exception):
    """The template's calls fit no description."""


def derive(turns: Turns) -> CallFormat | None:
    with suppress(_Unlike):
        return _derive(turns)
    return None


def _derive(turns: Turns) -> CallFormat:
    one = _calls(turns, _ONE)
    if found := _json_object(one):
        tags, body = None, found
        syntax = Syntax(is_indented="\n" in body)
    else:
        tags, syntax = _tags(turns)
        body = _tagged_body(one, tags)
    first, _, last = one.partition(body)
    if NAME not in first:
        raise _Unlike
    between = None
    with suppress(_Unlike, ValueError):
        _, between, last = _calls(turns, _ONE, _ONE).split(body)
        between = between.lstrip() if turns.until_stop(between) == between else None
    start = turns.opened(first)
    openings, text_starts = _openings(turns, start, body)
    last, turn_end = turns.closed(last)
    return CallFormat(openings, between, last, syntax, tags, text_starts, turn_end)


def _calls(turns: Turns, *arguments: Mapping[str, Any], text: str = "") -> str:
    """A turn with a call for each of the arguments, with placeholders for names and ids."""
    if (turn := turns.calls(arguments, text)) is None:
        raise _Unlike
    for name, id_ in zip(NAMES, IDS, strict=True):
        turn = turn.replace(name, NAME).replace(id_, ID)
    return re.sub(r"(?<![\w.])[012](?![\w.])", INDEX, turn)


def _json_object(turn: str) -> str | None:
    found = re.search(rf'\{{\s*"{KEYS[0]}":\s*"{_TEXT}"\s*\}}', turn)
    return found[0] if found else None


def _tags(turns: Turns) -> tuple[Tags, Syntax]:
    none = _calls(turns, {})
    head, assign, tail = _split(_calls(turns, _ONE), KEYS[0], _TEXT)
    between = _split(_calls(turns, _ONE | {KEYS[1]: "x"}), _TEXT, KEYS[1])[1]
    assigns, spellings = {"string": assign}, {}
    for kind, (value, pattern) in _VALUES.items():
        # The last match, since an attribute before the value may spell the same word.
        turn = _calls(turns, {KEYS[0]: value})
        if found := re.search(f"(?s){KEYS[0]}(.{{0,80}})({pattern})", turn):
            assigns[kind], spellings[kind] = found[1], found[2]
        elif kind == "null":  # Some write nothing.
            assigns[kind] = assigns["integer"]
        else:
            raise _Unlike
    quote = assign.removeprefix(assigns["integer"])
    if is_quoted := quote in PYTHON.quotes:
        assigns["string"] = assigns["integer"]
        between, tail = between.removeprefix(quote), tail.removeprefix(quote)
    end, start = common_start(between, tail), common_start(head, none)
    if not (is_quoted or end.strip()) or KEYS[0] in tail:
        raise _Unlike
    # What follows the arguments is the same whether there are any or not.
    rest, tail = none.removeprefix(start), tail.removeprefix(end)
    after = common_end(rest, tail)
    close, empty = (text.removesuffix(after).strip() for text in (tail, rest))
    first, later = head.removeprefix(start), between.removeprefix(end)
    syntax = PYTHON if is_quoted or "'" in spellings["object"] else JSON
    return Tags(first, later, assigns, end, not is_quoted, close, empty), syntax


def _tagged_body(turn: str, tags: Tags) -> str:
    """The arguments in a turn that has one."""
    before, after = tags.first + KEYS[0] + tags.assign["string"], re.escape(tags.end)
    after += rf"\s*{re.escape(tags.close)}" if tags.close else ""
    if not (found := re.search(f"{re.escape(before)}['\"]?{_TEXT}['\"]?{after}", turn)):
        raise _Unlike
    return found[0]


def _split(text: str, first: str, second: str) -> tuple[str, str, str]:
    before, _, rest = text.partition(first)
    between, found, after = rest.partition(second)
    if not found:
        raise _Unlike
    return before, between, after


def _openings(turns: Turns, start: str, body: str) -> tuple[tuple[Opening, ...], tuple[str, ...]]:
    """The ways into a first call, and what else may open text before it."""
    answer = turns.answer_start
    if not answer:
        # A call without a marker could not be told from JSON or code in the middle of a text.
        is_marked = not re.match(rf'[\[{{]\s*(["{{]|{NAME})|{NAME}', start)
        return (_opening(turns, start, is_marked),), ()
    openings = [] if start.startswith(answer) else [_opening(turns, start, False)]
    before, found, after = _calls(turns, _ONE, text=ANSWER).partition(ANSWER)
    text_start, thinking = turns.opened(before), turns.thinking
    if not (found and text_start and body in after):
        return tuple(openings), ()
    bridged = after.partition(body)[0].lstrip()
    if not openings and thinking and bridged.startswith(thinking.end):
        openings.append(_opening(turns, bridged.removeprefix(thinking.end).lstrip(), False))
    others = (text_start,) if text_start != answer else ()
    return (*openings, _opening(turns, bridged, True)), others


def _opening(turns: Turns, text: str, follows_text: bool) -> Opening:
    """The trigger is short, so that the grammar takes over early, but no answer ends with it."""
    literal = PLACEHOLDER.split(text)[0]
    if not (follows_text or re.search(r"\w", literal)):
        return Opening(text, re.split(f"[{ID}{INDEX}]", text)[0])
    trigger = ""
    for atom in atoms(literal):
        trigger += atom
        if atom[1:].endswith((">", "]")) and not turns.answer_tail.startswith(trigger):
            break
    return Opening(text, trigger, follows_text)
