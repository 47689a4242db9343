import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ggplug.chat.markup import LLAMA3, QWEN_JSON, QWEN_TAGS, Markup, reply_markup
from ggplug.chat.messages import Calls, Tool
from ggplug.chat.parser import ReplyParser
from ggplug.chat.template import ChatTemplate
from ggplug.formats.metadata import Metadata
from ggplug.tokenizer.tokenizer import Tokenizer
from support.tiny_model import tiny_metadata

PROPERTIES = {"a": {"type": ["string", "null"]}, "b": {"type": "array"}}
CALLS = Calls((Tool("f", {"properties": PROPERTIES}), Tool("f2", {})))
TAGS = "<parameter=a>\n{}\n</parameter>\n<parameter=b>\n[1]\n</parameter>\n"
FINAL = "<|channel|>final<|message|>"
MUSING = "{% for m in messages[1:] %}<muse>{{ m.reasoning }}</muse><say>{{ m.content }}{% endfor %}"


def read(markup, text, cuts):
    """The reasoning, the answer, and the calls as name(arguments."""
    # Half a character is held back until the reply ends.
    text, last = text.removesuffix("\ufffd"), "\ufffd" * text.endswith("\ufffd")
    parser, edges = ReplyParser(markup), sorted({0, *(it % len(text) for it in cuts)})
    pieces = [text[start:stop] for start, stop in zip(edges, [*edges[1:], None], strict=True)]
    deltas = [it for piece in pieces for it in parser.push(piece)] + parser.push(last, is_last=True)
    return (
        "".join(it.reasoning for it in deltas),
        "".join(it.text for it in deltas),
        "".join(f"{it.tool}(" if it.tool else it.arguments for it in deltas),
    )


def assert_any_cuts_give(markup, text, expected):
    @settings(max_examples=15, deadline=None, database=None)
    @given(st.lists(st.integers(0, 200)))
    def check(cuts):
        assert read(markup, text, cuts) == expected

    assert read(markup, text, range(len(text))) == expected
    check()


@pytest.mark.parametrize(
    ("mention", "prompt_end", "text", "reasoning", "answer"),
    [
        ("</think>", "", "\n<think>\na < b\n</think>\n\n c ", "a < b", "c "),
        ("</think>", "<think>\n", "a</think>b</think>", "a", "b</think>"),
        ("</think>", "", "<think>cut short </thi", "cut short", ""),
        ("</think>", "", " <thin", "", " <thin"),
        ("</think>", "", "No <think>a</think>", "", "No <think>a</think>"),
        ("</think>", "</think>\n\n", "<think>a", "", "<think>a"),
        ("nothing", "", "<think>a</think>", "", "<think>a</think>"),
        ("<seed:think></seed:think>", "", "<seed:think>a</seed:think>b", "a", "b"),
        ("[THINK][/THINK]", "", "[THINK]a[/THINK]b", "a", "b"),
        (MUSING, "", "<muse>a</muse><say>b", "a", "b"),
        ("<|channel>", "", "<|channel>thought\na<channel|>b", "a", "b"),
        (FINAL, "", f"<|channel|>analysis<|message|>a<|end|><|start|>assistant{FINAL}b", "a", "b"),
        (FINAL, "", f"{FINAL}b", "", "b"),
    ],
)
def test_reasoning_is_kept_apart(mention, prompt_end, text, reasoning, answer):
    markup = reply_markup(
        ChatTemplate(Tokenizer(Metadata(tiny_metadata())), mention), prompt_end, None
    )
    assert_any_cuts_give(markup, text, (reasoning, answer, ""))


@pytest.mark.parametrize(
    ("format_", "text", "answer", "calls"),
    [
        (QWEN_JSON, 'a\n<tool_call>\n{"name": "f2", "arguments": {}}\n</tool_call>', "a", "f2({}"),
        (QWEN_JSON, '<tool_call>\n{"name": "f", "arguments": {"a": "cut', "", 'f({"a": "cut'),
        (QWEN_JSON, "a <tool_ \n", "a <tool_ \n", ""),
        (
            QWEN_TAGS,
            "<tool_call>\n<function=f>\n" + TAGS.format('"\n1') + "</function>\n</tool_call>",
            "",
            r'f({"a": "\"\n1", "b": [1]}',
        ),
        (
            QWEN_TAGS,
            "<tool_call>\n<function=f>\n" + TAGS.format("null"),
            "",
            'f({"a": null, "b": [1]',
        ),
        (LLAMA3, ' {"name": "f", "parameters": {"b": [{}]}}', "", 'f({"b": [{}]}'),
        (LLAMA3, '{"name": 1}', '{"name": 1}', ""),
    ],
)
def test_calls_are_found(format_, text, answer, calls):
    assert_any_cuts_give(Markup(calls=CALLS, format=format_), text, ("", answer, calls))


@pytest.mark.parametrize(
    ("format_", "text"),
    [
        (
            QWEN_JSON,
            '<tool_call>\n{"name": "f", "arguments": {"a": "ré}", "b": [{}]}}\n</tool_call>',
        ),
        (
            QWEN_TAGS,
            "<tool_call>\n<function=f>\n" + TAGS.format("né\n</p") + "</function>\n</tool_call>",
        ),
        (
            QWEN_TAGS,
            "<tool_call>\n<function=f>\n" + TAGS.format("None") + "</function>\n</tool_call>",
        ),
        (LLAMA3, '{"name": "f", "parameters": {"a": "ré}", "b": [{}]}}'),
    ],
)
def test_the_arguments_of_a_call_that_is_cut_short_are_a_prefix_of_the_whole(format_, text):
    markup, data = Markup(calls=CALLS, format=format_), text.encode()
    whole = read(markup, text, [])[2]
    assert json.loads(whole.removeprefix("f("))["b"]
    for end in range(len(format_.start) + 1, len(data)):
        cut = data[:end].decode(errors="replace")
        _, answer, calls = read(markup, cut, range(len(cut)))
        assert whole.startswith(calls), cut
        assert not (format_.start and answer), cut
