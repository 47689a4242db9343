"""The grammar of a reply, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping
from typing import Any

from ggplug.chat.markup import Markup
from ggplug.chat.messages import Json, Tool
from ggplug.chat.schema_limits import check_schemas
from ggplug.chat.tags import PARAMETER_END, PARAMETER_START, parameters
from ggplug.errors import InputError

# The model picks its own tokens for forced text, so that the grammar needs no tokenizer.
_PREAMBLE = r"""%llguidance {"no_forcing": true}
ANY: /(?s:.*)/
SPACE: /[ \n]{1,4}/
"""
# As templates write JSON. Free whitespace would also let a model stall without end.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LOOKS_AROUND = re.compile(r"\(\?<?[=!]|\\[1-9bB]")


def reply_grammar(markup: Markup, schema: Json | None, call_token: int | None) -> str:
    """Any reasoning, then an answer or calls. `call_token` may announce a call."""
    _check_sizes(markup, schema)
    rules, opening, banned = [], "", []
    if thinking := markup.thinking:
        start = "" if markup.is_thinking else f"SPACE? {_text(thinking.start)}"
        rules.append(f"thought[lazy]: {start} ANY {_text(thinking.end)}")
        opening = "thought SPACE?"
        if not markup.is_thinking:
            opening = f"({opening} | {_text(thinking.skip)})" if thinking.skip else f"({opening})?"
            banned.append(rf"/\s*/ {_text(thinking.start)} ANY")

    calls, format_, answers = markup.calls, markup.format, []
    tools = calls.tools if calls else ()
    if calls and tools:
        rules += _call_rules(markup, tools)
        start = _text(format_.start)
        more = rf'("\n" {start} call)*' if calls.parallel else ""
        if not format_.start:
            answers.append("call" if call_token is None else f"<[{call_token}]>? call")
        elif calls.required or schema is not None:
            answers.append(f"{start} call {more}")
        else:
            rules.append(f"lead[lazy]: {_without(f'ANY {_text(format_.start.strip())}', banned)}")
            answers.append(rf'lead "\n" call {more}')
    if not (calls and calls.required):
        if schema is None:
            rules.append(f"TEXT: {_without('ANY', [*banned, *_call_openings(markup)])}")
        elif tools and not format_.start:
            raise InputError(
                "in this template's format, a JSON answer cannot be told from a tool call; "
                "leave out the schema, or set tool_choice"
            )
        answers.append("TEXT" if schema is None else _json(schema, strict=True))
    return _PREAMBLE + "\n".join([f"start: {opening} ({' | '.join(answers)})", *rules])


def _check_sizes(markup: Markup, schema: Json | None) -> None:
    schemas = [tool.parameters for tool in markup.calls.tools] if markup.calls else []
    check_schemas([schema, *schemas])
    if markup.calls and markup.format.tagged:
        # Each parameter is compiled alone, with all that it may refer to.
        own = (each.schema for tool in markup.calls.tools for each in parameters(tool).values())
        check_schemas(own)


def _call_openings(markup: Markup) -> list[str]:
    """Patterns for text that has begun a call."""
    if markup.format.start:
        return [f"ANY {_text(markup.format.start.strip())} ANY"]
    return [rf"/\s*/ {_text(head.partition('NAME')[0])} ANY" for head in markup.format.heads]


def _call_rules(markup: Markup, tools: tuple[Tool, ...]) -> list[str]:
    format_ = markup.format
    rules = [
        f"call: ({' | '.join(f'tool{i}' for i in range(len(tools)))}) {_text(format_.end)}",
        f"bare[lazy]: ANY {_text(PARAMETER_END)}",
    ]
    for index, tool in enumerate(tools):
        heads = " | ".join(map(_text, format_.heads_of(tool.name)))
        arguments = _tagged(tool) if format_.tagged else _json(tool.parameters, tool.strict)
        rules.append(f"tool{index}: ({heads}) {arguments}")
    return rules


def _tagged(tool: Tool) -> str:
    parts = []
    for name, parameter in parameters(tool).items():
        if not parameter.is_bare:
            value = f"{_json(parameter.schema, tool.strict)} {_text(PARAMETER_END)}"
        elif parameter.choices:
            value = f"({' | '.join(_text(choice + PARAMETER_END) for choice in parameter.choices)})"
        else:
            value = "bare"
        repeat = "" if parameter.is_required else "?"
        parts.append(f"({_text(PARAMETER_START.format(name))} {value}){repeat}")
    return " ".join(parts)


def _json(schema: Json, strict: bool) -> str:
    if not isinstance(schema, Mapping):
        raise InputError(f"a JSON schema must be an object, not {schema!r:.60}")
    options = {**_LAYOUT, "lenient": not strict, "coerce_one_of": not strict}
    try:
        kept = schema if strict else _enforceable(schema)
        return "%json " + json.dumps({**kept, "x-guidance": options}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"the schema is not JSON data: {error}") from None


def _enforceable(schema: Any) -> Any:
    """Without what llguidance refuses even when it is lenient: null keywords, and some patterns."""
    if isinstance(schema, list | tuple):
        return list(map(_enforceable, schema))
    if not isinstance(schema, Mapping):
        return schema
    return {
        key: value if key in ("const", "enum") else _enforceable(value)
        for key, value in schema.items()
        if value is not None or key == "const"
        if not (key == "pattern" and isinstance(value, str) and _LOOKS_AROUND.search(value))
    }


def _without(pattern: str, banned: list[str]) -> str:
    return " & ".join([f"({pattern})", *(f"~({text})" for text in banned)])


def _text(literal: str) -> str:
    return json.dumps(literal)
