"""What the grammars of schemas, GBNF and regular expressions let a model write."""

import re

import pytest

import ggplug
from support.call_templates import TEMPLATES
from support.grammars import Chat, function

pytestmark = pytest.mark.usefixtures("no_trials")

REFUSED = object()
TEXT, NULL, UNIT = {"type": "string"}, {"type": "null"}, {"$ref": "#/$defs/Unit"}
INTEGER = {"type": "integer"}
DEFINITIONS = {
    "Unit": TEXT | {"enum": ["C", "°F"]},
    "Tree": {"anyOf": [NULL, {"type": "array", "items": {"$ref": "#/$defs/Tree"}}]},
}
FRAMES = {
    "tags": "<tool_call>\n<function=f>\n<parameter=a>\n%s\n</parameter>\n</function>\n</tool_call>",
    "qwen": '<tool_call>\n{"name": "f", "arguments": {"a": %s}}\n</tool_call>',
    "gemma": "<|tool_call>call:f{a:%s}<tool_call|>",
    "python": "[f(a=%s)]",
}


def arguments(family, schema, texts, strict, parameters=None):
    properties = {"a": schema, "b": INTEGER}
    parameters = parameters or {"properties": properties, "$defs": DEFINITIONS}
    chat = Chat(TEMPLATES[family]).start(
        tools=[function("f", parameters, strict=strict)], tool_choice="required"
    )
    calls = {text: FRAMES[family] % text.replace("«", '<|"|>') for text in texts}
    return {
        text: chat.read(call)[2][0][1]["a"] if chat.accepts(call) else REFUSED
        for text, call in calls.items()
    }


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("family", "schema", "values"),
    [
        ("tags", UNIT, {"°F": "°F", '"C"': REFUSED, "null": REFUSED}),
        ("tags", {"anyOf": [UNIT, NULL]}, {"C": "C", "null": None, "None": None, "K": REFUSED}),
        ("tags", {"anyOf": [TEXT | {"enum": ["None"]}, NULL]}, {"None": "None", "b": REFUSED}),
        ("tags", {"type": ["string", "null"], "enum": ["b", None]}, {"b": "b", "null": None}),
        ("tags", {"anyOf": [TEXT, NULL]}, {'"1': '"1', "": "", "null": None, "nulls": "nulls"}),
        ("tags", TEXT | {"const": "b"}, {"b": "b", "c": REFUSED}),
        ("tags", {"anyOf": [UNIT, INTEGER]}, {"C": "C", "1": 1, "K": REFUSED}),
        ("tags", {"$ref": "#/$defs/Tree"}, {"[[null]]": [[None]], "[1]": REFUSED}),
        ("tags", {"type": "array", "items": {"$ref": "#/properties/b"}}, {"[true]": REFUSED}),
        ("tags", {"type": "array", "items": {"$ref": "#"}}, {'[{"b": 1}]': [{"b": 1}]}),
        ("qwen", TEXT | {"pattern": r"^[^\0]+$"}, {'"x"': "x", '""': REFUSED}),
        ("qwen", {"allOf": [INTEGER, {"minimum": 3}]}, {"3": 3, "2": REFUSED}),
        ("gemma", {"anyOf": [UNIT, NULL]}, {"«C«": "C", "null": None, "«K«": REFUSED}),
        ("gemma", INTEGER | {"maximum": 5}, {"5": 5, "6": REFUSED, "«5«": REFUSED}),
        ("gemma", {"type": "array", "minItems": 1, "maxItems": 2}, {"[]": REFUSED, "[1]": [1]}),
        ("gemma", {"type": "array", "maxItems": 2}, {"[1,2]": [1, 2], "[1,2,3]": REFUSED}),
        (
            "gemma",
            {"properties": {"x:y": INTEGER, "z": TEXT}, "required": ["z"], "type": "object"},
            {"{x:y:1,z:««}": {"x:y": 1, "z": ""}, "{x:y:1}": REFUSED, "{z:««,z:««}": REFUSED},
        ),
        ("python", TEXT, {r"'it\'s\x07\U0001f999'": "it's\a🦙", '"a\nb"': "a\nb", "a": REFUSED}),
        ("python", {"$ref": "#/$defs/Tree"}, {"[None, [null]]": [None, [None]], "[1]": REFUSED}),
    ],
)
def test_a_value_meets_its_schema(family, schema, values, strict):
    assert arguments(family, schema, values, strict) == values


def test_bare_text_is_another_type_only_where_the_schema_has_that():
    values = {"1": 1, "[1]": "[1]", "1 2": "1 2", "True": "True"}
    assert arguments("tags", {"type": ["string", "integer"]}, values, False) == values
    values = {"{'k': True}": {"k": True}, "{k}": "{k}", "NaN": "NaN", '"q"': '"q"'}
    assert arguments("tags", {}, values, False) == values


@pytest.mark.parametrize("family", ["tags", "qwen"])
@pytest.mark.parametrize(
    ("parameters", "allowed", "refused"),
    [
        ({"oneOf": [{"properties": {"a": {"const": n}}} for n in (1, 2)]}, "12", "3"),
        ({"allOf": [{"properties": {"b": TEXT}}, {"properties": {"a": {"const": 1}}}]}, "1", "2"),
        ({"properties": {"b": TEXT}, "anyOf": [{"properties": {"a": {"const": 1}}}]}, "1", "2"),
        (
            {"properties": {"a": INTEGER | {"anyOf": [{"maximum": 1}, {"not": {}}]}}},
            "1",
            ["2", "[]"],
        ),
        (
            {"properties": {"a": {"type": "number", "maximum": 1e308, "nullable": True}}},
            ["null"],
            [],
        ),
        ({"additionalProperties": INTEGER | {"maximum": 1}}, "1", "2"),
    ],
)
def test_combined_schemas_keep_all_their_parts(family, parameters, allowed, refused):
    found = arguments(family, None, [*allowed, *refused], False, parameters)
    assert [text for text, value in found.items() if value is not REFUSED] == list(allowed)


def test_a_grammar_that_one_character_decides_gets_terminals():
    def has_terminals(grammar):
        source = Chat("{{ messages }}").start({"grammar": grammar})._source.text
        return bool(re.search(r"(?m)^r\d+: .*T\d+", source))

    assert has_terminals(NESTED)
    assert not has_terminals(NESTED.replace('"[" ws', '"[" ws list?'))


def test_a_strict_text_with_limits_is_quoted():
    values = {'"b"': "b", '"bb"': REFUSED}
    assert arguments("tags", TEXT | {"maxLength": 1}, values, True) == values


def test_the_parameters_may_be_a_reference():
    parameters = {"$ref": "#/$defs/Call", "$defs": {"Call": {"properties": {"a": TEXT}}}}
    assert arguments("tags", None, ["b"], True, parameters) == {"b": "b"}


@pytest.mark.parametrize(
    ("family", "schema", "cause"),
    [
        (
            "qwen",
            {"type": "array", "uniqueItems": True},
            "the keyword uniqueItems is not supported",
        ),
        (
            "tags",
            TEXT | {"pattern": "(?!x)"},
            r"its pattern \(\?!x\) is not supported: look-around",
        ),
        ("gemma", TEXT | {"pattern": "x"}, "does not support the keyword pattern"),
    ],
)
def test_a_refusal_names_the_tool_the_keyword_and_the_cause(family, schema, cause):
    with pytest.raises(ggplug.InputError, match=f"^the tool f cannot be enforced: [^(]*{cause}"):
        arguments(family, schema, ["1"], True)
    assert arguments(family, schema, ["[]", "«x«"], False) != dict.fromkeys(["[]", "«x«"], REFUSED)


def test_so_does_that_of_an_answers_schema():
    chat = Chat(TEMPLATES["qwen"]).start({"json_schema": {"uniqueItems": True}})
    with pytest.raises(ggplug.InputError) as raised:
        chat.grammar()
    expected = "the schema cannot be enforced: the keyword uniqueItems is not supported"
    assert str(raised.value) == expected


NESTED = r"""
root   ::= value  # As people write JSON's
value  ::= list | string | ("tr" | "true") "ue"? ws
list   ::= "[" ws ( value ("," ws value)* )? "]" ws
string ::=
  "\"" ( [^"\\\x00-\x1F] | "\\" ["\\/n] )* "\"" ws
ws     ::= | " " | "\n" [ \t]{0,2}
"""


@pytest.mark.parametrize(
    ("constraint", "allowed", "refused"),
    [
        ({"grammar": 'root ::= word "s"\nword ::= [a-z]+'}, ["cats", "ss"], ["cat", "s"]),
        ({"grammar": r'root ::= "\u00e9\x41" [\u4e00-\u9fff&&~-] .'}, ["éA想\n", "éA&."], ["éAa."]),
        ({"grammar": 'root ::= A-b a_b{2} "x"{0}\nA-b ::= "1"\na_b ::= "2"'}, ["122"], ["122x"]),
        ({"grammar": 'root ::= "(" root ")" | ("a" | "ab") "bc"'}, ["(abc)", "abbc"], ["(abc"]),
        ({"grammar": 'root ::= [a-z]+ "s" | "(" root ")"'}, ["((cats))"], ["(cat)"]),
        ({"grammar": NESTED}, ['["a\\n",\n  [true ], tr]', '""'], ['["a",]', '"\n"', "[]  "]),
        ({"grammar": 'root ::= [a-z]+ | "not " root | "(" root ")"'}, ["not (a)", "no"], ["no a"]),
        (
            {"grammar": 'root ::= [a-z]+ end\nend ::= "s" | "s(" root ")"'},
            ["cats", "as(is)"],
            ["a"],
        ),
        ({"regex": ".{1,10}"}, ["abc"], ["<think>a"]),
        ({"regex": r"^\d{2}/\w+\$$"}, ["12/ab$"], ["12/ab", "x12/a$"]),
    ],
)
def test_an_answer_is_held_to_its_grammar_after_any_reasoning(constraint, allowed, refused):
    chat = Chat(TEMPLATES["qwen"]).start(constraint)
    assert [text for text in allowed + refused if chat.accepts(text)] == allowed
    assert chat.accepts(f"<think>Anything.</think>\n\n{allowed[0]}")


@pytest.mark.parametrize(
    ("constraint", "cause"),
    [
        ({"grammar": 'start ::= "a"'}, "no rule named root"),
        ({"grammar": 'root ::= "a"\nb ::= ("c"'}, r"line 2.*expected \)"),
        ({"grammar": "root ::= <think>"}, "line 1, near '<think>'"),
        ({"grammar": "root ::= [z-a]"}, "backwards"),
        ({"grammar": "root ::= " + "(" * 99}, "64 deep"),
        ({"regex": "(a"}, "^the regular expression cannot be enforced: .*unclosed group"),
        ({"regex": "a", "grammar": "b"}, "only one of"),
    ],
)
def test_a_wrong_grammar_is_explained(constraint, cause):
    with pytest.raises(ggplug.InputError, match=cause):
        Chat(TEMPLATES["qwen"]).start(constraint).grammar()
