"""Typed access to a `transformers` config.json."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ggplug.errors import ModelError
from ggplug.models.kit.shape import Experts, Router

Config = Mapping[str, Any]


@dataclass(frozen=True)
class ConfigRules:
    """How one class of `transformers` reads its config.json."""

    defaults: Config = field(default_factory=dict)
    """What it takes for a key that is left out."""
    fixed: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    """For a key, the only values that a GGUF file can mean."""
    has_window: bool = False
    """Whether it reads `sliding_window`."""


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


def read_experts(config: Config, size_key: str = "moe_intermediate_size") -> Experts:
    return Experts(
        count(config, "num_experts", config.get("num_local_experts")),
        count(config, "num_experts_per_tok", config.get("top_k_experts")),
        count(config, size_key, config.get("expert_intermediate_size")),
    )


def read_router(config: Config, *, sigmoid: bool = True, biased: bool = True) -> Router:
    """From the keys that DeepSeek V3 brought."""
    groups = count(config, "n_group", 1)
    return Router(
        sigmoid,
        biased,
        bool(config.get("norm_topk_prob", True)),
        number(config, "routed_scaling_factor", 1.0),
        groups,
        count(config, "topk_group", groups),
    )


def read_mixture(config: Config, router: Router) -> Experts:
    """With shared experts and leading dense layers, in DeepSeek's keys."""
    shared, dense = (
        count(config, key) if config.get(key) else None
        for key in ("n_shared_experts", "first_k_dense_replace")
    )
    total, used = count(config, "n_routed_experts"), count(config, "num_experts_per_tok")
    return Experts(total, used, count(config, "moe_intermediate_size"), shared, dense, router)
