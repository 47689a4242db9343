import json
from dataclasses import replace
from math import prod

import numpy as np
import pytest

import ggplug
from ggplug.errors import InputError
from ggplug.formats.gguf_reader import read_gguf
from ggplug.graph import ops
from ggplug.models import architectures
from ggplug.models.families.gemma4 import Gemma4
from ggplug.models.families.qwen35 import DeltaNet
from ggplug.models.layout import tensor_shapes
from ggplug.tools.synth import SHAPES, TINY_SHAPES, TYPES, Experts, Shape, synth
from support.llama_programs import LATE_ARCHITECTURES, llama_bench, run_llama

TINY = Shape("llama", 1, 256, 256, 4, 2, 64, 600)


def tensor_types(path):
    return {name: weight.dtype.name for name, weight in read_gguf(path).weights.items()}


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("smollm2-135m", 134_515_008),
        ("llama3.2-1b", 1_235_814_400),
        ("llama2-7b", 6_738_415_616),
        ("qwen3-8b", 8_190_735_360),
        ("qwen3.5-0.8b", 752_393_024),
        ("granite4-h-1b", 1_461_538_368),
        # OLMoE normalizes Q and K over all 2048 values, and Qwen 3 over each head of 128.
        ("olmoe-1b-7b", 6_919_161_856 - 16 * 2 * (2048 - 128)),
    ],
)
def test_named_shapes_have_the_real_models_parameter_counts(name, published):
    assert sum(map(prod, tensor_shapes(SHAPES[name]).values())) == published


def test_llama_cpp_runs_every_type_and_architecture(tmp_path):
    cases = [(TINY, type_name) for type_name in TYPES]
    names = [name for name in architectures() if name not in LATE_ARCHITECTURES]
    cases += [(TINY_SHAPES[name], "Q4_K_M") for name in names]
    paths = [tmp_path / f"{index}.gguf" for index in range(len(cases))]
    for path, (shape, type_name) in zip(paths, cases, strict=True):
        synth(shape, path, type_name)
    rows = json.loads(llama_bench(*paths))
    assert {row["model_filename"] for row in rows if row["avg_ts"] > 0} == set(map(str, paths))


@pytest.mark.parametrize("type_name", [name for name in TYPES if not name.endswith("_M")])
def test_a_plain_type_holds_for_every_matrix(tmp_path, type_name):
    synth(TINY, tmp_path / "m.gguf", type_name.lower())
    for weight in read_gguf(tmp_path / "m.gguf").weights.values():
        assert weight.dtype.name == (type_name if len(weight.shape) == 2 else "F32")


@pytest.mark.parametrize(
    ("mix", "shape"),
    [
        ("Q4_K_M", replace(TINY, layers=16, tied_output=True)),
        ("Q5_K_M", replace(TINY, layers=9)),
        ("Q4_K_M", replace(TINY, layers=30, width=96)),
        ("Q5_K_M", replace(TINY, layers=4, width=96, tied_output=True)),
        ("Q4_K_M", replace(TINY_SHAPES["qwen35"], layers=12, period=4)),
        ("Q4_K_M", replace(TINY_SHAPES["qwen3moe"], layers=8)),
    ],
)
def test_a_mix_has_the_types_that_llama_quantize_chooses(tmp_path, mix, shape):
    synth(shape, tmp_path / "ours.gguf", mix)
    synth(shape, tmp_path / "f16.gguf", "F16")
    run_llama("llama-quantize", tmp_path / "f16.gguf", tmp_path / "theirs.gguf", mix, 1)
    assert tensor_types(tmp_path / "ours.gguf") == tensor_types(tmp_path / "theirs.gguf")


def test_the_seed_decides_the_file(tmp_path):
    def written(seed):
        synth(TINY, tmp_path / "m.gguf", "Q4_K_M", seed=seed)
        return (tmp_path / "m.gguf").read_bytes()

    assert written(1) == written(1) != written(2)


@pytest.mark.parametrize(
    ("architecture", "vector", "mean"),
    [
        ("llama", "ffn_norm.weight", 1),
        ("qwen2", "attn_k.bias", 0),
        ("qwen3", "attn_q_norm.weight", 1),
    ],
)
def test_vectors_are_random_and_matrices_keep_unit_size(tmp_path, architecture, vector, mean):
    synth(replace(TINY, architecture=architecture), tmp_path / "m.gguf", "Q4_K_M")
    weights = read_gguf(tmp_path / "m.gguf").weights
    values = weights[f"blk.0.{vector}"].floats()
    assert (values.mean(), values.std()) == pytest.approx((mean, 0.25), abs=0.1)
    x = weights["token_embd.weight"].floats()
    y = x @ weights["blk.0.ffn_up.weight"].floats().T
    assert (x.std(), y.std()) == pytest.approx((1, 1), rel=0.1)


@pytest.mark.parametrize("architecture", ["qwen3moe", "qwen35moe", "gemma4", "gpt-oss"])
def test_tokens_spread_over_the_experts_and_logits_keep_unit_size(
    tmp_path, monkeypatch, architecture
):
    shape = replace(TINY_SHAPES[architecture], layers=6, experts=Experts(16, 4, 32))
    synth(shape, tmp_path / "m.gguf", "Q8_0")
    best, loads = ops.TopK.reference, []

    def counted(x, k):
        largest, ids = best(x, k)
        loads.append(np.bincount(ids.ravel(), minlength=16) / (ids.size / 16))
        return largest, ids

    with ggplug.load(tmp_path / "m.gguf", device="reference") as model:
        # The device holds its ops by now, so only the routers' own calls come here.
        monkeypatch.setattr(ops.TopK, "reference", counted)
        assert 0.5 < model.logits(range(128)).std() < 2
    assert len(loads) == shape.layers
    assert 0 < np.min(loads) < np.max(loads) < 3


@pytest.mark.parametrize(
    ("shape", "type_name", "seed", "message"),
    [
        ("gpt-5", "F16", 0, "unknown shape 'gpt-5'.*llama3.2-1b"),
        (TINY, "TQ1_0", 0, "cannot write the type 'TQ1_0'.*Q4_K_M"),
        (TINY, "F16", -1, "seed must not be negative"),
    ],
)
def test_bad_arguments_are_refused(tmp_path, shape, type_name, seed, message):
    with pytest.raises(InputError, match=message):
        synth(shape, tmp_path / "m.gguf", type_name, seed=seed)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architecture": "mamba"}, "unknown architecture 'mamba'"),
        ({"layers": 0}, "layers must be from 1"),
        ({"rope_base": float("nan")}, "rope_base must be a positive number"),
        ({"kv_heads": 3}, "4 heads cannot share 3"),
        ({"head_size": 7}, "even head size"),
        ({"architecture": "gpt-oss"}, "gpt-oss needs experts and period and window"),
        ({"experts": Experts(4, 2, 32)}, "llama has no use for experts"),
        ({"architecture": "qwen3moe", "experts": Experts(4, 5, 32)}, "cannot use 5 of 4"),
        ({"architecture": "phi3", "rotated": 66}, "cannot turn 66 values of 64"),
        ({"architecture": "gemma4", "period": 1, "window": 8, "extra": Gemma4(3, 8)}, "share 3"),
    ],
)
def test_an_impossible_shape_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        tensor_shapes(replace(TINY, **change))


def test_value_heads_must_share_key_heads_evenly():
    with pytest.raises(InputError, match="3 value heads"):
        DeltaNet(2, 3, 8)
