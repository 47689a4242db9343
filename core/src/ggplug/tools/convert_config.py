"""What a `transformers` config.json means in GGUF. A setting that would be lost is refused."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggplug.errors import InputError, ModelError
from ggplug.formats.layout import Shape
from ggplug.formats.safetensors_reader import read_json

Config = Mapping[str, Any]


@dataclass(frozen=True)
class _Family:
    architecture: str
    # GGUF's llama rotates neighbouring values, where transformers pairs a head's two halves.
    interleaves_heads: bool = False
    has_window: bool = False
    # What transformers takes for a key that config.json leaves out, beyond `_DEFAULTS`.
    defaults: Config = field(default_factory=dict)


_FAMILIES = {
    "LlamaForCausalLM": _Family(
        "llama", interleaves_heads=True, defaults={"max_position_embeddings": 2048}
    ),
    "MistralForCausalLM": _Family(
        "llama",
        interleaves_heads=True,
        has_window=True,
        defaults={"max_position_embeddings": 131_072},
    ),
    "Qwen2ForCausalLM": _Family("qwen2"),
    "Qwen3ForCausalLM": _Family("qwen3", defaults={"head_dim": 128}),
}
_DEFAULTS = {
    "max_position_embeddings": 32_768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "sliding_window": 4096,
}
# A key -> the values, besides null, at which it changes nothing.
_NEUTRAL: Mapping[str, tuple[Any, ...]] = {
    "attention_bias": (False,),
    "dual_chunk_attention_config": (),
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "mlp_bias": (False,),
    "partial_rotary_factor": (1,),
    "quantization": (),
    "quantization_config": (),
    "rope_interleaved": (False,),
}


@dataclass(frozen=True)
class Recipe:
    """How to convert one model. `settings` are further metadata keys, less the architecture."""

    shape: Shape
    interleaves_heads: bool
    settings: Mapping[str, Any]
    rope_factors: NDArray[np.float32] | None


def read_recipe(path: Path) -> Recipe:
    """Reads the config.json at `path`."""
    config = read_json(path)
    try:
        return _recipe(config)
    except (InputError, ModelError) as error:
        raise ModelError(f"{path}: {error}") from None


def _recipe(config: Config) -> Recipe:
    names = config.get("architectures")
    family = next((family for name, family in _FAMILIES.items() if names == [name]), None)
    if family is None:
        raise ModelError(f"unknown architectures {names!r}; the known are {', '.join(_FAMILIES)}")
    config = {**_DEFAULTS, **family.defaults, **config}
    rope = _rope_parameters(config)
    _refuse_unsupported({**config, **rope})
    shape = _shape(family, config, rope)
    settings = _window_settings(family, config, shape)

    rope_factors = None
    match rope.get("rope_type") or rope.get("type") or "default":
        case "default":
            pass
        case "linear":
            settings["rope.scaling.type"] = "linear"
            settings["rope.scaling.factor"] = _number(rope, "factor")
        case "llama3" if family.architecture == "llama":
            rope_factors = _llama3_factors(rope, shape)
        case other:
            raise ModelError(f"the RoPE scaling {other!r} is not supported for this architecture")
    return Recipe(shape, family.interleaves_heads, settings, rope_factors)


def _rope_parameters(config: Config) -> Config:
    """transformers 5's `rope_parameters`, or the same from `rope_theta` and `rope_scaling`."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
        raise ModelError(f"the RoPE parameters {given!r} are not supported")
    return {"rope_theta": config["rope_theta"], **given}


def _refuse_unsupported(config: Config) -> None:
    for key, neutral in _NEUTRAL.items():
        if config.get(key) is not None and config[key] not in neutral:
            raise ModelError(f"{key} = {config[key]!r:.60} is not supported")


def _shape(family: _Family, config: Config, rope: Config) -> Shape:
    width, heads = _count(config, "hidden_size"), _count(config, "num_attention_heads")
    return Shape(
        family.architecture,
        layers=_count(config, "num_hidden_layers"),
        width=width,
        feed_forward=_count(config, "intermediate_size"),
        heads=heads,
        kv_heads=_count(config, "num_key_value_heads", heads),
        head_size=_count(config, "head_dim", width // heads),
        vocabulary=_count(config, "vocab_size"),
        tied_output=bool(config.get("tie_word_embeddings")),
        context=_count(config, "max_position_embeddings"),
        rope_base=_number(rope, "rope_theta"),
        norm_epsilon=_number(config, "rms_norm_eps"),
    )


def _window_settings(family: _Family, config: Config, shape: Shape) -> dict[str, Any]:
    """Mistral's one window for all layers is kept. A window in only some layers is refused."""
    windowed = config.get("sliding_window") is not None
    if family.has_window and windowed:
        plain_layers = ["sliding_attention"] * shape.layers
        settings = {"attention.sliding_window": _count(config, "sliding_window")}
    else:
        plain_layers, settings = ["full_attention"] * shape.layers, {}
    if config.get("layer_types") not in (None, plain_layers):
        raise ModelError(f"layer_types other than {plain_layers[0]} throughout are not supported")
    # Qwen's window starts at the layer `max_window_layers`, which is often past the last.
    first_windowed = config.get("max_window_layers")
    unused = type(first_windowed) is int and first_windowed >= shape.layers
    if config.get("use_sliding_window") and windowed and not family.has_window and not unused:
        raise ModelError("use_sliding_window = True is not supported")
    return settings


def _llama3_factors(rope: Config, shape: Shape) -> NDArray[np.float32]:
    """The divisor of each frequency: 1 for the fast ones, `factor` for the slow, a ramp between."""
    low, high = _number(rope, "low_freq_factor"), _number(rope, "high_freq_factor")
    if low > high:
        raise ModelError(f"low_freq_factor ({low}) is above high_freq_factor ({high})")
    frequencies = shape.rope_base ** -(np.arange(0, shape.head_size, 2) / shape.head_size)
    turns = frequencies * _count(rope, "original_max_position_embeddings") / (2 * np.pi)
    kept = np.interp(turns, (low, high), (0.0, 1.0))
    return np.asarray(1 / ((1 - kept) / _number(rope, "factor") + kept), np.float32)


def _count(config: Config, key: str, default: int | None = None) -> int:
    value = default if config.get(key) is None else config[key]
    if type(value) is not int or not 0 < value < 2**31:
        raise ModelError(f"{key} must be a positive 32-bit integer, not {value!r:.60}")
    return value


def _number(config: Config, key: str) -> float:
    value = config.get(key)
    if not isinstance(value, int | float) or not 0 < value < 1e38:
        raise ModelError(f"{key} must be a positive number, not {value!r:.60}")
    return float(value)
