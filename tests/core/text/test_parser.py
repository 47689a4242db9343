import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ggplug.chat.markup import reply_markup
from ggplug.chat.parser import ReplyParser
from support.call_templates import TEMPLATES
from support.grammars import Chat, function

TOOLS = [function("f", {"properties": {"a": {"type": "string"}}}), function("f2")]
FINAL = "<|channel|>final<|message|>"
CHANNELS = "{% for m in messages %}{{ loop.index0 * '" + FINAL + "' }}{{ m.content }}{% endfor %}"
THOUGHT = "<|channel|>analysis<|message|>a<|end|><|start|>assistant"
WRAPPED = "{% for m in messages %}{{ loop.index0 * '<say>' }}{{ m.content }}</say>{% endfor %}"
MUSING = "{{ messages[0].content }}{% for m in messages[1:] %}<muse>{{ m.reasoning }}</muse><say>"
MUSING += "{{ m.content }}{% endfor %}"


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
        (CHANNELS, "", f"{THOUGHT}{FINAL}b", "a", "b"),
        (CHANNELS, "", f"{THOUGHT}{THOUGHT}<|channel|>fin", "aa", ""),
        (CHANNELS, "", f"{FINAL}b", "", "b"),
        (WRAPPED, "", "<say>a</say> b</say>", "", "a</say> b"),
    ],
)
def test_reasoning_is_kept_apart(mention, prompt_end, text, reasoning, answer):
    markup = reply_markup(Chat(mention).template, prompt_end, None)
    assert_any_cuts_give(markup, text, (reasoning, answer, ""))


@pytest.mark.parametrize(
    ("style", "reasoning", "answer"),
    [("none", "", "<think>\na\n</think>\n\nb"), ("deepseek-legacy", "a", "<think>a</think>b")],
)
def test_or_it_stays_in_the_text(style, reasoning, answer):
    markup = Chat(TEMPLATES["qwen"]).prompt(reasoning_format=style)[1]
    assert_any_cuts_give(markup, "<think>\na\n</think>\n\nb", (reasoning, answer, ""))


@pytest.mark.parametrize(
    ("family", "text", "answer", "calls"),
    [
        ("qwen", 'a\n<tool_call>\n{"name": "f2", "arguments": {}}\n</tool_call>', "a", "f2({}"),
        ("qwen", '<tool_call>\n{"name": "f", "arguments": {"a": "cut', "", 'f({"a": "cut'),
        ("qwen", "a <tool_ \n", "a <tool_ \n", ""),
        ("llama", ' {"name": "f", "parameters": {"b": [{}]}}', "", 'f({"b": [{}]}'),
        ("llama", '{"name": 1}', '{"name": 1}', ""),
        ("python", "[first, f(x)]", "[first, f(x)]", ""),
    ],
)
def test_calls_are_found(family, text, answer, calls):
    markup = Chat(TEMPLATES[family]).prompt(tools=TOOLS)[1]
    assert_any_cuts_give(markup, text, ("", answer, calls))
