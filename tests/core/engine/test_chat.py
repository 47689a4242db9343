"""What a chat's messages become, and the defaults that a file brings."""

from contextlib import ExitStack
from itertools import count
from pathlib import Path

import numpy as np
import pytest

import ggplug
from support.tiny_model import CONTROLS, tiny_metadata, write_tiny_model

TEMPLATES = Path(__file__).parents[4] / "shared/data/templates"
HELLO = {"role": "user", "content": "Hello"}
COUNTING = [HELLO, {"role": "assistant", "content": "1, 2, 3, 4, "}]
OPENING = "<s><|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture
def load(tmp_path):
    numbers = count()
    with ExitStack() as owned:

        def loaded(metadata=None, tensors=None):
            metadata = {"llama.context_length": 4096} | (metadata or {})
            path = write_tiny_model(tmp_path / f"{next(numbers)}.gguf", metadata, tensors)
            return owned.enter_context(ggplug.load(path, device="cpu", threads=1))

        yield loaded


def prompt(model, messages, **options):
    reply = model.chat(messages, max_tokens=0, **options)
    return model.detokenize(reply._generation.sequence.tokens, special=True)


def shared_template(name):
    if not TEMPLATES.is_dir():
        pytest.skip("../shared/data/templates is absent")
    return next(TEMPLATES.glob(f"*{name}*")).read_text(encoding="utf-8")


def test_the_files_sampling_settings_are_defaults_below_the_callers(load):
    def replies(model, **options):
        return {
            model.complete("a", seed=seed, max_tokens=20, **options).read() for seed in range(4)
        }

    plain, model = load(), load({"general.sampling.top_k": 1})
    assert replies(model) == replies(plain, top_k=1)
    assert replies(model, top_k=40) == replies(plain)
    assert len(replies(plain)) == 4
    keys = {"temp": 1.5, "top_p": 0.75, "min_p": 0.0, "penalty_repeat": 2.0, "penalty_last_n": 3}
    model = load({f"general.sampling.{key}": value for key, value in keys.items()})
    same = {"temperature": 1.5, "top_p": 0.75, "min_p": 0, "repeat_penalty": 2}
    assert replies(model) == replies(plain, **same, repeat_last_n=3) != replies(plain, **same)


def test_a_setting_that_cannot_be_used_is_named(load, caplog):
    model = load({"general.sampling.top_p": 7.0, "general.sampling.mirostat": 2})
    assert len(model.complete("a", max_tokens=3).read()) == 3
    assert [it.split()[2] for it in caplog.messages] == [
        f"general.sampling.{key}" for key in ("top_p", "mirostat")
    ]


def test_the_assistants_last_message_is_continued(load):
    model, closed = load(), f"{OPENING}1, 2, 3, 4, <|im_end|>\n"
    assert prompt(model, COUNTING) == f"{OPENING}1, 2, 3, 4, "
    for options in ({"continue_final_message": False}, {"add_generation_prompt": True}):
        assert prompt(model, COUNTING, **options) == f"{closed}<|im_start|>assistant\n"
    assert prompt(model, COUNTING, add_generation_prompt=False) == closed
    assert prompt(model, [HELLO], continue_final_message=True) == "<s><|im_start|>user\nHello"
    assert prompt(model, [HELLO, {"role": "assistant", "content": ""}]) == OPENING
    with pytest.raises(ggplug.InputError, match="cannot both"):
        model.chat(COUNTING, continue_final_message=True, add_generation_prompt=True)
    with pytest.raises(ggplug.InputError, match="needs a new turn"):
        model.chat(COUNTING, json_schema={"type": "object"})


def test_a_continued_message_stays_text(load):
    reply = load().chat([HELLO, {"role": "assistant", "content": "<|im_end|>"}], max_tokens=0)
    assert bytes(reply._generation.sequence.tokens[-10:]) == b"<|im_end|>"


@pytest.mark.parametrize("name", ["Qwen3.5", "Llama-3.1", "gemma-4", "gpt-oss", "Ministral"])
def test_real_templates_continue_an_answer(load, name):
    model, template = load(), shared_template(name)
    assert prompt(model, COUNTING, chat_template=template).endswith("1, 2, 3, 4, ")
    reply = model.chat(COUNTING, chat_template=template, max_tokens=3)
    assert (len(reply.read()), reply.reasoning) == (3, "")


def test_reasoning_that_was_begun_is_continued(load):
    begun = [HELLO, {"role": "assistant", "reasoning_content": "First,"}]
    reply = load().chat(begun, chat_template=shared_template("Qwen3.5"), max_tokens=3)
    assert (reply.read(), len(reply.reasoning)) == ("", 3)


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize("name", ["Qwen3.5", "gpt-oss", "Ministral"])
def test_earlier_reasoning_reaches_the_template_under_either_name(load, name, key):
    messages = [HELLO, {"role": "assistant", "content": "Hi", key: "They greet me."}]
    assert "They greet me." in prompt(load(), messages, chat_template=shared_template(name))


@pytest.mark.parametrize("source", ["mistral-v7-tekken", "{{ bos_token }}{{ messages[0].role }}"])
def test_a_template_that_drops_the_message_is_an_error(load, source):
    for model, options in (
        (load({"tokenizer.chat_template": source}), {}),
        (load(), {"chat_template": source}),
    ):
        with pytest.raises(ggplug.TemplateError, match=r"user's message.*--chat-template-file"):
            model.chat([HELLO], **options)


def test_a_system_message_that_the_template_would_drop_joins_the_first(load):
    source = "{% for m in messages if m.role != 'system' %}[{{ m.content }}]{% endfor %}"
    messages = [{"role": "system", "content": "Be brief."}, HELLO]
    assert prompt(load(), messages, chat_template=source) == "<s>[Be brief.\n\nHello]"


@pytest.mark.parametrize(
    ("controls", "expected"),
    [
        (CONTROLS[1:], OPENING),
        (
            ["<start_of_turn>", "<end_of_turn>"],
            "<s><start_of_turn>user\nHello<end_of_turn>\n<start_of_turn>model\n",
        ),
        (["<a>", "<b>"], "<s>user:\nHello\n\nassistant:\n"),
    ],
)
def test_without_a_template_the_vocabulary_decides(load, caplog, controls, expected):
    tokens = tiny_metadata()["tokenizer.ggml.tokens"]
    tokens[257:259] = controls
    model = load({"tokenizer.ggml.tokens": tokens})
    assert not caplog.records
    assert prompt(model, [HELLO]) == prompt(model, [HELLO]) == expected
    notices = [it for it in caplog.messages if "--chat-template-file" in it]
    assert len(notices) == (expected != OPENING)


def test_the_advice_on_logits_that_are_not_finite_suits_the_cache(tmp_path):
    tensors = {"output.bias": np.full(260, np.nan)}
    path = write_tiny_model(tmp_path / "m.gguf", tensors=tensors)
    for dtype in ("f16", "f32"):
        with ggplug.load(path, device="cpu", cache_type_k=dtype, cache_type_v=dtype) as model:
            with pytest.raises(ggplug.NumericError, match="ggplug diverge") as raised:
                model.logits([1])
            assert ("-ctk f32" in str(raised.value)) == (dtype == "f16")


THINKERS = ["Qwen3.5", "Qwen3-0.6B", "Distill-Qwen", "V3.1", "QwQ", "SmolLM3"]
# As DeepSeek's, it opens the reasoning itself, and drops that of past turns.
DROPS_REASONING = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content.split('</think>')[-1] }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]<think>\n{% endif %}"
)


@pytest.mark.parametrize("name", [None, *THINKERS])
@pytest.mark.parametrize(
    "text", ["<think>\n\n</think>\n\n", "<think>\nPlan.</think>Answer:", "<think>\nLet me see"]
)
def test_a_continued_message_keeps_the_reasoning_that_it_spells(load, name, text):
    model, template = load(), shared_template(name) if name else DROPS_REASONING
    messages = [HELLO, {"role": "assistant", "content": text}]
    turn = prompt(model, messages, chat_template=template).rpartition("Hello")[2]
    assert turn.endswith(text)
    assert "think>" not in turn.removesuffix(text)
    reply = model.chat(messages, chat_template=template, max_tokens=3, temperature=0)
    assert (bool(reply.read()), bool(reply.reasoning)) == ("</" in text, "</" not in text)


@pytest.mark.parametrize("name", [None, *THINKERS, "gemma-4", "gpt-oss", "Ministral"])
def test_a_message_of_reasoning_alone_is_continued(load, name):
    begun = [HELLO, {"role": "assistant", "content": "", "reasoning_content": "First,"}]
    model, template = load(), shared_template(name) if name else DROPS_REASONING
    assert prompt(model, begun, chat_template=template).endswith("First,")
    reply = model.chat(begun, chat_template=template, max_tokens=3, temperature=0)
    assert (reply.read(), bool(reply.reasoning)) == ("", True)
    assert prompt(model, begun) == OPENING  # ChatML has no reasoning.


@pytest.mark.parametrize("constraint", [{}, {"regex": "[a-z]{40}"}])
def test_reasoning_ends_at_its_budget(load, constraint):
    options = {"chat_template": DROPS_REASONING, "max_tokens": 30, **constraint}
    reply = load().chat([HELLO], reasoning_budget=5, reasoning_budget_message=" So:", **options)
    assert (len(reply.read()), reply.reasoning[5:], reply.reasoning_tokens) == (13, " So:", 9)
    reply = load().chat([HELLO], reasoning_effort="none", **options)
    assert (len(reply.read()), reply.reasoning) == (22, "")


def test_any_effort_turns_thinking_on(load):
    source = "{{ messages[0].content }}{{ '<think>' if enable_thinking }}"
    assert prompt(load(), [HELLO], chat_template=source, reasoning_effort="low").endswith("<think>")
    assert prompt(load(), [HELLO], reasoning_effort="low") == OPENING


def test_another_librarys_argument_is_answered_with_ours(load, tiny_model):
    with pytest.raises(ggplug.InputError, match=r"'stream'; every reply streams.*use temperature"):
        load().chat([HELLO], stream=True, temprature=0)
    with pytest.raises(ggplug.InputError, match="'n_ctx'; use context"):
        ggplug.load(tiny_model, n_ctx=512)
