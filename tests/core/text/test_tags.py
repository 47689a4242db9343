"""What the grammar lets stand between a parameter's tags, and the argument that it makes."""

import json

import pytest

from ggplug.chat.grammar import Grammar, grammar_tokens
from ggplug.chat.lark import reply_grammar
from ggplug.chat.markup import QWEN_TAGS, Markup
from ggplug.chat.messages import Calls, Tool
from ggplug.chat.parser import ReplyParser
from ggplug.formats.metadata import Metadata
from ggplug.tokenizer.tokenizer import Tokenizer
from support.tiny_model import tiny_metadata

REFUSED = object()
TEXT, NULL, UNIT = {"type": "string"}, {"type": "null"}, {"$ref": "#/$defs/Unit"}
DEFINITIONS = {
    "Unit": TEXT | {"enum": ["C", "°F"]},
    "Tree": {"anyOf": [NULL, {"type": "array", "items": {"$ref": "#/$defs/Tree"}}]},
}


def argument(parameters, text):
    markup = Markup(calls=Calls((Tool("f", parameters, strict=True),), True), format=QWEN_TAGS)
    tokens = grammar_tokens(Tokenizer(Metadata(tiny_metadata())), ())
    grammar = Grammar(tokens, reply_grammar(markup, None, None))
    call = f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n{QWEN_TAGS.end}"
    for byte in call.encode():
        if byte not in grammar.allowed():
            return REFUSED
        grammar.accept(byte)
    return json.loads("".join(it.arguments for it in ReplyParser(markup).push(call, True)))["a"]


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        (UNIT, {"°F": "°F", '"C"': REFUSED, "null": REFUSED}),
        ({"anyOf": [UNIT, NULL]}, {"C": "C", "null": None, "None": None, "K": REFUSED}),
        ({"anyOf": [TEXT | {"enum": ["None"]}, NULL]}, {"None": "None", "b": REFUSED}),
        ({"type": ["string", "null"], "enum": ["b", None]}, {"b": "b", "null": None}),
        ({"anyOf": [TEXT, NULL]}, {'"1': '"1', "": "", "null": None}),
        (TEXT | {"const": "b"}, {"b": "b", "c": REFUSED}),
        ({"anyOf": [UNIT, {"type": "integer"}]}, {'"C"': "C", "1": 1, "K": REFUSED}),
        (TEXT | {"maxLength": 1}, {'"b"': "b", '"bb"': REFUSED}),
        ({"$ref": "#/$defs/Tree"}, {"[[null]]": [[None]], "[1]": REFUSED}),
        ({"type": "array", "items": {"$ref": "#/properties/b"}}, {"[1]": [1], "[true]": REFUSED}),
        ({"type": "array", "items": {"$ref": "#"}}, {'[{"b": 1}]': [{"b": 1}], "[1]": REFUSED}),
    ],
)
def test_a_value_meets_its_schema(schema, values):
    properties = {"a": schema, "b": {"type": "integer"}}
    parameters = {"type": "object", "properties": properties, "$defs": DEFINITIONS}
    assert {text: argument(parameters, text) for text in values} == values


def test_the_parameters_may_be_a_reference():
    parameters = {"$ref": "#/$defs/Call", "$defs": {"Call": {"properties": {"a": TEXT}}}}
    assert argument(parameters, "b") == "b"
