"""The grammar of a tool's arguments, from its schema, in any described syntax.

llguidance knows only JSON, with keys in the schema's order. So objects and lists are spelled out
here, and it gets the numbers, the JSON strings, and any schema that needs more than that.
"""

import json
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ggplug.chat.grammar.lark import Rules, one_of, text, without
from ggplug.chat.grammar.patterns import with_rust_patterns
from ggplug.chat.messages import Json, Tool
from ggplug.chat.tool_formats.description import CallFormat, Syntax, Tags
from ggplug.chat.tool_formats.parameters import (
    FREE_KEY,
    WORDS,
    Parameter,
    Schemas,
    as_schema,
    json_type,
    listed_values,
    other_properties,
    properties,
    types_of,
)
from ggplug.errors import InputError

# llguidance's rules have one parameter of so many bits. Further keys are neither required nor
# kept from repeating.
_TRACKED_KEYS = 64
_MOST_COUNTED_ITEMS = 1024
_NUMBER_LIMITS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_TEXT_LIMITS = ("pattern", "format", "minLength", "maxLength")
# What only llguidance enforces, and what nothing does.
_JSON_ONLY = ("allOf", "prefixItems", "patternProperties", "minProperties", "maxProperties")
_UNENFORCED = (
    *("oneOf", "not", "if", "uniqueItems", "contains", "propertyNames", "dependencies"),
    *("dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
)
_COMMA, _COLON = '"," " "?', '":" " "?'
_ESCAPE = (
    r"""\\["'\\\/bfnrt]|\\u[0-9a-fA-F]{4}|\\x[0-9a-fA-F]{2}|\\U00(0[0-9a-fA-F]|10)[0-9a-fA-F]{4}"""
)
_BARE_KEY = r"/[^\s:,{}\[\]<][^:,{}\[\]<]*/"


def arguments_rule(rules: Rules, format_: CallFormat, tool: Tool) -> str:
    rules.owner = f"the tool {tool.name}"
    values = _Values(rules, format_.syntax, tool)
    rule = values.tagged(format_.tags) if format_.tags else values.rule(tool.parameters, "object")
    values.finish()
    return rule


class _Values:
    """Schemas wait in a queue for their rules, since they may refer to themselves."""

    def __init__(self, rules: Rules, syntax: Syntax, tool: Tool) -> None:
        self._rules, self._syntax, self._tool = rules, syntax, tool
        self._schemas = Schemas(tool)
        self._choices: dict[int, str] = {}
        self._names: dict[tuple[int, str | None], str] = {}
        self._seen: list[Json] = []  # So that no other schema gets the id of one
        self._waiting: deque[tuple[str, Json, str | None]] = deque()
        gap = r"/[ \n]{0,48}/" if syntax.is_indented else '" "?'
        self._comma = rules.terminal(f'"," {gap}')
        self._brackets = {
            mark: rules.terminal(spelling.format(text(mark), gap * syntax.is_indented))
            for marks, spelling in (("[{", "{} {}"), ("]}", "{1} {0}"))
            for mark in marks
        }

    def rule(self, schema: Json, only: str | None = None) -> str:
        """`only` is a type, or "other" for all but strings."""
        if (key := (id(schema), only)) not in self._names:
            self._names[key] = self._rules.name()
            self._waiting.append((self._names[key], schema, only))
            self._seen.append(schema)
        return self._names[key]

    def finish(self) -> None:
        while self._waiting:
            name, schema, only = self._waiting.popleft()
            self._rules.define(name, self._body(schema, only))

    def tagged(self, tags: Tags) -> str:
        root, (known, other) = self._tool.parameters, self._schemas.parameters()
        self._require_enforced(root, (*_JSON_ONLY, *_UNENFORCED, "anyOf"))
        members = {name: self._tag(text(name), each, tags) for name, each in known.items()}
        key = self._undeclared(f"/{FREE_KEY}/", map(text, known))
        extra = other and self._tag(key, other, tags)
        required = [name for name, each in known.items() if each.is_required]
        close, empty = (self._padded(mark) for mark in (tags.close, tags.empty))
        marks = text(tags.first), text(tags.next), close, empty
        return self._members(members, required, extra, *marks)

    def _tag(self, key: str, parameter: Parameter, tags: Tags) -> str:
        rules, end, options = self._rules, text(tags.end), []

        def start(*kinds: str) -> str:
            return rules.terminal(f"{key} {one_of(text(tags.assign[kind]) for kind in kinds)}")

        if not (tags.has_bare_text and parameter.is_bare):
            options.append(f"{start(*tags.assign)} {self._tagged_value(parameter, None)} {end}")
        elif parameter.takes_any_text:
            options.append(f"{start('string')} {rules.lazy(f'ANY {end}')}")
        else:
            if id(parameter.choices) not in self._choices:  # Many may share one long list.
                choices = one_of(text(choice + tags.end) for choice in parameter.choices)
                self._choices[id(parameter.choices)] = rules.terminal(choices)
            options.append(f"{start('string')} {self._choices[id(parameter.choices)]}")
        is_covered = parameter.takes_any_text and not tags.marks_text
        if tags.has_bare_text and parameter.is_bare and parameter.other_types and not is_covered:
            value = self._tagged_value(parameter, "other")
            options.append(f"{start(*sorted(parameter.other_types))} {value} {end}")
        return rules.rule(one_of(options))

    def _tagged_value(self, parameter: Parameter, only: str | None) -> str:
        """A template that writes JSON for lists and objects may still write Python's words."""
        return one_of([self.rule(parameter.schema, only), *map(text, parameter.words)])

    def _body(self, schema: Json, only: str | None) -> str:
        syntax, tool = self._syntax, self._tool
        needs_more = tool.strict or any(map(schema.get, _JSON_ONLY))
        if syntax.is_json and needs_more and only != "other":
            return self._json(self._embed(schema))
        self._require_enforced(schema, (*_JSON_ONLY, *_UNENFORCED))
        if others := self._schemas.branches(schema):
            return one_of(self.rule(other, only) for other in others)

        def fits(kind: str) -> bool:
            return only in (None, kind) or (only == "other" and kind != "string")

        if listed := listed_values(schema):
            options = [self._literal(value) for value in listed if fits(json_type(value))]
            return self._rules.terminal(one_of(options)) if options else _NOTHING
        kinds = [kind for kind in types_of(schema) if fits(kind)]
        kinds = [kind for kind in kinds if kind != "integer" or "number" not in kinds]
        return one_of(self._typed(schema, kind) for kind in kinds) if kinds else _NOTHING

    def _typed(self, schema: Json, kind: str) -> str:
        rules, syntax = self._rules, self._syntax
        if kind == "object":
            return self._object(schema)
        if kind == "array":
            return self._array(schema)
        if kind in WORDS:
            words = (word for word in WORDS[kind] if syntax.has_python_words or word.islower())
            return one_of(map(text, words))
        if kind != "string" or syntax.is_json:
            keys = _TEXT_LIMITS if kind == "string" else _NUMBER_LIMITS
            limits = {key: schema[key] for key in keys if _is_limit(key, schema.get(key))}
            return self._json({"type": kind, **limits})
        self._require_enforced(schema, _TEXT_LIMITS)
        if syntax.has_escapes:
            return rules.terminal(self._string())
        return rules.lazy(f"{text(syntax.quotes[0])} ANY {text(syntax.quotes[0])}")

    def _string(self) -> str:
        if self._syntax.is_json:
            return r'/"([^"\\\x00-\x1f]|\\["\\\/bfnrt]|\\u[0-9a-fA-F]{4})*"/'
        return one_of(rf"/{q}([^{q}\\]|{_ESCAPE})*{q}/" for q in self._syntax.quotes)

    def _object(self, schema: Json) -> str:
        known, required = properties(schema, self._rules.owner)

        def member(key: str, value: Json) -> str:
            return f"{self._rules.terminal(f'{key} {_COLON}')} {self.rule(value)}"

        keys = {name: self._key(name) for name in known}
        members = {name: member(keys[name], value) for name, value in known.items()}
        extra = None
        if (other := other_properties(schema, bool(known))) is not None:
            free = _BARE_KEY if self._syntax.has_bare_keys else self._string()
            key = self._undeclared(free, keys.values())
            extra = member(key, other)
        return self._inside("{}", self._members(members, required, extra, "", self._comma, "", ""))

    def _inside(self, brackets: str, body: str) -> str:
        return f"{self._brackets[brackets[0]]} {body} {self._brackets[brackets[1]]}"

    def _members(
        self,
        members: Mapping[str, str],
        required: Sequence[str],
        extra: str | None,
        *marks: str,
    ) -> str:
        """Each member at most once, in any order. A bit of the rules' parameter stands for each."""
        (first, later, close, empty), rules = marks, self._rules
        needed = dict.fromkeys(required)
        names = [*needed, *(name for name in members if name not in needed)]
        tracked, untracked = names[:_TRACKED_KEYS], [members[n] for n in names[_TRACKED_KEYS:]]
        if untracked and self._tool.strict:
            raise self._unenforced(f"more than {_TRACKED_KEYS} properties")
        untracked += [extra] if extra else []
        if not (tracked or untracked):
            return empty
        member, after = rules.name("m"), rules.name("m")
        options = [
            f"{members[name]} {after}::set_bit({bit}) %if bit_clear({bit})"
            for bit, name in enumerate(tracked)
        ]
        rules.define(f"{member}::_", " | ".join(options + [f"{u} {after}::_" for u in untracked]))
        is_done = f"%if is_ones([0:{min(len(needed), _TRACKED_KEYS)}])" if needed else ""
        has_more = "" if untracked else f"%if not(is_ones([0:{len(tracked)}]))"
        rules.define(
            f"{after}::_", f"{close or text('')} {is_done} | {later} {member}::_ {has_more}"
        )
        some = f"{first} {member}::0x0"
        return rules.rule(some if needed else f"{some} | {empty or text('')}")

    def _array(self, schema: Json) -> str:
        item, comma = self.rule(as_schema(schema.get("items"))), self._comma
        least, most = (schema.get(key) for key in ("minItems", "maxItems"))
        least, most = (n if isinstance(n, int) and n >= 0 else None for n in (least, most))
        if max(least or 0, most or 0) > _MOST_COUNTED_ITEMS:
            self._require_enforced(schema, ("minItems", "maxItems"))
            least = most = None
        if most == 0:
            return self._inside("[]", "")
        fewest = max((least or 0) - 1, 0)
        more = f"({comma} {item}){{{fewest},{'' if most is None else max(most - 1, fewest)}}}"
        return self._inside("[]", f"({item} {more if most != 1 else ''}){'' if least else '?'}")

    def _literal(self, value: Any) -> str:
        syntax = self._syntax
        if isinstance(value, Mapping):
            pairs = (f"{self._key(str(k))} {_COLON} {self._literal(v)}" for k, v in value.items())
            return f'"{{" {f" {_COMMA} ".join(pairs)} "}}"'
        if isinstance(value, list | tuple):
            return f'"[" {f" {_COMMA} ".join(map(self._literal, value))} "]"'
        if isinstance(value, str) and not syntax.has_escapes:
            return text(syntax.quotes[0] + value + syntax.quotes[0])
        spellings = [json.dumps(value, ensure_ascii=False), json.dumps(value)]
        return one_of(map(text, spellings + [repr(value)] * syntax.has_python_words))

    def _key(self, name: str) -> str:
        return text(name) if self._syntax.has_bare_keys else self._literal(name)

    def _undeclared(self, pattern: str, declared: Iterable[str]) -> str:
        keys = list(declared)
        return f"({without(pattern, [one_of(keys)] if keys else [])})"

    def _padded(self, mark: str) -> str:
        return self._rules.terminal(f"PAD {text(mark)}") if mark else ""

    def _json(self, schema: Json) -> str:
        is_lenient = not self._tool.strict
        options = {"lenient": is_lenient, "coerce_one_of": is_lenient}
        options["json_allow_general_unicode_escapes"] = True
        layout = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
        layout = {} if self._syntax.is_indented else layout
        checked = self._rules.checked_patterns if is_lenient else None
        return self._rules.json(with_rust_patterns(schema, checked), {**options, **layout})

    def _embed(self, schema: Json) -> Json:
        """llguidance compiles it alone, so it brings the tool's schema for its references."""
        root = self._tool.parameters
        if schema is root or '"$ref"' not in json.dumps(schema, default=str):
            return schema
        return {**_moved(schema), "$defs": {"tool": _moved(root)}}

    def _require_enforced(self, schema: Json, keywords: Sequence[str]) -> None:
        if self._tool.strict and (keyword := next(filter(schema.get, keywords), None)):
            raise self._unenforced(f"the keyword {keyword}")

    def _unenforced(self, what: str) -> InputError:
        return InputError(
            f"{self._rules.owner} cannot be enforced: this template's format of calls does not "
            f"support {what}; leave that out, or set strict to false"
        )


_NOTHING = r"/[^\s\S]/"


def _is_limit(key: str, value: object) -> bool:
    """Old drafts have flags in place of some numbers."""
    kinds = str if key in ("pattern", "format") else int | float
    return isinstance(value, kinds) and not isinstance(value, bool)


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
