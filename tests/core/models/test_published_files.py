"""What published files hold that our own converter would not write."""

import struct
from dataclasses import replace

import gguf
import numpy as np
import pytest

import ggplug
from ggplug.convert.quantize import quantize
from ggplug.formats.gguf_reader import read_gguf
from ggplug.formats.gguf_writer import PendingWeight, write_gguf
from ggplug.graph import DType
from ggplug.models import respelled
from ggplug.models.registry import find_architecture
from ggplug.tools.synth import synth
from support.gguf_bytes import string
from support.llama_logits import IDS, VOCABULARY, llama_logits
from support.tiny_model import ACCENTS, rewrite, tiny_metadata, write_tiny_model

EPSILON = "attention.layer_norm_rms_epsilon"


def logits(path, device="reference"):
    with ggplug.load(path, device=device, cache_type_k="f32", cache_type_v="f32") as model:
        return model.logits(IDS)


def seeded(folder, architecture, keys=None, **sizes):
    shape = replace(find_architecture(architecture).tiny, width=64, feed_forward=32, **sizes)
    synth(shape, path := folder / "plain.gguf", "F32")
    return rewrite(path, path, {f"{architecture}.{key}": own for key, own in (keys or {}).items()})


def ollamas(path, keys=None, tensors=None, architecture=None):
    """A copy with these keys set or removed, and these parts of tensors' names replaced."""
    file = read_gguf(path)
    ours = file.metadata["general.architecture"]
    name = architecture or ours
    metadata = dict.fromkeys(file.metadata) | {"general.architecture": name}
    metadata |= {key.replace(ours, name): own for key, own in list(file.metadata.items())[1:]}
    metadata |= {f"{name}.{key}": own for key, own in (keys or {}).items()}
    arrays = {"v.patch_embedding.weight": np.ones((4, 4))}
    for old, new in (tensors or {}).items():
        found = {own: weight for own, weight in file.weights.items() if old in own}
        assert found
        arrays |= dict.fromkeys(found)
        arrays |= {own.replace(old, new): weight.floats() for own, weight in found.items()}
    return rewrite(path, path.with_name("ollama.gguf"), metadata, arrays)


@pytest.mark.parametrize("biased", [("gate", "up", "down"), ("up",)], ids=str)
def test_biases_on_gate_and_up_give_llama_cpps_logits(tmp_path, biased):
    plain, rng = seeded(tmp_path, "llama", context=512), np.random.default_rng(0)
    sizes = {"gate": 32, "up": 32, "down": 64}
    biases = {
        f"blk.{i}.ffn_{own}.bias": rng.normal(size=sizes[own]) for own in biased for i in (0, 1)
    }
    path = rewrite(plain, tmp_path / "biased.gguf", VOCABULARY, biases)
    expected = llama_logits(path)
    for device in ("reference", "cpu"):
        np.testing.assert_allclose(logits(path, device), expected, atol=2e-3)


@pytest.mark.parametrize(
    ("architecture", "own", "keys", "tensors"),
    [
        ("gemma3", {EPSILON: 1e-6}, {EPSILON: None}, {}),
        (
            "gemma3",
            {"rope.freq_base": 1e6, "rope.scaling.factor": 8.0, EPSILON: 1e-6},
            {"rope.freq_base": None, "rope.scaling.factor": None, EPSILON: None}
            | {"context_length": 131_072},
            {},
        ),
        (
            "gemma4",
            {"rope.freq_base_swa": 50.0},
            {"rope.freq_base_swa": None, "rope.local.freq_base": 50.0},
            {
                "ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale",
                "layer_output_scale.weight": "layer_scalar",
                "post_ffw_norm": "ffn_post_norm",
            },
        ),
        (
            "qwen35",
            {},
            {"attention.head_count_kv": np.array([0, 2], np.uint32)}
            | {"full_attention_interval": None},
            {"ssm_dt.bias": "ssm_dt"},
        ),
        (
            "mistral3",
            {"rope.scaling.type": "yarn", "rope.scaling.factor": 16.0}
            | {"rope.scaling.yarn_beta_fast": 2.0, "rope.scaling.yarn_log_multiplier": 1.0},
            {"rope.scaling.yarn_beta_fast": None, "rope.scaling.beta_fast": 2.0}
            | {"rope.scaling.yarn_log_multiplier": None, "rope.scaling.mscale_all_dim": 1.0}
            | {"attention.temperature_scale": None, "rope.scaling_beta": 0.1},
            {},
        ),
        ("mistral3", {}, {"rope.scaling.type": "default", "rope.scaling.beta_fast": 0.0}, {}),
        ("qwen35moe", {}, {"feed_forward_length": 0}, {"ssm_dt.bias": "ssm_dt"}),
        (
            "qwen3next",
            {},
            {"attention.head_count_kv": np.uint32([0, 2])},
            {"ssm_dt.bias": "ssm_dt"},
        ),
        ("lfm2", {}, {"feed_forward_length": 48}, {"token_embd_norm": "output_norm"}),
        (
            "nemotron_h_moe",
            {},
            {"moe_latent_size": None, "expert_gating_func": None, EPSILON: None},
            {"latent_down": "latent_in", "latent_up": "latent_out"},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_ollamas_spelling_gives_the_logits_of_llama_cpps(
    tmp_path, architecture, own, keys, tensors
):
    path = seeded(tmp_path, architecture, own)
    np.testing.assert_array_equal(logits(ollamas(path, keys, tensors)), logits(path))


def test_ollamas_gemma_3_1b_has_no_cap_but_another_file_keeps_its_own(tmp_path):
    path = seeded(tmp_path, "gemma3", {"final_logit_softcapping": 30.0, "block_count": 26})
    key = "gemma3.final_logit_softcapping"
    assert respelled(read_gguf(path)).metadata[key] == 30
    assert key not in respelled(read_gguf(ollamas(path, {"rope.local.freq_base": 1e4}))).metadata


def test_ollamas_qwen3_vl_has_its_sections_and_levels(tmp_path):
    keys = {"rope.dimension_sections": None, "vision.deepstack_visual_indexes": np.int32([5, 9])}
    metadata = respelled(read_gguf(ollamas(seeded(tmp_path, "qwen3vl"), keys))).metadata
    assert metadata["qwen3vl.rope.dimension_sections"].tolist() == [24, 20, 20, 0]
    assert metadata["qwen3vl.n_deepstack_layers"] == 2


def test_ollamas_embeddinggemma_calls_itself_gemma3(tmp_path):
    path, rng = seeded(tmp_path, "gemma-embedding", period=6), np.random.default_rng(0)
    dense = {
        "dense_2.weight": rng.normal(size=(96, 64)),
        "dense_3.weight": rng.normal(size=(8, 96)),
    }
    rewrite(path, path, VOCABULARY, dense)
    names = {"dense_2": "dense.0", "dense_3": "dense.1", "output_norm": "norm"}
    vectors = []
    for own in (path, ollamas(path, {"attention.causal": True}, names, "gemma3")):
        with ggplug.load(own, device="reference") as model:
            vectors.append(model.embed(["a river's length"]))
    np.testing.assert_array_equal(*vectors)


def test_ollamas_glm4moelite_is_deepseek2(tmp_path):
    path, keys = seeded(tmp_path, "deepseek2"), {"attention.head_count_kv": 2}
    metadata = read_gguf(path).metadata
    for key in ("attention.key_length", "attention.value_length"):
        keys[key], keys[f"{key}_mla"] = (metadata[f"deepseek2.{key}{end}"] for end in ("_mla", ""))
    assert keys["attention.value_length"] != keys["attention.value_length_mla"]
    np.testing.assert_array_equal(logits(ollamas(path, keys, None, "glm4moelite")), logits(path))


GPTOSS_KEYS = {"rope.scaling.type": None, "expert_feed_forward_length": None}
GPTOSS_NAMES = {
    "attn_output": "attn_out",
    "attn_sinks.weight": "attn_sinks",
    "post_attention_norm": "ffn_norm",
}
YARN = {
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 32.0,
    "rope.scaling.original_context_length": 64,
}


def test_ollamas_gptoss(tmp_path):
    path = seeded(tmp_path, "gpt-oss", YARN)
    theirs = ollamas(path, GPTOSS_KEYS, GPTOSS_NAMES, "gptoss")
    rewrite(theirs, theirs, {"tokenizer.ggml.pre": "default"})
    np.testing.assert_array_equal(logits(theirs), logits(path))
    assert respelled(read_gguf(theirs)).metadata["tokenizer.ggml.pre"] == "gpt-4o"


def test_ollamas_first_gptoss_has_its_experts_as_the_checkpoint_does(tmp_path):
    """Gate and up alternate, biases are BF16, and MXFP4 has another number and order."""
    path = seeded(tmp_path, "gpt-oss", YARN)
    file = read_gguf(ollamas(path, GPTOSS_KEYS, GPTOSS_NAMES, "gptoss"))
    pending, rounded = [], {}
    for name, weight in file.weights.items():
        if "ffn_up_exps" in name:
            continue
        if "_exps" not in name:
            pending.append(PendingWeight(name, weight.dtype, weight.shape, [weight.read()]))
            continue
        dtype = DType.BF16 if name.endswith("bias") else DType.MXFP4
        kind, parts = gguf.GGMLQuantizationType(dtype.value), [name]
        parts += [name.replace("gate", "up")] if "gate" in name else []
        values = np.stack([file.weights[own].floats() for own in parts], 2)
        values = values.reshape(len(values), -1, *weight.shape[2:])
        data = gguf.quants.quantize(values, kind)
        exact = gguf.quants.dequantize(data, kind)
        rounded |= {own: exact[:, first :: len(parts)] for first, own in enumerate(parts)}
        if dtype is DType.MXFP4:
            data = data.reshape(-1, 17)
            codes = np.hstack([data[:, 1:] & 15, data[:, 1:] >> 4])
            data[:, 1:] = codes[:, ::2] | codes[:, 1::2] << 4
        pending.append(PendingWeight(name.replace("gate", "gate_up"), dtype, values.shape, [data]))
    write_gguf(first := tmp_path / "first.gguf", dict(file.metadata), pending)
    content = first.read_bytes()
    for own in (weight for weight in pending if weight.dtype is DType.MXFP4):
        entry = string(own.name) + struct.pack("<I3Q", 3, *reversed(own.shape))
        content = content.replace(entry + struct.pack("<I", 39), entry + struct.pack("<I", 4))
    first.write_bytes(content)

    np.testing.assert_array_equal(logits(first), logits(rewrite(path, path, tensors=rounded)))
    up = respelled(read_gguf(first)).weights["blk.0.ffn_up_exps.weight"]
    np.testing.assert_array_equal(up.cut("part", 3, 9).floats(), rounded[up.name][0, 3:9])


def replies(path):
    with ggplug.load(path, device="reference") as model:
        return model.tokenize("é<extra>"), model.complete("é", max_tokens=4, temperature=0).read()


@pytest.mark.parametrize("role", ["padding", "unknown", "eot", "fim_pad"])
def test_an_id_past_the_vocabulary_is_ignored(tiny_model, tmp_path, role):
    path = write_tiny_model(tmp_path / "m.gguf", {f"tokenizer.ggml.{role}_token_id": 260})
    assert replies(path) == replies(tiny_model)


@pytest.mark.parametrize("kind", [1, 3, 4])
def test_a_token_that_the_embedding_lacks_is_dropped(tiny_model, tmp_path, kind):
    keys = {key: tiny_metadata()[f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type")}
    keys = {
        "tokens": [*keys["tokens"], "<e"],
        "token_type": np.int32([*keys["token_type"], kind]),
        "merges": ["< e", "Ã ©"],
    }
    path = write_tiny_model(tmp_path / "m.gguf", {f"tokenizer.ggml.{k}": keys[k] for k in keys})
    assert replies(path) == replies(tiny_model)
    assert ACCENTS in replies(path)[0]


@pytest.mark.parametrize(
    ("architecture", "keys", "tensors", "name"),
    [
        ("gpt-oss", {}, {"attn_output": "attn_out"}, "gptoss"),
        ("lfm2", {"feed_forward_length": 48}, {"token_embd_norm": "output_norm"}, None),
        ("qwen35", {}, {"ssm_dt.bias": "ssm_dt"}, None),
    ],
)
def test_quantize_writes_ollamas_files_in_llama_cpps_spelling(
    tmp_path, architecture, keys, tensors, name
):
    path = ollamas(seeded(tmp_path, architecture), keys, tensors, name)
    quantize(read_gguf(path), tmp_path / "out.gguf", "F32")
    assert np.array_equal(logits(tmp_path / "out.gguf"), logits(path))
