"""What is drafted with, where it goes, and what is refused."""

import logging
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import ggplug
from ggplug.api.load import load_parts
from ggplug.engine.settings import Settings
from ggplug.tools.synth import TINY_SHAPES
from support.capped_backends import PLENTY, machine
from support.speculating import Guesser, eager, outcomes, small, speaking, texts_of
from support.tiny_model import rewrite, tiny_metadata, write_tiny_model

load = partial(ggplug.load, device="cpu", threads=1)


def load_on(catalog, path, **settings):
    settings = Settings(**{"micro_batch": 16, "stream_from": 0} | settings)
    return ggplug.Model(*load_parts(path, None, settings, catalog, progress=False))


def drafters(model):
    speculator = model._driver._loop._speculator
    return [type(it).__name__ for it in speculator.drafters] if speculator else []


@pytest.fixture(scope="module")
def headed(tmp_path_factory):
    return small(tmp_path_factory.mktemp("headed"), "qwen35", head=True)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ["Forced", "Lookup", "PredictionHead"]),
        ({"speculation": "none"}, []),
        ({"speculation": False}, []),
        ({"draft_max": 0}, []),
        ({"speculation": "ngram-mod"}, ["Forced", "Lookup"]),
        ({"speculation": ["draft-mtp"]}, ["PredictionHead"]),
        ({"speculation": "draft-simple, mtp", "draft": True}, ["PredictionHead", "DraftModel"]),
    ],
)
def test_the_drafters_are_those_that_were_named(headed, tiny_model, settings, expected):
    with load(headed, **settings | ({"draft": tiny_model} if "draft" in settings else {})) as model:
        assert drafters(model) == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"speculation": "draft-eagle3"}, "no speculation .* named 'draft-eagle3'"),
        ({"speculation": 3}, "speculation takes none"),
        ({"speculation": "draft"}, "needs a draft model"),
        ({"speculation": "mtp"}, "needs a prediction head"),
        ({"draft": "a", "draft_hf": "b/c"}, "give one draft model"),
        ({"draft": 3}, "must be a path"),
        ({"draft": "missing.gguf"}, "missing.gguf: no such file"),
        ({"draft_max": -1}, "--spec-draft-n-max must be"),
        ({"draft_min_confidence": 2}, "--spec-draft-p-min must be"),
    ],
)
def test_bad_settings_are_named(tiny_model, settings, message):
    with pytest.raises(ggplug.Error, match=message):
        load(tiny_model, **settings)


def test_a_draft_with_other_tokens_is_refused_by_name(tiny_model, tmp_path):
    tokens = tiny_metadata()["tokenizer.ggml.tokens"]
    tokens[97], tokens[98] = tokens[98], tokens[97]
    other = write_tiny_model(tmp_path / "other.gguf", {"tokenizer.ggml.tokens": tokens})
    with pytest.raises(
        ggplug.ModelError, match=r"other.gguf .* tiny.gguf .* token 97 is 'b' in one"
    ):
        load(tiny_model, draft=other)


@pytest.mark.parametrize("is_draft_padded", [True, False])
def test_vocabularies_may_differ_by_padding(tiny_model, tmp_path, is_draft_padded):
    keys = tiny_metadata()
    padding = {
        "tokenizer.ggml.tokens": [
            *keys["tokenizer.ggml.tokens"],
            *(f"[PAD{i}]" for i in range(260)),
        ],
        "tokenizer.ggml.token_type": np.append(
            keys["tokenizer.ggml.token_type"], np.full(260, 5, "i4")
        ),
    }
    padded = rewrite(small(tmp_path, "llama", vocabulary=520), tmp_path / "padded.gguf", padding)
    path, draft = (tiny_model, padded) if is_draft_padded else (padded, tiny_model)
    with (
        load(path, speculation="none") as plain,
        load(path, draft=draft, speculation="draft") as model,
    ):
        eager(model)
        found, drafted, _ = outcomes(model)
        assert (found, drafted > 0) == (outcomes(plain)[0], True)


def test_a_head_for_another_model_is_refused(headed, tmp_path):
    head = speaking(tmp_path, "gemma4-assistant")
    with pytest.raises(ggplug.ModelError, match="gemma4-assistant file is no head for qwen35"):
        load(headed, draft=head)
    with pytest.raises(ggplug.ModelError, match=r"head in .* cannot be used: .*pre_projection"):
        load(small(tmp_path, "gemma4"), draft=head)


def test_a_damaged_head_costs_only_itself_unless_it_was_asked_for(headed, tmp_path, caplog):
    path = rewrite(headed, tmp_path / "m.gguf", {}, {"blk.2.nextn.enorm.weight": None})
    with load(path) as model:
        assert drafters(model) == ["Forced", "Lookup"]
    assert "lacks the tensor blk.2.nextn.enorm.weight" in caplog.text
    with pytest.raises(ggplug.ModelError, match="enorm"):
        load(path, speculation="mtp")


def test_a_head_that_gives_nan_guesses_nothing(headed, tmp_path):
    path = rewrite(
        headed, tmp_path / "m.gguf", {}, {"blk.2.nextn.enorm.weight": np.full(64, np.nan)}
    )
    with load(path, speculation="mtp") as model, load(headed, speculation="none") as plain:
        eager(model)
        assert outcomes(model) == outcomes(plain)


def test_a_plugin_that_cannot_go_back_keeps_its_state_and_gives_the_right_text(headed, caplog):
    newer = [f"{op}.token_slots" for op in ("causal_conv", "gated_delta")] + ["causal_conv.silu"]
    with load_on(machine(PLENTY), headed, speculation="none") as plain:
        expected = outcomes(plain, max_tokens=9)
    with caplog.at_level(logging.WARNING), load_on(machine(PLENTY, without=newer), headed) as model:
        assert (model.devices, outcomes(model, max_tokens=9)) == (("card:0",), expected)
    (notice,) = caplog.messages
    assert "speculation is off: card:0 cannot undo a draft" in notice


def needed(path, **settings):
    with load_on(machine(PLENTY), path, **settings) as model:
        return model._runner.devices["card:0"].allocated()


def test_speculation_that_nobody_asked_for_never_keeps_a_model_out(headed):
    fixed = {"context": 64, "gpu_layers": "all"}
    cards = machine(needed(headed, speculation="none", **fixed))
    with load_on(cards, headed, **fixed) as model:
        assert drafters(model) == []
    with pytest.raises(ggplug.OutOfMemory):
        load_on(cards, headed, speculation="mtp", **fixed)
    with load_on(cards, headed, context=64) as model:
        assert (drafters(model), set(model._runner.program.plan.shares)) == ([], {"card:0"})
    with load_on(cards, headed, gpu_layers="all") as model:
        assert (drafters(model), model.context) == ([], 64)


def test_the_fit_leaves_room_for_the_draft(tmp_path):
    path, draft = (small(tmp_path, "llama", layers=layers, context=2**15) for layers in (4, 2))
    size = needed(path, draft=draft, context=6000)
    with load_on(machine(size), path) as alone, load_on(machine(size), path, draft=draft) as model:
        assert 5800 < model.context <= 6016 < 8000 < alone.context
        own = model._runner.speculation.draft
        assert own.devices["card:0"] is model._runner.devices["card:0"]
        card = own.devices["card:0"]
    assert card.allocated() == 0
    with load_on(machine(size), path, draft=draft, draft_device="host") as model:
        assert (model.context, list(model._runner.speculation.draft.devices)) == (
            alone.context,
            ["host"],
        )


@pytest.mark.parametrize("architecture", ["qwen35", "gemma4"])
@pytest.mark.parametrize(
    "placing", [{"tensor_split": [1, 1]}, {"gpu_layers": 1}, {"gpu_layers": 0, "stream_from": 4}]
)
def test_a_head_works_with_a_split_model(headed, tmp_path, architecture, placing):
    path, head = headed, None
    if architecture == "gemma4":
        unshared = replace(TINY_SHAPES["gemma4"].extra, shared_layers=None)
        path = speaking(tmp_path, "gemma4", extra=unshared, layers=6)
        head = speaking(tmp_path, "gemma4-assistant")
    options = {"max_tokens": 8, "temperature": 0, "logprobs": None}
    with load(path, speculation="none", cache_type_k="f32", cache_type_v="f32") as plain:
        expected = outcomes(plain, **options)[0]
    types = {"cache_type_k": "f32", "cache_type_v": "f32"}
    with load_on(
        machine(PLENTY, PLENTY), path, draft=head, speculation="mtp", **types, **placing
    ) as model:
        speculator = eager(model)
        speculator.drafters.append(Guesser(texts_of(expected), right=0.5))
        found, _, accepted = outcomes(model, **options)
        assert (found, accepted > 0, len(model.devices) > 1) == (expected, True, True)
