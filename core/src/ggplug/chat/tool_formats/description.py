"""What there is to know about a format of tool calls. It gives both the grammar and the parser."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

# A format's texts are literal, but for these: the tool's name, the call's id and its number.
NAME, ID, INDEX = "\ue000", "\ue001", "\ue002"
PATTERNS = {ID: "[A-Za-z0-9_-]{1,64}", INDEX: "[0-9]{1,4}"}
"""Regular expressions that Python and llguidance read alike."""
PLACEHOLDER = re.compile(f"([{NAME}{ID}{INDEX}])")
TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")


class Syntax(NamedTuple):
    """How values are written. Lists, objects and numbers look as in JSON."""

    quotes: tuple[str, ...] = ('"',)
    has_escapes: bool = True
    has_bare_keys: bool = False
    has_python_words: bool = False
    """Whether True, False and None will do too."""
    is_indented: bool = False

    @property
    def is_json(self) -> bool:
        return self.quotes == ('"',) and not self.has_python_words


JSON = Syntax()
PYTHON = Syntax(('"', "'"), has_python_words=True)


class Tags(NamedTuple):
    """Arguments that stand one by one, each as a key, `assign`, a value and `end`."""

    first: str
    """Before the first key."""
    next: str
    """Before each later key."""
    assign: Mapping[str, str]
    """By the value's type, which some formats spell out."""
    end: str
    has_bare_text: bool
    """Whether a string is its own text up to `end`, with no quotes or escapes."""
    close: str = ""
    """After the last argument."""
    empty: str = ""
    """In place of all that, where there is no argument."""

    @property
    def marks_text(self) -> bool:
        """Whether `assign` tells a string from other values."""
        return list(self.assign.values()).count(self.assign["string"]) == 1


class Opening(NamedTuple):
    """All that stands before the first call's arguments.

    Its start, the `trigger`, commits a reply to a call. With `follows_text` it may end an answer's
    text, and otherwise it stands in place of that.
    """

    text: str
    trigger: str
    follows_text: bool = False


class CallFormat(NamedTuple):
    """An opening and arguments, then `next` and arguments for each further call, then `last`."""

    openings: tuple[Opening, ...]
    next: str | None
    """None where a turn has only one call."""
    last: str
    syntax: Syntax = JSON
    tags: Tags | None = None
    """None where the arguments are one object."""
    text_starts: tuple[str, ...] = ()
    """What opens text that calls may follow, if that is not what opens an answer."""
    turn_end: str = ""
    """What may follow `last`."""

    @property
    def markers(self) -> list[str]:
        tags = self.tags
        own = [tags.first, tags.next, *tags.assign.values(), tags.end, tags.close] if tags else []
        texts = [opening.text for opening in self.openings] + [
            self.next or "",
            self.last,
            self.turn_end,
        ]
        return [*texts, *own, *self.syntax.quotes, *self.text_starts]

    def triggers(self, names: Iterable[str], follows_text: bool) -> list[str]:
        own = [each.trigger for each in self.openings if each.follows_text == follows_text]
        return list(dict.fromkeys(text.replace(NAME, name) for name in names for text in own))
