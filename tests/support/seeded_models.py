"""Tiny `transformers` models of each architecture, with seeded weights in which all matters."""

SIZES = {
    "vocab_size": 260,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 0.01,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
    "pad_token_id": None,
    "eos_token_id": None,
}


def rope(kind, **parameters):
    return {"rope_type": kind, "rope_theta": 500.0, **parameters}


ORIGINAL = {"original_max_position_embeddings": 64}
LLAMA3 = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL)
YARN = rope("yarn", factor=8.0, **ORIGINAL)
LONGROPE = rope(
    "longrope",
    partial_rotary_factor=0.75,
    short_factor=[1.0, 1.1, 1.3, 1.5, 1.8, 2.0],
    long_factor=[1.2, 1.5, 2.5, 4.0, 6.0, 8.0],
)
EXPERTS = {"num_experts": 6, "moe_intermediate_size": 32}
QWEN35 = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "rope_parameters": rope("default", partial_rotary_factor=0.5, mrope_section=[3, 3, 2]),
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
}
GEMMA = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "sliding_window": 20,
    "head_dim": 32,
    "final_logit_softcapping": 4.0,
}
LOCAL = {"sliding_attention": {"rope_type": "default", "rope_theta": 100.0}}
GEMMA4 = GEMMA | {
    "rope_parameters": LOCAL | {"full_attention": rope("proportional", partial_rotary_factor=0.25)},
    "vocab_size_per_layer_input": 260,
}
GPT_OSS = {
    "head_dim": 32,
    "sliding_window": 20,
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
    "rope_parameters": YARN,
}
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.4,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}
FEW_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2}
MIXTURE = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
}
LATENT = MIXTURE | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "q_lora_rank": 24,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 12,
    "rms_norm_eps": 1e-6,  # llama.cpp also takes it for the latents, which have this in any model.
}
MSCALES = {"mscale": 1.0, "mscale_all_dim": 1.0}
TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
LFM2 = {
    "num_hidden_layers": 3,
    "layer_types": ["conv", "full_attention", "conv"],
    "norm_eps": 0.01,
}
GRANITE_HYBRID = MULTIPLIERS | {
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "mamba_n_heads": 8,
    "mamba_d_state": 8,
    "mamba_chunk_size": 16,
    "shared_intermediate_size": 48,
}
NEMOTRON = {
    "head_dim": 32,
    "layer_norm_epsilon": 0.01,
    "mamba_num_heads": 6,
    "mamba_head_dim": 16,
    "ssm_state_size": 12,
    "n_groups": 2,
    "chunk_size": 16,
}
# A name -> the start of the model's class, and its settings.
MODELS = {
    "qwen2": ("Qwen2", {}),
    "qwen3": ("Qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "llama3": ("Llama", {"rope_parameters": LLAMA3}),
    "linear": ("Llama", {"rope_parameters": rope("linear", factor=3.0)}),
    "mistral": ("Mistral", {"sliding_window": 20, "head_dim": 32}),
    "qwen3moe": (
        "Qwen3Moe",
        EXPERTS
        | {
            "num_experts_per_tok": 3,
            "norm_topk_prob": True,
            "rope_parameters": YARN | {"attention_factor": 1.5},
        },
    ),
    "qwen35": ("Qwen3_5", QWEN35),
    "qwen35moe": (
        "Qwen3_5Moe",
        QWEN35 | EXPERTS | {"num_experts_per_tok": 2, "shared_expert_intermediate_size": 48},
    ),
    "qwen3next": (
        "Qwen3Next",
        QWEN35
        | EXPERTS
        | {
            "num_experts_per_tok": 2,
            "shared_expert_intermediate_size": 48,
            "rope_parameters": rope("default", partial_rotary_factor=0.5),
        },
    ),
    "lfm2": ("Lfm2", LFM2 | {"block_multiple_of": 48}),
    "lfm2moe": ("Lfm2Moe", LFM2 | EXPERTS | {"num_experts_per_tok": 2, "num_dense_layers": 1}),
    "granitehybrid": ("GraniteMoeHybrid", GRANITE_HYBRID | {"num_local_experts": 6}),
    "granitehybrid-rope": (
        "GraniteMoeHybrid",
        GRANITE_HYBRID | {"num_local_experts": 0, "position_embedding_type": "rope"},
    ),
    "nemotron_h": ("NemotronH", NEMOTRON | {"hybrid_override_pattern": "M-*M"}),
    "nemotron_h_moe": (
        "NemotronH",
        NEMOTRON
        | {
            "hybrid_override_pattern": "M*E",
            "n_routed_experts": 6,
            "moe_intermediate_size": 32,
            "moe_shared_expert_intermediate_size": 48,
            "moe_latent_size": 40,
            "routed_scaling_factor": 2.5,
        },
    ),
    "gemma3": (
        "Gemma3",
        GEMMA
        | {
            "query_pre_attn_scalar": 32,
            "rope_parameters": LOCAL | {"full_attention": rope("linear", factor=8.0)},
        },
    ),
    "gemma4": (
        "Gemma4",
        GEMMA4
        | {
            "num_hidden_layers": 6,
            "layer_types": ["sliding_attention", "full_attention"] * 3,
            "num_key_value_heads": 1,
            "global_head_dim": 512,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 16,
        },
    ),
    "gemma4moe": (
        "Gemma4",
        GEMMA4
        | EXPERTS
        | {
            "enable_moe_block": True,
            "top_k_experts": 2,
            "attention_k_eq_v": True,
            "global_head_dim": 64,
            "num_global_key_value_heads": 1,
            "hidden_size_per_layer_input": 0,
            "final_logit_softcapping": None,
        },
    ),
    "gpt-oss": ("GptOss", GPT_OSS),
    "untruncated": (
        "GptOss",
        GPT_OSS | {"rope_parameters": YARN | {"truncate": False, "beta_fast": 4, "beta_slow": 0.5}},
    ),
    "phi3": ("Phi3", {"rope_parameters": LONGROPE, **ORIGINAL}),
    "phi3-window": ("Phi3", {"sliding_window": 20}),
    "mistral3": (
        "Ministral3",
        {"head_dim": 32, "rope_parameters": YARN | MSCALES | {"llama_4_scaling_beta": 0.5}},
    ),
    "smollm3": ("SmolLM3", {"num_hidden_layers": 4}),
    "granite": ("Granite", MULTIPLIERS),
    "granitemoe": ("GraniteMoe", MULTIPLIERS | FEW_EXPERTS),
    "muse-glimmer": (
        "MuseGlimmer",
        {
            "layer_types": ["sliding_attention", "full_attention"],
            "sliding_window": 20,
            "head_dim": 32,
            "final_logit_softcapping": 4.0,
            "output_multiplier": 0.7,
            "qk_scale_factor": 1.7,
        },
    ),
    "glm4moe": ("Glm4Moe", MIXTURE | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True}),
    "deepseek3": ("DeepseekV3", LATENT | {"rope_parameters": YARN | MSCALES}),
    "deepseek2-lite": (
        "DeepseekV2",
        LATENT | {"q_lora_rank": None, "rope_parameters": YARN | dict.fromkeys(MSCALES, 0.707)},
    ),
    "minimax-m2": ("MiniMaxM2", FEW_EXPERTS | {"head_dim": 32, "rotary_dim": 16}),
}


def seeded_model(name, **changes):
    import copy

    import transformers

    family, settings = MODELS[name]
    settings = copy.deepcopy(SIZES | settings | changes)
    if family == "MuseGlimmer":  # It has no class for text alone.
        kind, sizes = transformers.MuseGlimmerForConditionalGeneration, {"out_hidden_size": 64}
        sizes |= {"projector_hidden_size": 16, "vision_config": TOWER}
        return seed(kind(kind.config_class(text_config=settings, **sizes)))
    kind = getattr(transformers, f"{family}ForCausalLM")
    config = kind.config_class(**settings)
    return seed(kind(config))


def seed(model):
    """Their own start has norms of 1 and biases of 0, which would hide a missing one."""
    import torch

    generator = torch.Generator().manual_seed(0)
    for name, values in model.state_dict().items():
        if values.is_floating_point():
            values.normal_(*_mean_and_spread(name, values, model.config), generator=generator)
    return model.eval()


def _mean_and_spread(name, values, config):
    if "gemma4" in config.model_type and name.endswith("q_norm.weight"):
        return len(values) ** -0.5, 0.05  # Nothing else scales its scores.
    if "norm" in name.lower() or name.endswith(("scale", "scalar")):
        return float(values.mean()), 0.3
    if name.endswith("A_log"):
        return -2.0, 1.0  # Some heads then remember across micro-batches.
    if name.endswith(("sinks", "gate_up_proj_bias")):
        return 0.0, 4.0  # Large enough to weigh against scores, and to reach the clamps.
    return 0.0, 0.2


def their_logits(model, ids):
    import torch

    with torch.no_grad():
        return model.eval()(torch.tensor([ids])).logits[0].numpy()
