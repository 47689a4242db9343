"""Regular expressions as users write them, for llguidance, which reads Rust's."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from ggplug.chat.grammar.lark import Rules
from ggplug.errors import InputError

# Longer ones are left out of a tool that is not strict, unchecked.
MAX_CHECKED_PATTERN = 1000


def regex_rule(rules: Rules, pattern: object) -> str:
    if not isinstance(pattern, str):
        raise InputError(f"a regular expression must be a string, not {pattern!r:.60}")
    rules.owner = "the regular expression"
    # It matches the whole answer anyway, and llguidance has no anchors.
    pattern = re.sub(r"^\^|((?<!\\)(?:\\\\)*)\$\Z", r"\1", _rust(pattern))
    escaped = {"/": r"\/", "\n": r"\n", "\r": r"\r", "\\\n": r"\n"}
    body = re.sub(r"(?s)\\.|[/\n\r]", lambda found: escaped.get(found[0], found[0]), pattern)
    return rules.terminal(f"/(?:{body})/")


def with_rust_patterns(schema: Any, drops_others: bool = False) -> Any:
    """With `drops_others`, without null keywords and patterns that cannot be enforced."""
    if isinstance(schema, list | tuple):
        return [with_rust_patterns(each, drops_others) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    kept = {}
    for key, value in schema.items():
        if key == "pattern" and isinstance(value, str):
            value = _rust(value) if not drops_others or _compiles(_rust(value)) else None
        elif key not in ("const", "enum"):
            value = with_rust_patterns(value, drops_others)
        if value is not None or key == "const" or not drops_others:
            kept[key] = value
    return kept


def _rust(pattern: str) -> str:
    """JavaScript's and Python's NUL would be a backreference."""
    return re.sub(r"\\0(?!\d)|(\\.)", lambda found: found[1] or r"\x00", pattern)


@lru_cache(1024)
def _compiles(pattern: str) -> bool:
    """Alone, a pattern is only parsed, which is quick."""
    from llguidance import LLMatcher

    schema = json.dumps({"type": "string", "pattern": pattern})
    is_short = len(pattern) <= MAX_CHECKED_PATTERN
    return is_short and not LLMatcher.validate_grammar(f"start: %json {schema}")
