"""Writes earlier calls into a message's text, for templates that leave them out."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Functions = Sequence[Mapping[str, Any]]


def _json(function: Mapping[str, Any]) -> str:
    return json.dumps({key: function[key] for key in ("name", "arguments")}, ensure_ascii=False)


def hermes(functions: Functions) -> str:
    return "\n".join(f"<tool_call>\n{_json(function)}\n</tool_call>" for function in functions)


def _granite(functions: Functions) -> str:
    return f"<|tool_call|>[{', '.join(map(_json, functions))}]"


def _lfm(functions: Functions) -> str:
    def call(function: Mapping[str, Any]) -> str:
        pairs = (
            f"{key}={json.dumps(value, ensure_ascii=False) if isinstance(value, str) else value}"
            for key, value in function["arguments"].items()
        )
        return f"{function['name']}({', '.join(pairs)})"

    return f"<|tool_call_start|>[{', '.join(map(call, functions))}]<|tool_call_end|>"


# By what such a template tells its model.
_WRITERS = {"List of tools: ": _lfm, "<|tool_call|> followed by": _granite, "<tool_call>": hermes}


def known_writer(source: str) -> Callable[[Functions], str] | None:
    return next((writer for sign, writer in _WRITERS.items() if sign in source), None)
