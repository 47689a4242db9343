"""Each template's calls, through the grammar and the parser that are derived from it."""

import json
import random
import re
from itertools import takewhile

import jsonschema
import pytest

import ggplug
from support.call_templates import PUBLISHED, TEMPLATES
from support.grammars import HELLO, Chat, function
from support.tiny_model import TURN_END

pytestmark = pytest.mark.usefixtures("no_trials")

# MiroThinker's needs macros to see their caller's variables, which Jinja's do not.
WITHOUT_CALLS = ("gemma-2", "Phi-3.5", "rwkv", "SmolLM3", "MiroThinker")
SOURCES = TEMPLATES | {
    path.stem: path.read_text(encoding="utf-8")
    for path in sorted(PUBLISHED.glob("*.jinja"))
    if not any(name in path.stem for name in WITHOUT_CALLS)
}
TURN_ENDS = (
    r"<\|(?:im_end|eo[tm]_id|call|end_of_text|message_sep|(?:END|START)_OF_TURN_TOKEN)\|>|<turn\|>|"
    r"<\|tool_response>|<｜end▁of▁sentence｜>|<sep>|\n<\|end\|>\n<\|im"
)
TEXT, NUMBER = {"type": "string", "description": "A text"}, {"type": "number", "description": "A"}
PROPERTIES = {
    "text": TEXT,
    "text_2": TEXT,
    "unit": TEXT | {"enum": ["°C", "°F"]},
    "count": NUMBER | {"type": "integer"},
    "ratio": NUMBER,
    "flag": NUMBER | {"type": "boolean"},
    "list": NUMBER | {"type": "array", "items": TEXT},
    "tree": NUMBER | {"type": "object", "additionalProperties": {"type": "array", "items": {}}},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": []}
TOOLS = [function(name, SCHEMA, description="Does it") for name in ("find", "find_all", "a.b")]
PIECES = [
    *(
        "word",
        " ",
        "\n",
        "\t",
        "é",
        "想",
        "🦙",
        '"',
        "'",
        "\\",
        "\\n",
        "{",
        "}",
        "[",
        "]",
        ",",
        ":",
    ),
    *("1", "true", "null", "None", "<", "</tool_call>", "<tool_call>", "</parameter>", "</think>"),
    *("[TOOL_CALLS]", "<|end|>", "</function>", "<arg_value>", ")]", "<tool_call|>", ">>>", "```"),
]


def random_arguments(draw, has_markers):
    def text():
        pieces = PIECES if has_markers else PIECES[:-13]
        return "".join(draw.choices(pieces, k=draw.randrange(5)))

    def anything(depth):
        kinds = [text, draw.random, lambda: draw.choice([None, True, False, -7, {}, []])]
        kinds += [lambda: [anything(depth - 1)], lambda: {"k é": anything(depth - 1)}] * depth
        return draw.choice(kinds)()

    values = {
        "text": text(),
        "text_2": text(),
        "unit": draw.choice(["°C", "°F"]),
        "count": draw.randrange(-5, 500),
        "ratio": draw.choice([0.5, -1e-07, 3]),
        "flag": draw.random() < 0.5,
        "list": [text() for _ in range(draw.randrange(3))],
        "tree": {key: [anything(2)] for key in draw.sample(["a", "b c", "é"], draw.randrange(3))},
    }
    return dict(draw.sample(list(values.items()), draw.choice([0, 1, 2, 8])))


def calling(calls):
    made = [
        {"id": f"abcdefgh{n}", "type": "function", "function": {"name": name, "arguments": own}}
        for n, (name, own) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": made}


def written(chat, calls):
    """What a model writes for these calls, if it writes as its template does."""
    variables = {"tools": TOOLS, "add_generation_prompt": False}
    turn = chat.template.render([*HELLO, calling(calls)], variables).rpartition("Hello")[2]
    turns, markup = chat.template.turns, chat.markup
    lead, name, rest = turn.partition(calls[0][0])
    rest = re.split(TURN_ENDS, rest)[0]
    return (markup.thinking.end if markup.is_thinking else "") + turns.opened(lead) + name + rest


@pytest.mark.parametrize("controls", [False, True], ids=["text", "controls"])
@pytest.mark.parametrize("name", SOURCES)
def test_a_call_that_the_template_writes_is_accepted_and_read_back(name, controls):
    chat, draw = Chat(SOURCES[name], controls).start(tools=TOOLS), random.Random(name)
    is_parallel = bool(chat.markup.format.next)
    # This one closes a turn's calls only if there are two.
    counts = [2] if "Distill-Llama" in name else [1, 2, 3] if is_parallel else [1]
    for number in range(4):
        calls = [
            (draw.choice(TOOLS)["function"]["name"], random_arguments(draw, number % 2))
            for _ in range(draw.choice(counts))
        ]
        tags = chat.markup.format.tags
        texts = [value for _, own in calls for value in own.values() if isinstance(value, str)]
        # Bare text has no escape for its own end.
        if tags and tags.has_bare_text and any(tags.end in text + tags.end[:-1] for text in texts):
            continue
        text = written(chat, calls)
        assert chat.accepts(text), text
        for cuts in (None, (), draw.sample(range(len(text)), 9)):
            assert chat.read(text, cuts) == ("", "", calls), text


@pytest.mark.parametrize("name", SOURCES)
def test_whatever_the_grammar_allows_is_read_as_calls_that_meet_the_schema(name):
    schema = SCHEMA | {"required": ["unit"], "additionalProperties": False}
    tools = [function("find", schema, description="")]
    chat = Chat(SOURCES[name], controls=True).start(tools=tools, tool_choice="required")
    draw, tags = random.Random(name), chat.markup.format.tags
    endings = [TURN_END, *chat.ids(f'"<|"|>]}}{tags.end if tags else ""}')]
    for _ in range(2):
        grammar, ids = (
            chat.grammar(),
            chat.ids(chat.markup.is_thinking * "".join(chat.markup.thinking or ())),
        )
        for token in ids:
            grammar.accept(token)
        ending = []
        while TURN_END not in ids[-1:]:
            allowed = grammar.allowed().tolist()
            if len(allowed) > 100 and not ending and draw.random() < 0.3:  # In a text
                ending = chat.ids(tags.end) if tags and tags.end and draw.random() < 0.5 else []
                ending = ending or [draw.choice(endings[1:])]
                ending = chat.ids(chat.markup.thinking.end) if is_thinking(chat, ids) else ending
            wanted = ending.pop(0) if ending else draw.choice([*endings, *allowed[:40]])
            ids.append(wanted if wanted in allowed else draw.choice(allowed))
            grammar.accept(ids[-1])
        _, text, calls = chat.read(ids[:-1])
        assert (text, bool(calls)) == ("", True)
        for _, arguments in calls:
            jsonschema.validate(arguments, schema)


def is_thinking(chat, ids):
    text, thinking = chat.tokenizer.decode(ids, special=True), chat.markup.thinking
    return thinking and text.lstrip().startswith(thinking.start) and thinking.end not in text


@pytest.mark.parametrize("name", SOURCES)
def test_a_second_turn_shows_tools_calls_and_results_after_the_first_prompt(name):
    chat = Chat(SOURCES[name], controls=True)
    message = calling([("find", {"text": "Oslo"}), ("find_all", {"text": "Lima"})])
    for number, call in enumerate(message["tool_calls"]):
        call["id"] = f"call_of_another_server_{number}"
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": text}
        for call, text in zip(message["tool_calls"], ("Snowy", "Foggy"), strict=True)
    ]
    first, second = (chat.prompt(m, tools=TOOLS)[0] for m in (HELLO, [*HELLO, message, *results]))
    shared = list(takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))
    assert "Hello" in chat.tokenizer.decode(first[: len(shared)])
    text = chat.tokenizer.decode(second)
    assert all(word in text for word in ("Does it", "Oslo", "Lima", "Snowy", "Foggy"))


@pytest.mark.parametrize("name", SOURCES)
def test_a_later_system_message_and_a_call_that_was_cut_short_reach_the_model(name):
    chat, cut = Chat(SOURCES[name]), calling([("find", '{"text": "cut sho')])
    result = {"role": "tool", "tool_call_id": "abcdefgh0", "content": "Failed"}
    rules = [{"role": role, "content": f"Rule {n}"} for n, role in enumerate(["system"] * 3)]
    messages = [*rules[:2], *HELLO, cut, result, *HELLO, {"role": "assistant", "content": "Hi"}]
    text = chat.tokenizer.decode(chat.prompt([*messages, rules[2], *HELLO], tools=TOOLS)[0])
    assert all(word in text for word in ("Rule 0", "Rule 1", "Rule 2", "cut sho"))


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_arguments_of_a_call_that_is_cut_short_are_a_prefix_of_the_whole(name):
    chat = Chat(SOURCES[name]).start(tools=TOOLS)
    arguments = {"text": 'né\n</p"', "flag": True, "tree": {"a": [None, 1.5, {}]}, "count": 12}
    ids = chat.ids(written(chat, [("find", arguments)]))
    whole = "".join(delta.arguments for delta in chat.deltas(ids))
    assert json.loads(whole) == arguments
    for end in range(len(chat.markup.format.openings[0].trigger) + 4, len(ids)):
        deltas = chat.deltas(ids[:end])
        assert whole.startswith("".join(delta.arguments for delta in deltas))
        assert not any(delta.text for delta in deltas)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_long_argument_streams(name):
    chat = Chat(SOURCES[name]).start(tools=TOOLS)
    deltas = chat.deltas(chat.ids(written(chat, [("find", {"text": "word " * 40})])))
    assert max(len(delta.arguments) for delta in deltas) < 20


def test_an_id_that_the_model_wrote_is_spelled_in_the_next_prompt():
    chat, text = Chat(TEMPLATES["ids"]).start(tools=TOOLS), "[CALL]find[ID]Xy12345ab[ARGS]{}"
    ids = [delta.call_id for delta in chat.deltas(chat.ids(text * 2)) if delta.tool]
    message = calling([("find", {})])
    message["tool_calls"][0]["id"] = ids[0]
    assert ids[0] != ids[1]
    assert text in chat.tokenizer.decode(chat.prompt([*HELLO, message], tools=TOOLS)[0])


@pytest.mark.parametrize(
    ("reply", "reasoning", "text"),
    [
        ("<|channel|>commentary to=functions.find <|constrain|>json<|message|>", "", ""),
        ("{0}Hm.{1}<|channel|>analysis to=functions.find json<|message|>", "Hm.", ""),
        ("{0}Hm.{1} to=functions.find<|channel|>commentary json<|message|>", "Hm.", ""),
        (
            "<|channel|>commentary<|message|>Wait.{1}"
            "<|channel|>commentary to=functions.find<|message|>",
            "",
            "Wait.",
        ),
    ],
)
def test_gpt_oss_calls_in_its_own_ways(reply, reasoning, text):
    source = TEMPLATES["qwen"].replace(
        "{{ m.content }}",
        "<|channel|>final<|message|>{{ m.content }}{# <|end|><|start|><|return|> #}",
    )
    chat = Chat(source, controls=True).start(tools=TOOLS)
    reply = reply.format(*chat.markup.thinking) + '{"count":1}'
    assert chat.accepts(reply)
    assert chat.read(reply) == (reasoning, text, [("find", {"count": 1})])
    assert chat.accepts("<|channel|>final<|message|>to=functions.find")
    assert not chat.start(tools=TOOLS, tool_choice="none").accepts(reply)


def test_only_allowed_tools_can_be_called():
    allowed = {"mode": "required", "tools": TOOLS[1:2]}
    chat = Chat(TEMPLATES["qwen"])
    chat.start(tools=TOOLS, tool_choice={"type": "allowed_tools", "allowed_tools": allowed})
    accepted = [chat.accepts(written(chat, [(name, {})])) for name in ("find", "find_all")]
    assert (*accepted, chat.accepts("Text")) == (False, True, False)


def test_a_template_without_tools_refuses_them_unless_none_is_to_be_called():
    chat = Chat("{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}")
    with pytest.raises(ggplug.InputError, match="no way of calling tools"):
        chat.prompt(tools=TOOLS)
    messages = [*HELLO, calling([("find", {"text": "Oslo"})]), *HELLO]
    assert "Oslo" in chat.tokenizer.decode(
        chat.prompt(messages, tools=TOOLS, tool_choice="none")[0]
    )


def test_a_files_second_template_is_for_chats_with_tools():
    chat = Chat("plain {{ messages[0].content }}")
    keys = dict(chat.text.metadata) | {"tokenizer.chat_template.tool_use": TEMPLATES["qwen"]}
    chat.text.metadata = type(chat.text.metadata)(keys)
    plain, tooled = (chat.tokenizer.decode(chat.prompt(tools=own)[0]) for own in (None, TOOLS))
    assert (plain, "find_all" in tooled) == ("plain Hello", True)
