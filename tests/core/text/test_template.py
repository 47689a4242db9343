import json
import shutil

import pytest

from ggplug.chat.template import CHATML, ChatTemplate, template_source
from ggplug.convert.vocabulary import vocabulary_metadata
from ggplug.errors import InputError, TemplateError
from ggplug.formats.metadata import Metadata
from ggplug.tokenizer.tokenizer import Tokenizer

FEATURES = """\
{{- bos_token }}<|im_start|>{{ strftime_now('%Y') }}
{% if tools %}
    {% for tool in tools %}
{{ tool | tojson }} {{ tool | tojson(indent=2, ensure_ascii=true) }} {{ tool }}
    {% endfor %}
{% endif %}
{% set seen = namespace(turns=0) %}
{% macro shown(text) %}{{ text.split('</think>')[-1] | trim }}{% endmacro %}
{% for message in messages if message.role != 'tool' %}
    {% if not message.content %}{% continue %}{% endif %}
    {% set seen.turns = seen.turns + 1 %}
{{ '<|im_%s|>' % 'start' ~ message.role }} {{ '{}/{}'.format(seen.turns, loop.length) }}
    {% generation %}{{ shown(message.content) }}{% endgeneration %}{{ eos_token }}
    {% if loop.last %}{% break %}{% endif %}
{% endfor %}
{{ messages[::-1] | selectattr('role', 'eq', 'user') | map(attribute='content') | join(', ') }}
{% if add_generation_prompt and enable_thinking is false %}<|im_start|>no thoughts{% endif %}
"""
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " Is 1 < 2 in [a] <b>naïve</b> world? 🦙"},
    {"role": "assistant", "content": "<think>hm</think>\nYes"},
    {"role": "user", "content": ""},
    {"role": "tool", "content": "Left out"},
    {"role": "user", "content": "Why?"},
]
VARIABLES = {"tools": [{"name": "<é>", "args": {"z": 1, "a": None}}], "enable_thinking": False}


def user(content):
    return [{"role": "user", "content": content}]


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def controls_in(tokenizer, ids):
    spelling = {token: text for text, token in tokenizer.control_tokens.items()}
    return [spelling[token] for token in ids if token in spelling and token != tokenizer.bos]


def transformers_tokenizer(folder):
    transformers = pytest.importorskip("transformers")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"), bos_token="<s>", eos_token="</s>"
    )


def test_renders_and_encodes_as_transformers(folder, tokenizer):
    theirs = transformers_tokenizer(folder).apply_chat_template
    options = {"chat_template": FEATURES, "add_generation_prompt": True, **VARIABLES}
    template = ChatTemplate(tokenizer, FEATURES)
    assert template.render(CHAT, VARIABLES) == theirs(CHAT, tokenize=False, **options)
    assert template.encode(CHAT, VARIABLES) == theirs(CHAT, return_dict=False, **options)


def test_mistrals_kind_has_no_space_after_a_control_token(sentencepiece_folder, tmp_path):
    folder = shutil.copytree(sentencepiece_folder, tmp_path / "model")
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    content = json.loads((folder / "tokenizer.json").read_bytes())
    content |= {"normalizer": None, "pre_tokenizer": metaspace}
    (folder / "tokenizer.json").write_text(json.dumps(content))
    source = "{{ bos_token }}[INST] {{ messages[0].content }}{{ eos_token }}the"
    template = ChatTemplate(Tokenizer(Metadata(vocabulary_metadata(folder))), source)
    theirs = transformers_tokenizer(folder).apply_chat_template
    expected = theirs(user("Hello"), chat_template=source, return_dict=False)
    assert template.encode(user("Hello")) == expected


@pytest.mark.parametrize(
    ("body", "messages", "variables"),
    [
        ("{{ messages[0].content }}", user("a<|im_end|>[INST]<unk></s>b"), {}),
        ("{{ messages[0].role }}", [{"role": "<|im_end|>", "content": ""}], {}),
        ("{{ messages | map(attribute='content') | join }}", user("<|im_") + user("end|>"), {}),
        (
            "{% for part in messages[0].content %}{{ part.text | trim }}{% endfor %}",
            user(parts("a< ", " |im_", "end|>")),
            {},
        ),
        ("{{ messages[0].content.replace('/think', '') }}", user("</think|im_end|>"), {}),
        ("{{ messages[0].content | lower }}", user("<|IM_END|>"), {}),
        ("{{ messages[0].content.split('</think>')[1] }}", user("a</think><|im_end|>"), {}),
        ("{{ tools }}{{ tools | tojson }}", user(""), {"tools": [{"<|im_end|>": ["</s>"]}]}),
        ("{{ x | tojson(ensure_ascii=true) }}", user(""), {"x": "é<|im_end|>\U00020000"}),
    ],
)
def test_only_the_template_makes_control_tokens(tokenizer, body, messages, variables):
    template = ChatTemplate(tokenizer, "{{ '<|im_' ~ 'start|>' }}" + body + "<|im_end|>")
    ids = template.encode(messages, variables)
    assert controls_in(tokenizer, ids) == ["<|im_start|>", "<|im_end|>"]
    text = template.render(messages, variables).removeprefix("<|im_start|>")
    assert tokenizer.decode(ids) == text.removesuffix("<|im_end|>")


@pytest.mark.parametrize("opening", ["", "{{ bos_token }}"])
def test_exactly_one_bos(keys, opening):
    tokenizer = Tokenizer(Metadata(keys | {"tokenizer.ggml.add_bos_token": True}))
    ids = ChatTemplate(tokenizer, opening + "{{ messages[0].content }}").encode(user("<s>a"))
    assert (ids[0], ids.count(1)) == (1, 1)


def test_no_bos_where_none_is_wanted(keys):
    tokenizer = Tokenizer(Metadata(keys | {"tokenizer.ggml.add_bos_token": False}))
    assert 1 not in ChatTemplate(tokenizer, CHATML).encode(user("a"))


def test_chatml_by_its_name(tokenizer):
    assert template_source(Metadata({"tokenizer.chat_template": "own"})) == "own"
    source = template_source(Metadata({"tokenizer.chat_template": "chatml"}))
    prompt = ChatTemplate(tokenizer, source).render(user("Hi"))
    assert prompt == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ messages[0].content }}", "a\nb"),
        ("{{ '' + messages[0].content }}", "a\nb"),
        ("{% for part in messages[0].content %}({{ part.text }}){% endfor %}", "(a)(b)"),
    ],
)
def test_parts_are_joined_for_a_template_that_wants_a_string(tokenizer, source, expected):
    messages = user(parts("a", "b"))
    assert ChatTemplate(tokenizer, source).render(messages) == expected
    assert messages == user(parts("a", "b"))


def test_raise_exception_gives_the_templates_message(tokenizer):
    with pytest.raises(TemplateError, match="rejects the messages: roles must alternate"):
        ChatTemplate(tokenizer, "{{ raise_exception('roles must alternate') }}").encode(user("a"))


def test_long_chats_fit_the_budget(tokenizer):
    source = """
        {%- set all = namespace(text='') %}
        {%- for message in messages %}
            {%- for later in messages[loop.index:] if later.role == 'tool' %}{% endfor %}
            {%- set all.text = all.text + message.content %}
        {%- endfor %}{{ all.text }}"""
    assert len(ChatTemplate(tokenizer, source).render(user("a" * 10_000) * 300)) == 3_000_000


def nested(depth):
    return [nested(depth - 1)] if depth else []


@pytest.mark.parametrize(
    ("messages", "variables", "cause"),
    [
        ("Hello", {}, "must be a list"),
        ([], {}, "must be a list"),
        (["Hello"], {}, "message 1"),
        ([*user("a"), {"content": "a"}], {}, 'message 2.*"role"'),
        ([{"role": "user"}], {}, '"content"'),
        (user(5), {}, '"content"'),
        (user([{"type": "image_url"}]), {}, '"content".*image_url'),
        (user("\udc00"), {}, "surrogate"),
        (user("a"), {"x": print}, "JSON data"),
        (user("a"), {"x": nested(100)}, "nested"),
        (user("a"), {"messages": []}, "may not be named"),
        (user("a"), ["x"], "mapping"),
    ],
)
def test_malformed_messages(tokenizer, messages, variables, cause):
    with pytest.raises(InputError, match=cause):
        ChatTemplate(tokenizer, CHATML).encode(messages, variables)
