"""Ministral 3 and Devstral 2: Llama, with queries that grow in steps with their position."""

from dataclasses import replace
from typing import Any

from ggplug.backend import hookimpl
from ggplug.graph import Tensor, Weight
from ggplug.models.kit import (
    Architecture,
    Checkpoint,
    Config,
    ConfigRules,
    Conversion,
    Shape,
    Spelling,
    Step,
    add_mixture,
    attention,
    count,
    embed,
    layers,
    llama_tensors,
    number,
    query_scales,
    read_with_paired_heads,
    rotary,
    section,
    tiny_shape,
    unembed,
    yarn_magnitude,
)


def mistral3(model: Checkpoint, g: Step) -> Tensor:
    rope = rotary(model, g, interleaved=True)
    # Published files have 1 here, which cancels YaRN's magnitude.
    strength = model.number("rope.scaling.yarn_log_multiplier", 0.0)
    rope = replace(rope, magnitude=rope.magnitude / yarn_magnitude(model, strength))
    window = model.size("attention.sliding_window", 0, least=0) or None
    x, scales = embed(model, g), query_scales(model, g)
    for layer in layers(model, g):
        x, heads = layer.wanted(x, attention(layer, x, rope, window, query_scales=scales))
        x = add_mixture(layer, layer.add_projection(x, heads, "attn_output"))
    return unembed(model, g, x)


def _config_keys(shape: Shape, config: Config) -> dict[str, Any]:
    rope = section(config, "rope_scaling") or section(config, "rope_parameters")
    if not rope.get("llama_4_scaling_beta"):
        return {"attention.temperature_scale": 0.0}
    return {
        "attention.temperature_scale": number(rope, "llama_4_scaling_beta"),
        "rope.scaling.original_context_length": count(rope, "original_max_position_embeddings"),
    }


def _mend_ollamas(keys: dict[str, Any], weights: dict[str, Weight]) -> None:
    """It copies the checkpoint's kind of RoPE, also where that means no scaling."""
    if str(keys.get("rope.scaling.type")) in ("", "default"):
        del keys["rope.scaling.type"]


_OLLAMA = Spelling(
    signs=("vision.block_count", "rope.scaling.beta_fast", "rope.scaling_beta"),
    keys={
        "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
        "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
        "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
        "rope.scaling_beta": "attention.temperature_scale",
    },
    pre_tokenizer="tekken",
    mend=_mend_ollamas,
)
_DEFAULTS = {"head_dim": 128, "rms_norm_eps": 1e-5, "sliding_window": None}
_TEXT_MODELS = {"model_type": ("ministral3", "mistral", "mistral3")}


@hookimpl
def ggplug_architectures() -> list[Architecture]:
    tied = _DEFAULTS | {"tie_word_embeddings": True}
    conversion = Conversion(
        classes={
            "Ministral3": ConfigRules(_DEFAULTS, has_window=True),
            "Mistral3": ConfigRules(tied, _TEXT_MODELS, has_window=True),
        },
        keys=_config_keys,
        read=read_with_paired_heads,
    )
    return [
        Architecture(
            graph=mistral3,
            models="Ministral 3, Devstral 2, Mistral Small 3",
            features="An attention scale that grows with the position",
            tiny=tiny_shape("mistral3"),
            layer_tensors=llama_tensors,
            keys=lambda shape: {
                "attention.temperature_scale": 0.1,
                "rope.scaling.original_context_length": max(shape.context // 16, 1),
            },
            optional_sizes=("window",),
            spellings=(_OLLAMA,),
            conversion=conversion,
        )
    ]
