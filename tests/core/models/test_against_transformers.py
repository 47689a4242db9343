"""In F32, logits match transformers' within a thousandth of their standard deviation."""

import json
import re
import shutil
from functools import cache

import numpy as np
import pytest

import ggplug
from ggplug.backend.discovery import Catalog, discover
from ggplug.convert.convert import convert
from ggplug.engine.scoring import score
from ggplug.engine.startup import Settings, start_runner
from ggplug.formats.gguf_reader import read_gguf
from ggplug.graph import DType, Extent
from ggplug.models import StepSettings, build_step, open_checkpoint
from support.llama_logits import IDS, VOCABULARY, llama_logits
from support.seeded_models import MODELS, TOWER, YARN, seed, seeded_model, their_logits
from support.tiny_model import rewrite, tiny_metadata, write_adapter

TOLERANCE = 1e-3
# Long enough that layers with a window get a pool of their own, whose pages are reused.
CONTEXT = 2048
WIDE_VECTORS = (".bias", "ssm_a", "ssm_d", "ssm_norm.weight")


def distance(logits, expected):
    """The worst difference, in standard deviations of the expected logits."""
    return np.abs(logits - expected).max() / expected.std()


def error(path, ids, expected, device="cpu", context=CONTEXT, **settings):
    with ggplug.load(
        path, device=device, context=context, cache_type_k="f32", cache_type_v="f32", **settings
    ) as model:
        assert model.devices == (device,)
        return distance(model.logits(ids), expected)


def converted(model, folder, **options):
    model.save_pretrained(folder, **options)
    convert(folder, folder / "model.gguf", "F32")
    return folder / "model.gguf"


@pytest.fixture(scope="module")
def seeded(tmp_path_factory):
    """Gives a model's GGUF file, transformers' logits for `IDS`, and the model."""

    @cache
    def make(name):
        model = seeded_model(name)
        return converted(model, tmp_path_factory.mktemp(name)), their_logits(model, IDS), model

    return make


@pytest.mark.parametrize("micro_batch", [512, 7, 1])
@pytest.mark.parametrize("name", MODELS)
def test_seeded_models_match(seeded, name, micro_batch, host_device):
    path, expected, _ = seeded(name)
    assert error(path, IDS, expected, host_device, micro_batch=micro_batch) < TOLERANCE


@pytest.mark.parametrize("name", MODELS)
def test_two_sequences_in_a_batch_match(seeded, name, host_device):
    path, whole, model = seeded(name)
    ids = IDS[:-45:-1]
    other = their_logits(model, ids)
    # Up to 64 tokens, Phi-3 has other RoPE factors.
    expected = np.concatenate([their_logits(model, IDS[:64]), whole[64:]])
    settings = Settings(
        device=host_device, context=CONTEXT, micro_batch=16, cache_type_k="f32", cache_type_v="f32"
    )
    with start_runner(read_gguf(path), settings, Catalog(discover(), {})) as runner:
        first, second, logits = runner.start(IDS[:45]), runner.start(ids[:22]), runner.step.logits
        rows = score(runner, {first: 45, second: 22}, [logits])[logits]
        assert distance(rows, np.concatenate([expected[:45], other[:22]])) < TOLERANCE
        for step in range(22):
            first.tokens.append(IDS[45 + step])
            second.tokens.append(ids[22 + step])
            rows = score(runner, {first: 1, second: 1}, [logits])[logits]
            assert distance(rows, np.stack([expected[45 + step], other[22 + step]])) < TOLERANCE


def test_layers_that_share_a_cache_run_only_on_the_wanted_tokens(seeded, host_device):
    path, expected, _ = seeded("gemma4")
    settings = Settings(
        device=host_device, context=CONTEXT, micro_batch=32, cache_type_k="f32", cache_type_v="f32"
    )
    with start_runner(read_gguf(path), settings, Catalog(discover(), {})) as runner:
        nodes, logits = runner.step.graph.nodes, runner.step.logits
        late = {it.rows for node in nodes if node.layer in (4, 5) for it in node.outputs}
        assert late == {Extent.OUTPUTS}
        # The first micro-batch gives no logits, and the second gives some of all three sequences.
        outputs = {runner.start(IDS[:size]): count for size, count in ((40, 2), (9, 1), (20, 7))}
        rows = score(runner, outputs, [logits])[logits]
    assert distance(rows, expected[[38, 39, 8, *range(13, 20)]]) < TOLERANCE


# llama.cpp gives these no window, and its YaRN reads neither the betas nor `truncate`.
@pytest.mark.parametrize("name", sorted(MODELS.keys() - {"mistral", "phi3-window", "untruncated"}))
def test_llama_cpp_agrees_on_the_converted_file(seeded, name, tmp_path):
    path = rewrite(seeded(name)[0], tmp_path / "text.gguf", VOCABULARY)
    # Its GELU is a table of f16 values.
    tolerance = 5 * TOLERANCE if name.startswith("gemma") else TOLERANCE
    assert error(path, IDS, llama_logits(path)) < tolerance


@pytest.mark.parametrize("name", MODELS)
def test_every_kind_of_norm_bias_scale_and_factor_matters(seeded, name, tmp_path):
    path, expected, _ = seeded(name)
    weights = read_gguf(path).weights.values()
    vectors = (it for it in weights if len(it.shape) == 1 or it.name.endswith(WIDE_VECTORS))
    kinds = {re.sub(r"blk\.\d+\.", "", it.name): it for it in reversed([*vectors])}
    kinds.pop("rope_factors_short.weight", None)
    if name == "muse-glimmer":  # The model has no such weights, so its file holds ones.
        assert set(kinds.pop("attn_k_norm.weight").floats()) == {1}
    assert len(kinds) >= 3
    for kind, vector in kinds.items():
        neutral = (
            0 if kind.endswith(".bias") else {"attn_sinks.weight": -1e4, "ssm_a": 0}.get(kind, 1)
        )
        off = {vector.name: np.full(vector.shape, neutral)}
        assert (
            error(rewrite(path, tmp_path / "off.gguf", {}, off), IDS, expected) > 10 * TOLERANCE
        ), kind


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("mistral", "attention.sliding_window", None),
        ("mistral", "attention.sliding_window", 21),
        ("mistral", "attention.sliding_window", 19),
        ("linear", "rope.scaling.factor", None),
        ("llama3", "rope.freq_base", None),
        ("qwen2", "rope.dimension_count", 8),
        ("qwen3", "attention.layer_norm_rms_epsilon", 1e-6),
        ("qwen3moe", "expert_used_count", 2),
        ("qwen3moe", "rope.scaling.type", "linear"),
        ("qwen3moe", "rope.scaling.attn_factor", None),
        ("qwen3moe", "rope.scaling.original_context_length", None),
        ("qwen35", "rope.dimension_count", None),
        ("qwen35moe", "expert_used_count", 3),
        ("granitehybrid", "attention.scale", None),
        ("granitehybrid", "embedding_scale", None),
        ("granitehybrid", "residual_scale", None),
        ("granitehybrid", "logit_scale", None),
        ("granitehybrid", "rope.scaling.finetuned", None),
        ("nemotron_h_moe", "expert_weights_scale", None),
        ("nemotron_h_moe", "expert_weights_norm", None),
        ("gemma3", "attention.sliding_window", 21),
        ("gemma3", "attention.sliding_window_pattern", None),
        ("gemma3", "final_logit_softcapping", None),
        ("gemma3", "rope.freq_base_swa", None),
        ("gemma3", "rope.scaling.factor", None),
        ("gemma4", "attention.sliding_window", 19),
        ("gemma4", "attention.shared_kv_layers", 4),
        ("gemma4", "final_logit_softcapping", 0.0),
        ("gemma4", "rope.freq_base_swa", None),
        ("gemma4moe", "expert_used_count", 1),
        ("gpt-oss", "attention.sliding_window", 21),
        ("gpt-oss", "attention.sliding_window_pattern", 0),
        ("untruncated", "rope.scaling.yarn_truncate", True),
        ("untruncated", "rope.scaling.yarn_beta_fast", None),
        ("untruncated", "rope.scaling.yarn_beta_slow", None),
        ("phi3", "rope.scaling.attn_factor", None),
        ("phi3", "rope.scaling.original_context_length", None),
        ("phi3-window", "attention.sliding_window", 0),
        ("mistral3", "attention.temperature_scale", None),
        ("granite", "residual_scale", None),
        ("granite", "rope.scaling.finetuned", False),
        ("muse-glimmer", "final_logit_softcapping", None),
        ("glm4moe", "expert_group_count", None),
        ("glm4moe", "expert_weights_norm", None),
        ("deepseek3", "rope.scaling.yarn_log_multiplier", None),
        ("minimax-m2", "rope.dimension_count", None),
    ],
)
def test_every_setting_matters(seeded, name, key, value, tmp_path):
    path, expected, _ = seeded(name)
    assert error(rewrite(path, tmp_path / "same.gguf"), IDS, expected) < TOLERANCE
    key = f"{read_gguf(path).metadata['general.architecture']}.{key}"
    assert error(rewrite(path, tmp_path / "off.gguf", {key: value}), IDS, expected) > 10 * TOLERANCE


@pytest.mark.parametrize(
    ("name", "tensor", "change"),
    [
        ("llama3", "output.weight", lambda it: None),
        ("qwen35", "blk.0.ssm_conv1d.weight", lambda it: it * [0, 1, 1, 1]),
        ("qwen35", "blk.0.ssm_alpha.weight", np.zeros_like),
        ("qwen35", "blk.0.ssm_beta.weight", np.zeros_like),
        ("qwen35", "blk.1.attn_q.weight", lambda it: it * (np.arange(len(it)) % 64 < 32)[:, None]),
        ("qwen35moe", "blk.0.ffn_down_shexp.weight", np.zeros_like),
        ("gemma4", "per_layer_token_embd.weight", np.zeros_like),
        ("gemma4", "per_layer_model_proj.weight", np.zeros_like),
    ],
)
def test_every_extra_matrix_matters(seeded, name, tensor, change, tmp_path):
    path, expected, _ = seeded(name)
    off = {tensor: change(read_gguf(path).weights[tensor].floats())}
    assert error(rewrite(path, tmp_path / "off.gguf", {}, off), IDS, expected) > 10 * TOLERANCE


@pytest.mark.parametrize(
    ("name", "change"), [("gpt-oss", {"swiglu_limit": 1e9}), ("gpt-oss", {"swiglu_alpha": 1.0})]
)
def test_what_no_file_can_turn_off_matters_too(seeded, name, change):
    assert (
        error(seeded(name)[0], IDS, their_logits(seeded_model(name, **change), IDS))
        > 10 * TOLERANCE
    )


@pytest.mark.parametrize("name", ["gemma3", "gemma4", "gpt-oss", "phi3-window"])
def test_a_window_keeps_its_layers_caches_short(seeded, name):
    model = open_checkpoint(read_gguf(seeded(name)[0]))

    def pages(context):
        settings = StepSettings(context // 32, DType.F16, DType.F16, sequences=4)
        return [it.pages for it in build_step(model, settings).graph.states]

    grows = [a != b for a, b in zip(pages(CONTEXT), pages(2 * CONTEXT), strict=True)]
    expected = {"gemma3": [0, 0, 1], "gemma4": [0, 1, 0, 1], "gpt-oss": [0, 1]}
    assert grows == expected.get(name, [0, 0])


def test_layers_that_share_a_quantized_cache_rotate_their_queries_to_match(seeded, host_device):
    path, expected, _ = seeded("gemma4")
    with ggplug.load(path, device=host_device, cache_type_k="q8_0", cache_type_v="q8_0") as model:
        assert TOLERANCE < distance(model.logits(IDS), expected) < 0.2


def test_longrope_takes_its_factors_from_each_sequences_length(seeded, host_device):
    path, long, model = seeded("phi3")
    short = their_logits(model, IDS[:64])
    assert distance(short, long[:64]) > 10 * TOLERANCE
    for context in (64, 65, None):
        assert error(path, IDS[:64], short, host_device, context) < TOLERANCE
    settings = Settings(
        device=host_device, context=CONTEXT, micro_batch=512, cache_type_k="f32", cache_type_v="f32"
    )
    with start_runner(read_gguf(path), settings, Catalog(discover(), {})) as runner:
        logits = runner.step.logits

        def step(*sequences):
            return score(runner, dict.fromkeys(sequences, 1), [logits])[logits]

        crossing, longer = runner.start(IDS[:64]), runner.start(IDS[:70])
        assert distance(step(crossing, longer), np.stack([short[63], long[69]])) < TOLERANCE
        crossing.tokens.append(IDS[64])
        assert distance(step(crossing), long[64:65]) < TOLERANCE
        # Only long sequences are cached by now.
        assert distance(step(runner.start(IDS[:50])), short[49:50]) < TOLERANCE


def test_a_reply_that_crosses_longropes_limit_is_what_whole_passes_give(seeded, tmp_path):
    keys = {key: it for key, it in tiny_metadata().items() if key.startswith("tokenizer.")}
    path = rewrite(seeded("phi3")[0], tmp_path / "m.gguf", keys)
    with ggplug.load(path, device="cpu", cache_type_k="f32", cache_type_v="f32") as model:
        reply = model.complete(IDS[:60], max_tokens=10, temperature=0, ignore_eos=True, logprobs=0)
        reply.read()
    for count, logprob in enumerate(reply.logprobs):
        row = their_logits(seeded("phi3")[2], [*IDS[:60], *reply.tokens[:count]])[-1]
        assert logprob.value == pytest.approx(row.max() - np.logaddexp.reduce(row), abs=1e-3)


def test_a_gpt_oss_file_without_the_key_is_not_truncated(seeded, tmp_path):
    path, expected, _ = seeded("untruncated")
    older = rewrite(path, tmp_path / "m.gguf", {"gpt-oss.rope.scaling.yarn_truncate": None})
    assert error(older, IDS, expected) < TOLERANCE


def test_mistrals_published_key_cancels_yarns_magnitude(seeded, tmp_path):
    path, expected, _ = seeded("mistral3")
    keys = {"attn_factor": None, "yarn_log_multiplier": 1.0}
    keys = {f"mistral3.rope.scaling.{key}": value for key, value in keys.items()}
    assert error(rewrite(path, tmp_path / "m.gguf", keys), IDS, expected) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "family", "changes"),
    [
        ("deepseek3", "Glm4MoeLite", {"rms_norm_eps": 0.01, "rope_parameters": YARN}),
        ("deepseek2-lite", "DeepseekV2", {"topk_method": "group_limited_greedy"}),
    ],
)
def test_latent_models_match_where_llama_cpp_differs(name, family, changes, tmp_path, monkeypatch):
    monkeypatch.setitem(MODELS, "changed", (family, MODELS[name][1] | changes))
    model = seeded_model("changed")
    assert error(converted(model, tmp_path), IDS, their_logits(model, IDS)) < TOLERANCE


@pytest.mark.parametrize("keeps_halves", [False, True])
def test_older_latent_files_have_one_matrix_for_keys_and_values(seeded, keeps_halves, tmp_path):
    path, expected, model = seeded("deepseek3")
    sizes = {"key_length": 24, "value_length": 12, "head_count_kv": 4}
    sizes |= {"key_length_mla": None, "value_length_mla": None}
    keys, tensors = {f"deepseek2.attention.{key}": size for key, size in sizes.items()}, {}
    for i, layer in enumerate(model.model.layers):
        tensors[f"blk.{i}.attn_kv_b.weight"] = layer.self_attn.kv_b_proj.weight.detach().numpy()
        if not keeps_halves:
            tensors |= {f"blk.{i}.attn_{half}_b.weight": None for half in "kv"}
    path = rewrite(path, tmp_path / "m.gguf", keys, tensors)
    assert error(path, IDS, expected) < TOLERANCE
    with pytest.raises(ggplug.ModelError, match=r"adapter to blk\.0\.attn_kv_b\.weight; merge"):
        ggplug.load(path, lora=write_adapter(path, tmp_path / "adapter.gguf"))


def test_an_adapter_for_each_heads_matrices_is_their_sum(seeded, tmp_path):
    path, before, _ = seeded("deepseek3")
    adapter, merged = write_adapter(path, tmp_path / "adapter.gguf"), {}
    pairs = read_gguf(adapter).weights
    for name, weight in read_gguf(path).weights.items():
        if f"{name}.lora_a" in pairs:
            a, b = (pairs[f"{name}.lora_{half}"].floats() for half in "ab")
            merged[name] = weight.floats() + 1.5 * b @ a
    assert "blk.1.attn_k_b.weight" in merged
    exact = {"device": "cpu", "cache_type_k": "f32", "cache_type_v": "f32"}
    with ggplug.load(path, lora=adapter, **exact) as model:
        adapted = model.logits(IDS)
    assert distance(adapted, before) > 50 * TOLERANCE
    assert error(rewrite(path, tmp_path / "m.gguf", {}, merged), IDS, adapted) < TOLERANCE


def test_a_latent_is_cached_once_and_may_be_quantized(seeded, host_device):
    path, expected, _ = seeded("deepseek3")
    step = build_step(open_checkpoint(read_gguf(path)), StepSettings(4, DType.F16, DType.F16))
    assert [cache.position_bytes for cache in step.graph.states] == [2 * (32 + 8)] * 2
    with ggplug.load(path, device=host_device, cache_type_k="q8_0", cache_type_v="q8_0") as model:
        errors = np.abs(model.logits(IDS) - expected).max(axis=1) / expected.std()
    assert TOLERANCE < np.median(errors) < 0.1  # Rounding sends a few tokens to other experts.


@pytest.mark.parametrize("name", ["glm4moe", "deepseek3"])
def test_a_prediction_heads_layer_stops_neither_convert_nor_a_load(seeded, name, tmp_path):
    from safetensors.numpy import load_file, save_file

    path, expected, model = seeded(name)
    model.save_pretrained(tmp_path)
    saved, head = tmp_path / "model.safetensors", np.ones((64, 128), np.float32)
    save_file(load_file(saved) | {"model.layers.2.eh_proj.weight": head}, saved)
    convert(tmp_path, tmp_path / "model.gguf", "F32")
    own = read_gguf(path).metadata["general.architecture"]
    keys = {f"{own}.block_count": 3, f"{own}.nextn_predict_layers": 1}
    tensors = {"blk.2.nextn.eh_proj.weight": head}
    path = rewrite(tmp_path / "model.gguf", tmp_path / "m.gguf", keys, tensors)
    assert error(path, IDS, expected) < TOLERANCE


def test_ollamas_gemma_3_keys_are_read(seeded, tmp_path):
    path, expected, _ = seeded("gemma3")
    keys = dict.fromkeys(it for it in read_gguf(path).metadata if it.startswith("gemma3.rope."))
    keys |= {"gemma3.rope.global.freq_base": 500.0, "gemma3.rope.local.freq_base": 100.0}
    keys["gemma3.context_length"] = 131_072  # Ollama leaves out the scaling that goes with it.
    assert error(rewrite(path, tmp_path / "m.gguf", keys), IDS, expected) < TOLERANCE


def test_the_first_qwen3_next_files_have_the_checkpoints_own_matrix(seeded, tmp_path):
    path, expected, model = seeded("qwen3next")
    tensors = {}
    for layer in (0, 2):
        whole = model.model.layers[layer].linear_attn.in_proj_qkvz.weight.detach().numpy()
        own = {"ssm_in": whole, "attn_qkv": None, "attn_gate": None}
        tensors |= {f"blk.{layer}.{module}.weight": values for module, values in own.items()}
    path = rewrite(path, tmp_path / "m.gguf", {}, tensors)
    assert error(path, IDS, expected) < TOLERANCE
    with pytest.raises(ggplug.ModelError, match=r"adapter to blk\.0\.ssm_in\.weight"):
        ggplug.load(path, lora=write_adapter(path, tmp_path / "adapter.gguf"))


@pytest.mark.parametrize(
    ("name", "older"),
    [
        ("lfm2", {"layer_types": None, "full_attn_idxs": [1]}),
        ("lfm2", {"intermediate_size": 5, "block_ff_dim": 96}),
        ("granitehybrid", {"layer_types": ["mamba", "attention", "mamba"]}),
        ("nemotron_h", {"layers_block_type": None, "hybrid_override_pattern": "M-*M"}),
        ("nemotron_h", {"head_dim": None, "attention_head_dim": 32}),
        ("nemotron_h", {"time_step_limit": [0.0, np.inf]}),
    ],
)
def test_the_keys_of_published_hybrids_give_the_same_file(seeded, name, older, tmp_path):
    path = seeded(name)[0]
    folder = shutil.copytree(path.parent, tmp_path / path.parent.name)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | older))
    convert(folder, tmp_path / "m.gguf", "F32")
    assert (tmp_path / "m.gguf").read_bytes() == path.read_bytes()


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("lfm2", {"conv_bias": True}, "conv_bias = True"),
        ("lfm2", {"layer_types": ["conv", "sliding_attention", "conv"]}, "layer_types"),
        ("granitehybrid", {"layer_types": ["mamba"]}, "not supported for 3 layers"),
        ("granitehybrid", {"mamba_n_groups": 3}, "cannot form 3 groups"),
        ("nemotron_h", {"time_step_limit": [0.001, 0.1]}, "time_step_limit"),
        ("nemotron_h", {"mlp_hidden_act": "silu"}, "mlp_hidden_act"),
        ("nemotron_h", {"layers_block_type": None, "hybrid_override_pattern": "MX"}, "no order"),
    ],
)
def test_what_a_hybrids_file_cannot_hold_is_refused(seeded, name, change, cause, tmp_path):
    config = json.loads((seeded(name)[0].parent / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(ggplug.ModelError, match=cause):
        convert(tmp_path, tmp_path / "m.gguf", "F32")


def test_gemma_3_at_27b_scales_its_scores_by_width_over_heads(tmp_path):
    layers = {"num_hidden_layers": 62, "layer_types": None, "query_pre_attn_scalar": 16}
    model = seeded_model("gemma3", **layers)
    assert error(converted(model, tmp_path), IDS[:9], their_logits(model, IDS[:9])) < TOLERANCE


QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2}


@pytest.mark.parametrize(
    ("name", "vision"),
    [
        ("gemma3", TOWER),
        ("gemma4", TOWER | {"num_key_value_heads": 2}),
        ("qwen35", QWEN_TOWER),
        ("qwen35moe", QWEN_TOWER),
        ("mistral3", TOWER),
    ],
)
def test_a_multimodal_checkpoint_gives_its_text_model(seeded, name, vision, tmp_path):
    import transformers

    family = "Mistral3" if name == "mistral3" else MODELS[name][0]
    kind = getattr(transformers, f"{family}ForConditionalGeneration")
    text = seeded(name)[2].config.to_dict() | {"pad_token_id": 0}
    if name == "gemma3":
        text["final_logit_softcapping"] = None  # This class of theirs would ignore it.
    model = seed(kind(kind.config_class(text_config=text, vision_config=vision)))
    assert error(converted(model, tmp_path), IDS, their_logits(model, IDS)) < TOLERANCE


@pytest.mark.parametrize("name", ["qwen3moe", "qwen35moe"])
def test_experts_may_be_saved_one_by_one_or_stacked(seeded, name, tmp_path):
    path, _, model = seeded(name)
    stacked = converted(model, tmp_path, save_original_format=False)
    assert b"experts.0.up_proj" in (path.parent / "model.safetensors").read_bytes()
    assert b"experts.gate_up_proj" in (tmp_path / "model.safetensors").read_bytes()
    ours = [
        {it.name: it.read().tobytes() for it in read_gguf(p).weights.values()}
        for p in (path, stacked)
    ]
    assert ours[0] == ours[1]


def test_mxfp4_experts_keep_their_blocks(tmp_path):
    import torch
    from safetensors.torch import save_file
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model, generator = seeded_model("gpt-oss"), torch.Generator().manual_seed(0)
    model.save_pretrained(tmp_path)
    saved = model.state_dict()
    for name in [it for it in saved if it.endswith(("gate_up_proj", "down_proj"))]:
        values = saved.pop(name)
        size = (len(values), values.shape[2], values.shape[1] // 32)
        blocks = torch.randint(256, (*size, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(122, 125, size, generator=generator, dtype=torch.uint8)
        values.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
        saved |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    save_file(saved, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (tmp_path / "config.json").write_text(json.dumps(config))

    convert(tmp_path, tmp_path / "model.gguf", "F32")
    weights = read_gguf(tmp_path / "model.gguf").weights.values()
    assert {it.dtype for it in weights if len(it.shape) == 3} == {DType.MXFP4}
    # The CPU would round the activations that meet quantized weights.
    assert error(tmp_path / "model.gguf", IDS, their_logits(model, IDS), "reference") < TOLERANCE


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
