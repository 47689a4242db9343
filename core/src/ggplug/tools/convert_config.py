"""What a `transformers` config.json means in GGUF. A setting that would be lost is refused."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ggplug._frozen import frozen
from ggplug.errors import InputError, ModelError
from ggplug.formats.safetensors_reader import read_json
from ggplug.formats.shape import DeltaNet, Experts, Gemma4, Shape
from ggplug.graph import Array
from ggplug.models.gemma3 import score_divisor
from ggplug.tools.convert_families import (
    DEFAULTS,
    FAMILIES,
    FIXED,
    Config,
    Family,
    count,
    number,
    section,
)
from ggplug.tools.convert_rope import local_base, rope_parameters, rope_scaling, rotated_values

_FULL = "full_attention"


@frozen
class Recipe:
    """How to convert one model.

    `settings` are further metadata keys, less the architecture. `factors` are tensors, less
    `.weight`, that the checkpoint does not hold.
    """

    shape: Shape
    settings: Mapping[str, Any]
    factors: Mapping[str, Array]


def read_recipe(path: Path) -> Recipe:
    """Reads the config.json at `path`. A multimodal model gives its text model."""
    config = read_json(path)
    try:
        return _recipe(config)
    except (InputError, ModelError) as error:
        raise ModelError(f"{path}: {error}") from None


def _recipe(whole: Config) -> Recipe:
    family, text = _family(whole.get("architectures")), section(whole, "text_config")
    config = {**DEFAULTS, **family.defaults, **whole, **text}
    if whole.get("tie_word_embeddings"):
        config["tie_word_embeddings"] = True
    if section(config, "quantization_config").get("quant_method") == "mxfp4":
        del config["quantization_config"]  # Such experts are copied as they are.
    for key, values in {**FIXED, **family.fixed}.items():
        if config.get(key) is not None and config[key] not in values:
            raise ModelError(f"{key} = {config[key]!r:.60} is not supported")

    rope = rope_parameters(config)
    shape = _shape(family, config, rope)
    _check_layers(shape, config)
    scaling, factors = rope_scaling(rope, shape)
    settings = {f"rope.scaling.{key}": value for key, value in scaling.items()}
    if shape.architecture.startswith("gemma"):
        cap = "final_logit_softcapping"
        settings[cap] = number(config, cap) if config.get(cap) else 0.0
        settings["rope.freq_base_swa"] = local_base(config)
    if shape.architecture == "gemma3":
        divisor = score_divisor(shape.layers, shape.width, shape.heads, shape.head_size)
        if number(config, "query_pre_attn_scalar") != divisor:
            raise ModelError(f"a query_pre_attn_scalar other than {divisor} is not supported")
    return Recipe(shape, settings, factors)


def _family(names: object) -> Family:
    name = re.fullmatch(r"\['(\w+)For(CausalLM|ConditionalGeneration)'\]", repr(names))
    if not (name and name[1] in FAMILIES):
        known = ", ".join(f"{it}ForCausalLM" for it in FAMILIES)
        raise ModelError(f"unknown architectures {names!r}; the known are {known}")
    return FAMILIES[name[1]]


def _shape(family: Family, config: Config, rope: Config) -> Shape:
    architecture = family.architecture
    width, heads = count(config, "hidden_size"), count(config, "num_attention_heads")
    head_size = count(config, "head_dim", width // heads)
    rotated = rotated_values(rope, head_size)
    if rotated is not None and not architecture.startswith(("qwen35", "phi3")):
        raise ModelError(f"a partial_rotary_factor is not supported in {architecture}")
    hidden = (
        "shared_expert_intermediate_size" if architecture == "qwen35moe" else "intermediate_size"
    )
    windowed = family.has_window and config["sliding_window"] is not None
    return Shape(
        architecture,
        layers=count(config, "num_hidden_layers"),
        width=width,
        feed_forward=count(config, hidden),
        heads=heads,
        kv_heads=count(config, "num_key_value_heads", heads),
        head_size=head_size,
        vocabulary=count(config, "vocab_size"),
        tied_output=bool(config.get("tie_word_embeddings")),
        context=count(config, "max_position_embeddings"),
        rope_base=number(rope, "rope_theta"),
        norm_epsilon=number(config, "rms_norm_eps"),
        rotated=rotated,
        window=count(config, "sliding_window") if windowed else None,
        period=_period(family, config),
        experts=_experts(architecture, config),
        delta_net=_delta_net(config) if architecture.startswith("qwen35") else None,
        gemma4=_gemma4(config) if architecture == "gemma4" else None,
    )


def _period(family: Family, config: Config) -> int | None:
    """The distance between the layers that attend to all positions, where some do not."""
    for key in family.defaults.keys() & {"sliding_window_pattern", "full_attention_interval"}:
        if isinstance(types := config.get("layer_types"), list):
            return [*types, _FULL].index(_FULL) + 1
        return count(config, key)
    return None


def _check_layers(shape: Shape, config: Config) -> None:
    other = "linear_attention" if shape.delta_net else "sliding_attention"
    types = [_FULL if shape.is_full(layer) else other for layer in range(shape.layers)]
    if config.get("layer_types") not in (None, types):
        raise ModelError(f"these layer_types are not supported; {shape.architecture} has {types}")
    # Qwen's window starts at the layer `max_window_layers`, which is often past the last.
    first_windowed = config.get("max_window_layers")
    unused = type(first_windowed) is int and first_windowed >= shape.layers and not shape.experts
    if (
        config.get("use_sliding_window")
        and config["sliding_window"]
        and not (shape.window or unused)
    ):
        raise ModelError("use_sliding_window = True is not supported")


def _experts(architecture: str, config: Config) -> Experts | None:
    if not (architecture.endswith(("moe", "oss")) or config.get("enable_moe_block")):
        return None
    size = "intermediate_size" if architecture == "gpt-oss" else "moe_intermediate_size"
    return Experts(
        count(config, "num_experts", config.get("num_local_experts")),
        count(config, "num_experts_per_tok", config.get("top_k_experts")),
        count(config, size, config.get("expert_intermediate_size")),
    )


def _delta_net(config: Config) -> DeltaNet:
    size = count(config, "linear_key_head_dim")
    if count(config, "linear_value_head_dim") != size:
        raise ModelError("linear_value_head_dim must equal linear_key_head_dim")
    heads = count(config, "linear_num_key_heads"), count(config, "linear_num_value_heads")
    return DeltaNet(*heads, size, count(config, "linear_conv_kernel_dim"))


def _gemma4(config: Config) -> Gemma4:
    keys_as_values = bool(config.get("attention_k_eq_v"))
    full = {
        "head_dim": config["global_head_dim"],
        "num_key_value_heads": config.get("num_global_key_value_heads") if keys_as_values else None,
    }
    if "per_layer_config" in config:  # The newer form: an entry for each layer without a window.
        entries = section(config, "per_layer_config")
        full = dict(section(entries, max(entries, default="")))
        if any(it != full for it in entries.values()) or full.keys() - {
            "head_dim",
            "num_key_value_heads",
        }:
            raise ModelError(f"per_layer_config = {entries!r:.60} is not supported")

    def optional(key: str) -> int | None:
        return count(config, key) if config.get(key) else None

    return Gemma4(
        kv_heads=count(full, "num_key_value_heads", config["num_key_value_heads"]),
        head_size=count(full, "head_dim", config["head_dim"]),
        keys_as_values=keys_as_values,
        shared_layers=optional("num_kv_shared_layers"),
        double_wide=bool(config.get("use_double_wide_mlp")),
        embedding=optional("hidden_size_per_layer_input"),
    )
