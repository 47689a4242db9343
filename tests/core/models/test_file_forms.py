"""llama.cpp's converter has several ways to store one model. Each gives the same logits."""

from dataclasses import replace

import numpy as np
import pytest

import ggplug
from ggplug.formats.gguf_reader import read_gguf
from ggplug.formats.metadata import Metadata
from ggplug.graph import DType
from ggplug.models import StepSettings, build_step, open_checkpoint
from ggplug.tools.synth import TINY_SHAPES, synth
from support.llama_logits import IDS as TEXT_IDS
from support.llama_logits import VOCABULARY, llama_logits
from support.tiny_model import rewrite

IDS = list(range(3, 50))
QKV = ("attn_q", "attn_k", "attn_v")


def logits(path, ids=IDS):
    with ggplug.load(path, device="reference", cache_type_k="f32", cache_type_v="f32") as model:
        return model.logits(ids)


@pytest.fixture
def tiny(tmp_path):
    def make(architecture, **changes):
        shape = replace(TINY_SHAPES[architecture], width=64, feed_forward=32, **changes)
        synth(shape, tmp_path / "plain.gguf", "F32")
        return tmp_path / "plain.gguf"

    return make


def assert_same(path, metadata=None, tensors=None):
    changed = rewrite(path, path.with_name("changed.gguf"), metadata, tensors)
    np.testing.assert_allclose(logits(changed), logits(path), atol=1e-4)


@pytest.mark.parametrize(
    ("architecture", "fused", "parts"),
    [
        ("llama", "attn_qkv", QKV),
        ("gpt-oss", "attn_qkv", QKV),
        ("qwen35", "attn_qkv", QKV),
        ("gemma4", "attn_qkv", QKV),
        ("qwen35", "attn_qkv_gate", ("attn_qkv", "attn_gate")),
        ("qwen35", "ssm_beta_alpha", ("ssm_beta", "ssm_alpha")),
        ("qwen35moe", "ffn_gate_up_exps", ("ffn_gate_exps", "ffn_up_exps")),
        ("gemma4", "ffn_gate_up_exps", ("ffn_gate_exps", "ffn_up_exps")),
    ],
)
def test_sibling_matrices_may_be_fused(tiny, architecture, fused, parts):
    path, tensors = tiny(architecture), {}
    weights = read_gguf(path).weights
    for layer in range(4):
        for kind, axis in (("weight", -2), ("bias", -1)):
            names = [f"blk.{layer}.{part}.{kind}" for part in parts]
            if all(name in weights for name in names):
                whole = np.concatenate([weights[name].floats() for name in names], axis)
                tensors |= dict.fromkeys(names) | {f"blk.{layer}.{fused}.{kind}": whole}
    assert tensors
    assert_same(path, tensors=tensors)


def test_phi3_may_have_its_attention_matrices_apart(tiny):
    path = tiny("phi3")
    parts = np.split(read_gguf(path).weights["blk.0.attn_qkv.weight"].floats(), [256, 384])
    apart = {f"blk.0.{name}.weight": it for name, it in zip(QKV, parts, strict=True)}
    assert_same(path, tensors=apart | {"blk.0.attn_qkv.weight": None})


def test_mixtral_is_a_llama_with_experts(tiny):
    path, rng = tiny("llama", context=512), np.random.default_rng(0)
    tensors = {f"blk.{i}.ffn_gate_inp.weight": rng.normal(0, 0.2, (4, 64)) for i in range(2)}
    for name, weight in read_gguf(path).weights.items():
        if name.endswith(("ffn_gate.weight", "ffn_up.weight", "ffn_down.weight")):
            stack = rng.normal(0, 0.2, (4, *weight.shape))
            tensors |= {name: None, name.replace(".weight", "_exps.weight"): stack}
    rewrite(
        path, path, VOCABULARY | {"llama.expert_count": 4, "llama.expert_used_count": 2}, tensors
    )
    np.testing.assert_allclose(logits(path, TEXT_IDS), llama_logits(path), atol=1e-3)


def test_layers_for_multi_token_prediction_are_not_run(tiny):
    metadata = {
        "qwen35.block_count": 3,
        "qwen35.nextn_predict_layers": 1,
        "qwen35.full_attention_interval": 4,
        "qwen35.attention.recurrent_layers": np.array([True, False, False]),
    }
    draft = {f"blk.2.{it}.weight": np.ones(64) for it in ("attn_norm", "nextn.enorm")}
    assert_same(tiny("qwen35"), metadata, draft)


def test_a_layer_that_shares_a_cache_may_still_hold_its_keys(tiny):
    unread = {"attn_k": (128, 64), "attn_v": (128, 64), "attn_k_norm": (64,)}
    tensors = {f"blk.2.{name}.weight": np.ones(size) for name, size in unread.items()}
    assert_same(tiny("gemma4"), tensors=tensors)


def test_the_shared_experts_gate_may_be_a_matrix_of_one_row(tiny):
    path, name = tiny("qwen35moe"), "blk.0.ffn_gate_inp_shexp.weight"
    assert_same(path, tensors={name: read_gguf(path).weights[name].floats()[None]})


@pytest.mark.parametrize(
    ("architecture", "shape", "metadata"),
    [
        ("gemma3", {"layers": 6, "period": 6}, {"attention.sliding_window_pattern": None}),
        ("gemma3", {}, {"attention.sliding_window_pattern": np.array([True, False])}),
        ("gemma3", {"period": 1}, {"attention.sliding_window": None}),
        (
            "gemma4",
            {},
            {
                "final_logit_softcapping": 30.0,
                "feed_forward_length": np.array([32, 32, 64, 64], np.uint32),
            },
        ),
        ("gpt-oss", {}, {"attention.sliding_window_pattern": None}),
        ("qwen35", {"layers": 4, "period": 4}, {"full_attention_interval": None}),
        ("qwen35moe", {}, {"feed_forward_length": None}),
        ("qwen35moe", {}, {"expert_shared_feed_forward_length": None}),
        ("qwen3moe", {}, {"expert_feed_forward_length": None, "feed_forward_length": 512}),
        ("phi3", {}, {"attention.sliding_window": 0, "rope.scaling.type": "longrope"}),
    ],
    ids=str,
)
def test_keys_may_be_left_to_their_defaults_or_given_by_layer(tiny, architecture, shape, metadata):
    assert_same(
        tiny(architecture, **shape), {f"{architecture}.{k}": v for k, v in metadata.items()}
    )


@pytest.mark.parametrize(
    ("architecture", "key", "value", "message"),
    [
        ("qwen3moe", "expert_used_count", 7, "cannot use 7 of 6 experts"),
        ("qwen3moe", "expert_count", None, "lacks the required metadata key qwen3moe.expert_count"),
        ("qwen3moe", "expert_count", 5, r"ffn_gate_inp.weight has shape \(6, 64\)"),
        ("qwen35", "ssm.group_count", 3, "not 4 heads of 64 on 3 key heads"),
        ("qwen35", "ssm.conv_kernel", 1, "conv_kernel is 1"),
        ("qwen35", "nextn_predict_layers", 2, "only a draft model"),
        ("gemma4", "attention.shared_kv_layers", 3, "layer 1 has no earlier cache"),
        ("gemma4", "attention.head_count_kv", np.array([2, 1], np.int32), "each of 4 layers"),
        ("gemma4", "attention.head_count_kv", np.array([2, 1, 4, 1], np.int32), "layer 2 has no"),
        ("gemma4", "rope.dimension_count_swa", 128, "cannot turn 128 values of a head of 64"),
        ("gpt-oss", "attention.sliding_window", None, "lacks the required metadata key"),
    ],
    ids=str,
)
def test_a_wrong_key_is_named(tiny, tmp_path, architecture, key, value, message):
    path = rewrite(tiny(architecture), tmp_path / "bad.gguf", {f"{architecture}.{key}": value})
    with pytest.raises(ggplug.ModelError, match=message):
        logits(path)


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"prism.hadamard.version": 1}, {}, "prism.hadamard"),
        ({}, {"output.scale": np.ones(1)}, "output.scale has no place"),
        ({"qwen3.rope.scaling.type": "yarn", "qwen3.rope.freq_base": 1.0}, {}, "YaRN cannot work"),
    ],
)
def test_what_would_run_wrong_is_refused(tiny, tmp_path, metadata, tensors, message):
    with pytest.raises(ggplug.ModelError, match=message):
        logits(rewrite(tiny("qwen3"), tmp_path / "bad.gguf", metadata, tensors))


@pytest.mark.parametrize("architecture", ["qwen35moe", "gemma3", "gemma4", "gpt-oss", "phi3"])
def test_any_key_at_a_wild_value_runs_or_is_refused_as_a_wrong_model(tiny, architecture):
    file = read_gguf(tiny(architecture))
    outcomes = set()
    for key in [it for it in file.metadata if it.startswith(architecture)]:
        for value in (0, 1, 3, 2**30, -1.0, "x", np.array([1, 0])):
            changed = replace(file, metadata=Metadata({**file.metadata, key: value}))
            try:
                build_step(open_checkpoint(changed), StepSettings(8, DType.F16, DType.F16))
                outcomes.add("built")
            except ggplug.ModelError:
                outcomes.add("refused")
    assert outcomes == {"built", "refused"}
