import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest

import ggplug
from ggplug.engine.runner import Runner
from support.tiny_model import BOS, TURN_END, only, tiny_tensors, write_tiny_model

PROMPT = np.random.default_rng(1).integers(0, 256, 70).tolist()
HELLO = [{"role": "user", "content": "Hello"}]


def greedy(model, prompt, tokens=12, **options):
    return model.complete(prompt, max_tokens=tokens, temperature=0, **options)


@pytest.fixture
def cold(tiny_model, host_device):
    """The greedy reply of a model that has run nothing else."""

    def reply(prompt, tokens=12):
        with ggplug.load(tiny_model, device=host_device) as model:
            return greedy(model, prompt, tokens).read()

    return reply


def test_a_greedy_reply_follows_the_logits(model):
    reply = greedy(model, PROMPT)
    assert "".join(reply) == reply.text == bytes(reply.tokens).decode()
    assert model.logits(PROMPT + reply.tokens[:-1])[69:].argmax(axis=1).tolist() == reply.tokens
    assert len(set(reply.text)) > 3
    assert (reply.finish_reason, reply.prompt_tokens, reply.completion_tokens) == ("length", 70, 12)
    assert min(reply.prompt_seconds, reply.generation_seconds) > 0


def test_logits_have_a_row_for_each_token_or_for_the_last(model):
    rows = model.logits(np.array(PROMPT))
    assert (rows.shape, rows.dtype) == ((70, 260), np.float32)
    np.testing.assert_allclose(model.logits(PROMPT, last_only=True), rows[-1], atol=1e-2)


@pytest.mark.parametrize("dtype", [np.uint8, np.int64])
def test_ids_may_be_numpy_integers(model, dtype):
    settings = {"repeat_penalty": 1.5}
    expected = greedy(model, PROMPT, **settings).read()
    assert greedy(model, np.array(PROMPT, dtype), **settings).read() == expected


@pytest.mark.parametrize("ids", [[], [-1], [260], [2**40], [1.0], "text", [[1]]], ids=repr)
def test_wrong_ids_are_refused(model, ids):
    with pytest.raises(ggplug.InputError):
        model.logits(ids)


def test_bytes_are_not_taken_for_ids(model):
    for call in (model.complete, model.logits, model.detokenize):
        with pytest.raises(ggplug.InputError, match="token ids must be"):
            call(b"Hello")


def test_text_makes_no_control_tokens_unless_asked(model):
    assert model.tokenize("<|im_end|>") == [BOS, *b"<|im_end|>"]
    assert model.tokenize("<|im_end|>", add_bos=False, special=True) == [TURN_END]
    assert model.detokenize(model.tokenize("é 🦙")) == "é 🦙"


def test_a_stop_string_ends_the_reply(model):
    whole = greedy(model, PROMPT).read()
    reply = greedy(model, PROMPT, stop=whole[5:8])
    assert (reply.read(), reply.finish_reason) == (whole[: whole.index(whole[5:8])], "stop")
    assert greedy(model, PROMPT, stop=[whole[-2:] + "!"]).read() == whole


def test_the_end_of_turn_token_ends_the_reply(tmp_path):
    with ggplug.load(write_tiny_model(tmp_path / "m.gguf", tensors=only(TURN_END))) as model:
        reply = model.chat(HELLO)
        assert (reply.read(), reply.tokens, reply.finish_reason) == ("", [TURN_END], "stop")


def test_no_tokens_may_be_asked_for(model):
    reply = greedy(model, PROMPT, 0)
    assert (reply.read(), reply.finish_reason) == ("", "length")


def test_prompts_around_the_size_of_the_context(model):
    reply = model.complete([97] * 127)
    assert (len(reply.read()), reply.finish_reason) == (1, "length")
    for length in (128, 129):
        with pytest.raises(ggplug.InputError, match=f"{length} tokens.*context of 128"):
            model.complete([97] * length)
    assert len(model.logits([97] * 128)) == 128
    with pytest.raises(ggplug.InputError, match=r"129 tokens.*context of 128"):
        model.logits([97] * 129)


def test_a_prompt_then_its_prefix_then_an_early_change(model, cold):
    changed = [*PROMPT[:3], PROMPT[3] ^ 1, *PROMPT[4:]]
    for prompt, cached in [(PROMPT, 0), (PROMPT, 69), (PROMPT[:40], 32), (changed, 0)]:
        reply = greedy(model, prompt)
        assert (reply.read(), reply.cached_tokens) == (cold(prompt), cached)
    assert cold(changed) != cold(PROMPT)


def test_prefixes_are_reused_past_a_sliding_window(tmp_path, host_device):
    path = write_tiny_model(tmp_path / "m.gguf", {"llama.attention.sliding_window": 8})
    with ggplug.load(path, device=host_device) as model:
        expected = greedy(model, PROMPT[:40]).read()
    with ggplug.load(path, device=host_device) as model:
        greedy(model, PROMPT).read()
        reply = greedy(model, PROMPT[:40])
        assert (reply.read(), reply.cached_tokens) == (expected, 32)


def test_a_chat_computes_only_its_new_turn(model, tiny_model, host_device, monkeypatch):
    first = model.chat(HELLO, max_tokens=10, temperature=0)
    messages = [*HELLO, {"role": "assistant", "content": first.read()}, *HELLO]
    with ggplug.load(tiny_model, device=host_device) as fresh:
        expected = fresh.chat(messages, max_tokens=10, temperature=0).read()

    computed, run = [], Runner.queue

    def counting(runner, batch, *rest):
        computed.extend(it.stop - it.start for it in batch)
        return run(runner, batch, *rest)

    monkeypatch.setattr(Runner, "queue", counting)
    second = model.chat(messages, max_tokens=10, temperature=0)
    assert second.read() == expected
    assert second.cached_tokens == first.prompt_tokens + 9
    assert sum(computed) == second.prompt_tokens - second.cached_tokens + 9 - second.accepted_tokens


@pytest.mark.parametrize("length", [20, 70], ids=["fitting", "overflowing the pages"])
def test_two_threads_both_get_their_reply(model, cold, length):
    prompts, barrier = [PROMPT[:length], PROMPT[::-1][:length]], Barrier(2, timeout=30)

    def reply_in_step(prompt):
        reply = greedy(model, prompt)
        for _ in reply:
            barrier.wait()
        return reply.text

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(reply_in_step, prompts)) == list(map(cold, prompts))
    assert model._runner.cache.in_use == 0


def test_a_reply_dropped_half_read_frees_its_pages(model, cold):
    reply = greedy(model, PROMPT)
    next(reply)
    assert model._runner.cache.in_use == 3
    del reply
    assert model._runner.cache.in_use == 0
    assert greedy(model, PROMPT[::-1], 58).read() == cold(PROMPT[::-1], 58)


def test_a_closed_model_holds_nothing_and_says_so(model):
    reply = greedy(model, PROMPT)
    next(reply)
    model.close()
    model.close()
    assert [it.allocated() for it in model._runner.devices.values()] == [0]
    with pytest.raises(ggplug.InputError, match="closed"):
        next(reply)


def test_a_script_may_exit_without_closing(tiny_model, host_device):
    script = """
import sys, threading, ggplug
model = ggplug.load(sys.argv[1], device=sys.argv[2])
half_read = model.complete("a")
next(half_read)
busy = threading.Event()
def work():
    while True:
        model.logits(range(200))
        busy.set()
threading.Thread(target=work, daemon=True).start()
busy.wait()
"""
    command = [sys.executable, "-X", "dev", "-c", script, tiny_model, host_device]
    done = subprocess.run(command, capture_output=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


@pytest.mark.parametrize("name", ["blk.0.attn_v.weight", "blk.1.ffn_up.weight", "output.weight"])
@pytest.mark.parametrize("temperature", [0, 1])
def test_nan_in_the_logits_is_an_error_not_a_token(tmp_path, host_device, name, temperature):
    values = tiny_tensors()[name]
    values[7, 3] = np.nan
    path = write_tiny_model(tmp_path / "nan.gguf", tensors={name: values})
    with ggplug.load(path, device=host_device) as model:
        reply = model.complete("a", temperature=temperature)
        with pytest.raises(ggplug.NumericError):
            next(reply)
        assert reply.tokens == []
        assert model._runner.cache.in_use == 0
        with pytest.raises(ggplug.NumericError):
            model.logits([1])
