"""Rows that are embeddings, and what the cache may share."""

from dataclasses import replace

import numpy as np
import pytest

from ggplug.backend.discovery import Catalog, discover
from ggplug.engine import fitting
from ggplug.engine.kv_cache import CacheKey, Sequence
from ggplug.engine.scoring import score
from ggplug.engine.startup import Settings, start_runner
from ggplug.formats.gguf_reader import read_gguf
from ggplug.models import build_step

IDS = list(range(100))


@pytest.fixture
def runner(tiny_model, monkeypatch):
    def with_embeddings(model, settings):
        return build_step(model, replace(settings, embeddings=True))

    monkeypatch.setattr(fitting, "build_step", with_embeddings)
    settings = Settings(device="cpu", micro_batch=48, context=512)
    with start_runner(read_gguf(tiny_model), settings, Catalog(discover(), {})) as started:
        yield started


def last_logits(runner, sequence):
    """With how many of its tokens came from the cache."""
    runner.cache.resume(sequence, len(sequence.tokens) - 1)
    cached, logits = sequence.cached, runner.step.logits
    return score(runner, {sequence: 1}, [logits])[logits], cached


def with_rows(rows):
    sequence = Sequence(IDS[:40])
    sequence.embed(rows)
    sequence.tokens += IDS[70:]
    return sequence


def test_embeddings_stand_for_tokens_and_only_equal_ones_share_pages(runner, tiny_model):
    rows = read_gguf(tiny_model).weights["token_embd.weight"].floats()[40:70]
    expected, _ = last_logits(runner, Sequence(IDS))
    for given, is_same, cached in ((rows, True, 32), (rows[::-1], False, 32), (rows, True, 96)):
        logits, reused = last_logits(runner, with_rows(given))
        assert (np.array_equal(logits, expected), reused) == (is_same, cached)


def test_only_sequences_with_one_key_share_pages(runner):
    keys = [CacheKey("a"), CacheKey("b"), CacheKey("a", adapter="lora"), CacheKey("a")]
    assert [last_logits(runner, Sequence(IDS, key=key))[1] for key in keys] == [0, 0, 0, 96]
