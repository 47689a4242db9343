"""A file that is sound GGUF but a wrong model gets an error that names the cause."""

import struct
import tracemalloc
from collections import Counter
from random import Random

import numpy as np
import pytest

import ggplug
from ggplug.formats.gguf_reader import read_gguf
from ggplug.tools.synth import Shape, synth
from support.tiny_model import SHAPE, tiny_metadata, tiny_tensors, write_tiny_model

IDS = [1, 2, 3, 200, 5]


def logits(path, device="reference"):
    with ggplug.load(path, device=device) as model:
        return model.logits(IDS)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("general.architecture", "mamba", "'mamba'; ggplug runs .*gemma3, .*llama, "),
        ("llama.block_count", None, "lacks the required metadata key llama.block_count"),
        ("llama.attention.layer_norm_rms_epsilon", None, "key llama.attention.layer_norm_rms"),
        ("llama.attention.layer_norm_rms_epsilon", float("nan"), "epsilon is nan"),
        ("llama.block_count", "two", "block_count must be an integer"),
        ("llama.block_count", 3, "lacks the tensor blk.2."),
        ("llama.feed_forward_length", 128, r"ffn_gate.weight has shape \(96, 64\).*\(128, 64\)"),
        ("llama.embedding_length", 32, r"has shape \(260, 64\).*\(260, 32\)"),
        ("llama.attention.head_count", 0, "head_count is 0"),
        ("llama.attention.head_count_kv", 3, "4 heads cannot share 3"),
        ("llama.rope.dimension_count", 18, "cannot turn 18 values of a head of 16"),
        ("llama.rope.freq_base", 0.0, "RoPE base 0.0"),
    ],
)
def test_wrong_metadata_is_named(tmp_path, key, value, message):
    with pytest.raises(ggplug.ModelError, match=message):
        logits(write_tiny_model(tmp_path / "bad.gguf", {key: value}))


def test_unknown_rope_scaling_is_not_ignored(tmp_path):
    ntk = {"llama.rope.scaling.type": "ntk", "llama.rope.scaling.factor": 4.0}
    with pytest.raises(ggplug.ModelError, match="RoPE scaling 'ntk'"):
        logits(write_tiny_model(tmp_path / "bad.gguf", ntk))


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("token_embd.weight", None, "lacks the tensor token_embd.weight"),
        ("blk.1.ffn_up.weight", None, "lacks the tensor blk.1.ffn_up.weight"),
        ("blk.1.attn_v.weight", np.ones((64, 32)), r"attn_v.weight has shape \(64, 32\)"),
        ("output.weight", np.ones((100, 64)), r"output.weight has shape \(100, 64\)"),
        ("blk.0.ffn_gate_exps.weight", np.ones(4), "blk.0.ffn_gate_exps.weight has no place"),
    ],
)
def test_wrong_tensors_are_named(tmp_path, name, values, message):
    with pytest.raises(ggplug.ModelError, match=message):
        logits(write_tiny_model(tmp_path / "bad.gguf", tensors={name: values}))


@pytest.mark.parametrize("size", [2**30, 2**32 - 1])
@pytest.mark.parametrize(
    "keys",
    [
        ["block_count"],
        ["embedding_length"],
        ["feed_forward_length"],
        ["attention.head_count"],
        ["attention.head_count", "attention.head_count_kv"],
        ["attention.key_length", "rope.dimension_count"],
        ["attention.value_length"],
    ],
    ids=str,
)
def test_huge_sizes_are_refused_before_anything_is_made_of_them(tmp_path, keys, size):
    path = write_tiny_model(tmp_path / "bad.gguf", {f"llama.{key}": size for key in keys})
    tracemalloc.start()
    try:
        with pytest.raises(ggplug.ModelError):
            logits(path)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def test_a_vision_tower_is_left_alone(tiny_model, tmp_path):
    tower = {"v.blk.0.attn_q.weight": np.ones((8, 8)), "mm.0.weight": np.ones((2, 2, 2, 2))}
    path = write_tiny_model(tmp_path / "vision.gguf", tensors=tower)
    np.testing.assert_array_equal(logits(path), logits(tiny_model))


def test_optional_keys_get_llama_cpps_defaults(tiny_model, tmp_path):
    keys = ("attention.key_length", "attention.value_length", "rope.dimension_count")
    absent = {f"llama.{key}": None for key in (*keys, "rope.freq_base", "vocab_size")}
    path = write_tiny_model(tmp_path / "sparse.gguf", absent)
    np.testing.assert_array_equal(logits(path), logits(tiny_model))


def test_a_vocabulary_of_another_size_is_named(tmp_path):
    rows = {name: np.ones((300, 64)) for name in ("token_embd.weight", "output.weight")}
    path = write_tiny_model(tmp_path / "bad.gguf", tensors=rows | {"output.bias": None})
    with (
        ggplug.load(path) as model,
        pytest.raises(ggplug.ModelError, match=r"260 tokens.*300 rows"),
    ):
        model.tokenize("a")


def outcome(path):
    """Any exception but ours, or a crash in native code, fails the test."""
    try:
        with ggplug.load(path, device="cpu", threads=1) as model:
            assert np.isfinite(model.logits(IDS)).all()
    except ggplug.Error:
        return "refused"
    return "ran"


def test_models_with_mutated_bytes_run_or_are_refused(tmp_path):
    path = tmp_path / "model.gguf"
    synth(Shape("qwen3", 1, 256, 256, 2, 1, 64, 256, context=64), path, "Q4_K_M")
    sound = path.read_bytes()
    header = min(it.source.offset for it in read_gguf(path).weights.values())
    edges = [0, 1, 2, 3, 8, 12, 31, 33, 255, 2**16, 2**30, 2**31, 2**32 - 1]
    outcomes = Counter()
    for seed in range(300):
        random, data = Random(seed), bytearray(sound)
        for _ in range(random.randint(1, 2)):
            at = random.randrange(header if random.random() < 0.8 else len(data) - 4)
            new = random.choice([random.randbytes(1), struct.pack("<I", random.choice(edges))])
            data[at : at + len(new)] = new
        path.write_bytes(data)
        print("seed", seed)
        outcomes[outcome(path)] += 1
    assert min(outcomes["ran"], outcomes["refused"]) >= 30


def test_models_with_mutated_sizes_and_tensors_run_or_are_refused(tmp_path):
    keys = [key for key in tiny_metadata() if key.startswith("llama.")]
    keys += ["llama.attention.sliding_window", "llama.rope.scaling.factor"]
    values = [None, 0, 1, 2, 3, 4, 8, 15, 16, 32, 2**20, 2**31, 0.0, -1.0, 1e-40, 3e38, True, "x"]
    values += [np.array([4, 4], np.int32)]
    tensors = tiny_tensors() | {"rope_freqs.weight": np.ones(SHAPE.head_size // 2)}
    changes = [lambda it: None, np.zeros_like, np.transpose, np.ravel, lambda it: it[None]]
    changes += [lambda it: it[:1], lambda it: it * 1e30, lambda it: it * np.nan]
    outcomes = Counter()
    for seed in range(150):
        random = Random(seed)
        metadata = {key: random.choice(values) for key in random.sample(keys, seed % 3)}
        names = random.sample(sorted(tensors), random.randint(not metadata, 1))
        changed = {name: random.choice(changes)(tensors[name]) for name in names}
        print("seed", seed, metadata, names)
        outcomes[outcome(write_tiny_model(tmp_path / "model.gguf", metadata, changed))] += 1
    assert min(outcomes["ran"], outcomes["refused"]) >= 15
