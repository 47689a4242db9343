"""LoRA adapters agree with PEFT and llama.cpp, on any base, and for each reply alone."""

import json
import shutil
from functools import cache

import numpy as np
import pytest

import ggplug
from ggplug.convert.convert import convert
from support.llama_logits import IDS, VOCABULARY, llama_logits
from support.seeded_models import seeded_model, their_logits
from support.tiny_model import rewrite, write_adapter

TOLERANCE = 1e-3
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
# A name -> the base model, and the adapter's settings.
ADAPTERS = {
    "llama": ("llama3", {"target_modules": "all-linear"}),
    "ends": ("llama3", {"target_modules": ["embed_tokens", "lm_head", "up_proj"]}),
    "patterns": (
        "qwen2",
        {
            "target_modules": ATTENTION,
            "use_rslora": True,
            "rank_pattern": {"k_proj": 3},
            "alpha_pattern": {"layers.1.self_attn.v_proj": 40},
        },
    ),
    "tied": ("qwen3", {"target_modules": "all-linear"}),
    "fused": ("phi3", {"target_modules": "all-linear"}),
    "gemma3": ("gemma3", {"target_modules": "all-linear"}),
    "gemma4": ("gemma4", {"target_modules": "all-linear"}),
    "hybrid": ("qwen35", {"target_modules": "all-linear"}),
    "qwen3next": ("qwen3next", {"target_modules": ["in_proj_qkvz", "in_proj_ba", "out_proj"]}),
    "lfm2": ("lfm2", {"target_modules": "all-linear"}),
    "granite-h": ("granitehybrid-rope", {"target_modules": ["in_proj", "k_proj", "input_linear"]}),
    "nemotron": ("nemotron_h", {"target_modules": ["in_proj", "q_proj", "up_proj"]}),
    "mixture": ("qwen3moe", {"target_modules": ATTENTION}),
    "muse-glimmer": ("muse-glimmer", {"target_modules": r".*language.*\.(q|k|gate)_proj"}),
    "latent": ("deepseek3", {"target_modules": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa"]}),
    "gpt-oss": ("gpt-oss", {"target_modules": ATTENTION}),
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Gives the base's GGUF file, the adapter's folder, and PEFT's logits without and with it."""
    import peft
    import torch

    @cache
    def make(name):
        folder, (base, settings) = tmp_path_factory.mktemp(name), ADAPTERS[name]
        (model := seeded_model(base)).save_pretrained(folder)
        convert(folder, folder / "model.gguf", "F32")
        before = their_logits(model, IDS)
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=4, **settings))
        generator = torch.Generator().manual_seed(0)
        for key, values in model.state_dict().items():
            if "lora_" in key:
                values.normal_(0, 0.1, generator=generator)
        model.save_pretrained(folder / "adapter", save_embedding_layers=name == "ends")
        return folder / "model.gguf", folder / "adapter", before, their_logits(model, IDS)

    return make


def load(path, **settings):
    exact = {"device": "cpu", "cache_type_k": "f32", "cache_type_v": "f32", "context": 512}
    return ggplug.load(path, **exact | settings)


def distance(logits, expected):
    return np.abs(logits - expected).max() / expected.std()


@pytest.mark.parametrize("name", ADAPTERS)
def test_peft_folders_match(trained, name, host_device):
    path, adapter, before, after = trained(name)
    assert distance(before, after) > 50 * TOLERANCE
    with load(path, lora=adapter, device=host_device) as model:
        assert distance(model.logits(IDS), after) < TOLERANCE
        assert distance(model.logits(IDS, lora={}), before) < TOLERANCE


@pytest.mark.parametrize("base", ["llama", "tied", "fused", "mixture"])
def test_gguf_adapters_match_llama_cpp(trained, base, tmp_path):
    path = rewrite(trained(base)[0], tmp_path / "text.gguf", VOCABULARY)
    adapters = [write_adapter(path, tmp_path / f"{seed}.gguf", seed) for seed in (0, 1)]
    expected = llama_logits(path, 512, "--lora-scaled", f"{adapters[0]}:0.5,{adapters[1]}:-1")
    with load(path, lora={adapters[0]: 0.5, adapters[1]: -1}) as model:
        assert distance(model.logits(IDS), expected) < TOLERANCE
        assert distance(model.logits(IDS, lora={0: 0.5}), expected) > 50 * TOLERANCE


def test_a_quantized_base_stays_as_it_is_stored(trained, tmp_path):
    path, adapter, before, after = trained("llama")
    convert(path.parent, tmp_path / "q.gguf", "Q8_0")
    with load(tmp_path / "q.gguf") as model:
        plain = model.logits(IDS)
    with load(tmp_path / "q.gguf", lora=adapter) as model:
        assert distance(model.logits(IDS), after) < 2 * distance(plain, before)
        assert distance(model.logits(IDS, lora={0: 0}), plain) < TOLERANCE


def test_replies_in_one_batch_have_their_own_scales_and_pages(tiny_model, tmp_path):
    adapters = [write_adapter(tiny_model, tmp_path / f"{seed}.gguf", seed) for seed in (0, 1)]
    choices = [None, {}, {0: 1}, {1: 1}, {0: 0.5, 1: 1}]
    options = {"max_tokens": 8, "temperature": 0, "logprobs": 0}

    def values(reply):
        reply.read()
        return tuple(logprob.value for logprob in reply.logprobs)

    alone = []
    for lora in choices:
        with load(tiny_model, lora=adapters, context=1024, sequences=8) as model:
            alone.append(values(model.complete(IDS, lora=lora, **options)))
    assert len(set(alone)) == len(choices)
    with load(tiny_model, lora=adapters, context=1024, sequences=8) as model:
        replies = [model.complete(IDS, lora=lora, **options) for lora in choices]
        assert [*map(values, replies)] == alone
        assert [reply.cached_tokens for reply in replies] == [0] * len(choices)
        again = model.complete(IDS, lora={0: 1, 1: 1}, **options)
        assert (values(again), again.cached_tokens >= 64) == (alone[0], True)
        for lora, cause in (({2: 1}, "no adapter 2"), ({0: np.nan}, "scale"), ([1], "must map")):
            with pytest.raises(ggplug.InputError, match=cause):
                model.complete(IDS, lora=lora)


def test_an_adapter_for_another_model_is_refused_by_the_tensors_name(trained, tiny_model, tmp_path):
    (llama, *_), (tied, adapter, *_) = trained("llama"), trained("tied")
    for base, lora, cause in (
        (llama, adapter, r"blk.0.attn_\w+.weight has the shapes"),
        (
            llama,
            trained("fused")[1],
            "model.layers.0.mlp.gate_up_proj, a matrix that the model lacks",
        ),
        (llama, write_adapter(tied, tmp_path / "a.gguf"), r"blk.0.attn_\w+.weight has the shapes"),
        (llama, write_adapter(trained("patterns")[0], tmp_path / "b.gguf"), "blk.0.* is for qwen2"),
        (llama, tiny_model, "adapter"),
        (llama, tmp_path / "absent", "no such adapter"),
    ):
        with pytest.raises(ggplug.ModelError, match=cause):
            load(base, lora=lora)
    with pytest.raises(ggplug.ModelError, match="--lora"):
        load(tmp_path / "a.gguf")


@pytest.mark.parametrize(
    "change", [{"use_dora": True}, {"init_lora_weights": "pissa"}, {"peft_type": "IA3"}]
)
def test_what_is_not_a_plain_sum_is_refused(trained, change, tmp_path):
    path, adapter, *_ = trained("llama")
    config = shutil.copytree(adapter, tmp_path / "a") / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ggplug.ModelError, match="merge it first"):
        load(path, lora=config.parent)


def test_saved_tensors_beside_the_pairs_are_never_dropped_unless_they_change_nothing(
    trained, tmp_path
):
    from safetensors.numpy import load_file, save_file

    path, adapter, _, after = trained("ends")
    file = shutil.copytree(adapter, tmp_path / "a") / "adapter_model.safetensors"
    saved, start = load_file(file), "base_model.model.model."
    copy, tower = f"{start}embed_tokens.base_layer.weight", f"{start}vision_tower.q_proj.lora_"
    ones = np.ones((8, 8), np.float32)
    for extra, cause in (
        ({f"{start}layers.0.mlp.up_proj.base_layer.bias": ones[0]}, "base_layer.bias"),
        ({copy: saved[copy][::-1].copy()}, "embed_tokens is not this model's"),
        ({f"{tower}A.weight": ones, f"{tower}B.weight": 2 * ones}, "vision_tower"),
    ):
        save_file(saved | extra, file)
        with pytest.raises(ggplug.ModelError, match=cause):
            load(path, lora=file)
    save_file(saved | {f"{tower}A.weight": ones, f"{tower}B.weight": 0 * ones}, file)
    with load(path, lora=file) as model:
        assert distance(model.logits(IDS), after) < TOLERANCE
