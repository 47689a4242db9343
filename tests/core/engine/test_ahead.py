"""A device draws each token for its next step, and the host reads it a step later."""

from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import ggplug
from ggplug.api.load import load_parts
from ggplug.backend import Executable, Pending, Ticket
from ggplug.backend._reference import ReferenceBackend, ReferenceDevice
from ggplug.backend.discovery import Catalog, Plugin
from ggplug.engine.startup import Settings
from ggplug.errors import DeviceError
from ggplug.graph import SampleRule
from ggplug.measure import bench
from ggplug.models.kit.step import TOKENS
from support.speculating import PROMPTS, eager, outcomes, small
from support.tiny_model import TURN_END, only, write_tiny_model


class LazyDevice(ReferenceDevice):
    """Runs a step only when its ticket or a later one is read, and notes the order of the calls."""

    runs_ahead = True

    def __init__(self):
        super().__init__()
        self.calls, self.unread = [], []

    def compile(self, part, bindings):
        return _Lazy(self, super().compile(part, bindings))

    def free(self, handle):
        super().free(handle.own if isinstance(handle, _Lazy) else handle)


class _Lazy(Executable):
    def __init__(self, device, own):
        self.device, self.own = device, own

    def run(self, inputs, live, wanted):
        self.device.calls.append("fed" if isinstance(inputs[TOKENS], Pending) else "run")
        self.device.unread.append(_Later(self.device, partial(self.own.run, inputs, live, wanted)))
        return self.device.unread[-1]


class _Later(Ticket):
    def __init__(self, device, run):
        self.device, self.run, self.outputs = device, run, None

    def result(self):
        while self.outputs is None:
            oldest = self.device.unread.pop(0)
            oldest.outputs = oldest.run().result()
            self.device.calls.append("read")
        return self.outputs


class LazyBackend(ReferenceBackend):
    name = "lazy"

    def __init__(self, has_op):
        self.has_op = has_op

    def open(self, index, options):
        device = LazyDevice()
        device.ops = {op: own for op, own in device.ops.items() if self.has_op or op != "sample"}
        return device


@pytest.fixture
def load(tiny_model):
    """Gives a model and its device's calls."""
    with ExitStack() as owned:

        def loaded(path=tiny_model, has_op=True, **settings):
            backends = LazyBackend(has_op), ReferenceBackend()
            catalog = Catalog([Plugin(own.name, "", own) for own in backends], {})
            parts = load_parts(
                path, None, Settings(device="lazy", **settings), catalog, progress=False
            )
            model = owned.enter_context(ggplug.Model(*parts))
            return model, model._runner.devices[model.devices[0]].calls

        yield loaded


@pytest.fixture
def both_ways(load):
    """What `work` gives, which must be the same with the op as without."""

    def compared(work, *path, **settings):
        settings = {"speculation": "none", "context": 256} | settings
        (waiting, waits), (ahead, calls) = (load(*path, has_op=own, **settings) for own in (0, 1))
        found = work(ahead)
        assert found == work(waiting)
        assert ("fed" in waits, "fed" in calls) == (False, True)
        assert ahead._driver.status().pages_in_use == 0
        return found

    return compared


def test_by_default_a_step_is_queued_before_the_last_token_is_read(load):
    model, calls = load()
    assert len(model.complete("012", max_tokens=4, seed=0).read()) == 4
    assert calls == ["run", "fed", "read", "fed", "read", "fed", "read", "read"]


@pytest.mark.parametrize(
    "options",
    [
        {"regex": "[a-z]+"},
        {"repeat_penalty": 1.1},
        {"logit_bias": {97: 1}},
        {"logits_processors": [lambda ids, logits: logits]},
        {"top_k": 65},
        {"typical_p": 0.9},
        {"xtc_probability": 0.5},
        {"temperature": 1e-6},
    ],
    ids=lambda options: next(iter(options)),
)
def test_what_only_the_host_can_sample_waits(load, options):
    model, calls = load(speculation="none")
    model.complete("012", max_tokens=3, **options).read()
    assert calls == ["run", "read"] * 3


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "qwen35"])
def test_replies_that_join_and_leave_are_the_same(both_ways, tmp_path, architecture):
    def work(model):
        start = partial(model.complete, logprobs=2, ignore_eos=True, temperature=2)
        first = start(PROMPTS[0], max_tokens=40, seed=1)
        next(first.deltas())
        second = start(PROMPTS[1], max_tokens=9, seed=2, top_k=64, min_p=0)
        cancelled, greedy = start(PROMPTS[2], seed=3), start([5], max_tokens=20, temperature=0)
        for _ in zip(range(4), cancelled.deltas(), strict=False):
            pass
        cancelled.close()
        replies = [first, second, greedy]
        for reply in replies:
            reply.read()
        return [
            (reply.tokens, [round(own.value, 2) for own in reply.logprobs]) for reply in replies
        ]

    both_ways(work, small(tmp_path, architecture))


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "qwen35"])
def test_the_step_past_a_stop_leaves_a_cache_that_serves(both_ways, tmp_path, architecture):
    def work(model):
        start = partial(model.complete, max_tokens=16, seed=1, temperature=100, ignore_eos=True)
        text = start(PROMPTS[0], cache_prompt=False).read()
        stopped = start(PROMPTS[0], stop=[own for own in text[4:] if own.isascii()][:1])
        stopped.read()
        found = [stopped.tokens, stopped.finish_reason]
        for kept in (stopped.tokens, stopped.tokens[:-1]):
            (reply := start([*PROMPTS[0], *kept, 7], max_tokens=3)).read()
            found += [reply.tokens, kept is found[0] and reply.cached_tokens > len(PROMPTS[0])]
        return found

    assert both_ways(work, small(tmp_path, architecture))[1] == "stop"


def test_an_end_token_ends_the_reply(both_ways, tmp_path):
    def work(model):
        reply = model.complete("012", seed=2, temperature=1000)
        return reply.read(), reply.tokens[-1], reply.finish_reason

    path = write_tiny_model(tmp_path / "ends.gguf", tensors=only(*range(97, 103), TURN_END))
    assert both_ways(work, path)[1:] == (TURN_END, "stop")


def test_a_repeated_prompt_counts_all_but_its_last_token_as_cached(both_ways):
    def work(model):
        for _ in range(2):
            (reply := model.complete([5] * 40, max_tokens=4, seed=0, ignore_eos=True)).read()
        return reply.cached_tokens

    assert both_ways(work) == 39


def test_the_step_past_an_end_token_takes_no_time_from_the_next_reply(load, monkeypatch, tmp_path):
    path = write_tiny_model(tmp_path / "ends.gguf", tensors=only(*range(97, 103), TURN_END))
    model, calls = load(path, speculation="none")
    # Only queueing a prompt takes time.
    clock = SimpleNamespace(perf_counter=lambda: calls.count("run"))
    monkeypatch.setattr("ggplug.engine.loop.time", clock)
    (first := model.complete("012", seed=2, temperature=1000)).read()
    (second := model.complete("3456789", max_tokens=1)).read()
    assert calls.count("fed") == len(first.tokens)
    assert [(own.prompt_seconds, own.generation_seconds) for own in (first, second)] == [(1, 0)] * 2


def test_a_benchmark_warms_up_the_steps_that_run_ahead(load):
    model, calls = load()
    with bench.prepared(model._runner, bench.Case(n_prompt=8, n_gen=16)):
        assert "fed" in calls


def test_replies_that_outgrow_the_cache_end_at_the_contexts_end(both_ways):
    def work(model):
        found = outcomes(model, [[1] * 20, [2] * 25], max_tokens=None, logprobs=None)[0]
        return [(len(tokens), text, reason) for text, tokens, _, reason in found]

    assert [own[::2] for own in both_ways(work, context=64)] == [(44, "length"), (39, "length")]


def test_steps_that_draft_take_turns_with_those_that_run_ahead(both_ways):
    def work(model):
        eager(model)
        found, drafted, _ = outcomes(model, PROMPTS[2:], logprobs=None)
        assert drafted
        return found

    both_ways(work, speculation="ngram")


@pytest.mark.parametrize("place", ["queue", "commit"])
def test_a_reply_goes_on_after_ctrl_c(load, monkeypatch, place):
    model, _ = load(speculation="none")
    start = partial(model.complete, "012", max_tokens=10, seed=4, temperature=2)
    expected, reply = start().read(), start()
    holder = model._runner if place == "queue" else model._runner.cache
    method, calls = getattr(holder, place), iter(range(99))

    def interrupted(*arguments):
        result = method(*arguments)
        if next(calls) == 3:
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(holder, place, interrupted)
    with pytest.raises(KeyboardInterrupt):
        reply.read()
    assert reply.read() == expected


def test_a_device_that_draws_another_token_is_found_out(load, monkeypatch):
    def last(logits, ids, rules):
        return ids[:, -1]

    monkeypatch.setattr(LazyDevice, "op_sample", staticmethod(last))
    with pytest.raises(DeviceError, match="drew a wrong token"):
        load()[0].complete("012", max_tokens=4).read()


def test_a_processor_may_give_logits_of_any_size(load):
    def huge(ids, logits):
        return np.where(np.arange(len(logits)) == ord("q"), 2e9, 1e9)

    assert load()[0].complete("0", max_tokens=5, logits_processors=[huge]).read() == "qqqqq"


def test_a_sequence_that_becomes_long_is_computed_again(both_ways):
    def work(model):
        model._runner.step = model._runner.cache._step = model._runner.step._replace(short_length=9)
        reply = model.complete("012", max_tokens=12, seed=0)
        return reply.read(), reply._generation.computed

    assert both_ways(work)[1] == 15 + 9


def test_whole_numbers_draw_as_floats_would():
    rng, differing = np.random.default_rng(0), 0
    for _ in range(3000):
        logits = -np.sort(-rng.normal(10, 2, 40)).astype(np.float32)
        top_p, min_p, temperature = (
            rng.choice([0.5, 0.95, 1]),
            rng.choice([0, 0.05]),
            rng.uniform(0.1, 3),
        )
        chances = np.exp(logits.astype(float) - logits[0])
        is_kept = (chances >= min_p) & (chances.cumsum() - chances < top_p * chances.sum())
        mass, number = (chances[is_kept] ** (1 / temperature)).cumsum(), rng.random()
        rule = SampleRule.of(40, top_p, min_p, temperature).at(number)
        differing += rule.rank(logits) != mass.searchsorted(number * mass[-1])
    assert differing <= 2
