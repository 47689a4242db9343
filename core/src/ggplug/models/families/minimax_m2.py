"""MiniMax M2: Q and K are normalized over all their heads at once, and experts have a sigmoid
router.
"""

from dataclasses import replace
from typing import Any

from ggplug.backend import hookimpl
from ggplug.graph import Tensor
from ggplug.models.kit import (
    SIGMOID,
    TINY_EXPERTS,
    Architecture,
    Checkpoint,
    Config,
    ConfigRules,
    Conversion,
    LayerCache,
    Router,
    Shape,
    Step,
    TensorShapes,
    add_mixture,
    attention_inputs,
    attention_tensors,
    count,
    embed,
    expert_tensors,
    layers,
    norm_tensors,
    read_experts,
    rotary,
    tiny_shape,
    unembed,
)

_ROUTER = Router(sigmoid=True, biased=True)


def minimax_m2(model: Checkpoint, g: Step) -> Tensor:
    rope, size = rotary(model, g), model.key_size
    x = embed(model, g)
    for layer in layers(model, g):
        query_heads, kv_heads = layer.head_counts()
        widths = {"attn_k": kv_heads * size, "attn_v": kv_heads * size}
        q, k, v = attention_inputs(layer, x, attn_q=query_heads * size, **widths)
        cache = LayerCache(g, kv_heads, size, size)
        q = cache.write(layer.norm(q, "attn_q_norm"), layer.norm(k, "attn_k_norm"), v, rope)
        x, heads = layer.wanted(x, cache.attend(q, size**-0.5))
        x = add_mixture(layer, layer.add_projection(x, heads, "attn_output"))
    return unembed(model, g, x)


def _layer_tensors(shape: Shape, layer: int) -> TensorShapes:
    return (
        norm_tensors(shape, "attn_norm")
        | attention_tensors(shape)
        | {"attn_q_norm.weight": (shape.heads * shape.head_size,)}
        | {"attn_k_norm.weight": (shape.kv_heads * shape.head_size,)}
        | norm_tensors(shape, "ffn_norm")
        | expert_tensors(shape)
    )


def _sizes(config: Config) -> dict[str, Any]:
    return {"experts": replace(read_experts(config, "intermediate_size"), router=_ROUTER)}


def _respell(config: Config) -> Config:
    if config.get("partial_rotary_factor") or not config.get("rotary_dim"):
        return {}
    return {"partial_rotary_factor": count(config, "rotary_dim") / count(config, "head_dim")}


def _rename(name: str) -> str:
    for theirs, ours in {"w1": "gate", "w2": "down", "w3": "up"}.items():
        name = name.replace(f".{theirs}.", f".{ours}_proj.")
    return name.replace("block_sparse_moe", "mlp")


_DEFAULTS = {
    "max_position_embeddings": 196_608,
    "head_dim": 128,
    "num_key_value_heads": 8,
    "rope_theta": 5e6,
}


@hookimpl
def ggplug_architectures() -> list[Architecture]:
    conversion = Conversion(
        classes={"MiniMaxM2": ConfigRules(_DEFAULTS, {"scoring_func": ("sigmoid",)})},
        respell=_respell,
        rename=_rename,
        sizes=_sizes,
        names={"exp_probs_b.bias": "mlp.e_score_correction_bias"},
    )
    mixture = replace(TINY_EXPERTS, router=_ROUTER)
    return [
        Architecture(
            graph=minimax_m2,
            models="MiniMax M2",
            features="Norms over all of Q and K, partial RoPE, a sigmoid router",
            tiny=tiny_shape("minimax-m2", rotated=32, experts=mixture),
            layer_tensors=_layer_tensors,
            defaults=lambda metadata: {"expert_gating_func": SIGMOID},
            optional_sizes=("rotated",),
            conversion=conversion,
        )
    ]
