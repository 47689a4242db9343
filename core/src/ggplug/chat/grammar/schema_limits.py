"""Bounds a request's JSON schemas before anything walks them.

llguidance recurses along references with no check of its own, and overflowing its stack would end
the process.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ggplug.chat.tool_formats.parameters import referred
from ggplug.errors import InputError

MAX_NESTING = 640
"""Each object and array is a level."""
MAX_DEPTH = 4096
"""The same, with each reference followed."""
MAX_VALUES = 200_000
MAX_CHARACTERS = 2 << 20


def check_schemas(schemas: Iterable[Any]) -> None:
    values = characters = 0
    for schema in schemas:
        level = [schema]
        for _ in range(MAX_NESTING + 1):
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
        else:
            raise InputError(f"a schema may be nested {MAX_NESTING} deep at most")
        _check_depth(schema)


def _check_depth(root: Any) -> None:
    """A reference back to a schema that is being measured adds nothing, as in llguidance."""

    def below(value: Any) -> Iterator[Any]:
        found = (referred(root, value), *_children(value))
        return (child for child in found if isinstance(child, Mapping | list | tuple))

    depths, path = {id(root): 0}, [(root, below(root))]
    while path:
        value, rest = path[-1]
        if (child := next(rest, None)) is None:
            depths[id(value)] = 1 + max((depths[id(child)] for child in below(value)), default=0)
            path.pop()
        elif len(path) + depths.get(id(child), 1) > MAX_DEPTH:
            raise InputError(
                f"a schema may be nested {MAX_DEPTH:,} deep at most, with each $ref followed"
            )
        elif id(child) not in depths:
            depths[id(child)] = 0
            path.append((child, below(child)))


def _keys(value: Any) -> Iterable[Any]:
    return value if isinstance(value, Mapping) else ()


def _children(value: Any) -> Iterable[Any]:
    if isinstance(value, Mapping):
        return value.values()
    return value if isinstance(value, list | tuple) else ()
