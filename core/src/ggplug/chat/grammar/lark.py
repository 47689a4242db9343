"""Collects the rules of a grammar in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ggplug.chat.messages import Json
from ggplug.errors import InputError

MAX_LENGTH = 4 << 20
# The model picks its own tokens for forced text, so that the grammar needs no tokenizer.
_PREAMBLE = r"""%llguidance {"no_forcing": true}
ANY: /(?s:.*)/
PAD: /[ \n]{0,8}/
SPACE: /[ \n]{1,4}/"""
# As templates write JSON. Free whitespace would also let a model stall without end.
LAYOUT: Json = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Source(NamedTuple):
    """A grammar's text, and for each line the part of the request that it came from."""

    text: str
    owners: tuple[str, ...]


class Rules:
    """llguidance's lexer is greedy and never backs up. So where two texts may come next and one
    could be the start of the other, each must be whole in one terminal."""

    def __init__(self) -> None:
        self.owner = "the grammar"
        """What errors in the rules that follow are blamed on."""
        self.checked_patterns: set[str] = set()
        self._lines = _PREAMBLE.splitlines()
        self._owners = [self.owner] * len(self._lines)
        self._names: dict[tuple[str, str], str] = {}
        self._count = self._length = 0

    def name(self, stem: str = "r") -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def define(self, name: str, body: str) -> None:
        self._length += len(body)
        if self._length > MAX_LENGTH:
            raise InputError(
                f"{self.owner} is too large: a request's grammar may have {MAX_LENGTH:,} characters"
            )
        self._lines.append(f"{name}: {body}")
        self._owners.append(self.owner)

    def rule(self, body: str) -> str:
        return self._shared("r", body)

    def terminal(self, body: str) -> str:
        return self._shared("T", body)

    def lazy(self, body: str) -> str:
        """A terminal that ends as soon as it can."""
        return self._shared("l", body, "[lazy]")

    def json(self, schema: Json, options: Json) -> str:
        if not isinstance(schema, Mapping):
            raise InputError(f"a JSON schema must be an object, not {schema!r:.60}")
        try:
            spelled = json.dumps({**schema, "x-guidance": options}, allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"{self.owner} is not JSON data: {error}") from None
        return self.rule(f"%json {spelled}")

    def source(self, start: str) -> Source:
        self.define("start", start)
        return Source("\n".join(self._lines), tuple(self._owners))

    def _shared(self, stem: str, body: str, options: str = "") -> str:
        if (stem, body) not in self._names:
            self._names[stem, body] = name = self.name(stem)
            self.define(name + options, body)
        return self._names[stem, body]


def text(literal: str) -> str:
    return json.dumps(literal, ensure_ascii=False).replace("\x7f", r"\u007f")


def one_of(bodies: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(bodies))})"


def without(body: str, banned: Iterable[str]) -> str:
    return " & ".join([f"({body})", *(f"~({each})" for each in banned)])
