"""llama.cpp's GBNF, as rules for llguidance.

llguidance has a converter, but it misreads escapes, and makes a greedy terminal of every rule that
could be one, so that `word "s"` never ends. Here a grammar without recursion is one terminal, which
is exact. Any other is matched character by character, which is exact too, but for the stretches
that repeat letters: those would be slow, and become terminals.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from itertools import groupby
from typing import NamedTuple

from ggplug.chat.grammar.lark import Rules, one_of, text
from ggplug.errors import InputError

MAX_LENGTH, MAX_NESTING, MAX_COUNT = 1 << 18, 64, 100_000

_TOKEN = re.compile(
    r"""(?:\s|\#[^\r\n]*)*+
    (?: (?P<rule>[\w-]+)[ \t]*::= | (?P<name>[\w-]+) | "(?P<text>(?:[^"\\]|\\.)*+)"
      | \[(?P<set>(?:[^]\\]|\\.)*+)\] | (?P<count>\{\s*\d+\s*(?:,\s*\d*\s*)?\}|[*+?])
      | (?P<mark>[|().]) | (?P<end>\Z) | (?P<wrong>.) )""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = re.compile(r"\\(?:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|(.))|.", re.S)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}


class _Node(NamedTuple):
    """`value` is a text, a set's regular expression, a rule's name or a repetition's suffix."""

    kind: str
    value: str = ""
    parts: tuple["_Node", ...] = ()

    def walk(self) -> Iterator["_Node"]:
        yield self
        for part in self.parts:
            yield from part.walk()


def gbnf_rule(rules: Rules, source: object) -> str:
    if not isinstance(source, str) or len(source) > MAX_LENGTH:
        raise InputError(f"a grammar must be GBNF text of {MAX_LENGTH:,} characters at most")
    rules.owner = "the grammar"
    return _Writer(rules, _Reader(source).rules()).root()


class _Reader:
    def __init__(self, source: str) -> None:
        self._source, self._tokens = source, _TOKEN.finditer(source)
        self._token = next(self._tokens)

    def rules(self) -> dict[str, _Node]:
        found = {}
        while self._token.lastgroup != "end":
            if not (name := self._take("rule")):
                raise self._error("expected a rule, as in root ::= ...")
            found[name] = self._choice(0)
        used = {
            node.value for rule in found.values() for node in rule.walk() if node.kind == "name"
        }
        if missing := {"root", *used} - found.keys():
            raise InputError(f"the grammar has no rule named {min(missing):.60}")
        return found

    def _choice(self, depth: int) -> _Node:
        options = [self._sequence(depth)]
        while self._take("mark", "|"):
            options.append(self._sequence(depth))
        return _Node("choice", parts=tuple(options))

    def _sequence(self, depth: int) -> _Node:
        parts = []
        while item := self._item(depth):
            inner = depth
            while count := self._take("count"):
                numbers = [int(number[:9]) for number in re.findall(r"\d+", count)]
                if numbers != sorted(numbers) or max(numbers, default=0) > MAX_COUNT:
                    raise self._error(f"a count must rise, and be {MAX_COUNT:,} at most")
                self._require_shallow(inner := inner + 1)
                is_never = numbers and not any(numbers) and not re.search(r",\s*\}", count)
                suffix = re.sub(r"\s", "", count)
                item = _Node("text") if is_never else _Node("repeat", suffix, (item,))
            parts.append(item)
        return _Node("sequence", parts=tuple(parts))

    def _item(self, depth: int) -> _Node | None:
        if self._take("mark", "("):
            self._require_shallow(depth + 1)
            inner = self._choice(depth + 1)
            if not self._take("mark", ")"):
                raise self._error("expected )")
            return inner
        if self._take("mark", "."):
            return _Node("set", "(?s:.)")
        if name := self._take("name"):
            return _Node("name", name)
        if (body := self._take("text")) is not None:
            return _Node("text", "".join(map(self._character, _CHARACTER.finditer(body))))
        return None if (body := self._take("set")) is None else _Node("set", self._set(body))

    def _set(self, body: str) -> str:
        found = list(_CHARACTER.finditer(body.removeprefix("^")))
        pieces: list[str] = []
        for at, each in enumerate(found):
            is_range = each[0] == "-" and 0 < at < len(found) - 1 and "-" not in pieces[-2:]
            pieces.append("-" if is_range else rf"\U{ord(self._character(each)):08x}")
        if not pieces:
            raise self._error("a set of characters is empty")
        return f"[{'^' * body.startswith('^')}{''.join(pieces)}]"

    def _character(self, found: re.Match[str]) -> str:
        if digits := found[1] or found[2] or found[3]:
            if (code := int(digits, 16)) > 0x10FFFF or 0xD800 <= code < 0xE000:
                raise self._error(f"{found[0]} is no character")
            return chr(code)
        if found[4] and found[4].isalnum() and found[4] not in _ESCAPES:
            raise self._error(f"{found[0]} is no escape of GBNF's")
        return _ESCAPES.get(found[4], found[4]) if found[4] else found[0]

    def _take(self, kind: str, value: str | None = None) -> str | None:
        found: str | None = self._token[kind]
        if found is None or value not in (None, found):
            return None
        self._token = next(self._tokens)
        return found

    def _require_shallow(self, depth: int) -> None:
        if depth > MAX_NESTING:
            raise self._error(f"it may be nested {MAX_NESTING} deep at most")

    def _error(self, cause: str) -> InputError:
        at = self._token.start(self._token.lastgroup or 0)
        line, near = self._source.count("\n", 0, at) + 1, self._source[at : at + 20]
        return InputError(f"the grammar is not valid GBNF at line {line}, near {near!r}: {cause}")


class _Writer:
    def __init__(self, rules: Rules, grammar: dict[str, _Node]) -> None:
        self._rules, self._grammar = rules, grammar
        self._names = {name: rules.name() for name in grammar}
        self._terminals: dict[str, str] = {}
        """For the rules that reach no recursion."""
        self._lettered: set[str] = set()
        self._wide: set[str] = set()

    def root(self) -> str:
        uses = {
            name: {node.value for node in rule.walk() if node.kind == "name"}
            for name, rule in self._grammar.items()
        }
        order = TopologicalSorter(uses)
        with suppress(CycleError):  # It still gives all that no cycle holds back.
            order.prepare()
        while ready := order.get_ready():
            for name in ready:
                rule = self._grammar[name]
                self._terminals[name] = self._rules.terminal(self._body(rule, in_terminal=True))
                self._lettered.update([name] * self._has_letters(rule))
                self._wide.update([name] * self._is_wide(rule))
            order.done(*ready)
        if "root" in self._terminals:
            return self._terminals["root"]
        for name, rule in self._grammar.items():
            self._rules.define(self._names[name], self._body(rule, in_terminal=False))
        return self._names["root"]

    def _body(self, node: _Node, in_terminal: bool) -> str:
        if not in_terminal and self._is_regular(node) and self._is_wide(node):
            return self._rules.terminal(self._body(node, in_terminal=True))
        parts = node.parts
        if node.kind == "sequence" and not in_terminal and not self._is_regular(node):
            runs = [
                (is_regular, tuple(run)) for is_regular, run in groupby(parts, self._is_regular)
            ]
            parts = tuple(
                part
                for is_regular, run in runs
                for part in ([_Node("sequence", parts=run)] if is_regular else run)
            )
        bodies = [self._body(part, in_terminal) for part in parts]
        match node.kind:
            case "text":
                pieces = [node.value] if in_terminal else node.value
                return " ".join(map(text, pieces)) or text("")
            case "set":
                return f"/{node.value}/"
            case "name":
                return (self._terminals if in_terminal else self._names)[node.value]
            case "repeat":
                return f"({bodies[0]}){node.value}"
            case "choice":
                return one_of(bodies)
        return " ".join(bodies) or text("")

    def _is_regular(self, node: _Node) -> bool:
        return all(each.value in self._terminals for each in node.walk() if each.kind == "name")

    def _has_letters(self, node: _Node) -> bool:
        """Whether it has a set with the commonest letters, which most tokens are made of."""
        return any(
            each.value in self._lettered
            if each.kind == "name"
            else each.kind == "set" and _takes_letters(each.value)
            for each in node.walk()
        )

    def _is_wide(self, node: _Node) -> bool:
        return any(
            each.value in self._wide
            if each.kind == "name"
            else each.kind == "repeat" and each.value != "?" and self._has_letters(each)
            for each in node.walk()
        )


def _takes_letters(pattern: str) -> bool:
    try:
        return bool(re.fullmatch(f"{pattern}+", "not"))
    except re.error:
        raise InputError("the grammar has a range of characters that runs backwards") from None
