"""Granite 4 H: Granite, with Mamba-2 in most layers, and no RoPE in the others."""

from dataclasses import replace
from typing import Any

from ggplug.backend import hookimpl
from ggplug.graph import Array, Tensor
from ggplug.models.families import granite
from ggplug.models.kit import (
    TINY_EXPERTS,
    Architecture,
    Checkpoint,
    Config,
    Conversion,
    Shape,
    Source,
    Step,
    Tensors,
    TensorShapes,
    Wanted,
    attention_tensors,
    count,
    expert_tensors,
    float_rows,
    glu_tensors,
    norm_tensors,
    read_experts,
    tiny_shape,
)
from ggplug.models.kit.hybrid import ATTENTION, read_kinds
from ggplug.models.kit.mamba import (
    MAMBA_RULES,
    Mamba,
    mamba,
    mamba_keys,
    mamba_names,
    mamba_tensors,
    read_mamba_hybrid,
    reorder_mamba_hybrid,
)


def granitehybrid(model: Checkpoint, g: Step) -> Tensor:
    return granite.granite(model, g, mamba)


def _keys(shape: Shape) -> dict[str, Any]:
    """With experts, the shape's `feed_forward` is the shared one's, and the file's is theirs."""
    return (
        granite.seeded_keys(shape)
        | mamba_keys(shape)
        | {
            "expert_shared_feed_forward_length": shape.feed_forward,
            "rope.scaling.finetuned": False,
        }
    )


def _layer_tensors(shape: Shape, layer: int) -> TensorShapes:
    mixer = attention_tensors if shape.extra.kind(layer) == ATTENTION else mamba_tensors
    tensors = norm_tensors(shape, "attn_norm") | mixer(shape) | norm_tensors(shape, "ffn_norm")
    return (
        tensors | expert_tensors(shape) | glu_tensors(shape, suffix="_shexp" * bool(shape.experts))
    )


def _respell(config: Config) -> Config:
    layers = count(config, "num_hidden_layers")
    types = config.get("layer_types") or ["mamba"] * min(layers, 4096)
    return {"kinds": read_kinds(types, layers), "layer_types": None}


def _sizes(config: Config) -> dict[str, Any]:
    heads = count(config, "mamba_n_heads")
    size = count(config, "mamba_expand", 2) * count(config, "hidden_size") // heads
    state = count(config, "mamba_d_state"), count(config, "mamba_n_groups", 1)
    has_experts = config.get("num_local_experts")
    return {
        "extra": Mamba(config["kinds"], count(config, "mamba_d_conv", 4), heads, size, *state),
        "feed_forward": count(config, "shared_intermediate_size"),
        "experts": read_experts(config, "intermediate_size") if has_experts else None,
    }


def _settings(shape: Shape, config: Config) -> dict[str, Any]:
    has_rope = config.get("position_embedding_type") == "rope"
    return granite.config_keys(shape, config) | {"rope.scaling.finetuned": has_rope}


def _read(tensors: Tensors, wanted: Wanted) -> Source:
    if wanted.module not in _HALVES:
        return read_mamba_hybrid(tensors, wanted)
    rows, inputs = wanted.shape
    both, start = tensors.take(wanted.name, (2 * rows, inputs)), _HALVES[wanted.module] * rows
    return Source(both.name, float_rows(both.cut(both.name, start, start + rows)))


def _reorder(model: Checkpoint, module: str, a: Array, b: Array) -> tuple[Array, Array]:
    if module in _HALVES:
        return a, b.reshape(2, -1, b.shape[1])[_HALVES[module]]
    return reorder_mamba_hybrid(model, module, a, b)


# A checkpoint has the gate above the up, in one matrix.
_HALVES = {"ffn_gate": 0, "ffn_gate_shexp": 0, "ffn_up": 1, "ffn_up_shexp": 1}
_NAMES = mamba_names("mamba") | {
    **dict.fromkeys(_HALVES, "shared_mlp.input_linear"),
    **dict.fromkeys(("ffn_down", "ffn_down_shexp"), "shared_mlp.output_linear"),
}


@hookimpl
def ggplug_architectures() -> list[Architecture]:
    conversion = Conversion(
        classes={
            "GraniteMoeHybrid": replace(MAMBA_RULES, defaults={"max_position_embeddings": 2048})
        },
        respell=_respell,
        rename=granite.rename_experts,
        sizes=_sizes,
        keys=_settings,
        names=_NAMES,
        read=_read,
        reorder=_reorder,
    )
    tiny = tiny_shape("granitehybrid", experts=TINY_EXPERTS, extra=Mamba("M*", 4, 8, 64, 32, 1))
    architecture = Architecture(
        graph=granitehybrid,
        models="Granite 4.0 H",
        features="Granite's factors, Mamba-2, and optionally experts",
        tiny=tiny,
        layer_tensors=_layer_tensors,
        keys=_keys,
        defaults=lambda metadata: {"logit_scale": 1.0},
        optional_sizes=("experts",),
        conversion=conversion,
    )
    return [architecture]
