"""We run what `llama-quantize` makes, in every type, and get llama.cpp's logits."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import ggplug
from ggplug.formats.gguf_reader import read_gguf
from ggplug.formats.gguf_writer import PendingWeight, write_gguf
from ggplug.graph import DType, Weight
from ggplug.tools.synth import TINY_SHAPES, synth
from support.llama_logits import IDS, TEXT, VOCABULARY, llama_logits
from support.llama_programs import run_llama
from support.tiny_model import rewrite

QUICK = ("Q2_K", "Q3_K", "MXFP4", "TQ1_0", "TQ2_0", "IQ3_XXS", "IQ3_S", "NVFP4", "IQ4_XS", "Q5_0")
# llama-quantize spends 25 s on these types' search tables, so one run makes a layer of each.
SLOW = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S")
# Shares of the logits' deviation. Both engines round activations to 8 bits, each in its own way.
ROUNDING = 0.03


def seeded(path, architecture, **sizes):
    synth(replace(TINY_SHAPES[architecture], **sizes), path, "F32")
    return rewrite(path, path, VOCABULARY)


def copy(weights, metadata, path):
    pending = [PendingWeight(it.name, it.dtype, it.shape, [it.read()]) for it in weights]
    write_gguf(path, metadata, pending)
    return path


def distance(path, device, expected):
    """The median over positions, since rounding may send a token to another expert."""
    with ggplug.load(path, device=device) as model:
        return np.median((model.logits(IDS) - expected).std(axis=1)) / expected.std()


def layer_types(path):
    """The types of each layer's matrices."""
    types = {}
    for name, weight in read_gguf(path).weights.items():
        if name.startswith("blk.") and len(weight.shape) > 1:
            types.setdefault(int(name.split(".")[1]), set()).add(weight.dtype.name)
    return types


@pytest.fixture(scope="session")
def mixed_file(tmp_path_factory):
    """Gives a Llama with one layer of each of some types."""

    @cache
    def make(types):
        folder = tmp_path_factory.mktemp("mixed")
        source = seeded(folder / "f32.gguf", "llama", layers=len(types), feed_forward=256)
        text, importance, path = (folder / it for it in ("text", "imatrix.gguf", "mixed.gguf"))
        text.write_text(TEXT * 4)
        run_llama("llama-imatrix", "-m", source, "-f", text, "-o", importance, "-c", 128, "-t", 1)
        options = ["--token-embedding-type", "iq3_s", "--output-tensor-type", "q6_k"]
        for layer, name in enumerate(types):
            options += ["--tensor-type", rf"blk\.{layer}\.={name}"]
        run_llama("llama-quantize", "--imatrix", importance, *options, source, path, "Q8_0", 1)
        assert layer_types(path) == {layer: {name} for layer, name in enumerate(types)}
        return path

    return make


@pytest.mark.parametrize(
    "name", [*QUICK, *(pytest.param(it, marks=pytest.mark.slow) for it in SLOW)]
)
def test_each_type_gives_llama_cpps_logits(mixed_file, tmp_path, name):
    types = QUICK if name in QUICK else SLOW
    file, prefix = read_gguf(mixed_file(types)), f"blk.{types.index(name)}."
    weights = [
        replace(weight, name=weight.name.replace(prefix, "blk.0."))
        for weight in file.weights.values()
        if weight.name.startswith(prefix) or not weight.name.startswith("blk.")
    ]
    path = copy(weights, dict(file.metadata) | {"llama.block_count": 1}, tmp_path / "layer.gguf")
    assert layer_types(path) == {0: {name}}
    expected = llama_logits(path)
    assert distance(path, "reference", expected) < ROUNDING
    assert distance(path, "cpu", expected) < ROUNDING


def test_a_file_that_mixes_a_dozen_types(mixed_file, host_device):
    path = mixed_file(QUICK)
    assert len({weight.dtype for weight in read_gguf(path).weights.values()}) == 12
    assert distance(path, host_device, llama_logits(path)) < 2 * ROUNDING


@pytest.mark.parametrize("architecture", ["llama", "qwen3moe"])
def test_nvfp4_with_a_scale_for_each_matrix_and_expert(tmp_path, architecture, host_device):
    source, plain = seeded(tmp_path / "f32.gguf", architecture, layers=1), tmp_path / "plain.gguf"
    run_llama("llama-quantize", "--tensor-type", "blk=nvfp4", source, plain, "Q8_0", 1)
    file, rng = read_gguf(plain), np.random.default_rng(0)
    weights = list(file.weights.values())
    for name, weight in file.weights.items():
        for kind in ("scale", "input_scale") if weight.dtype is DType.NVFP4 else ():
            scales = rng.uniform(0.3, 1.5, weight.shape[:-2] or 1)
            weights.append(Weight.from_floats(name.replace("weight", kind), scales))
    scaled = copy(weights, dict(file.metadata), tmp_path / "scaled.gguf")
    expected = llama_logits(scaled)
    assert distance(scaled, host_device, expected) < ROUNDING
    assert distance(plain, host_device, expected) > 5 * ROUNDING


def test_q1_0_gives_llama_cpps_logits(tmp_path):
    source, path = seeded(tmp_path / "f32.gguf", "llama", layers=1), tmp_path / "q1.gguf"
    run_llama("llama-quantize", source, path, "Q1_0", 1)
    assert layer_types(path) == {0: {"Q1_0"}}
    expected = llama_logits(path)
    assert distance(path, "reference", expected) < ROUNDING
    assert distance(path, "cpu", expected) < ROUNDING


@pytest.mark.parametrize("dtype", [DType.Q2_0, DType.F8_E4M3], ids=lambda dtype: dtype.name)
def test_the_newest_types_give_the_logits_of_their_values(tmp_path, dtype):
    """FP8 has a scale beside each matrix."""
    source, rng = seeded(tmp_path / "f32.gguf", "qwen3moe", layers=1), np.random.default_rng(0)
    file, weights, values = read_gguf(source), [], {}
    for name, weight in file.weights.items():
        if name.startswith("blk.") and len(weight.shape) > 1 and "gate_inp" not in name:
            count, scales = np.prod(weight.shape) // dtype.block_size, np.ones(1)
            blocks = rng.integers(0, 256, (count, dtype.block_bytes), np.uint8)
            if dtype is DType.Q2_0:
                blocks[:, :2] = rng.uniform(0.02, 0.04, (count, 1)).astype("f2").view(np.uint8)
            else:
                blocks &= 0xF7
                scales = rng.uniform(5e-4, 1e-3, weight.shape[:-2] or 1)
                weights.append(Weight.from_floats(name.replace("weight", "scale"), scales))
            weight = Weight(name, dtype, weight.shape, blocks.tobytes())
            values[name] = (weight.floats().T * scales).T
        weights.append(weight)
    path = copy(weights, dict(file.metadata), tmp_path / "stored.gguf")
    with ggplug.load(rewrite(source, source, tensors=values), device="reference") as model:
        assert distance(path, "cpu", model.logits(IDS)) < ROUNDING
