"""LFM2: most layers mix their tokens with a gated short convolution, and a few with attention."""

import re
from dataclasses import replace
from typing import Any

from ggplug.backend import hookimpl
from ggplug.graph import Tensor, Weight, ops
from ggplug.models.kit import (
    TINY_EXPERTS,
    Architecture,
    Checkpoint,
    Config,
    ConfigRules,
    Conversion,
    Layer,
    Router,
    Shape,
    Spelling,
    Step,
    TensorShapes,
    add_mixture,
    attention,
    attention_tensors,
    count,
    embed,
    layers,
    mixture_tensors,
    norm_tensors,
    number,
    read_experts,
    read_router,
    rotary,
    tiny_shape,
    unembed,
)
from ggplug.models.kit.hybrid import ATTENTION, Hybrid, by_layer, read_kinds, read_recurrent

FINAL_NORM = "token_embd_norm"  # llama.cpp's first files misnamed it, and so all do.


def lfm2(model: Checkpoint, g: Step) -> Tensor:
    rope, window = rotary(model, g), model.size("attention.sliding_window", 0, least=0) or None
    x = embed(model, g)
    for layer in layers(model, g):
        if layer.size("attention.head_count_kv", least=0):
            y, output = attention(layer, x, rope, window, normalized_heads=True), "attn_output"
        else:
            y, output = _short_convolution(layer, x), "shortconv.out_proj"
        x, y = layer.wanted(x, y)
        x = add_mixture(layer, layer.add_projection(x, y, output))
    return unembed(model, g, x, norm=FINAL_NORM)


def _short_convolution(layer: Layer, x: Tensor) -> Tensor:
    """C × conv(B × x), where all three are projections of the normalized input."""
    g, width, taps = layer.g, x.width, layer.size("shortconv.l_cache", least=2)
    weights = layer.split("shortconv.in_proj", width, width, width)
    b, c, x = g.add(ops.NormProject(x, layer.weight("attn_norm", width), layer.model.eps, weights))
    state = g.state("conv", (taps - 1) * width)
    kernel = layer.vector("shortconv.conv.weight", width, taps)
    y = g(ops.CausalConv(state, g(ops.Mul(x, b)), kernel, *g.slot_addresses, silu=False))
    return g(ops.Mul(y, c))


def _keys(shape: Shape) -> dict[str, Any]:
    kv_heads = by_layer(shape, {ATTENTION: shape.kv_heads})
    return {"attention.head_count_kv": kv_heads, "shortconv.l_cache": shape.extra.taps}


def _layer_tensors(shape: Shape, layer: int) -> TensorShapes:
    tensors, width = norm_tensors(shape, "attn_norm"), shape.width
    if shape.extra.kind(layer) == ATTENTION:
        tensors |= attention_tensors(shape, normalized_heads=True)
    else:
        tensors["shortconv.in_proj.weight"] = (3 * width, width)
        tensors["shortconv.conv.weight"] = (width, shape.extra.taps)
        tensors["shortconv.out_proj.weight"] = (width, width)
    return tensors | norm_tensors(shape, "ffn_norm") | mixture_tensors(shape, layer)


def _respell(config: Config) -> Config:
    layers, types = count(config, "num_hidden_layers"), config.get("layer_types")
    if types is None:
        full = config.get("full_attn_idxs")
        full = full if isinstance(full, list) else range(layers)
        types = ["attention" if layer in full else "conv" for layer in range(min(layers, 4096))]
    return {
        "kinds": read_kinds(types, layers),
        "layer_types": None,
        "rms_norm_eps": config["norm_eps"],
        "tie_word_embeddings": config.get("tie_embedding", config["tie_word_embeddings"]),
    }


def _dense_sizes(config: Config) -> dict[str, Any]:
    size = count(config, "block_ff_dim", config.get("intermediate_size"))
    if config.get("block_auto_adjust_ff_dim", True):
        size = 2 * size // 3
        if config.get("block_ffn_dim_multiplier", 1) is not None:
            size = int(number(config, "block_ffn_dim_multiplier", 1) * size)
            size += -size % count(config, "block_multiple_of", 256)
    return {
        "extra": Hybrid(config["kinds"], count(config, "conv_L_cache", 3)),
        "feed_forward": size,
    }


def _sparse_sizes(config: Config) -> dict[str, Any]:
    router = read_router(config, biased=bool(config.get("use_expert_bias", True)))
    dense = count(config, "num_dense_layers") if config["num_dense_layers"] else None
    experts = replace(read_experts(config), dense_layers=dense, router=router)
    return {"extra": Hybrid(config["kinds"], count(config, "conv_L_cache", 3)), "experts": experts}


def _rename(name: str) -> str:
    parts = {"1": "gate", "2": "down", "3": "up"}
    name = re.sub(r"\.w([123])\.", lambda found: f".{parts[found[1]]}_proj.", name)
    return name.replace(".feed_forward.", ".mlp.")


def _mend_ollamas(keys: dict[str, Any], weights: dict[str, Weight]) -> None:
    """Some of its files have config.json's size, from before the model adjusts it."""
    if gate := weights.get("blk.0.ffn_gate.weight"):
        keys["feed_forward_length"] = gate.row_count


_OLLAMA = Spelling(
    signs=("output_norm.weight",),
    tensors={"output_norm": FINAL_NORM},
    pre_tokenizer="lfm2",
    mend=_mend_ollamas,
)
_NAMES = {
    FINAL_NORM: "embedding_norm",
    "attn_norm": "operator_norm",
    "attn_q_norm": "self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_layernorm",
    "attn_output": "self_attn.out_proj",
    "shortconv": "conv",
    "ffn_norm": "ffn_norm",
    "exp_probs_b.bias": "mlp.expert_bias",
}
_RULES = ConfigRules(
    {
        "max_position_embeddings": 128_000,
        "norm_eps": 1e-5,
        "num_dense_layers": 2,
        "num_key_value_heads": 8,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
    },
    {"conv_bias": (False,)},
)


@hookimpl
def ggplug_architectures() -> list[Architecture]:
    conversion = Conversion(
        classes={"Lfm2": _RULES},
        respell=_respell,
        rename=_rename,
        sizes=_dense_sizes,
        names=_NAMES,
        read=read_recurrent,
        reorder=lambda model, module, a, b: (a, b),
    )
    dense = Architecture(
        graph=lfm2,
        models="LFM2, LFM2.5",
        features="Gated short convolutions",
        tiny=tiny_shape("lfm2", tied_output=True, extra=Hybrid("M*", 3)),
        layer_tensors=_layer_tensors,
        model_tensors=lambda shape: norm_tensors(shape, FINAL_NORM),
        has_final_norm=False,
        keys=_keys,
        spellings=(_OLLAMA,),
        conversion=conversion,
    )
    experts = replace(TINY_EXPERTS, dense_layers=1, router=Router(sigmoid=True, biased=True))
    sparse = replace(
        dense,
        models="LFM2-8B-A1B, LFM2-24B-A2B",
        features="The same, with experts that a biased sigmoid chooses",
        tiny=replace(dense.tiny, architecture="lfm2moe", experts=experts),
        conversion=replace(conversion, classes={"Lfm2Moe": _RULES}, sizes=_sparse_sizes),
    )
    return [dense, sparse]
