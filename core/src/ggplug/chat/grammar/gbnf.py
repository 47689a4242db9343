"""llama.cpp's GBNF, as rules for llguidance.

llguidance has a converter, but it misreads escapes, and makes a greedy terminal of every rule that
could be one, so that `word "s"` never ends. Here a stretch without recursion becomes a terminal
only if that cannot change the language. Otherwise the grammar is matched character by character,
which is slower.
"""

import re

from ggplug.chat.grammar.gbnf_rules import ANY_CHARACTER, LAST_CODE, Node, write_rules
from ggplug.chat.grammar.lark import Rules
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


def gbnf_rule(rules: Rules, source: object) -> str:
    if not isinstance(source, str) or len(source) > MAX_LENGTH:
        raise InputError(f"a grammar must be GBNF text of {MAX_LENGTH:,} characters at most")
    rules.owner = "the grammar"
    return write_rules(rules, _Reader(source).rules())


class _Reader:
    def __init__(self, source: str) -> None:
        self._source, self._tokens = source, _TOKEN.finditer(source)
        self._token = next(self._tokens)

    def rules(self) -> dict[str, Node]:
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

    def _choice(self, depth: int) -> Node:
        options = [self._sequence(depth)]
        while self._take("mark", "|"):
            options.append(self._sequence(depth))
        return Node("choice", parts=options)

    def _sequence(self, depth: int) -> Node:
        parts = []
        while item := self._item(depth):
            while count := self._take("count"):
                numbers = [int(number[:9]) for number in re.findall(r"\d+", count)]
                if numbers != sorted(numbers) or max(numbers, default=0) > MAX_COUNT:
                    raise self._error(f"a count must rise, and be {MAX_COUNT:,} at most")
                self._require_shallow(item.height // 3)
                is_never = numbers and not any(numbers) and not re.search(r",\s*\}", count)
                suffix = re.sub(r"\s", "", count)
                item = Node("text") if is_never else Node("repeat", suffix, [item])
            parts.append(item)
        return Node("sequence", parts=parts)

    def _item(self, depth: int) -> Node | None:
        if self._take("mark", "("):
            self._require_shallow(depth + 1)
            inner = self._choice(depth + 1)
            if not self._take("mark", ")"):
                raise self._error("expected )")
            return inner
        if self._take("mark", "."):
            return ANY_CHARACTER
        if name := self._take("name"):
            return Node("name", name)
        if (body := self._take("text")) is not None:
            return Node("text", "".join(map(self._character, _CHARACTER.finditer(body))))
        return None if (body := self._take("set")) is None else self._set(body)

    def _set(self, body: str) -> Node:
        found, ranges = list(_CHARACTER.finditer(body.removeprefix("^"))), []
        at = 0
        while at < len(found):
            span = 2 if at + 2 < len(found) and found[at + 1][0] == "-" else 0
            low, high = (ord(self._character(found[own])) for own in (at, at + span))
            if low > high:
                raise self._error("a range of characters runs backwards")
            ranges.append((low, high))
            at += span + 1
        if not ranges:
            raise self._error("a set of characters is empty")
        return Node("set", "^" * body.startswith("^"), ranges=ranges)

    def _character(self, found: re.Match[str]) -> str:
        if digits := found[1] or found[2] or found[3]:
            if (code := int(digits, 16)) > LAST_CODE or 0xD800 <= code < 0xE000:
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
