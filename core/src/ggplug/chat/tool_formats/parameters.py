"""A tool's parameters, as a format that writes them one by one needs to know them."""

from collections.abc import Mapping
from functools import reduce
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

_MOST_ALTERNATIVES, _MOST_MERGES = 256, 2048
_COMBINING = ("$ref", "allOf", "anyOf", "oneOf")
_NOTES = ("description", "title", "default", "examples", "$defs", "definitions", "discriminator")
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
    words: tuple[str, ...] = ()
    """Python's spellings of the booleans and the null that it may be."""

    @property
    def is_bare(self) -> bool:
        """Otherwise even a string is quoted, so that its limits can be enforced."""
        return self.takes_any_text or bool(self.choices)


def json_type(value: object) -> str:
    return _TYPES.get(type(value), "object" if isinstance(value, Mapping) else "array")


def types_of(schema: Json) -> list[str]:
    given = schema.get("type")
    listed = [kind for kind in (given if isinstance(given, list) else [given]) if kind in TYPES]
    return listed + ["null"] * (schema.get("nullable") is True) if listed else list(TYPES)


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


class Schemas:
    """Resolves the references and combinations in one tool's schema, each only once."""

    def __init__(self, tool: Tool) -> None:
        self._tool, self._merges = tool, 0
        self._branches: dict[int, tuple[Json, list[Json]]] = {}
        self._parameters: dict[tuple[object, ...], tuple[list[Json], Parameter]] = {}

    def branches(self, schema: Json) -> list[Json]:
        """The schemas that this one stands for, if it refers to others or combines them."""
        if id(schema) not in self._branches:
            self._branches[id(schema)] = schema, self._found(schema)
        return self._branches[id(schema)][1]

    def forms(self, schema: Json) -> list[Json]:
        """The schemas of which a value must meet one."""
        waiting, seen = [schema], {id(schema)}
        for each in waiting:
            if len(waiting) > _MOST_ALTERNATIVES:
                return [ANYTHING]
            waiting += [other for other in self.branches(each) if id(other) not in seen]
            seen.update(map(id, self.branches(each)))
        return [each for each in waiting if not self.branches(each)]

    def parameters(self) -> tuple[dict[str, Parameter], Parameter | None]:
        """The listed ones, and what any other is, if there may be others."""
        forms = self.forms(self._tool.parameters)
        found = [properties(form, f"the tool {self._tool.name}") for form in forms]
        required = set.intersection(*(set(names) for _, names in found)) if found else set()
        options: dict[str, list[Json]] = {}
        for own, _ in found:
            for name, schema in own.items():
                options.setdefault(name, []).append(schema)
        listed = {
            name: self._parameter(own)._replace(is_required=name in required)
            for name, own in options.items()
        }
        others = (other_properties(form, bool(listed)) for form in forms)
        extra = [schema for schema in others if schema is not None]
        return listed, self._parameter(extra) if extra else None

    def _found(self, schema: Json) -> list[Json]:
        key = next((key for key in _COMBINING if schema.get(key)), None)
        given = [referred(self._tool.parameters, schema)] if key == "$ref" else key and schema[key]
        if not (key and isinstance(given, list | tuple)):
            return []
        rest = {name: value for name, value in schema.items() if name not in (key, *_NOTES)}
        # zod spells "absent" as a choice that nothing meets.
        others = [as_schema(other) for other in given if other != {"not": {}}]
        if key == "allOf":
            parts = (self.branches(part)[0] if "$ref" in part else part for part in others)
            return [reduce(self._merged, parts, rest)]
        return [self._merged(rest, other) for other in others]

    def _merged(self, outer: Json, inner: Json) -> Json:
        self._merges += bool(outer)
        if not outer or self._merges > _MOST_MERGES:  # A schema may combine with itself.
            return inner
        merged = {**outer, **inner}
        first, second = (own.get("properties") for own in (outer, inner))
        if isinstance(first, Mapping) and isinstance(second, Mapping):
            merged["properties"] = {**first, **second}
        first, second = (own.get("required") for own in (outer, inner))
        if isinstance(first, list) and isinstance(second, list):
            merged["required"] = first + second
        return merged

    def _parameter(self, options: list[Json]) -> Parameter:
        schema = options[0] if len(options) == 1 else {"anyOf": options}
        forms = self.forms(schema)
        if (key := tuple(map(id, forms))) not in self._parameters:
            self._parameters[key] = forms, _bare_parameter(forms, self._tool.strict)
        parameter = self._parameters[key][1]._replace(schema=schema)
        is_limited = any(key in own for own in (schema, *forms) for key in _TEXT_LIMITS)
        is_quoted = self._tool.strict and is_limited
        return parameter._replace(takes_any_text=False, choices=()) if is_quoted else parameter


def other_properties(schema: Json, has_properties: bool) -> Json | None:
    """As in llama.cpp, an object that lists its properties has no others unless it says so."""
    more = schema.get("additionalProperties")
    return None if more is False or (more is None and has_properties) else as_schema(more)


def _bare_parameter(forms: list[Json], is_strict: bool) -> Parameter:
    values = [value for form in forms for value in listed_values(form) or ()]
    types = {kind for form in forms if listed_values(form) is None for kind in types_of(form)}
    others = {*types, *map(json_type, values)} - {"string"}
    others |= {"integer"} if "number" in others else set()
    if is_strict and "string" in types:
        others &= WORDS.keys()  # Text that spells an object need not meet the object's schema.
    choices = tuple(value for value in values if isinstance(value, str))
    words = [str(value) for value in values if isinstance(value, bool | None)]
    words += [word for kind in sorted(types & WORDS.keys()) for word in WORDS[kind]]
    return Parameter(ANYTHING, False, "string" in types, choices, frozenset(others), tuple(words))
