"""Granite: Llama, with a factor on the embedding, the scores, each block and the logits."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ggplug.backend import hookimpl
from ggplug.graph import Tensor, ops
from ggplug.models.kit import (
    NO_ROPE,
    TINY_EXPERTS,
    Architecture,
    Checkpoint,
    Config,
    ConfigRules,
    Conversion,
    Layer,
    Shape,
    Step,
    TensorShapes,
    attention,
    attention_tensors,
    embed,
    experts,
    glu,
    layers,
    mixture_tensors,
    norm_tensors,
    number,
    read_experts,
    read_with_paired_heads,
    rotary,
    shared_glu,
    tiny_shape,
    unembed,
)

# A key in GGUF -> in config.json.
MULTIPLIERS = {
    "embedding_scale": "embedding_multiplier",
    "attention.scale": "attention_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


def granite(
    model: Checkpoint, g: Step, recurrent: Callable[[Layer, Tensor], Tensor] | None = None
) -> Tensor:
    """In a hybrid, the layers without key-value heads have the block `recurrent`."""
    has_rope = model.flag("rope.scaling.finetuned", True)
    rope = rotary(model, g, interleaved=True) if has_rope else NO_ROPE
    x = embed(model, g, model.number("embedding_scale", 0.0))
    for layer in layers(model, g):
        if recurrent and not layer.size("attention.head_count_kv", least=0):
            heads, output = recurrent(layer, x), "ssm_out"
        else:
            scale = model.number("attention.scale", 0.0)
            heads, output = attention(layer, x, rope, scale=scale), "attn_output"
        x, heads = layer.wanted(x, heads)
        x = _add_scaled(layer, x, _output(layer, heads, output))
        x = _add_scaled(layer, x, _feed_forward(layer, x))
    return unembed(model, g, x, scale=1 / (model.number("logit_scale") or 1))


def _add_scaled(layer: Layer, x: Tensor, y: Tensor) -> Tensor:
    factor = layer.model.number("residual_scale", 0.0) or 1.0
    return layer.g(ops.Add(x, layer.g(ops.Scale(y, factor))))


def _feed_forward(layer: Layer, x: Tensor) -> Tensor:
    if not layer.has("ffn_gate_inp"):
        return _output(layer, glu(layer, x), "ffn_down")
    y = experts(layer, layer.norm(x, "ffn_norm"), size=layer.size("feed_forward_length"))
    shared = shared_glu(layer, x)
    return layer.add_projection(y, shared, "ffn_down_shexp") if shared else y


def _output(layer: Layer, x: Tensor, module: str) -> Tensor:
    width = layer.model.width
    weight, bias = layer.weight(module, width, x.width), layer.optional(f"{module}.bias", width)
    return layer.linear(x, weight, bias)


def _layer_tensors(shape: Shape, layer: int) -> TensorShapes:
    mixer = norm_tensors(shape, "attn_norm") | attention_tensors(shape)
    return mixer | norm_tensors(shape, "ffn_norm") | mixture_tensors(shape, layer)


def seeded_keys(shape: Shape) -> dict[str, Any]:
    """Factors under which seeded weights give activations of the usual size."""
    keys = dict(zip(MULTIPLIERS, (1.5, 1.25 * shape.head_size**-0.5, 0.75, 1.25), strict=True))
    return keys | ({"feed_forward_length": shape.experts.feed_forward} if shape.experts else {})


def config_keys(shape: Shape, config: Config) -> dict[str, Any]:
    return {ours: number(config, theirs, 1.0) for ours, theirs in MULTIPLIERS.items()}


def rename_experts(name: str) -> str:
    name = name.replace("moe.input_linear.weight", "moe.experts.gate_up_proj")
    name = name.replace("moe.output_linear.weight", "moe.experts.down_proj")
    return re.sub(r"moe\.router(\.layer)?", "moe.gate", name).replace("block_sparse_moe", "mlp")


@hookimpl
def ggplug_architectures() -> list[Architecture]:
    rules = ConfigRules({"max_position_embeddings": 2048})
    dense = Architecture(
        graph=granite,
        models="Granite 3, and the dense Granite 4",
        features="Factors on the embedding, the scores, each block and the logits",
        tiny=tiny_shape("granite"),
        layer_tensors=_layer_tensors,
        keys=seeded_keys,
        conversion=Conversion(
            classes={"Granite": rules}, keys=config_keys, read=read_with_paired_heads
        ),
    )
    sparse = replace(
        dense,
        models="Granite 3 1B-A400M and 3B-A800M",
        features="The same, with experts",
        tiny=tiny_shape("granitemoe", experts=TINY_EXPERTS),
        conversion=Conversion(
            classes={"GraniteMoe": rules},
            rename=rename_experts,
            sizes=lambda config: {"experts": read_experts(config, "intermediate_size")},
            keys=config_keys,
            read=read_with_paired_heads,
        ),
    )
    return [dense, sparse]
