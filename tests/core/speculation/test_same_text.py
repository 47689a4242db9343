"""On the CPU, no drafter changes a token or a logprob."""

from functools import cache, partial

import pytest

import ggplug
from ggplug.engine.settings import CACHE_TYPES
from ggplug.tools.synth import TINY_SHAPES
from support.speculating import PROMPTS, Guesser, eager, outcomes, small, speaking, texts_of
from support.tiny_model import rewrite

# Long enough that windows and recent pages get small pools of their own.
load = partial(ggplug.load, device="cpu", threads=1, context=1024, micro_batch=32, sequences=3)
SCHEMA = {
    "type": "object",
    "properties": {
        "first_name": {"type": "string", "maxLength": 6},
        "is_member": {"type": "boolean"},
    },
    "required": ["first_name", "is_member"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("speculation")


@pytest.fixture(scope="module")
def made(folder):
    return cache(partial(small, folder))


def plain(path, settings=None, **options):
    with load(path, speculation="none", **settings or {}) as model:
        found, drafted, _ = outcomes(model, **options)
    assert drafted == 0
    return found


def assert_same_with_a_guesser(path, settings=None, **options):
    expected = plain(path, settings, **options)
    with load(path, **settings or {}) as model:
        eager(model, [Guesser(texts_of(expected, options.get("prompts", PROMPTS)))])
        for together in (True, False):
            found, drafted, accepted = outcomes(model, together=together, **options)
            assert found == expected
            assert 0 < accepted < drafted
        assert model.status().pages_in_use == 0
    return expected


@pytest.mark.parametrize("temperature", [0, 0.8])
@pytest.mark.parametrize("architecture", TINY_SHAPES)
def test_with_every_architecture(made, architecture, temperature):
    assert_same_with_a_guesser(made(architecture), temperature=temperature)


@pytest.mark.parametrize("architecture", ["gemma3", "qwen35"])
@pytest.mark.parametrize("kind", CACHE_TYPES)
def test_with_every_cache_type(made, architecture, kind):
    assert_same_with_a_guesser(made(architecture), {"cache_type_k": kind, "cache_type_v": kind})


@pytest.mark.parametrize(
    "options",
    [
        {"repeat_penalty": 1.5, "frequency_penalty": 0.3, "repeat_last_n": 8},
        {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "temperature": 1.5},
        {"logit_bias": {97: 3, 98: -3}},
        {"json_schema": SCHEMA, "ignore_eos": False},
    ],
    ids=["penalties", "unranked", "bias", "grammar"],
)
def test_with_every_sampler(made, options):
    assert_same_with_a_guesser(made("qwen35"), **options)


def test_a_stop_string_inside_a_draft_ends_the_reply_there(tiny_model):
    stops = [text[17:20] for text, *_ in plain(tiny_model)]
    found = assert_same_with_a_guesser(tiny_model, stop=stops)
    assert [(len(tokens) <= 20, reason) for _, tokens, _, reason in found] == [(True, "stop")] * 3


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "qwen35"])
def test_replies_that_fill_the_context_between_them(made, architecture):
    found = assert_same_with_a_guesser(made(architecture), {"context": 128}, max_tokens=None)
    assert [len(text) for text in texts_of(found)] == [128] * 3


def test_a_draft_stops_short_of_where_longrope_changes(made, folder):
    factors = {
        f"rope_factors_{name}.weight": [size] * 24 for name, size in (("short", 1), ("long", 4))
    }
    keys = {"phi3.rope.scaling.original_context_length": 50}
    assert_same_with_a_guesser(rewrite(made("phi3"), folder / "long.gguf", keys, factors))


def assert_drafts_the_same(path, least_accepted, settings=None, **loading):
    for temperature in (0, 0.8):
        expected = plain(path, settings, temperature=temperature)
        with load(path, **loading, **settings or {}) as model:
            for together in (True, False):
                eager(model)
                found, drafted, accepted = outcomes(
                    model, together=together, temperature=temperature
                )
                assert found == expected
                assert drafted > 20
                assert temperature or accepted >= least_accepted


def test_with_lookup(made):
    assert_drafts_the_same(made("llama"), 5)


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "qwen35"])
def test_a_model_that_drafts_for_itself_is_always_right(made, architecture):
    path = made(architecture)
    with load(path, draft=path, speculation="draft") as model:
        eager(model)
        _, drafted, accepted = outcomes(model, temperature=0)
        assert drafted == accepted > 40
    assert_drafts_the_same(path, 40, {"cache_type_k": "q4_0"}, draft=path)


@pytest.mark.parametrize("draft", ["llama", "gemma3", "qwen35"])
def test_with_another_model_as_the_draft(made, draft):
    assert_drafts_the_same(made("gemma4"), 0, draft=made(draft, 1), speculation="draft")


@pytest.mark.parametrize("cache_type", ["f16", "q4_0"])
@pytest.mark.parametrize("architecture", ["qwen35", "qwen35moe"])
def test_with_qwens_head(made, architecture, cache_type):
    settings = {"cache_type_k": cache_type}
    assert_drafts_the_same(made(architecture, head=True), 0, settings, speculation="mtp")


@pytest.mark.parametrize("cache_type", ["f16", "q4_0"])
def test_with_gemmas_head(folder, cache_type):
    model, head = (speaking(folder, name) for name in ("gemma4", "gemma4-assistant"))
    assert_drafts_the_same(model, 0, {"cache_type_k": cache_type}, draft=head, speculation="mtp")


def test_with_all_drafters_at_once(made):
    path = made("qwen35", head=True)
    assert_drafts_the_same(path, 20, draft=path)


def test_a_grammars_forced_text_is_drafted(tiny_model):
    options = {"prompts": [[97]], "json_schema": SCHEMA, "ignore_eos": False, "max_tokens": 80}
    with load(tiny_model) as model:
        found, _, accepted = outcomes(model, **options)
    assert found == plain(tiny_model, **options)
    assert accepted >= len("first_name") + len("is_member") - 6


@pytest.mark.parametrize("architecture", ["gemma3", "qwen35", "nemotron_h"])
def test_the_next_turn_resumes_from_a_reply_that_drafted(made, architecture):
    first = plain(made(architecture), prompts=PROMPTS[:1])
    (turn,) = texts_of(first, PROMPTS[:1])
    with load(made(architecture)) as model:
        eager(model, [Guesser([turn])])
        outcomes(model, PROMPTS[:1])
        reply = model.complete([*turn, 97], max_tokens=9, seed=len(turn) + 1, ignore_eos=True)
        reply.read()
    assert reply.cached_tokens == len(turn) - 1
    assert reply.tokens == plain(made(architecture), prompts=[[*turn, 97]], max_tokens=9)[0][1]


@pytest.mark.parametrize("place", ["queue", "commit"])
@pytest.mark.parametrize("owner", ["model", "draft"])
def test_ctrl_c_in_a_draft_loses_nothing(made, owner, place, monkeypatch):
    path = made("qwen35", head=True)
    expected = plain(path, prompts=PROMPTS[:1])[0][0]
    with load(path, draft=path) as model:
        eager(model)
        runner = model._runner if owner == "model" else model._runner.speculation.draft
        holder = runner if place == "queue" else runner.cache
        call, calls = getattr(holder, place), iter(range(10**6))

        def interrupted(*arguments):
            result = call(*arguments)
            if next(calls) in (4, 9, 10):
                raise KeyboardInterrupt
            return result

        monkeypatch.setattr(holder, place, interrupted)
        reply = model.complete(PROMPTS[0], max_tokens=45, seed=len(PROMPTS[0]), ignore_eos=True)
        for _ in range(3):
            with pytest.raises(KeyboardInterrupt):
                reply.read()
        assert reply.read() == expected


def test_a_long_forced_text_does_not_use_up_the_grammar(tiny_model):
    schema = {"type": "string", "pattern": "^a{100000}$"}
    options = {"prompts": [[97]], "json_schema": schema, "ignore_eos": False}
    with load(tiny_model) as model:
        found, _, accepted = outcomes(model, **options)
    assert (found, accepted > 10) == (plain(tiny_model, **options), True)


def test_nothing_past_a_stop_string_is_committed(made):
    path, prompts = made("qwen35"), PROMPTS[:1]
    options = {"prompts": prompts, "logit_bias": dict.fromkeys(range(97, 123), 20)}
    whole = plain(path, **options)
    with load(path) as model:
        eager(model, [Guesser(texts_of(whole, prompts), right=1)])
        (turn,) = texts_of(outcomes(model, stop=whole[0][0][9:12], **options)[0], prompts)
        reply = model.complete([*turn, 97], max_tokens=1)
        reply.read()
    assert reply.cached_tokens == len(turn) - 1 <= len(prompts[0]) + 11


def test_a_reply_that_is_too_long_for_the_draft_model_leaves_it_to_the_others(made):
    with load(made("llama"), draft=made("llama", context=32), speculation="draft") as model:
        eager(model)
        replies = [
            model.complete(it, max_tokens=20, temperature=0) for it in (PROMPTS[1], PROMPTS[2])
        ]
        for reply in replies:
            reply.read()
    assert [it.accepted_tokens > 0 for it in replies] == [False, True]
