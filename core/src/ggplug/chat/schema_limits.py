"""Bounds a request's JSON schemas before anything walks them.

llguidance recurses along references with no check of its own, and overflowing its stack would end
the process.
"""

from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import unquote

from ggplug.errors import InputError

MAX_DEPTH = 640
"""Each object, array and followed reference is a level."""
MAX_VALUES = 200_000
MAX_CHARACTERS = 2 << 20


def check_schemas(schemas: Iterable[Any]) -> None:
    values = characters = 0
    for schema in schemas:
        level = [schema]
        for _ in range(MAX_DEPTH + 1):
            values += len(level)
            characters += sum(len(value) for value in level if isinstance(value, str))
            characters += sum(len(str(key)) for value in level for key in _keys(value))
            if values > MAX_VALUES or characters > MAX_CHARACTERS:
                raise InputError(
                    f"a request's schemas may have {MAX_VALUES:,} values and {MAX_CHARACTERS:,} "
                    "characters at most"
                )
            if not (level := [child for value in level for child in _children(value)]):
                break
        _Depths(schema).of(schema, 0)


class _Depths:
    """A reference back to a schema that is being measured adds nothing, as in llguidance."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._known: dict[int, int] = {}

    def of(self, value: Any, above: int) -> int:
        if not isinstance(value, Mapping | list | tuple):
            return 0
        if above + self._known.get(id(value), 1) > MAX_DEPTH:
            raise InputError(
                f"a schema may be nested {MAX_DEPTH} deep at most, with each $ref followed"
            )
        if id(value) not in self._known:
            self._known[id(value)] = deepest = 0
            for child in (self._target(value), *_children(value)):
                deepest = max(deepest, self.of(child, above + 1))
            self._known[id(value)] = deepest + 1
        return self._known[id(value)]

    def _target(self, value: Any) -> Any:
        pointer = value.get("$ref") if isinstance(value, Mapping) else None
        if not isinstance(pointer, str):
            return None
        target = self._root
        for part in unquote(pointer).partition("#")[2].split("/")[1:]:
            key = part.replace("~1", "/").replace("~0", "~")
            if isinstance(target, list | tuple) and key.isdecimal() and len(key) < 9:
                target = target[int(key)] if int(key) < len(target) else None
            else:
                target = target.get(key) if isinstance(target, Mapping) else None
        return target


def _keys(value: Any) -> Iterable[Any]:
    return value if isinstance(value, Mapping) else ()


def _children(value: Any) -> Iterable[Any]:
    if isinstance(value, Mapping):
        return value.values()
    return value if isinstance(value, list | tuple) else ()
