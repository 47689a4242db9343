"""GLM-4.5 to 4.7: partial RoPE, and DeepSeek V3's mixture after a few dense layers."""

from dataclasses import dataclass, replace
from typing import Any

from ggplug.backend import hookimpl
from ggplug.graph import Tensor
from ggplug.models.kit import (
    SHARED_EXPERTS,
    SIGMOID,
    TINY_EXPERTS,
    Architecture,
    Checkpoint,
    Config,
    ConfigRules,
    Conversion,
    Router,
    Shape,
    Sizes,
    Step,
    TensorShapes,
    add_mixture,
    attention,
    attention_tensors,
    embed,
    is_head_layer,
    layers,
    mixture_tensors,
    norm_tensors,
    read_mixture,
    read_router,
    rotary,
    tiny_shape,
    unembed,
)


@dataclass(frozen=True)
class Heads(Sizes):
    """Whether Q, K and V have biases, and whether each head of Q and K has a norm."""

    biases: bool
    normalized: bool


def glm4moe(model: Checkpoint, g: Step) -> Tensor:
    rope = rotary(model, g)
    x = embed(model, g)
    for layer in layers(model, g):
        heads = attention(layer, x, rope, normalized_heads=layer.has("attn_q_norm"))
        x, heads = layer.wanted(x, heads)
        x = layer.add_projection(x, heads, "attn_output")
        x = add_mixture(layer, x, "post_attention_norm")
    return unembed(model, g, x)


def _layer_tensors(shape: Shape, layer: int) -> TensorShapes:
    heads: Heads = shape.extra
    return (
        norm_tensors(shape, "attn_norm")
        | attention_tensors(shape, biases=heads.biases, normalized_heads=heads.normalized)
        | norm_tensors(shape, "post_attention_norm")
        | mixture_tensors(shape, layer)
    )


def _sizes(config: Config) -> dict[str, Any]:
    heads = Heads(bool(config.get("attention_bias")), bool(config.get("use_qk_norm")))
    return {"experts": read_mixture(config, read_router(config)), "extra": heads}


_DEFAULTS = {
    "max_position_embeddings": 131_072,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 0.5,
    "first_k_dense_replace": 1,
    "n_shared_experts": 1,
}


@hookimpl
def ggplug_architectures() -> list[Architecture]:
    conversion = Conversion(
        classes={"Glm4Moe": ConfigRules(_DEFAULTS, {"attention_bias": (False, True)})},
        sizes=_sizes,
        names=SHARED_EXPERTS,
        is_unread=is_head_layer,
    )
    router = Router(sigmoid=True, biased=True, scale=1.5)
    mixture = replace(TINY_EXPERTS, shared=1, dense_layers=1, router=router)
    return [
        Architecture(
            graph=glm4moe,
            models="GLM-4.5, GLM-4.5-Air, GLM-4.6, GLM-4.7",
            features="Partial RoPE, a sigmoid router, shared experts, leading dense layers",
            tiny=tiny_shape("glm4moe", rotated=32, experts=mixture, extra=Heads(True, True)),
            layer_tensors=_layer_tensors,
            defaults=lambda metadata: {"expert_gating_func": SIGMOID, "expert_weights_norm": False},
            optional_sizes=("rotated",),
            conversion=conversion,
        )
    ]
