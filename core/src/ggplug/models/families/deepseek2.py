"""DeepSeek V2 and V3, Kimi K2, GLM-4.7-Flash: latent attention, and a mixture with shared experts.

All heads' keys and values are products of one latent vector, so the cache holds only that and one
small key for RoPE. The keys' matrices move to the queries' side, and the values' to the results'.
"""

import re
from dataclasses import dataclass, replace
from math import log
from typing import Any

import numpy as np

from ggplug.backend import hookimpl
from ggplug.errors import ModelError
from ggplug.formats.head_stacks import head_stack
from ggplug.formats.metadata import Metadata
from ggplug.graph import Tensor, Weight, ops
from ggplug.models.kit import (
    SCALINGS,
    SHARED_EXPERTS,
    SIGMOID,
    TINY_EXPERTS,
    Architecture,
    Checkpoint,
    Config,
    ConfigRules,
    Conversion,
    Layer,
    LayerCache,
    Rotary,
    Router,
    Scaled,
    Shape,
    Sizes,
    Source,
    Spelling,
    Step,
    Tensors,
    TensorShapes,
    Wanted,
    add_mixture,
    count,
    embed,
    float_rows,
    is_head_layer,
    layers,
    mixture_tensors,
    norm_tensors,
    number,
    query_scales,
    read_mixture,
    read_router,
    read_tensor,
    rotary,
    tiny_shape,
    unembed,
    yarn_magnitude,
)

# That of the latents' norms, whatever the model's other norms have.
LATENT_EPS = 1e-6
# Files hold YaRN's mscale_all_dim times this.
LOG_MULTIPLIER = 0.1


@dataclass(frozen=True)
class Latent(Sizes):
    """Keys and values pass through `rank` values, and queries through `query_rank`, if any."""

    rank: int
    query_rank: int | None
    value_size: int


def deepseek2(model: Checkpoint, g: Step) -> Tensor:
    rope, key_size = rotary(model, g, interleaved=True), _head_sizes(model)[0]
    strength = model.number("rope.scaling.yarn_log_multiplier", 0.0) / LOG_MULTIPLIER
    if strength:  # YaRN's magnitude is then for all of a head, and not only for what RoPE turns.
        rope = replace(rope, magnitude=rope.magnitude / yarn_magnitude(model))
    scale = yarn_magnitude(model, strength) ** 2 * key_size**-0.5
    x, scales = embed(model, g), query_scales(model, g)
    every_head = _counting(g, x, model.size("attention.head_count"))
    for layer in layers(model, g):
        x, heads = layer.wanted(x, _attention(layer, x, rope, scale, scales, every_head))
        x = add_mixture(layer, layer.add_projection(x, heads, "attn_output"))
    return unembed(model, g, x)


def _attention(
    layer: Layer, x: Tensor, rope: Rotary, scale: float, scales: Tensor | None, every_head: Tensor
) -> Tensor:
    g, model, heads = layer.g, layer.model, every_head.width
    (key_size, value_size), rank = _head_sizes(model), layer.size("attention.kv_lora_rank")
    turned = layer.size("rope.dimension_count")
    if (plain := key_size - turned) < 1:
        raise ModelError(f"RoPE cannot turn {turned} values of a latent head of {key_size}")

    query_rank = 0 if layer.has("attn_q") else layer.size("attention.q_lora_rank")
    to_q = layer.weight(
        "attn_q_a" if query_rank else "attn_q", query_rank or heads * key_size, x.width
    )
    weights = to_q, *layer.split("attn_kv_a_mqa", rank, turned)
    q, latent, k = g.add(ops.NormProject(x, layer.weight("attn_norm", x.width), model.eps, weights))
    if query_rank:
        up = layer.weight("attn_q_b", heads * key_size, query_rank)
        q = g(ops.NormProject(q, layer.weight("attn_q_a_norm", query_rank), LATENT_EPS, (up,)))
    q = g(ops.WeightedSum(q, scales)) if scales else q
    latent = g(ops.RmsNorm(latent, layer.weight("attn_kv_a_norm", rank), LATENT_EPS))

    to_latent, to_values = _head_matrices(layer, heads, rank, plain, value_size)
    latent_q = g(ops.ExpertMatmul(g(ops.Slice(q, key_size, 0, plain)), to_latent, every_head))
    cache = LayerCache(g, 1, turned, rank)
    q = cache.write(g(ops.Slice(q, key_size, plain, turned)), k, latent, rope)
    y = cache.attend_latent(q, latent_q, scale)  # (T, heads × rank)
    return g(ops.ExpertMatmul(y, to_values, every_head))  # (T, heads × value size)


def _counting(g: Step, x: Tensor, heads: int) -> Tensor:
    """0, 1, 2… in each row: equal values rank by their place. So each head is its own expert."""
    if heads > x.width:
        raise ModelError(f"a width of {x.width} cannot have {heads} heads")
    return g.add(ops.TopK(g(ops.Scale(g(ops.Slice(x, x.width, 0, heads)), 0.0)), heads))[1]


def _head_sizes(model: Checkpoint) -> tuple[int, int]:
    """Of a key and a value. Where files have these keys, the usual two are the cache's sizes."""
    keys = model.size("attention.key_length_mla", 0, least=0) or model.key_size
    return keys, model.size("attention.value_length_mla", 0, least=0) or model.value_size


def _head_matrices(
    layer: Layer, heads: int, rank: int, plain: int, value_size: int
) -> tuple[Weight, Weight]:
    """Older files have both in one matrix, and some have it beside the two."""
    model, both = layer.model, layer.name("attn_kv_b.weight")
    is_split = bool(layer.size("attention.key_length_mla", 0, least=0)) and layer.has("attn_k_b")
    halves = [layer.name(f"attn_{half}_b.weight") for half in "kv"]
    for name in (both,) if is_split else (both, *halves):
        if any(name in adapter.pairs for adapter in model.adapters):
            raise ModelError(f"ggplug cannot apply an adapter to {name}; merge it first")
        model.skip(name)
    if is_split:
        keys = layer.weight("attn_k_b", heads, rank, plain)
        return keys, layer.weight("attn_v_b", heads, value_size, rank)
    whole = model.weight(both, heads * (plain + value_size), rank)
    keys = head_stack(whole, heads, range(plain), transposed=True)
    return keys, head_stack(whole, heads, range(plain, plain + value_size))


def _layer_tensors(shape: Shape, layer: int) -> TensorShapes:
    latent: Latent = shape.extra
    heads, turned, queries = shape.heads, shape.rotated or 0, shape.heads * shape.head_size
    tensors = norm_tensors(shape, "attn_norm")
    if rank := latent.query_rank:
        tensors |= {"attn_q_a.weight": (rank, shape.width), "attn_q_a_norm.weight": (rank,)}
    tensors |= {
        "attn_q_b.weight" if rank else "attn_q.weight": (queries, rank or shape.width),
        "attn_kv_a_mqa.weight": (latent.rank + turned, shape.width),
        "attn_kv_a_norm.weight": (latent.rank,),
        "attn_k_b.weight": (heads, latent.rank, shape.head_size - turned),
        "attn_v_b.weight": (heads, latent.value_size, latent.rank),
        "attn_output.weight": (shape.width, heads * latent.value_size),
    }
    return tensors | norm_tensors(shape, "ffn_norm") | mixture_tensors(shape, layer)


def _keys(shape: Shape) -> dict[str, Any]:
    latent: Latent = shape.extra
    return {
        "attention.head_count_kv": 1,
        "attention.key_length": latent.rank + (shape.rotated or 0),
        "attention.value_length": latent.rank,
        "attention.key_length_mla": shape.head_size,
        "attention.value_length_mla": latent.value_size,
        "attention.kv_lora_rank": latent.rank,
        "attention.q_lora_rank": latent.query_rank or 0,
        "expert_shared_count": (shape.experts and shape.experts.shared) or 0,
    }


def _seeded_scale(shape: Shape, tensor: str) -> float | None:
    """It is stored transposed, so its inputs are its rows."""
    return float(shape.extra.rank**-0.5) if tensor.endswith("attn_k_b.weight") else None


def _defaults(metadata: Metadata) -> dict[str, Any]:
    """The first files of GLM-4.7-Flash do not name their router, and are known by their sizes."""
    sizes = (metadata.integer(f"deepseek2.{key}", 0) for key in ("block_count", "vocab_size"))
    is_glm = tuple(sizes) in ((47, 154_880), (48, 154_880))
    return {"expert_weights_norm": False} | ({"expert_gating_func": SIGMOID} if is_glm else {})


def _mend_ollamas(keys: dict[str, Any], weights: dict[str, Weight]) -> None:
    """Its keys for a head's sizes and for the cache's are the other way round."""
    for key in ("attention.key_length", "attention.value_length"):
        if key in keys and f"{key}_mla" in keys:
            keys[key], keys[f"{key}_mla"] = keys[f"{key}_mla"], keys[key]
            keys["attention.head_count_kv"] = 1


_OLLAMA_GLM = Spelling(architecture="glm4moelite", pre_tokenizer="glm4", mend=_mend_ollamas)


def _sizes(config: Config) -> dict[str, Any]:
    is_v2, turned = config["scoring_func"] == "softmax", count(config, "qk_rope_head_dim")
    if config["topk_method"] == "greedy":
        config = {**config, "n_group": 1, "topk_group": 1}
    query_rank = count(config, "q_lora_rank") if config["q_lora_rank"] else None
    return {
        "head_size": count(config, "qk_nope_head_dim") + turned,
        "rotated": turned,
        "experts": read_mixture(config, read_router(config, sigmoid=not is_v2, biased=not is_v2)),
        "extra": Latent(count(config, "kv_lora_rank"), query_rank, count(config, "v_head_dim")),
    }


def _respell(config: Config) -> Config:
    if not isinstance(kinds := config.get("mlp_layer_types"), list):
        return {}
    dense = kinds.count("dense")
    if kinds != ["dense"] * dense + ["sparse"] * (len(kinds) - dense):
        raise ModelError("these mlp_layer_types are not supported; dense layers must come first")
    return {"first_k_dense_replace": dense}


def _yarn(rope: Config, shape: Shape) -> Scaled:
    keys, tensors = SCALINGS["yarn"](rope, shape)
    if rope.get("mscale_all_dim"):
        keys["yarn_log_multiplier"] = LOG_MULTIPLIER * number(rope, "mscale_all_dim")
        keys["attn_factor"] *= 1 + 0.1 * log(max(keys["factor"], 1))
    return keys, tensors


def _read(tensors: Tensors, wanted: Wanted) -> Source:
    if wanted.module not in ("attn_k_b", "attn_v_b"):
        return read_tensor(tensors, wanted)
    shape, name = wanted.model, re.sub(r"[kv]_b_proj", "kv_b_proj", wanted.name)
    plain = shape.head_size - (shape.rotated or 0)
    rows = plain + shape.extra.value_size
    heads = float_rows(tensors.take(name, (shape.heads * rows, shape.extra.rank)), rows)
    if wanted.module == "attn_v_b":
        return Source(name, (head[plain:] for head in heads))
    return Source(name, (np.ascontiguousarray(head[:plain].T) for head in heads))


_NAMES = SHARED_EXPERTS | {
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in ("q_a", "q_b", "k_b", "v_b")},
    **{f"attn_{name}_norm": f"self_attn.{name}_layernorm" for name in ("q_a", "kv_a")},
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
}
_V2 = {"q_lora_rank": 1536, "scoring_func": "softmax", "topk_method": "greedy"}
_V3 = _V2 | {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "n_shared_experts": 1}
_FIXED = {"rope_interleave": (True,), "moe_layer_freq": (1,)}
_V2_FIXED = _FIXED | {
    "scoring_func": ("softmax",),
    "topk_method": ("greedy", "group_limited_greedy"),
    "norm_topk_prob": (False,),
}
_V3_FIXED = _FIXED | {"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",)}
_CLASSES = {
    "DeepseekV2": ConfigRules(_V2 | {"norm_topk_prob": False, "n_shared_experts": 2}, _V2_FIXED),
    "DeepseekV3": ConfigRules(
        _V3
        | {"first_k_dense_replace": 3, "routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4},
        _V3_FIXED,
    ),
    "Glm4MoeLite": ConfigRules(
        _V3
        | {
            "first_k_dense_replace": 1,
            "routed_scaling_factor": 1.8,
            "q_lora_rank": 768,
            "rms_norm_eps": 1e-5,
        },
        _V3_FIXED,
    ),
}


@hookimpl
def ggplug_architectures() -> list[Architecture]:
    conversion = Conversion(
        classes=_CLASSES,
        respell=_respell,
        sizes=_sizes,
        rope_scalings={**SCALINGS, "yarn": _yarn},
        names=_NAMES,
        read=_read,
        reorder=lambda model, module, a, b: (a, b),
        is_unread=is_head_layer,
    )
    router = Router(sigmoid=True, biased=True, scale=1.5, groups=3, used_groups=2)
    mixture = replace(TINY_EXPERTS, shared=1, dense_layers=1, router=router)
    sizes = {"heads": 2, "head_size": 288, "rotated": 32, "extra": Latent(256, 256, 128)}
    return [
        Architecture(
            graph=deepseek2,
            models="GLM-4.7-Flash, Kimi K2, DeepSeek V2, V3 and R1",
            features="Latent attention, a router with groups, shared experts, leading dense layers",
            tiny=tiny_shape("deepseek2", experts=mixture, **sizes),
            layer_tensors=_layer_tensors,
            keys=_keys,
            defaults=_defaults,
            spellings=(_OLLAMA_GLM,),
            seeded_scale=_seeded_scale,
            conversion=conversion,
        )
    ]
