import json
from concurrent.futures import ThreadPoolExecutor
from random import Random

import numpy as np
import openai
import pytest

import ggplug
from ggplug.api.model import Model
from ggplug.chat.lazy import LazyText
from ggplug.formats.metadata import Metadata
from support.servers import HELLO, Gate, wait_until
from support.stateful_model import stateful_runner
from support.tiny_model import tiny_metadata

PROMPT = Random(0).choices(range(256), k=170)
GREEDY = {"temperature": 0, "max_tokens": 12}


def test_a_chat_is_the_same_whole_streamed_and_from_python(server, model):
    expected = model.chat(HELLO, max_tokens=12, seed=3)
    whole = server.chat(max_completion_tokens=12, seed=3)
    for choice in (whole.choices[0], server.streamed_chat(max_tokens=12, seed=3)):
        assert (choice.message.role, choice.message.content) == ("assistant", expected.read())
        assert choice.finish_reason == "length"
    assert (whole.object, whole.model) == ("chat.completion", "tiny")
    assert whole.usage.prompt_tokens == expected.prompt_tokens == whole.usage.total_tokens - 12


def test_usage_ends_a_stream_only_if_it_is_asked_for(server):
    *chunks, last = server.chat(stream=True, stream_options={"include_usage": True}, **GREEDY)
    assert (last.choices, last.usage.completion_tokens) == ([], 12)
    assert [it.choices[0].finish_reason for it in chunks] == [None] * 13 + ["length"]
    assert not any(it.usage for it in [*chunks, *server.chat(stream=True, **GREEDY)])


def test_content_may_be_parts_and_harmless_extras_are_ignored(server, model):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    extra = {"cache_prompt": True, "top_k": None, "n": 1, "mirostat": 0}
    answer = server.chat(parts, extra, user="me", store=False, metadata={"a": "b"}, **GREEDY)
    assert answer.choices[0].message.content == model.chat(HELLO, **GREEDY).read()


def test_empty_options_are_unset_and_whole_floats_are_integers(server, model):
    empty = {"stop": "", "logit_bias": [], "tools": [], "tool_choice": "", "logprobs": False}
    extra = empty | {"max_tokens": 12.0, "seed": 3.0, "reasoning_effort": "none"}
    expected = model.chat(HELLO, max_tokens=12, seed=3).read()
    assert server.chat(extra=extra).choices[0].message.content == expected
    choice = server.complete("", extra | {"stop": [""]}).choices[0]
    assert (choice.text, choice.logprobs) == (
        model.complete("", max_tokens=12, seed=3).read(),
        None,
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_body_is_read_as_curl_sends_a_saved_file(server, model, encoding):
    data = '{"prompt": "é🙂",\r\n"max_tokens": 0}\r\n'.encode(encoding)
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    usage = server.http.post("/v1/completions", content=data, headers=headers).json()["usage"]
    assert usage["prompt_tokens"] == len(model.tokenize("é🙂"))


@pytest.mark.parametrize("prompts", [["one", "two"], [[1, 2], [3]]], ids=["texts", "ids"])
def test_several_prompts_get_a_choice_each(server, model, prompts):
    expected = [model.complete(it, **GREEDY).read() for it in prompts]
    assert [it.text for it in server.complete(prompts, **GREEDY).choices] == expected
    assert server.complete(prompts[1], **GREEDY).choices[0].text == expected[1]
    streamed = ["", ""]
    for chunk in server.complete(prompts, stream=True, **GREEDY):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == expected


def test_a_prompt_makes_control_tokens_unless_it_asks_not_to(server):
    extras = ({"parse_special": False}, {})
    answers = [server.complete("<|im_end|>", it, max_tokens=0) for it in extras]
    assert [it.usage.prompt_tokens for it in answers] == [11, 2]


def test_a_stop_string_ends_a_stream(server, model):
    whole = model.chat(HELLO, **GREEDY).read()
    choice = server.streamed_chat(stop=["!", whole[4:7]], **GREEDY)
    assert (choice.message.content, choice.finish_reason) == (whole.split(whole[4:7])[0], "stop")


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty"])
def test_a_penalty_stops_repeats(server, penalty):
    options = {"temperature": 0, "max_tokens": 20}
    assert len(set(server.complete("1", **options).choices[0].text)) < 20
    assert len(set(server.complete("1", **options, **{penalty: 50}).choices[0].text)) == 20


def test_a_bias_forces_a_token_or_bans_it(server):
    assert server.complete("a", logit_bias={"33": 200}, **GREEDY).choices[0].text == "!" * 12
    first = server.complete("a", **GREEDY).choices[0].text[0]
    assert (
        first not in server.complete("a", logit_bias={ord(first): -100}, **GREEDY).choices[0].text
    )


@pytest.mark.parametrize("bias", [{}, {"113": 5}], ids=["ranked on the device", "biased"])
def test_logprobs_are_the_models_own(server, model, bias):
    choice = server.complete([1, 2], max_tokens=5, seed=1, logprobs=3, logit_bias=bias).choices[0]
    ids, given = list(choice.text.encode()), choice.logprobs
    logits = model.logits([1, 2, *ids[:-1]])[1:]
    expected = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    assert (given.tokens, given.text_offset) == (list(choice.text), [0, 1, 2, 3, 4])
    np.testing.assert_allclose(given.token_logprobs, expected[range(5), ids], atol=1e-4)
    for row, likeliest in zip(expected, given.top_logprobs, strict=True):
        best = {chr(it): row[it] for it in np.argsort(-row)[:3]}
        assert likeliest == pytest.approx(best, abs=1e-4)


def test_a_chats_logprobs_are_the_same_streamed(server):
    options = {"logprobs": True, "top_logprobs": 2, **GREEDY}
    whole = server.chat(**options).choices[0]
    entries = whole.logprobs.content
    assert bytes(byte for it in entries for byte in it.bytes).decode() == whole.message.content
    assert all(it.top_logprobs[0].logprob == it.logprob < 0 for it in entries)
    assert server.streamed_chat(**options).logprobs.content == entries


def test_one_seed_gives_one_text_alone_among_eight_and_from_a_warm_cache(own_server, tiny_model):
    def ask(server, seed=7):
        return server.complete(PROMPT[seed : seed + 70], max_tokens=30, seed=seed, temperature=1.5)

    lonely = own_server()
    alone, warm = ask(lonely), ask(lonely)
    busy = own_server(ggplug.load(tiny_model, device="cpu", threads=1, context=1024, sequences=9))
    gate = Gate(busy.model)
    with ThreadPoolExecutor(9) as pool:
        crowd = [pool.submit(ask, busy, seed) for seed in range(9)]
        wait_until(lambda: (it := busy.model.status()).running + it.waiting == 9)
        gate.let()
    assert gate.steps < 45
    assert alone.choices == warm.choices == crowd[7].result().choices
    assert len({it.result().choices[0].text for it in crowd}) == 9
    assert [it.usage.prompt_tokens_details.cached_tokens for it in (alone, warm)] == [0, 64]


@pytest.mark.parametrize(
    ("kind", "cached"),
    [
        ("full", [0, 169, 128, 64, 0]),
        ("windows", [0, 169, 128, 0, 0]),
        ("recurrent", [0, 128, 128, 0, 0]),
    ],
)
def test_a_prompt_then_its_prefix_then_an_early_change(own_server, kind, cached):
    def stateful():
        return Model(LazyText(Metadata(tiny_metadata())), stateful_runner(kind, pages=64))

    server, reused = own_server(stateful()), []
    changed = [*PROMPT[:3], PROMPT[3] ^ 1, *PROMPT[4:]]
    for prompt in (PROMPT, PROMPT, PROMPT[:140], PROMPT[:70], changed):
        answer = server.complete(prompt, {"ignore_eos": True}, logprobs=0, **GREEDY)
        with stateful() as cold:
            reply = cold.complete(prompt, ignore_eos=True, logprobs=0, **GREEDY)
            assert answer.choices[0].text == reply.read()
        expected = [it.value for it in reply.logprobs]
        assert answer.choices[0].logprobs.token_logprobs == pytest.approx(expected, abs=1e-5)
        reused.append(answer.usage.prompt_tokens_details.cached_tokens)
    assert reused == cached


def test_prompts_around_the_size_of_the_context(server):
    choice = server.complete([97] * 255).choices[0]
    assert (len(choice.text), choice.finish_reason) == (1, "length")
    for length in (256, 257):
        with pytest.raises(openai.BadRequestError, match=f"{length} tokens.*context of 256") as it:
            server.complete([97] * length, stream=True)
        assert it.value.code == "context_length_exceeded"


def test_a_schema_holds_even_a_model_that_writes_only_letters(server):
    numbers = {"type": "array", "items": {"enum": [1, 2]}, "minItems": 2, "maxItems": 3}
    properties = {"word": {"type": "string", "maxLength": 5}, "numbers": numbers}
    schema = {"properties": properties, "required": [*properties], "additionalProperties": False}
    wanted = {"type": "json_schema", "json_schema": {"schema": schema | {"type": "object"}}}
    choice = server.streamed_chat(response_format=wanted, seed=1)
    value = json.loads(choice.message.content)
    assert (choice.finish_reason, len(value["word"])) == ("stop", 5)
    assert len(value["numbers"]) in (2, 3)
    assert set(value["numbers"]) <= {1, 2}


def test_the_model_is_listed(server):
    assert [it.id for it in server.openai.models.list()] == ["tiny"]
    assert server.openai.models.retrieve("tiny").object == "model"
    with pytest.raises(openai.NotFoundError, match="the model here is tiny"):
        server.openai.models.retrieve("other")


def test_metrics_count_replies_tokens_and_errors(own_server):
    server = own_server()
    for _ in range(2):
        server.complete(PROMPT[:40], **GREEDY)
    server.http.get("/nowhere")
    expected = {
        'replies_total{finish_reason="length"}': 2,
        'errors_total{status="404"}': 1,
        "prompt_tokens_total": 80,
        "cached_tokens_total": 39,
        "completion_tokens_total": 24,
        "time_to_first_token_seconds_count": 2,
        "pages": 8,
    }
    assert {name: server.metric(f"ggplug_{name}") for name in expected} == expected


def test_usage_and_metrics_count_drafts(own_server, tiny_model):
    server = own_server(ggplug.load(tiny_model, device="cpu", threads=1))
    usages = [server.complete(PROMPT[:40], seed=1, max_tokens=30).usage for _ in range(2)]
    assert 0 < usages[1].accepted_tokens <= usages[1].drafted_tokens
    for name in ("drafted_tokens", "accepted_tokens"):
        assert server.metric(f"ggplug_{name}_total") == sum(getattr(it, name) for it in usages)
