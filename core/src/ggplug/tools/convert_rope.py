"""The RoPE settings of a `transformers` config.json, as GGUF's keys and tensors of factors."""

from math import log, sqrt
from typing import Any

import numpy as np

from ggplug.errors import ModelError
from ggplug.formats.shape import Shape
from ggplug.graph import Array
from ggplug.tools.convert_families import Config, count, number, section

# What llama.cpp divides a frequency by to stop it.
_STOPPED = 1e30


def rope_parameters(config: Config) -> Config:
    """Those of the layers without a window, in transformers 5's form or in the older one."""
    given = section(config, "rope_scaling") or section(config, "rope_parameters")
    if "rope_local_base_freq" in config:
        given = section(given, "full_attention") or given
    if any(isinstance(value, dict) for value in given.values()):
        raise ModelError(f"the RoPE parameters {given!r} are not supported")
    rope = {it: config.get(it) for it in ("rope_theta", "partial_rotary_factor")} | dict(given)
    original = "original_max_position_embeddings"
    rope[original] = config.get(original) or rope.get(original) or config["max_position_embeddings"]
    return rope


def local_base(config: Config) -> float:
    """Gemma's base in the layers with a window."""
    local = section(section(config, "rope_parameters"), "sliding_attention")
    if _kind(local) != "default" or local.get("partial_rotary_factor", 1) != 1:
        raise ModelError(f"the RoPE parameters {local!r} are not supported in a window")
    return number(local, "rope_theta", number(config, "rope_local_base_freq"))


def rotated_values(rope: Config, head_size: int) -> int | None:
    """How many values of a head RoPE turns, if not all."""
    share = 1 if _kind(rope) == "proportional" else number(rope, "partial_rotary_factor", 1)
    return None if share == 1 else int(share * head_size)


def rope_scaling(rope: Config, shape: Shape) -> tuple[dict[str, Any], dict[str, Array]]:
    """The keys, less `rope.scaling.`, and the tensors."""
    match _kind(rope), shape.architecture:
        case "proportional" | "default", "gemma4":
            assert shape.gemma4
            pairs = np.arange(shape.gemma4.head_size // 2)
            turning = pairs < int(number(rope, "partial_rotary_factor", 1) * len(pairs))
            return {}, {"rope_freqs": np.where(turning, number(rope, "factor", 1), _STOPPED)}
        case "default", _:
            return {}, {}
        case "longrope" | "su" | "yarn", "phi3":  # Phi 3 has had three names for it.
            return _longrope(rope, shape)
        case "linear", _ if not shape.gemma4:
            return {"type": "linear", "factor": number(rope, "factor")}, {}
        case "yarn", _ if not shape.gemma4:
            return _yarn(rope, shape), {}
        case "llama3", "llama":
            return {}, {"rope_freqs": _llama3_factors(rope, shape)}
    raise ModelError(f"the RoPE scaling {_kind(rope)!r} is not supported for this architecture")


def _kind(rope: Config) -> object:
    return rope.get("rope_type") or rope.get("type") or "default"


def _yarn(rope: Config, shape: Shape) -> dict[str, Any]:
    original = count(rope, "original_max_position_embeddings")
    factor = number(rope, "factor", shape.context / original)

    def magnitude(strength: float = 1.0) -> float:
        return 1 + 0.1 * strength * log(max(factor, 1))

    wanted = magnitude()
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        wanted = magnitude(number(rope, "mscale")) / magnitude(number(rope, "mscale_all_dim"))
    return {
        "type": "yarn",
        "factor": factor,
        "original_context_length": original,
        # This key multiplies YaRN's own magnitude.
        "attn_factor": number(rope, "attention_factor", wanted) / magnitude(),
        "yarn_beta_fast": number(rope, "beta_fast", 32),
        "yarn_beta_slow": number(rope, "beta_slow", 1),
        "yarn_truncate": bool(rope.get("truncate", True)),
    }


def _longrope(rope: Config, shape: Shape) -> tuple[dict[str, Any], dict[str, Array]]:
    original = count(rope, "original_max_position_embeddings")
    factor = number(rope, "factor", shape.context / original)
    magnitude = sqrt(1 + log(max(factor, 1)) / log(max(original, 2)))
    pairs, tensors = (shape.rotated or shape.head_size) // 2, {}
    for length in ("long", "short"):
        key = f"{length}_factor"
        if not isinstance(rope.get(key), list) or len(rope[key]) != pairs:
            raise ModelError(f"{key} must be a list of {pairs} numbers")
        tensors[f"rope_factors_{length}"] = np.array([number({key: it}, key) for it in rope[key]])
    attention = number(rope, "attention_factor", magnitude)
    return {"original_context_length": original, "attn_factor": attention}, tensors


def _llama3_factors(rope: Config, shape: Shape) -> Array:
    """The divisor of each frequency: 1 for the fast ones, `factor` for the slow, a ramp between."""
    low, high = number(rope, "low_freq_factor"), number(rope, "high_freq_factor")
    if low > high:
        raise ModelError(f"low_freq_factor ({low}) is above high_freq_factor ({high})")
    frequencies = shape.rope_base ** -(np.arange(0, shape.head_size, 2) / shape.head_size)
    turns = frequencies * count(rope, "original_max_position_embeddings") / (2 * np.pi)
    kept = np.interp(turns, (low, high), (0.0, 1.0))
    return np.asarray(1 / ((1 - kept) / number(rope, "factor") + kept))
