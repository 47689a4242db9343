"""The `transformers` models that `convert` knows, and typed access to their settings."""

from collections.abc import Mapping
from dataclasses import field, replace
from typing import Any

from ggplug._frozen import frozen
from ggplug.errors import ModelError

Config = Mapping[str, Any]


@frozen
class Family:
    """`defaults` is what transformers takes for a key that config.json leaves out.

    `fixed` gives, for a key, the only values that a GGUF file can mean.
    """

    architecture: str
    defaults: Config = field(default_factory=dict)
    fixed: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    has_window: bool = False


DEFAULTS = {
    "max_position_embeddings": 32_768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "sliding_window": 4096,
}
FIXED: Mapping[str, tuple[Any, ...]] = {
    "attention_bias": (False,),
    "attn_logit_softcapping": (),
    "attn_output_gate": (True,),
    "decoder_sparse_step": (1,),
    "dual_chunk_attention_config": (),
    "hidden_act": ("silu", "swish"),
    "hidden_activation": ("gelu_pytorch_tanh",),
    "is_causal": (True,),
    "mlp_bias": (False,),
    "mlp_only_layers": ([],),
    "quantization": (),
    "quantization_config": (),
    "rope_interleaved": (False,),
    "use_bidirectional_attention": (False, "vision"),
}

_LONG = {"max_position_embeddings": 131_072}
_QWEN35 = {"head_dim": 256, "partial_rotary_factor": 0.25, "full_attention_interval": 4}
_GEMMA = _LONG | {
    "vocab_size": 262_208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "tie_word_embeddings": True,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "sliding_window_pattern": 6,
}
_GEMMA4 = Family(
    "gemma4",
    _GEMMA
    | {
        "vocab_size": 262_144,
        "sliding_window": 512,
        "global_head_dim": 512,
        "hidden_size_per_layer_input": 256,
        "rope_parameters": {
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}
        },
    },
    has_window=True,
)
_UNIFIED = {
    "max_position_embeddings": 262_144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
}
_GPT_OSS = _LONG | {
    "head_dim": 64,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150_000.0,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32.0,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
    "sliding_window": 128,
    "sliding_window_pattern": 2,
}
_PHI3 = {
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
}

# By the start of the class's name, which ends in ForCausalLM or ForConditionalGeneration.
FAMILIES = {
    "Llama": Family("llama", {"max_position_embeddings": 2048}),
    "Mistral": Family("llama", _LONG, has_window=True),
    "Qwen2": Family("qwen2"),
    "Qwen3": Family("qwen3", {"head_dim": 128}),
    "Qwen3Moe": Family("qwen3moe", {"norm_topk_prob": False}, {"norm_topk_prob": (True,)}),
    "Qwen3_5": Family("qwen35", _QWEN35),
    "Qwen3_5Moe": Family("qwen35moe", _QWEN35),
    "Gemma3": Family("gemma3", _GEMMA | {"query_pre_attn_scalar": 256}, has_window=True),
    "Gemma4": _GEMMA4,
    "Gemma4Unified": replace(_GEMMA4, defaults={**_GEMMA4.defaults, **_UNIFIED}),
    "GptOss": Family(
        "gpt-oss",
        _GPT_OSS,
        {"attention_bias": (True,), "swiglu_alpha": (1.702,), "swiglu_limit": (7,)},
        has_window=True,
    ),
    "Phi3": Family("phi3", _PHI3, has_window=True),
}


def count(config: Config, key: str, default: int | None = None) -> int:
    value = default if config.get(key) is None else config[key]
    if type(value) is not int or not 0 < value < 2**31:
        raise ModelError(f"{key} must be a positive 32-bit integer, not {value!r:.60}")
    return value


def number(config: Config, key: str, default: float | None = None) -> float:
    value = default if config.get(key) is None else config[key]
    if not isinstance(value, int | float) or not 0 < value < 1e38:
        raise ModelError(f"{key} must be a positive number, not {value!r:.60}")
    return float(value)


def section(config: Config, key: str) -> Config:
    value = config.get(key) or {}
    if not isinstance(value, dict):
        raise ModelError(f"{key} must be an object, not {value!r:.60}")
    return value
