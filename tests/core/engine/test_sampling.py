import numpy as np
import pytest

import ggplug
from ggplug.engine.sampling import Sampler, Sampling
from ggplug.engine.scoring import score
from ggplug.graph import ops
from support.tiny_model import write_tiny_model

NEUTRAL = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}
TOKENS = [200, 3, 77, 259, 0]
ODDS = np.array([0.4, 0.3, 0.15, 0.1, 0.05])
DRAWS = 4000


@pytest.fixture(scope="module")
def step(tiny_model):
    with ggplug.load(tiny_model, device="reference") as model:
        return model._runner.step


def outputs_for(step, logits):
    rows = np.asarray(logits, np.float32)[None]
    top_logits, top_ids = ops.TopK.reference(rows, step.top_ids.width)
    return {step.logits: rows, step.top_logits: top_logits, step.top_ids: top_ids}


def row_of(values):
    row = np.full(260, -1e4)
    row[TOKENS[: len(values)]] = values
    return row


@pytest.mark.parametrize(
    ("settings", "odds"),
    [
        ({}, ODDS),
        ({"temperature": 0}, [1, 0, 0, 0, 0]),
        ({"temperature": 1e-300}, [1, 0, 0, 0, 0]),
        ({"temperature": 0.5}, ODDS**2),
        ({"temperature": 2, "top_k": 40}, ODDS**0.5),
        ({"top_k": 2}, [4, 3, 0, 0, 0]),
        ({"top_k": 10**9}, ODDS),
        ({"top_p": 0.8}, [40, 30, 15, 0, 0]),
        ({"top_p": 0}, [1, 0, 0, 0, 0]),
        ({"min_p": 0.2}, [40, 30, 15, 10, 0]),
        ({"min_p": 1}, [1, 0, 0, 0, 0]),
        # Top-p sees what top-k left, and neither it nor min-p sees the temperature.
        ({"top_k": 3, "top_p": 0.8}, [4, 3, 0, 0, 0]),
        ({"top_p": 0.8, "temperature": 0.5}, ODDS**2 * [1, 1, 1, 0, 0]),
        ({"min_p": 0.3, "temperature": 2}, ODDS**0.5 * [1, 1, 1, 0, 0]),
        ({"presence_penalty": np.log(4)}, ODDS / [4, 1, 1, 1, 1]),
        ({"repeat_penalty": 2}, ODDS ** [2, 1, 1, 1, 1]),
        # The entropy is 1.39, and the surprises are 0.92, 1.20, 1.90, 2.30 and 3.00.
        ({"typical_p": 0.2}, [0, 1, 0, 0, 0]),
        ({"typical_p": 0.2, "temperature": 0}, [0, 1, 0, 0, 0]),
        ({"samplers": "top_p;temperature;xtc", "top_k": 1, "top_p": 0.8}, [40, 30, 15, 0, 0]),
        ({"typical_p": 0.8}, [40, 30, 15, 0, 0]),
        ({"xtc_probability": 1, "xtc_threshold": 0.12}, [0, 0, 15, 10, 5]),
        ({"xtc_probability": 1, "xtc_threshold": 0.12, "temperature": 0}, [0, 0, 1, 0, 0]),
        (
            {"xtc_probability": 0.5, "xtc_threshold": 0.2},
            ODDS * (1 + np.arange(5).clip(0, 1) / 0.6),
        ),
        ({"xtc_probability": 1, "xtc_threshold": 0.35}, ODDS),
        # The whole row's standard deviation is 1,373.
        ({"top_n_sigma": 1.2 / 1373}, [40, 30, 15, 0, 0]),
        ({"dry_multiplier": np.log(4), "dry_allowed_length": 1}, ODDS / [4, 1, 1, 1, 1]),
        ({"logits_processors": [lambda ids, logits: logits * len(ids)]}, ODDS**2),
    ],
    ids=lambda value: str(value).partition("<")[0] if isinstance(value, dict) else "",
)
def test_draws_have_the_right_distribution(step, settings, odds):
    sampler = Sampler(Sampling(**NEUTRAL | settings, seed=0), step)
    outputs = outputs_for(step, row_of(np.log(ODDS)))
    draws = [sampler.choose(outputs, [200, 200]) for _ in range(DRAWS)]
    counts = np.array([draws.count(token) for token in TOKENS])
    shares = np.array(odds) / np.sum(odds)
    assert counts.sum() == DRAWS
    assert (np.abs(counts - DRAWS * shares) <= 4 * np.sqrt(DRAWS * shares * (1 - shares))).all()


def test_penalties_divide_positive_logits_and_see_the_last_64_tokens(step):
    sampler = Sampler(Sampling(temperature=0, repeat_penalty=2), step)
    outputs = outputs_for(step, row_of([4, 3]))
    assert sampler.choose(outputs, [200] + [9] * 63) == 3
    assert sampler.choose(outputs, [200] + [9] * 64) == 200


@pytest.mark.parametrize("top_k", [1, 5, 64])
@pytest.mark.parametrize("tied", [False, True])
def test_a_devices_candidates_give_what_the_whole_row_gives(tmp_path, host_device, top_k, tied):
    levels = {"output.weight": np.zeros((260, 64)), "output.bias": np.arange(260) % 7}
    path = write_tiny_model(tmp_path / "m.gguf", tensors=levels if tied else {"output.bias": None})
    with ggplug.load(path, device=host_device) as model:
        runner = model._runner
        step = runner.step
        wanted = (step.logits, step.top_ids, step.top_logits)
        outputs = score(runner, {runner.start(range(100)): 100}, wanted)
    settings = Sampling(temperature=3, top_k=top_k, top_p=1, min_p=0, seed=5)
    ranked, whole = Sampler(settings, step), Sampler(settings, step)
    assert step.logits not in ranked.wanted
    whole.wanted = (step.logits,)
    for row in range(100):
        assert ranked.choose(outputs, [], row) == whole.choose(outputs, [], row)


def test_a_seed_fixes_a_reply_whatever_runs_beside_it(model):
    def reply(seed):
        return model.complete("abc", max_tokens=20, temperature=1.5, seed=seed)

    alone = reply(7).read()
    beside = reply(7), reply(8), reply(None), reply(None)
    for _ in zip(*beside, strict=True):
        pass
    assert beside[0].text == alone
    assert len({it.text for it in beside}) == 4


@pytest.mark.parametrize(
    "setting",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"temperature": "0.5"},
        {"top_k": 1.5},
        {"top_p": 1.1},
        {"min_p": -0.1},
        {"repeat_penalty": 0},
        {"presence_penalty": float("inf")},
        {"presence_penalty": 10**400},
        {"seed": -1},
        {"max_tokens": -1},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_wrong_settings_are_named_before_anything_is_read(tiny_model, setting):
    with ggplug.load(tiny_model) as model, pytest.raises(ggplug.InputError, match=min(setting)):
        model.complete("a", **setting)


@pytest.mark.parametrize(
    "settings", [{"temperature": 0}, {"top_k": 2}, {"top_k": 2, "logit_bias": {9: 0}}]
)
def test_suppressed_tokens_make_way_for_the_next(step, settings):
    sampler = Sampler(Sampling(**NEUTRAL | settings, seed=0), step, suppressed=TOKENS[:3:2])
    outputs = outputs_for(step, row_of(np.log(ODDS)))
    drawn = {sampler.choose({it: outputs[it] for it in sampler.wanted}, []) for _ in range(50)}
    assert drawn == ({3, 259} if "top_k" in settings else {3})


def test_a_reply_lacks_the_tokens_that_its_file_suppresses(tiny_model, tmp_path):
    def reply(path):
        with ggplug.load(path, device="reference") as model:
            return set(model.complete("Hi", max_tokens=8, temperature=0).read())

    usual = reply(tiny_model)
    keys = {"tokenizer.ggml.suppress_tokens": np.array([*map(ord, usual), -1, 10**6], np.int32)}
    other = reply(write_tiny_model(tmp_path / "m.gguf", keys))
    assert other
    assert not other & usual


@pytest.mark.parametrize(
    ("history", "settings", "losses"),
    [
        ("abcd abce abc", {}, {"d": 2, "e": 4}),
        ("abcd abce abc", {"dry_allowed_length": 4}, {"e": 1}),
        ("abcd abce abc", {"dry_penalty_last_n": 8}, {"e": 2}),
        ("abcd abce abc", {"dry_sequence_breakers": [" a"]}, {"d": 1, "e": 1}),
        ("ab:cd ab:c", {}, {}),
        ("abc: abc", {}, {}),
    ],
)
def test_dry_penalizes_what_would_extend_a_repeat(step, history, settings, losses):
    settings = Sampling(dry_multiplier=1, dry_base=2, **settings)
    sampler = Sampler(settings, step, piece=lambda token: bytes([token]))
    logits = sampler._adjusted(np.zeros(260, np.float32), list(history.encode()))
    assert {chr(token): -logits[token] for token in np.flatnonzero(logits)} == losses


def test_a_processor_sees_each_position_once_and_its_mistakes_are_named(tiny_model):
    def only_a(ids, logits):
        seen.append(len(ids))
        return np.where(np.arange(260) == ord("a"), logits, -np.inf)

    seen = []
    with ggplug.load(tiny_model, threads=1) as model:
        reply = model.complete("aaaaaaaa", logits_processors=[only_a], max_tokens=30)
        assert (reply.read(), seen) == ("a" * 30, list(range(9, 39)))
        for wrong, cause in ((None, "260 numbers"), (np.full(260, -np.inf), "no token")):
            with pytest.raises(ggplug.InputError, match=cause):
                model.complete("a", logits_processors=[lambda *_, own=wrong: own]).read()
