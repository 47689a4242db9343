import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import ggplug
from ggplug.cli import main
from ggplug.convert.convert import convert
from ggplug.measure.perplexity import cut_chunks, divergence, perplexity
from ggplug.measure.perplexity_base import read_base
from support.llama_programs import run_llama
from support.tiny_model import BOS, tiny_tensors, write_tiny_model

GPL = Path("/usr/share/common-licenses/GPL-3")
TOKENS = np.random.default_rng(0).integers(97, 123, 150).tolist()
CHUNKS = cut_chunks(TOKENS, 41, None, BOS)


def load(path):
    return ggplug.load(path, device="reference", micro_batch=8, cache_type_k="f32")


def scored_log_probs(model):
    logits = np.concatenate([model.logits(chunk)[20:40] for chunk in CHUNKS]).astype(np.float64)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


@pytest.fixture
def model(tiny_model):
    with load(tiny_model) as loaded:
        yield loaded


@pytest.fixture
def base(model, tmp_path):
    perplexity(model._runner, CHUNKS, save=tmp_path / "base")
    return tmp_path / "base"


def test_chunks_are_whole_and_start_with_bos():
    assert CHUNKS.tolist() == [[BOS, *TOKENS[at + 1 : at + 41]] for at in (0, 41, 82)]
    assert cut_chunks(TOKENS, 41, 1, None).tolist() == [TOKENS[:41]]


def test_the_second_half_of_each_chunk_is_scored(model):
    surprise = -scored_log_probs(model)[np.arange(60), CHUNKS[:, 21:].ravel()]
    result = perplexity(model._runner, CHUNKS)
    assert result.value == pytest.approx(np.exp(surprise.mean()), rel=1e-4)
    assert result.error == pytest.approx(result.value * surprise.std(ddof=1) / 60**0.5, rel=1e-3)


def test_divergence_is_from_the_base_to_the_model(model, base, tmp_path):
    changed = {"blk.0.ffn_down.weight": tiny_tensors()["blk.0.ffn_down.weight"] / 3}
    with load(write_tiny_model(tmp_path / "other.gguf", tensors=changed)) as other:
        p, q = scored_log_probs(model), scored_log_probs(other)
        result = divergence(other._runner, read_base(base))
    np.testing.assert_allclose(result.kl, (np.exp(p) * (p - q)).sum(axis=1), atol=2e-3)
    assert result.kl.mean() > 0.1
    assert result.same_top.tolist() == (p.argmax(axis=1) == q.argmax(axis=1)).tolist()
    assert len(divergence(model._runner, read_base(base, 1)).kl) == 20


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "not a base file"),
        (lambda data: b"_logits_" + data[8:], "not a base file"),
        (lambda data: data[:8] + b"\x02" + data[9:], "format version 2"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: data[:12] + b"\xff" * 12 + data[24:], "cut short"),
        (lambda data: data[:24] + b"\xff" * 4 + data[28:], "damaged"),
        (lambda data: data[:-2] + b"\xff\xff", "damaged"),
    ],
)
def test_a_damaged_base_is_named(model, base, damage, message):
    base.write_bytes(damage(base.read_bytes()))
    with pytest.raises(ggplug.InputError, match=message):
        divergence(model._runner, read_base(base))


def test_a_base_of_another_vocabulary_is_refused(base, tmp_path):
    rows = {"token_embd.weight": np.ones((300, 64)), "output.weight": None, "output.bias": None}
    with (
        load(write_tiny_model(tmp_path / "other.gguf", tensors=rows)) as other,
        pytest.raises(ggplug.InputError, match="vocabulary of 260"),
    ):
        divergence(other._runner, read_base(base))


def test_an_interrupted_run_leaves_the_old_base(model, base):
    def interrupt(done, estimate):
        raise KeyboardInterrupt

    before = base.read_bytes()
    with pytest.raises(KeyboardInterrupt):
        perplexity(model._runner, CHUNKS[1:], interrupt, base)
    assert (list(base.parent.iterdir()), base.read_bytes()) == ([base], before)


def test_only_a_base_is_overwritten(model, base):
    perplexity(model._runner, CHUNKS[:1], save=base)
    assert len(read_base(base).chunks) == 1
    base.write_text("my only copy")
    with pytest.raises(ggplug.InputError, match="is not a base file"):
        perplexity(model._runner, CHUNKS, save=base)
    assert base.read_text() == "my only copy"


@pytest.fixture(scope="module")
def smollm2(smollm2_folder, tmp_path_factory):
    if not (shutil.which("llama-perplexity") and GPL.exists()):
        pytest.skip(f"needs llama.cpp's llama-perplexity on PATH, and {GPL}")
    path = tmp_path_factory.mktemp("smollm2") / "BF16.gguf"
    convert(smollm2_folder, path, "BF16")
    yield path
    path.unlink()


# On a hundred tokens, rounding activations to int8 moves even llama.cpp's own result by 1%.
@pytest.mark.parametrize(("dtype", "chunks"), [("F16", 1), ("Q8_0", 3), ("Q4_0", 3), ("Q4_K_M", 3)])
def test_perplexity_is_within_a_percent_of_llama_cpps(smollm2, dtype, chunks, tmp_path, capsys):
    path = tmp_path / f"{dtype}.gguf"
    run_llama("llama-quantize", smollm2, path, dtype)
    flags = ["-m", str(path), "-f", str(GPL), "-c", "512", "--chunks", str(chunks)]
    theirs = subprocess.run(
        ["llama-perplexity", *flags, "-ngl", "0", "--no-warmup"],
        capture_output=True,
        check=True,
        timeout=200,
    )
    assert main(["perplexity", *flags, "-dev", "cpu"]) == 0
    path.unlink()
    line = r"Final estimate: PPL = (\S+) \+/- "
    (expected,) = re.findall(line, (theirs.stdout + theirs.stderr).decode(errors="replace"))
    (ours,) = re.findall(line, capsys.readouterr().out)
    assert float(ours) == pytest.approx(float(expected), rel=0.01)


@pytest.fixture(scope="module")
def cached_perplexity(smollm2):
    def measure(dtype):
        types = {"cache_type_k": dtype, "cache_type_v": dtype}
        with ggplug.load(smollm2, device="cpu", context=512, **types) as model:
            chunks = cut_chunks(model.tokenize(GPL.read_text()), 512, 8, None)
            return perplexity(model._runner, chunks).value

    return cache(measure)


# Without the rotation, or without the recent page, q4_0 costs over 6%.
@pytest.mark.parametrize(
    ("dtype", "cost"), [("q8_0", 0.005), ("q5_k", 0.02), ("q4_0", 0.03), ("q4_k", 0.03)]
)
def test_a_quantized_cache_costs_little_perplexity(cached_perplexity, dtype, cost):
    assert cached_perplexity(dtype) == pytest.approx(cached_perplexity("f16"), rel=cost)
