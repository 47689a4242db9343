"""A tool's parameters, as a format that writes them one by one needs to know them."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

from ggplug.chat.messages import Json, Tool
from ggplug.chat.tool_formats.description import TYPES
from ggplug.errors import InputError

WORDS = {"boolean": ("true", "false", "True", "False"), "null": ("null", "None")}
"""JSON's spellings, then Python's."""
FREE_KEY = r"""[^\s<>"'=,()\[\]{}]+"""
"""A key that the schema does not list."""
ANYTHING: Json = {}

_MOST_ALTERNATIVES = 64
_TEXT_LIMITS = ("pattern", "format", "minLength", "maxLength", "allOf", "oneOf", "not", "if")
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}


class Parameter(NamedTuple):
    """Where strings are bare text, the text alone does not say which type a value has."""

    schema: Json
    is_required: bool = False
    takes_any_text: bool = True
    choices: tuple[str, ...] = ()
    """The strings that it lists."""
    other_types: frozenset[str] = frozenset(TYPES) - {"string"}

    @property
    def is_bare(self) -> bool:
        """Otherwise even a string is quoted, so that its limits can be enforced."""
        return self.takes_any_text or bool(self.choices)


UNDECLARED = Parameter(ANYTHING)


def json_type(value: object) -> str:
    return _TYPES.get(type(value), "object" if isinstance(value, Mapping) else "array")


def types_of(schema: Json) -> list[str]:
    given = schema.get("type")
    listed = [kind for kind in (given if isinstance(given, list) else [given]) if kind in TYPES]
    return listed or list(TYPES)


def listed_values(schema: Json) -> list[Any] | None:
    if "const" in schema:
        return [schema["const"]]
    return list(schema["enum"]) if isinstance(schema.get("enum"), list | tuple) else None


def properties(schema: Json, what: str) -> tuple[dict[str, Json], list[str]]:
    """An object's properties, and the names of the required ones."""
    given, required = schema.get("properties") or {}, schema.get("required") or []
    if not isinstance(given, Mapping):
        raise InputError(f'{what} needs an object as "properties"')
    # Old drafts have a flag in the property's own schema.
    names = [str(name) for name in required] if isinstance(required, list | tuple) else []
    own = {str(name): as_schema(value) for name, value in given.items() if value is not False}
    return own | {name: ANYTHING for name in names if name not in own}, names


def as_schema(value: object) -> Json:
    return value if isinstance(value, Mapping) else ANYTHING


def referred(root: Json, schema: object) -> Any:
    """What a schema's `$ref` points to, or None."""
    pointer = schema.get("$ref") if isinstance(schema, Mapping) else None
    if not isinstance(pointer, str):
        return None
    target: Any = root
    for part in unquote(pointer).partition("#")[2].split("/")[1:]:
        key = part.replace("~1", "/").replace("~0", "~")
        if isinstance(target, list | tuple) and key.isdecimal() and len(key) < 9:
            target = target[int(key)] if int(key) < len(target) else None
        else:
            target = target.get(key) if isinstance(target, Mapping) else None
    return target


def branches(root: Json, schema: Json) -> list[Json]:
    """The schemas that this one stands for, if it only refers to others or chooses among them."""
    if "$ref" in schema:
        return [as_schema(referred(root, schema))]
    if schema.get("properties") or listed_values(schema):
        return []
    for key in ("anyOf", "oneOf", "allOf"):
        if isinstance(others := schema.get(key), list | tuple):
            return list(map(as_schema, others[:1] if key == "allOf" else others))
    return []


def forms(root: Json, schema: Json) -> Iterator[Json]:
    """The schemas of which a value must meet one."""
    waiting, seen = [schema], {id(schema)}
    for each in waiting:
        if len(waiting) > _MOST_ALTERNATIVES:
            yield ANYTHING
            return
        if not (others := branches(root, each)):
            yield each
        waiting += [other for other in others if id(other) not in seen]
        seen.update(map(id, others))


def parameters(tool: Tool) -> dict[str, Parameter]:
    root = tool.parameters
    found = [properties(form, f"the tool {tool.name}") for form in forms(root, root)]
    required = set.intersection(*(set(names) for _, names in found)) if found else set()
    return {
        name: _parameter(schema, name in required, tool)
        for own, _ in found
        for name, schema in own.items()
    }


def _parameter(schema: Json, is_required: bool, tool: Tool) -> Parameter:
    values: list[Any] = []
    types: set[str] = set()
    for form in forms(tool.parameters, schema):
        if tool.strict and any(key in form or key in schema for key in _TEXT_LIMITS):
            return Parameter(schema, is_required, takes_any_text=False)
        if (listed := listed_values(form)) is None:
            types.update(types_of(form))
        else:
            values += listed
    others = {*types, *map(json_type, values)} - {"string"}
    others |= {"integer"} if "number" in others else set()
    if tool.strict and "string" in types:
        others &= WORDS.keys()  # Text that spells an object need not meet the object's schema.
    choices = tuple(value for value in values if isinstance(value, str))
    return Parameter(schema, is_required, "string" in types, choices, frozenset(others))
