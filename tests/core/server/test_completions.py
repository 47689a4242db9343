"""Completions in full, and llama-server's own routes."""

import json

import numpy as np
import pytest

import ggplug
from ggplug.server.store import Store
from support.reciting_model import write_reciting_model
from support.servers import HELLO
from support.tiny_model import BOS, TURN_END, only, tiny_metadata, write_tiny_model

GREEDY = {"temperature": 0, "max_tokens": 6}
LONG = "the quick brown fox jumps over the lazy dog, " * 3


def post(server, path, **body):
    response = server.http.post(path, json=body)
    assert response.status_code == 200, response.text
    if not body.get("stream"):
        return response.json()
    return [json.loads(line[6:]) for line in response.text.splitlines() if line]


def test_choices_have_seeds_of_their_own_and_share_the_prompts_pages(own_server, tiny_model, model):
    server = own_server(ggplug.load(tiny_model, threads=1, sequences=4, context=1024))
    answer = server.complete(LONG, n=3, seed=7, max_tokens=6)
    alone = [model.complete(LONG, seed=seed, max_tokens=6).read() for seed in (7, 8, 9)]
    assert [choice.text for choice in answer.choices] == alone
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (136, 18)
    assert server.metric("ggplug_cached_tokens_total") == 2 * 128
    assert [choice.index for choice in server.chat(n=2, **GREEDY).choices] == [0, 1]


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_gives_the_log_likelihoods_of_the_logits(server, model, max_tokens):
    prompts = [model.tokenize(LONG), model.tokenize(LONG[:70] + "x"), [BOS]]
    server.complete(LONG, **GREEDY)  # Cached pages must not stand in for the outputs.
    options = {"echo": True, "logprobs": 1, "temperature": 0, "max_tokens": max_tokens}
    for ids, choice in zip(prompts, server.complete(prompts, **options).choices, strict=True):
        logits = model.logits(ids).astype(np.float64)
        expected = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        first, *values = choice.logprobs.token_logprobs
        assert (first, len(values)) == (None, len(ids) - 1 + max_tokens)
        own = expected[np.arange(len(ids) - 1), ids[1:]]
        assert values[: len(own)] == pytest.approx(own, abs=1e-4)
        best = [max(top.values()) for top in choice.logprobs.top_logprobs[1 : len(ids)]]
        assert best == pytest.approx(expected[:-1].max(axis=1), abs=1e-4)


def test_a_scored_prompt_has_one_more_entry_even_if_the_model_ends_there(own_server, tmp_path):
    server = own_server(ggplug.load(write_tiny_model(tmp_path / "m.gguf", tensors=only(TURN_END))))
    options = {"echo": True, "logprobs": 1, "max_tokens": 1}
    tokens = server.complete([97, 98], **options).choices[0].logprobs.tokens
    (chunk,) = server.complete([97, 98], stream=True, **options)
    assert tokens == chunk.choices[0].logprobs.tokens == ["a", "b", "<|im_end|>"]


def test_what_editors_ask_for(own_server, tmp_path):
    write_reciting_model(
        path := tmp_path / "m.gguf", {"code": "first\n    second\n  third\nthe last"}
    )
    server, body = own_server(ggplug.load(path)), {"prompt": LONG, "samplers": ["top_k", "infill"]}
    assert post(server, "/completion", n_predict=0, **body)["content"] == ""
    fields = ["content", "timings/cache_n", "absent/key"]
    answer = post(server, "/completion", n_indent=4, response_fields=fields, **body)
    assert answer == {"content": "first\n    second\n  ", "timings/cache_n": 135}


def test_an_echo_streams_as_it_comes_whole(server, model):
    options = {"echo": True, "logprobs": 0, **GREEDY}
    (whole,) = server.complete("café", **options).choices
    assert whole.text == "café" + model.complete("café", **GREEDY).read()
    assert whole.logprobs.text_offset == [0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
    pieces = [chunk.choices[0] for chunk in server.complete("café", stream=True, **options)]
    assert "".join(piece.text for piece in pieces) == whole.text
    offsets = [at for piece in pieces if piece.logprobs for at in piece.logprobs.text_offset]
    assert offsets == whole.logprobs.text_offset


def test_a_middle_is_filled_in_between_the_vocabularys_marks(own_server, tmp_path):
    keys = tiny_metadata()
    marks = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]
    keys["tokenizer.ggml.tokens"][1:5], keys["tokenizer.ggml.token_type"][1:5] = marks, 3
    server = own_server(ggplug.load(write_tiny_model(tmp_path / "code.gguf", keys), threads=1))
    texts = {"input_prefix": "a<|fim_middle|>", "input_suffix": "z", **GREEDY}
    answer = post(server, "/infill", **texts)
    expected = [BOS, 1, *texts["input_prefix"].encode(), 2, ord("z"), 3]
    assert answer["tokens_evaluated"] == len(expected)
    assert answer["content"] == server.model.complete(expected, **GREEDY).read()
    same = server.complete(texts["input_prefix"], suffix="z", **GREEDY)
    assert same.choices[0].text == answer["content"]
    answer = post(
        server, "/infill", prompt="m", input_extra=[{"text": "x", "filename": "f"}], **texts
    )
    assert answer["prompt"].startswith("<s><|file_sep|>f\nx<|file_sep|>file\n<|fim_prefix|>a")
    assert answer["prompt"].endswith("z<|fim_middle|>m")


@pytest.mark.parametrize("path", ["/completion", "/completions"])
def test_llama_servers_completion(server, model, path):
    reply = model.complete("ab", **GREEDY)
    text, body = reply.read(), {"prompt": ["a", ord("b")], "temperature": 0, "n_predict": 6}
    answer = post(server, path, n_probs=2, return_tokens=True, **body)
    assert (answer["content"], answer["tokens"]) == (text, reply.tokens)
    assert (answer["stop_type"], answer["timings"]["predicted_n"]) == ("limit", 6)
    assert [
        own["top_logprobs"][0]["id"] for own in answer["completion_probabilities"]
    ] == reply.tokens
    events = post(server, path, stream=True, stop=[text[2:5]], **body)
    assert "".join(event["content"] for event in events) == text[: text.index(text[2:5])]
    assert [event["stop"] for event in events] == [False] * (len(events) - 1) + [True]
    assert (events[-1]["stop_type"], events[-1]["stopping_word"]) == ("word", text[2:5])
    banned = post(server, path, logit_bias=[[text[0], False], [ord("q"), 200]], **body)
    assert banned["content"] == "q" * 6


def test_the_small_routes_agree_with_each_other(server):
    prompt = post(server, "/apply-template", messages=HELLO)["prompt"]
    assert prompt == "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    ids = post(server, "/tokenize", content=prompt, add_special=True)["tokens"]
    assert post(server, "/detokenize", tokens=ids)["content"] == f"<s>{prompt}"
    chat = post(server, "/chat/completions", messages=HELLO, **GREEDY)
    counted = post(server, "/v1/chat/completions/input_tokens", messages=HELLO)["input_tokens"]
    assert len(ids) == counted == chat["timings"]["prompt_n"] + chat["timings"]["cache_n"]
    pieces = post(server, "/tokenize", content="aü", with_pieces=True)["tokens"]
    assert [own["piece"] for own in pieces] == ["a", [0xC3], [0xBC]]
    assert server.http.post("/tokenize", json={"content": "a" * 2**21}).status_code == 400
    props = server.http.get("/props").json()
    assert props["default_generation_settings"]["n_ctx"] == server.model.context
    assert "<|im_start|>" in props["chat_template"]


def test_a_grammar_holds_the_answer(server):
    assert server.complete("a", {"grammar": 'root ::= "12" [3]{2}'}).choices[0].text == "1233"
    choice = server.chat(extra={"regex": "7{3}", "verbosity": "low"}).choices[0]
    assert choice.message.content == "777"


def test_the_client_that_stores_the_most_loses_its_oldest():
    store = Store(10_000)
    store.put("quiet", "a", ["x"])
    for number in range(9):
        store.put("busy", str(number), [str(number) * 2000])
    assert [bool(store.get("busy", str(number))) for number in range(9)] == [False] * 6 + [True] * 3
    assert (store.get("quiet", "a"), store.get("busy", "a")) == (["x"], None)


def test_the_turns_of_a_conversation_store_its_photo_once():
    store, items = Store(100_000), ["photo" * 8000]
    store.put("one", "other", ["x"])
    for turn in range(12):
        store.put("one", str(turn), items := [*items, turn])
    assert (store.get("one", "other"), store.get("one", "11")) == (["x"], items)
