"""Rows that are embeddings, and what the cache may share."""

import numpy as np
import pytest

import ggplug
from ggplug.engine.kv_cache import CacheKey, Image, Sequence
from ggplug.engine.scoring import score
from ggplug.formats.gguf_reader import read_gguf
from support.seeded_towers import chat_files

IDS = list(range(100))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A Llama that sees."""
    return chat_files("idefics3", tmp_path_factory.mktemp("seeing"))[1:]


@pytest.fixture
def runner(files):
    with ggplug.load(files[0], mmproj=files[1], device="cpu", micro_batch=48, context=512) as model:
        yield model._runner


def last_logits(runner, sequence):
    """With how many of its tokens came from the cache."""
    runner.cache.resume(sequence, len(sequence.tokens) - 1)
    cached, logits = sequence.cached, runner.step.logits
    return score(runner, {sequence: 1}, [logits])[logits], cached


def test_embeddings_stand_for_tokens_and_only_equal_ones_share_pages(runner, files):
    rows = read_gguf(files[0]).weights["token_embd.weight"].floats()[40:70]
    expected, _ = last_logits(runner, Sequence(IDS))
    for id_, given, cached in ((-1, rows, 32), (-2, rows[::-1], 32), (-1, rows, 96)):
        sequence = Sequence([*IDS[:40], *[id_] * 30, *IDS[70:]], images=[Image(40, 5, given)])
        logits, reused = last_logits(runner, sequence)
        assert (np.array_equal(logits, expected), reused) == (given is rows, cached)


def test_only_sequences_with_one_key_share_pages(runner):
    keys = [CacheKey("a"), CacheKey("b"), CacheKey("a", adapter=(1.0,)), CacheKey("a")]
    assert [last_logits(runner, Sequence(IDS, key=key))[1] for key in keys] == [0, 0, 0, 96]
