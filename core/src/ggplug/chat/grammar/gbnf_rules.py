"""Writes a parsed GBNF grammar as rules, with terminals where those keep its language.

llguidance's lexer is greedy, and never backs up. That is harmless where the next character always
says which way the grammar goes, and whether a terminal goes on.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import reduce
from graphlib import CycleError, TopologicalSorter
from itertools import groupby
from operator import or_
from typing import NamedTuple

from ggplug.chat.grammar.lark import Rules, one_of, text

LAST_CODE = 0x10FFFF
# A grammar whose sets of first and following characters take longer to settle is not analysed.
_MOST_ROUNDS = 12


class Node:
    """`value` is a text, a rule's name, a repetition's suffix, or ^ for a set that is negated."""

    def __init__(
        self,
        kind: str,
        value: str = "",
        parts: Sequence["Node"] = (),
        ranges: Sequence[tuple[int, int]] = (),
    ) -> None:
        self.kind, self.value, self.parts, self.ranges = kind, value, parts, ranges
        self.height: int = 1 + max((part.height for part in parts), default=0)

    def walk(self) -> Iterator["Node"]:
        waiting = [self]
        for node in waiting:
            yield node
            waiting += node.parts


ANY_CHARACTER = Node("set", ranges=[(0, LAST_CODE)])


class _Sets(NamedTuple):
    """Sets of characters, as bits."""

    may_be_empty: bool = False
    first: int = 0
    further: int = 0
    """Those that may extend a whole match."""
    every: int = 0


def write_rules(rules: Rules, grammar: dict[str, Node]) -> str:
    """Gives the name of its root."""
    uses = {
        name: {node.value for node in rule.walk() if node.kind == "name"}
        for name, rule in grammar.items()
    }
    order, terminals = TopologicalSorter(uses), dict[str, str]()
    with suppress(CycleError):  # It still gives all that no cycle holds back.
        order.prepare()
    while ready := order.get_ready():
        for name in ready:
            terminals[name] = rules.terminal(_body(grammar[name], terminals, rules, True))
        order.done(*ready)
    if "root" in terminals:
        return terminals["root"]
    names = {name: rules.name() for name in grammar}
    recursive = {
        name: _lumped(rule, terminals) for name, rule in grammar.items() if name not in terminals
    }
    if _Lookahead(grammar, list(terminals), recursive).suffices():
        grammar, names = recursive, names | terminals
    for name, rule in grammar.items():
        rules.define(names[name], _body(rule, names, rules, False))
    return names["root"]


def _lumped(node: Node, terminals: dict[str, str]) -> Node:
    """With each largest stretch that reaches no recursion inside a node of the kind "terminal"."""
    parts = [_lumped(part, terminals) for part in node.parts]
    if node.value in terminals if node.kind == "name" else all(map(_is_terminal, parts)):
        return Node("terminal", parts=[node])
    if node.kind == "choice":
        parts.sort(key=_is_terminal)
    lumps: list[Node] = []
    for is_terminal, run in groupby(parts, _is_terminal):
        own = list(run)
        inner = Node(node.kind, parts=[part.parts[0] for part in own if is_terminal])
        lumps += [Node("terminal", parts=[inner])] if is_terminal else own
    return Node(node.kind, node.value, lumps)


def _is_terminal(node: Node) -> bool:
    return node.kind == "terminal"


def _body(node: Node, names: dict[str, str], rules: Rules, in_terminal: bool) -> str:
    bodies = [_body(part, names, rules, in_terminal or _is_terminal(node)) for part in node.parts]
    match node.kind:
        case "terminal":
            return rules.terminal(bodies[0])
        case "text":
            return " ".join(map(text, [node.value] if in_terminal else node.value)) or text("")
        case "set":
            ranges = "".join(rf"\U{low:08x}-\U{high:08x}" for low, high in node.ranges)
            return f"/[{node.value}{ranges}]/"
        case "name":
            return names[node.value]
        case "repeat":
            return f"({bodies[0]}){node.value}"
        case "choice":
            return one_of(bodies)
    return " ".join(bodies) or text("")


class _Lookahead:
    """Finds whether one character of lookahead decides everything outside the terminals."""

    def __init__(
        self, grammar: dict[str, Node], regular: list[str], rules: dict[str, Node]
    ) -> None:
        nodes = [node for rule in grammar.values() for node in rule.walk()]
        spans = [span for node in nodes for span in node.ranges]
        spans += [
            (ord(c), ord(c)) for node in nodes if node.kind == "text" for c in set(node.value)
        ]
        # Characters between two of these edges are alike to the grammar, and share a bit.
        self._edges = sorted(
            {0, LAST_CODE + 1, *(e for low, high in spans for e in (low, high + 1))}
        )
        self._rules, self._follows = rules, dict.fromkeys(rules, 0)
        self._named = dict.fromkeys(rules, _Sets())
        self._known: dict[Node, _Sets] = {}
        for name in regular:
            self._named[name] = self._sets(grammar[name])

    def suffices(self) -> bool:
        for _ in range(_MOST_ROUNDS):
            before = dict(self._named), dict(self._follows)
            self._known = {node: own for node, own in self._known.items() if _is_terminal(node)}
            for name, rule in reversed(self._rules.items()):
                self._named[name] = self._sets(rule)._replace(further=0, every=0)
            if not all(self._decides(rule, self._follows[n]) for n, rule in self._rules.items()):
                return False  # The sets only grow, so a clash would stay.
            if before == (self._named, self._follows):
                return True
        return False

    def _decides(self, node: Node, follow: int) -> bool:
        own, parts = self._sets(node), list(map(self._sets, node.parts))
        if node.kind == "name":
            self._follows[node.value] |= follow
        if node.kind in ("name", "terminal"):
            return node.kind == "name" or not own.further & follow
        if own.may_be_empty and own.first & follow:
            return False
        if node.kind == "choice" and (_overlap(parts) or sum(p.may_be_empty for p in parts) > 1):
            return False
        if node.kind == "repeat" and node.value != "?":
            return not own.first & follow and self._decides(node.parts[0], follow | own.first)
        for part, sets in zip(reversed(node.parts), reversed(parts), strict=True):
            if not self._decides(part, follow):
                return False
            if node.kind == "sequence":
                follow = sets.first | follow * sets.may_be_empty
        return True

    def _sets(self, node: Node) -> _Sets:
        if node not in self._known:
            self._known[node] = self._found(node, list(map(self._sets, node.parts)))
        return self._known[node]

    def _found(self, node: Node, parts: list[_Sets]) -> _Sets:
        if node.kind == "name":
            return self._named[node.value]
        if node.kind == "set":
            bits = reduce(or_, (self._bits(*span) for span in node.ranges))
            bits ^= self._bits(0, LAST_CODE) * bool(node.value)
            return _Sets(False, bits, 0, bits)
        if node.kind == "text":
            each = [self._bits(ord(character), ord(character)) for character in node.value]
            return _Sets(not each, sum(each[:1]), 0, reduce(or_, each, 0))
        every = reduce(or_, (part.every for part in parts), 0)
        if node.kind == "sequence":
            may_be_empty, first, further, is_ambiguous = True, 0, 0, False
            for part in parts:
                is_ambiguous |= bool(further & part.first)
                further = part.further | further * part.may_be_empty
                first, may_be_empty = (
                    first | part.first * may_be_empty,
                    may_be_empty and part.may_be_empty,
                )
        else:
            first, further = (reduce(or_, (part[field] for part in parts)) for field in (1, 2))
            may_be_empty = any(part.may_be_empty for part in parts)
            is_ambiguous = _overlap(parts)
            if node.kind == "repeat":
                may_be_empty |= bool(re.match(r"[?*]|\{0+[,}]", node.value))
                is_ambiguous, further = bool(further & first), further | first
        further = every if is_ambiguous else further | first * may_be_empty
        return _Sets(may_be_empty, first, further, every)

    def _bits(self, low: int, high: int) -> int:
        return (1 << bisect_left(self._edges, high + 1)) - (1 << bisect_left(self._edges, low))


def _overlap(parts: Sequence[_Sets]) -> bool:
    return sum(part.first for part in parts) != reduce(or_, (part.first for part in parts), 0)
