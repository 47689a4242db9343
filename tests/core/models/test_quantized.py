"""ggplug runs what llama-quantize makes of each architecture, and gets llama.cpp's logits."""

import re
from dataclasses import replace
from itertools import cycle

import numpy as np
import pytest

import ggplug
from ggplug.formats.gguf_reader import read_gguf
from ggplug.models import architectures
from ggplug.tools.synth import TINY_SHAPES, synth
from support.llama_logits import IDS, TEXT, VOCABULARY, llama_logits
from support.llama_programs import run_llama, skip_unless_known
from support.tiny_model import rewrite

NEWER = [it for it in architectures() if it not in ("llama", "qwen2", "qwen3")]
RARER = ("Q2_K", "Q3_K", "MXFP4", "TQ1_0", "TQ2_0", "NVFP4", "IQ3_XXS", "IQ3_S")
# In shares of the logits' deviation. Both engines round activations to 8 bits, each in its own way.
ROUNDING = 0.04


def seeded(path, architecture):
    skip_unless_known(architecture)
    synth(replace(TINY_SHAPES[architecture], context=512), path, "F32")
    return rewrite(path, path, VOCABULARY)


def distance(path, device, expected):
    """The median over the tokens, since rounding may send a few of them to other experts."""
    with ggplug.load(path, device=device) as model:
        assert model.devices == (device,)
        return np.median((model.logits(IDS) - expected).std(axis=1)) / expected.std()


def types_of(path):
    return {name: weight.dtype.name for name, weight in read_gguf(path).weights.items()}


@pytest.mark.parametrize("architecture", NEWER)
def test_the_usual_mix(architecture, tmp_path):
    path = tmp_path / "theirs.gguf"
    run_llama("llama-quantize", seeded(tmp_path / "f32.gguf", architecture), path, "Q4_K_M", 1)
    assert set(types_of(path).values()) == {"F32", "Q4_K", "Q6_K"}
    expected = llama_logits(path)
    for device in ("reference", "cpu"):
        assert distance(path, device, expected) < ROUNDING


@pytest.mark.slow
@pytest.mark.parametrize("architecture", NEWER)
def test_the_rarer_types_dealt_round_the_matrices(architecture, tmp_path):
    source = seeded(tmp_path / "f32.gguf", architecture)
    text, importance, path = (tmp_path / it for it in ("text", "imatrix.gguf", "mixed.gguf"))
    text.write_text(TEXT * 4)
    run_llama("llama-imatrix", "-m", source, "-f", text, "-o", importance, "-c", 128, "-t", 1)
    matrices = [
        name
        for name, weight in read_gguf(source).weights.items()
        if len(weight.shape) > 1
        and re.fullmatch(r"blk(?!.*(conv1d|conv.conv|gate_inp|norm)).*weight", name)
    ]
    dealt = dict(zip(matrices, cycle(RARER)))
    assert set(dealt.values()) == set(RARER)
    options = [it for name in dealt for it in ("--tensor-type", f"{name}={dealt[name]}")]
    run_llama("llama-quantize", "--imatrix", importance, *options, source, path, "Q8_0", 1)
    assert dealt.items() <= types_of(path).items()
    expected = llama_logits(path)
    assert distance(path, "reference", expected) < ROUNDING
    assert distance(path, "cpu", expected) < ROUNDING
