"""Regular expressions as users write them, for llguidance, which reads Rust's."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from itertools import repeat
from typing import Any

from ggplug.chat.grammar.lark import Rules
from ggplug.errors import InputError

# Checking a request's patterns takes up to 50 µs a character. Those past this are left out.
MAX_CHECKED_CHARACTERS = 8000
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
# Generators write a type's own range as its bounds, which llguidance cannot spell out.
_LARGEST_BOUND = 10**15


def regex_rule(rules: Rules, pattern: object) -> str:
    if not isinstance(pattern, str):
        raise InputError(f"a regular expression must be a string, not {pattern!r:.60}")
    rules.owner = "the regular expression"
    # It matches the whole answer anyway, and llguidance has no anchors.
    pattern = re.sub(r"^\^|((?<!\\)(?:\\\\)*)\$\Z", r"\1", _rust(pattern))
    escaped = {"/": r"\/", "\n": r"\n", "\r": r"\r", "\\\n": r"\n"}
    body = re.sub(r"(?s)\\.|[/\n\r]", lambda found: escaped.get(found[0], found[0]), pattern)
    return rules.terminal(f"/(?:{body})/")


def with_rust_patterns(schema: Any, checked: set[str] | None = None) -> Any:
    """With the request's `checked` patterns, it also leaves out what cannot be enforced."""
    if isinstance(schema, list | tuple):
        return list(map(with_rust_patterns, schema, repeat(checked)))
    if not isinstance(schema, Mapping):
        return schema
    kept = {}
    for key, value in schema.items():
        if key == "pattern" and isinstance(value, str):
            value = _rust(value)
        elif key in _COUNTS and isinstance(value, float) and value.is_integer():
            value = int(value)
        elif key not in ("const", "enum"):
            value = with_rust_patterns(value, checked)
        if checked is None or _is_enforceable(key, value, checked):
            kept[key] = value
    return kept


def _is_enforceable(key: str, value: object, checked: set[str]) -> bool:
    if key == "pattern" and isinstance(value, str):
        if sum(map(len, checked | {value})) <= MAX_CHECKED_CHARACTERS:
            checked.add(value)
        return value in checked and _compiles(value)
    if key in _BOUNDS and isinstance(value, int | float):
        return abs(value) <= _LARGEST_BOUND
    return value is not None or key == "const"


def _rust(pattern: str) -> str:
    """JavaScript's and Python's NUL would be a backreference."""
    return re.sub(r"\\0(?!\d)|(\\.)", lambda found: found[1] or r"\x00", pattern)


@lru_cache(1024)
def _compiles(pattern: str) -> bool:
    """Alone, a pattern is only parsed, which is quick."""
    from llguidance import LLMatcher

    schema = json.dumps({"type": "string", "pattern": pattern})
    return not LLMatcher.validate_grammar(f"start: %json {schema}")
