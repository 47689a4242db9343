"""Gemma 4: Gemma 3's blocks, with larger heads where there is no window.

Small models give each layer an embedding of its own, and their last layers read earlier layers'
caches, so they run only on the tokens that give logits. Sparse models have experts beside each
feed-forward block.
"""

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ggplug.backend import hookimpl
from ggplug.errors import ModelError
from ggplug.graph import Activation, Tensor, Weight, ops
from ggplug.models.families import gemma3
from ggplug.models.kit import (
    TINY_EXPERTS,
    Architecture,
    Checkpoint,
    Config,
    ConfigRules,
    Conversion,
    Layer,
    LayerCache,
    Scaled,
    Shape,
    Sizes,
    Spelling,
    Step,
    TensorShapes,
    attention_inputs,
    attention_tensors,
    count,
    embed,
    expert_tensors,
    experts,
    glu,
    glu_tensors,
    head_norms,
    layers,
    local_rotary,
    norm_tensors,
    number,
    read_experts,
    rotary,
    section,
    tiny_shape,
    unembed,
)
from ggplug.models.kit.shape import require_heads
from ggplug.models.kit.step import TOKENS

_WHOLE_IMAGES = "attention.bidirectional_images"


def gemma4(model: Checkpoint, g: Step) -> Tensor:
    x = embed(model, g, model.width**0.5)
    size = model.size("embedding_length_per_layer_input", least=0)
    embeddings = _layer_embeddings(model, g, x, size) if size else None  # (T, layers × size)
    caches: dict[bool, LayerCache] = {}
    readers = model.size("attention.shared_kv_layers", 0, least=0)
    for layer in layers(model, g, readers):
        shares = layer.index >= model.layers - readers
        x, heads = layer.wanted(x, _attention(layer, x, caches, shares))
        x = g(ops.Add(x, layer.norm(layer.project(heads, "attn_output"), "post_attention_norm")))
        x = g(ops.Add(x, layer.norm(_feed_forward(layer, x), "post_ffw_norm")))
        if embeddings:
            (embeddings,) = layer.wanted(embeddings)
            own = g(ops.Slice(embeddings, embeddings.width, layer.index * size, size))
            y = g(ops.Glu(layer.project(x, "inp_gate", size), own, Activation.GELU))
            x = g(ops.Add(x, layer.norm(layer.project(y, "proj"), "post_norm")))
        if scale := layer.optional("layer_output_scale.weight", 1):
            x = g(ops.Scale(x, scale.floats().item()))
    return unembed(model, g, x, cap=model.number("final_logit_softcapping", 30.0))


def _layer_embeddings(model: Checkpoint, g: Step, x: Tensor, size: int) -> Tensor:
    """Half from a table, and half projected from the token's main embedding."""
    table = model.weight("per_layer_token_embd.weight", model.vocabulary, model.layers * size)
    projection = model.weight("per_layer_model_proj.weight", model.layers * size, x.width)
    y = g(ops.Scale(g(ops.Matmul(x, projection)), x.width**-0.5))
    y = g(ops.RmsNorm(y, model.weight("per_layer_proj_norm.weight", size), model.eps))
    y = g(ops.Add(y, g(ops.Scale(g(ops.Lookup(table, TOKENS)), size**0.5))))
    return g(ops.Scale(y, 0.5**0.5))


def _attention(layer: Layer, x: Tensor, caches: dict[bool, LayerCache], shares: bool) -> Tensor:
    """`caches` holds the latest cache with a window, and the latest without."""
    model, g, slides = layer.model, layer.g, layer.slides(period=6)
    size = model.size("attention.key_length_swa") if slides else model.key_size
    rope = local_rotary(model, size) if slides else rotary(model, g)
    heads, kv_heads = layer.head_counts()
    widths = {"attn_q": heads * size, "attn_k": kv_heads * size, "attn_v": kv_heads * size}
    fused = layer.has("attn_qkv")
    if shares:
        if slides not in caches or caches[slides].heads != kv_heads:
            raise ModelError(f"layer {layer.index} has no earlier cache of its kind to share")
        for unused in ("attn_k", "attn_v", "attn_k_norm"):
            model.skip(layer.name(f"{unused}.weight"))
        if not fused:
            del widths["attn_k"], widths["attn_v"]
        q, *_ = attention_inputs(layer, x, **widths)
        q = caches[slides].queries(layer.norm(q, "attn_q_norm", size), rope)
    else:
        if not (fused or layer.has("attn_v")):
            del widths["attn_v"]  # The keys are the values too.
        q, k, *v = attention_inputs(layer, x, **widths)
        ones = Weight.from_floats(f"ones.{size}", np.ones(size))
        values = g(ops.RmsNorm(v[0] if v else k, ones, model.eps))
        window = model.size("attention.sliding_window") if slides else None
        caches[slides] = LayerCache(g, kv_heads, size, size, window)
        q = caches[slides].write(q, k, values, rope, head_norms(layer, size))
    # llama.cpp's files do not say it, but the models without per-layer embeddings are those.
    is_large = not model.size("embedding_length_per_layer_input", least=0)
    whole_images = slides and model.flag(_WHOLE_IMAGES, is_large)
    return caches[slides].attend(q, scale=1.0, whole_images=whole_images)


def _feed_forward(layer: Layer, x: Tensor) -> Tensor:
    g, dense = layer.g, layer.project(glu(layer, x, activation=Activation.GELU), "ffn_down")
    if not layer.has("ffn_gate_inp"):
        return dense
    norm = layer.vector("ffn_gate_inp.scale", x.width)
    router = layer.weight("ffn_gate_inp", layer.size("expert_count"), x.width)
    scores = g(ops.Scale(g(ops.NormProject(x, norm, layer.model.eps, (router,))), x.width**-0.5))
    sparse = experts(layer, layer.norm(x, "pre_ffw_norm_2"), Activation.GELU, scores=scores)
    return g(ops.Add(layer.norm(dense, "post_ffw_norm_1"), layer.norm(sparse, "post_ffw_norm_2")))


@dataclass(frozen=True)
class Gemma4(Sizes):
    """`Shape.extra`. `kv_heads` and `head_size` are those of the layers without a window.

    The last `shared_layers` have no cache of their own, and with `double_wide`, twice the
    feed-forward size. `embedding` is the size of each layer's own embedding.
    """

    kv_heads: int
    head_size: int
    keys_as_values: bool = False
    shared_layers: int | None = None
    double_wide: bool = False
    embedding: int | None = None


def _shares_cache(shape: Shape, layer: int) -> bool:
    return layer >= shape.layers - (shape.extra.shared_layers or 0)


def _layer_shape(shape: Shape, layer: int) -> Shape:
    own: Gemma4 = shape.extra
    if shape.is_full(layer):
        shape = replace(shape, kv_heads=own.kv_heads, head_size=own.head_size)
    doubled = own.double_wide and _shares_cache(shape, layer)
    return replace(shape, feed_forward=shape.feed_forward * (2 if doubled else 1))


def _keys(shape: Shape) -> dict[str, Any]:
    own, indices = shape.extra, range(shape.layers)
    each = [_layer_shape(shape, index) for index in indices]
    keys = {
        "embedding_length_per_layer_input": own.embedding or 0,
        "feed_forward_length": np.array([layer.feed_forward for layer in each], np.int32),
        "attention.head_count_kv": np.array([layer.kv_heads for layer in each], np.int32),
        "attention.sliding_window_pattern": np.array([not shape.is_full(i) for i in indices]),
        "attention.shared_kv_layers": own.shared_layers or 0,
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        keys |= {key: own.head_size, f"{key}_swa": shape.head_size}
    return keys


def _model_tensors(shape: Shape) -> TensorShapes:
    tensors: TensorShapes = {"rope_freqs.weight": (shape.extra.head_size // 2,)}
    if size := shape.extra.embedding:
        tensors["per_layer_token_embd.weight"] = (shape.vocabulary, shape.layers * size)
        tensors["per_layer_model_proj.weight"] = (shape.layers * size, shape.width)
        tensors["per_layer_proj_norm.weight"] = (size,)
    return tensors


def _layer_tensors(shape: Shape, layer: int) -> TensorShapes:
    shape, own, width = _layer_shape(shape, layer), shape.extra, shape.width
    rows = {"attn_q": shape.heads * shape.head_size}
    if not _shares_cache(shape, layer):
        rows["attn_k"] = shape.kv_heads * shape.head_size
        if not (own.keys_as_values and shape.is_full(layer)):
            rows["attn_v"] = rows["attn_k"]

    norms = ["ffn_norm", "post_attention_norm", "post_ffw_norm"]
    rest = expert_tensors(shape) | glu_tensors(shape)
    if shape.experts:
        norms += ["pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"]
        rest |= {"ffn_gate_inp.scale": (width,), "ffn_down_exps.scale": (shape.experts.count,)}
    if size := own.embedding:
        norms += ["post_norm"]
        rest |= {"inp_gate.weight": (size, width), "proj.weight": (width, size)}
    return (
        norm_tensors(shape, "attn_norm")
        | attention_tensors(shape, rows, normalized_heads=True)
        | norm_tensors(shape, *norms)
        | rest
        | {"layer_output_scale.weight": (1,)}
    )


def _seeded_scale(shape: Shape, tensor: str) -> float | None:
    if tensor.endswith("attn_q_norm.weight"):  # Nothing else scales the scores.
        return float(_layer_shape(shape, int(tensor.split(".")[1])).head_size ** -0.5)
    return gemma3.seeded_scale(shape, tensor)


def _sizes(config: Config) -> dict[str, Any]:
    keys_as_values = bool(config.get("attention_k_eq_v"))
    full = {
        "head_dim": config["global_head_dim"],
        "num_key_value_heads": config.get("num_global_key_value_heads") if keys_as_values else None,
    }
    if "per_layer_config" in config:  # The newer form: an entry for each layer without a window.
        entries = section(config, "per_layer_config")
        full = dict(section(entries, max(entries, default="")))
        unknown = full.keys() - {"head_dim", "num_key_value_heads"}
        if unknown or any(entry != full for entry in entries.values()):
            raise ModelError(f"per_layer_config = {entries!r:.60} is not supported")

    def optional(key: str) -> int | None:
        return count(config, key) if config.get(key) else None

    own = Gemma4(
        kv_heads=count(full, "num_key_value_heads", config["num_key_value_heads"]),
        head_size=count(full, "head_dim", config["head_dim"]),
        keys_as_values=keys_as_values,
        shared_layers=optional("num_kv_shared_layers"),
        double_wide=bool(config.get("use_double_wide_mlp")),
        embedding=optional("hidden_size_per_layer_input"),
    )
    require_heads(count(config, "num_attention_heads"), own.kv_heads, own.head_size)
    sparse = read_experts(config) if config.get("enable_moe_block") else None
    return {"extra": own, "experts": sparse, "last_is_full": True}


def _config_keys(shape: Shape, config: Config) -> dict[str, Any]:
    whole_images = config.get("use_bidirectional_attention") == "vision"
    return gemma3.config_keys(shape, config) | {_WHOLE_IMAGES: whole_images}


def _proportional_scaling(rope: Config, shape: Shape) -> Scaled:
    """Only the first pairs turn. llama.cpp stops the others with a huge divisor."""
    pairs = np.arange(shape.extra.head_size // 2)
    turning = pairs < int(number(rope, "partial_rotary_factor", 1) * len(pairs))
    return {}, {"rope_freqs": np.where(turning, number(rope, "factor", 1), 1e30)}


def _is_unread(shape: Shape, name: str) -> bool:
    keys = re.match(r"model\.layers\.(\d{1,9})\.self_attn\.[kv]_", name)
    return bool(keys and _shares_cache(shape, int(keys[1])))


_OLLAMA = Spelling(
    keys={"rope.local.freq_base": "rope.freq_base_swa"},
    tensors={
        "ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale",
        "layer_scalar": "layer_output_scale.weight",
        "attn_post_norm": "post_attention_norm",
        "ffn_pre_norm": "ffn_norm",
        "ffn_pre_norm_2": "pre_ffw_norm_2",
        **{f"ffn_post_norm{end}": f"post_ffw_norm{end}" for end in ("", "_1", "_2")},
    },
)
_NAMES = gemma3.NAMES | {
    "ffn_exps": "experts",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "layer_output_scale.weight": "layer_scalar",
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
_CONFIG_DEFAULTS = gemma3.CONFIG_DEFAULTS | {
    "vocab_size": 262_144,
    "sliding_window": 512,
    "global_head_dim": 512,
    "hidden_size_per_layer_input": 256,
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}
    },
}
_UNIFIED_DEFAULTS = _CONFIG_DEFAULTS | {
    "max_position_embeddings": 262_144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
}


@hookimpl
def ggplug_architectures() -> list[Architecture]:
    conversion = Conversion(
        classes={
            "Gemma4": ConfigRules(_CONFIG_DEFAULTS, has_window=True),
            "Gemma4Unified": ConfigRules(_UNIFIED_DEFAULTS, has_window=True),
        },
        sizes=_sizes,
        keys=_config_keys,
        rope_scalings=dict.fromkeys(("proportional", "default"), _proportional_scaling),
        names=_NAMES,
        is_unread=_is_unread,
    )
    own = Gemma4(1, 128, True, shared_layers=2, double_wide=True, embedding=256)
    tiny = tiny_shape("gemma4", layers=4, tied_output=True, window=40, period=2, last_is_full=True)
    return [
        Architecture(
            graph=gemma4,
            models="Gemma 4",
            features="Windows, heads of 512, shared caches, per-layer embeddings, experts",
            tiny=replace(tiny, experts=TINY_EXPERTS, extra=own),
            layer_tensors=_layer_tensors,
            model_tensors=_model_tensors,
            keys=_keys,
            spellings=(_OLLAMA,),
            optional_sizes=("experts",),
            seeded_scale=_seeded_scale,
            conversion=conversion,
            image_token="<|image>",
        )
    ]
