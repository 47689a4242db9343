"""The RoPE settings of a `transformers` config.json, as GGUF's keys and tensors of factors."""

from collections.abc import Callable, Mapping
from math import log
from typing import Any

import numpy as np

from ggplug.errors import ModelError
from ggplug.graph import Array
from ggplug.models.kit.config import Config, count, number, section
from ggplug.models.kit.shape import Shape

Scaled = tuple[dict[str, Any], dict[str, Array]]
"""The keys, less `rope.scaling.`, and the tensors, less `.weight`."""
Scaling = Callable[[Config, Shape], Scaled]


def rope_parameters(config: Config) -> Config:
    """Those of the layers without a window, in transformers 5's form or in the older one."""
    given = section(config, "rope_scaling") or section(config, "rope_parameters")
    if "rope_local_base_freq" in config:
        given = section(given, "full_attention") or given
    if any(isinstance(value, dict) for value in given.values()):
        raise ModelError(f"the RoPE parameters {given!r} are not supported")
    rope = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")} | dict(given)
    original = "original_max_position_embeddings"
    rope[original] = config.get(original) or rope.get(original) or config["max_position_embeddings"]
    return rope


def rotated_values(rope: Config, head_size: int) -> int | None:
    """How many values of a head RoPE turns, if not all."""
    share = 1 if rope_type(rope) == "proportional" else number(rope, "partial_rotary_factor", 1)
    return None if share == 1 else int(share * head_size)


def rope_type(rope: Config) -> str:
    return str(rope.get("rope_type") or rope.get("type") or "default")


def _yarn(rope: Config, shape: Shape) -> Scaled:
    original = count(rope, "original_max_position_embeddings")
    factor = number(rope, "factor", shape.context / original)

    def magnitude(strength: float = 1.0) -> float:
        return 1 + 0.1 * strength * log(max(factor, 1))

    wanted = magnitude()
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        wanted = magnitude(number(rope, "mscale")) / magnitude(number(rope, "mscale_all_dim"))
    keys = {
        "type": "yarn",
        "factor": factor,
        "original_context_length": original,
        # This key multiplies YaRN's own magnitude.
        "attn_factor": number(rope, "attention_factor", wanted) / magnitude(),
        "yarn_beta_fast": number(rope, "beta_fast", 32),
        "yarn_beta_slow": number(rope, "beta_slow", 1),
        "yarn_truncate": bool(rope.get("truncate", True)),
    }
    return keys, {}


SCALINGS: Mapping[str, Scaling] = {
    "default": lambda rope, shape: ({}, {}),
    "linear": lambda rope, shape: ({"type": "linear", "factor": number(rope, "factor")}, {}),
    "yarn": _yarn,
}


def section_keys(shape: Shape, config: Config | None = None) -> dict[str, Any]:
    """How many pairs follow an image's time, row and column. By default they share evenly."""
    pairs = (shape.rotated or shape.head_size) // 2
    even = [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3]
    sections = rope_parameters(config).get("mrope_section", even) if config else even
    if not (isinstance(sections, list) and [type(size) for size in sections] == [int] * 3):
        raise ModelError(f"mrope_section must be three whole numbers, not {sections!r:.60}")
    return {"rope.dimension_sections": np.array([*np.clip(sections, 0, pairs), 0], np.int32)}
