"""What `embed` and `rerank` take, refuse and share."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ggplug
from ggplug.tokenizer.tokenizer import Tokenizer
from support.servers import HELLO, Gate, wait_until
from support.tiny_model import write_tiny_model


@pytest.fixture(scope="module")
def model(tiny_encoder):
    with ggplug.load(tiny_encoder, device="cpu") as loaded:
        yield loaded


@pytest.fixture(scope="module")
def reranker(tiny_reranker):
    with ggplug.load(tiny_reranker, device="cpu") as loaded:
        yield loaded


def test_texts_ids_and_any_iterable_give_the_same_rows(model):
    rows = model.embed(["one", "", "two words"])
    assert (rows.shape, rows.dtype, model.abilities) == ((3, 64), np.float32, ("embed",))
    assert np.array_equal(model.embed("one"), rows[0])
    assert np.array_equal(model.embed(own for own in [model.tokenize("one"), ""]), rows[:2])
    assert model.embed([]).shape == (0, 64)


def test_fewer_dimensions_are_normalized_again(model):
    raw = model.embed("one", normalize=False)[:8]
    assert model.embed("one", dimensions=8) == pytest.approx(raw / np.linalg.norm(raw))


def test_a_long_text_is_refused_with_both_counts_or_cut_inside_its_marks(model):
    assert model.context == 130
    with pytest.raises(ggplug.InputError, match="text 1 has 131 tokens, and the model takes 130"):
        model.embed(["a", "a " * 129])
    with pytest.raises(ggplug.InputError, match=r"text 0 has over [\d,]+ tokens"):
        model.embed("a " * 10**7)
    assert np.array_equal(model.embed("a " * 10**7, truncate=True), model.embed("a " * 128))


def test_a_refusal_comes_before_later_texts_are_tokenized(model, monkeypatch):
    sizes, encode = [], Tokenizer.encode_texts
    monkeypatch.setattr(
        Tokenizer,
        "encode_texts",
        lambda own, texts: sizes.extend(map(len, texts)) or encode(own, texts),
    )
    with pytest.raises(ggplug.InputError, match="text 0 has"):
        model.embed(["." * 8000] * 512)
    assert 0 < sum(sizes) < 300_000


def test_a_reranker_that_lost_its_pooler_gets_a_notice(tiny_reranker, caplog):
    ggplug.load(tiny_reranker).close()
    assert "lacks BERT's pooler" in caplog.text


def test_only_a_pairs_document_is_cut(reranker):
    with pytest.raises(ggplug.InputError, match="the query with document 0 has 204 tokens"):
        reranker.rerank("q", ["a " * 200])
    cut = reranker.rerank("q", ["a " * 200], truncate=True)
    assert np.array_equal(cut, reranker.rerank("q", ["a " * 126]))
    with pytest.raises(ggplug.InputError, match="no room for a document"):
        reranker.rerank("q " * 200, ["a"], truncate=True)


def test_a_marks_spelling_in_a_text_stays_text(model):
    assert np.array_equal(model.embed("a [SEP] b"), model.embed("a [ SEP ] b"))


@pytest.mark.parametrize(
    ("texts", "options", "cause"),
    [
        (5, {}, "give a list of texts"),
        (b"bytes", {}, "give a list of texts"),
        ([None], {}, "ids"),
        ([[]], {}, "text 0 is empty"),
        ([[260]], {}, "a token id"),
        (["\ud800"], {}, "surrogate|Unicode|UTF"),
        (["a"], {"dimensions": 65}, "dimensions"),
    ],
)
def test_bad_input_is_refused(model, texts, options, cause):
    with pytest.raises(ggplug.InputError, match=cause):
        model.embed(texts, **options)


def test_each_kind_of_model_says_what_it_is_for(model, reranker, tiny_model):
    with ggplug.load(tiny_model) as writer:
        for call, cause in (
            (lambda: model.chat(HELLO), "embedding model.*use embed"),
            (lambda: model.complete("a"), "embedding model"),
            (lambda: model.rerank("a", ["b"]), "embedding model.*use embed"),
            (lambda: reranker.chat(HELLO), "reranking model.*use rerank"),
            (lambda: reranker.embed("a"), "reranking model.*use rerank"),
            (lambda: writer.embed("a"), "--pooling"),
        ):
            with pytest.raises(ggplug.InputError, match=cause):
                call()


def test_a_model_that_writes_can_be_told_to_pool_and_back(tiny_model, tmp_path):
    with ggplug.load(tiny_model, pooling="last") as pooled:
        assert pooled.embed("Hello").shape == (64,)
    path = write_tiny_model(tmp_path / "m.gguf", {"llama.pooling_type": 3})
    for pooling, abilities in ((None, ("embed",)), ("none", ("chat",))):
        with ggplug.load(path, pooling=pooling) as loaded:
            assert loaded.abilities == abilities


def test_callers_share_steps(tiny_encoder, model):
    texts = [f"text {number}" for number in range(8)]
    with ggplug.load(tiny_encoder, device="cpu") as shared, ThreadPoolExecutor(8) as threads:
        gate = Gate(shared)
        rows = threads.map(shared.embed, texts)
        wait_until(lambda: shared.status().running == 8)
        gate.let()
        assert np.array_equal([*rows], model.embed(texts))
        assert gate.steps <= 2


def test_memory_beyond_the_results_is_level(model):
    def peak(count):
        texts = ["a b c d e f g h"] * count
        tracemalloc.start()
        try:
            return -model.embed(texts).nbytes + tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(10_240) < 1.2 * peak(1024)
