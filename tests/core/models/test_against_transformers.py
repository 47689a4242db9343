"""In F32, logits match transformers' within a thousandth of their standard deviation."""

from functools import cache

import numpy as np
import pytest

import ggplug
from ggplug.formats.gguf_reader import read_gguf
from ggplug.tools.convert import convert
from support.tiny_model import rewrite

TOLERANCE = 1e-3
IDS = np.random.default_rng(0).integers(0, 300, 90).tolist()
SIZES = {
    "vocab_size": 300,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "rms_norm_eps": 0.01,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
LINEAR_ROPE = {"rope_type": "linear", "rope_theta": 500.0, "factor": 3.0}
MODELS = {
    "qwen2": ("Qwen2", {}),
    "qwen3": ("Qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "llama3": ("Llama", {"rope_parameters": LLAMA3_ROPE}),
    "linear": ("Llama", {"rope_parameters": LINEAR_ROPE}),
    "mistral": ("Mistral", {"sliding_window": 20, "head_dim": 32}),
}


def error(path, ids, expected, device, **settings):
    """The worst difference, in standard deviations of the expected logits."""
    with ggplug.load(
        path, device=device, context=128, cache_type_k="f32", cache_type_v="f32", **settings
    ) as model:
        assert model.devices == (device,)
        return np.abs(model.logits(ids) - expected).max() / expected.std()


def their_logits(model, ids):
    import torch

    with torch.no_grad():
        return model.eval()(torch.tensor([ids])).logits[0].numpy()


@pytest.fixture(scope="module")
def seeded(tmp_path_factory):
    """Gives a model's GGUF file and transformers' logits for it."""
    import torch
    import transformers

    @cache
    def make(name):
        family, settings = MODELS[name]
        config = getattr(transformers, f"{family}Config")(**SIZES | settings)
        model = getattr(transformers, f"{family}ForCausalLM")(config)
        # Their own start has norms of 1 and biases of 0, which would hide a missing one.
        generator = torch.Generator().manual_seed(0)
        for tensor, values in model.named_parameters():
            mean, spread = (1.0, 0.4) if "norm" in tensor else (0.0, 0.2)
            values.data.normal_(mean, spread, generator=generator)
        folder = tmp_path_factory.mktemp(name)
        model.save_pretrained(folder)
        convert(folder, folder / "model.gguf", "F32")
        return folder / "model.gguf", their_logits(model, IDS)

    return make


@pytest.mark.parametrize("micro_batch", [512, 7, 1])
@pytest.mark.parametrize("name", MODELS)
def test_seeded_models_match(seeded, name, micro_batch, host_device):
    path, expected = seeded(name)
    assert error(path, IDS, expected, host_device, micro_batch=micro_batch) < TOLERANCE


@pytest.mark.parametrize("name", MODELS)
def test_every_norm_bias_and_rope_factor_matters(seeded, name, tmp_path):
    path, expected = seeded(name)
    vectors = [it for it in read_gguf(path).weights.values() if len(it.shape) == 1]
    assert len(vectors) == 5 + {"qwen2": 6, "qwen3": 4, "llama3": 1}.get(name, 0)
    for vector in vectors:
        neutral = np.full(vector.shape, 0 if vector.name.endswith(".bias") else 1)
        changed = rewrite(path, tmp_path / "off.gguf", tensors={vector.name: neutral})
        assert error(changed, IDS, expected, "reference") > 10 * TOLERANCE, vector.name


@pytest.mark.parametrize(
    ("name", "metadata", "tensors"),
    [
        ("mistral", {"llama.attention.sliding_window": None}, {}),
        ("mistral", {"llama.attention.sliding_window": 21}, {}),
        ("mistral", {"llama.attention.sliding_window": 19}, {}),
        ("linear", {"llama.rope.scaling.factor": None}, {}),
        ("llama3", {"llama.rope.freq_base": None}, {}),
        ("llama3", {}, {"output.weight": None}),
        ("qwen2", {"qwen2.rope.dimension_count": 8}, {}),
        ("qwen3", {"qwen3.attention.layer_norm_rms_epsilon": 1e-6}, {}),
    ],
    ids=str,
)
def test_every_setting_matters(seeded, name, metadata, tensors, tmp_path):
    path, expected = seeded(name)
    assert error(rewrite(path, tmp_path / "same.gguf"), IDS, expected, "reference") < TOLERANCE
    changed = rewrite(path, tmp_path / "off.gguf", metadata, tensors)
    assert error(changed, IDS, expected, "reference") > 10 * TOLERANCE


@pytest.fixture(scope="module")
def smollm2(smollm2_folder, tmp_path_factory):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    messages = [{"role": "user", "content": "Name three rivers, and say where each one ends."}]
    tokenizer = AutoTokenizer.from_pretrained(smollm2_folder)
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    model = AutoModelForCausalLM.from_pretrained(smollm2_folder, dtype=torch.float32)
    expected = their_logits(model, ids)
    del model
    path = tmp_path_factory.mktemp("smollm2") / "F32.gguf"
    convert(smollm2_folder, path, "F32")
    yield path, ids, expected
    path.unlink()


def test_smollm2_matches(smollm2, host_device):
    assert error(*smollm2, host_device) < TOLERANCE
