"""A tool's parameters, for a format that puts each between tags."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ggplug.chat.messages import Json, Tool
from ggplug.chat.schema_limits import check_schemas
from ggplug.errors import InputError

PARAMETER_START, PARAMETER_END = "<parameter={}>\n", "\n</parameter>\n"

_MOST_REFERENCES = 8  # A value that needs more `$ref`s resolved is written as JSON.
_NULLS = ("null", "None")  # Templates write Python's `None`.
_LIMITS = ("pattern", "format", "minLength", "maxLength", "allOf", "oneOf", "not", "if")


class Parameter(NamedTuple):
    """Models write a string as bare text. Any other value is JSON, whose limits can be enforced.

    Bare text is one of `choices` if there are any, and stands for null if it is one of `nulls`.
    """

    schema: Json
    is_required: bool
    is_bare: bool
    choices: tuple[str, ...] = ()
    nulls: tuple[str, ...] = ()

    def as_json(self, text: str) -> str:
        if not self.is_bare:
            return text
        return json.dumps(None if text in self.nulls else text, ensure_ascii=False)

    def start_of_json(self, text: str) -> str:
        """The JSON prefix that is certain for a value that starts with this text."""
        if not self.is_bare:
            return text
        return "" if any(null.startswith(text) for null in self.nulls) else self.as_json(text)[:-1]


def parameters(tool: Tool) -> dict[str, Parameter]:
    # Each parameter's schema is compiled alone, so it embeds the tool's whole schema for `$ref`s.
    whole = _moved(tool.parameters)
    root = {"$defs": {"tool": whole}}
    forms = list(_alternatives(whole, root, set()))
    form = forms[0] if len(forms) == 1 else whole
    properties, required = form.get("properties") or {}, form.get("required") or []
    if not (isinstance(properties, Mapping) and isinstance(required, list)):
        raise InputError(f'{tool.name} needs an object as "properties" and a list as "required"')
    own = {name: value if isinstance(value, Mapping) else {} for name, value in properties.items()}
    schemas = {name: {**value, **root} if _refers(value) else value for name, value in own.items()}
    check_schemas(schemas.values())
    return {name: _parameter(value, name in required, tool) for name, value in schemas.items()}


def _refers(schema: Json) -> bool:
    return '"$ref"' in json.dumps(schema, default=dict)


def _parameter(schema: Json, is_required: bool, tool: Tool) -> Parameter:
    values: list[Any] = []
    open_types: list[Any] = []
    for alternative in _alternatives(schema, schema, set()):
        types = (
            alternative["type"]
            if isinstance(alternative.get("type"), list)
            else [alternative.get("type")]
        )
        if tool.strict and any(key in alternative for key in _LIMITS):
            return Parameter(schema, is_required, is_bare=False)
        if "const" in alternative or isinstance(alternative.get("enum"), list):
            values += [alternative["const"]] if "const" in alternative else alternative["enum"]
        else:
            open_types += types
    choices = tuple(value for value in values if isinstance(value, str))
    is_nullable = None in values or "null" in open_types
    nulls = tuple(null for null in _NULLS if is_nullable and null not in choices)
    if "string" in open_types:
        return Parameter(schema, is_required, True, nulls=nulls)
    is_only_text = all(kind == "null" for kind in open_types) and all(
        isinstance(value, str | None) for value in values
    )
    return Parameter(schema, is_required, bool(choices) and is_only_text, choices + nulls, nulls)


def _alternatives(schema: Json, root: Json, seen: set[str]) -> Iterator[Json]:
    """The schemas of which a value must meet one, through `$ref` and `anyOf`."""
    rest = dict(schema)
    pointer = schema.get("$ref")
    if isinstance(pointer, str) and pointer not in seen and len(seen) < _MOST_REFERENCES:
        seen.add(pointer)
        target: Any = root
        for key in pointer.split("/")[1:]:
            target = target.get(key) if isinstance(target, Mapping) else None
        del rest["$ref"]
        others = [target]
    elif isinstance(schema.get("anyOf"), list):
        others = rest.pop("anyOf")
    else:
        yield schema
        return
    for other in others:
        yield from (
            _alternatives({**rest, **other}, root, seen) if isinstance(other, Mapping) else [{}]
        )


def _moved(schema: Any) -> Any:
    """The schema, with its references rewritten for its new place at $defs/tool."""
    if isinstance(schema, list | tuple):
        return list(map(_moved, schema))
    if not isinstance(schema, Mapping):
        return schema
    moved = {key: _moved(value) for key, value in schema.items()}
    if isinstance(pointer := schema.get("$ref"), str) and pointer.startswith("#"):
        moved["$ref"] = f"#/$defs/tool{pointer[1:]}"
    return moved
