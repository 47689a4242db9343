"""Gemma 4: Gemma 3's blocks, with larger heads where there is no window.

Small models give each layer an embedding of its own, and their last layers read earlier layers'
caches, so they run only on the tokens that give logits. Sparse models have experts beside each
feed-forward block.
"""

import numpy as np

from ggplug.errors import ModelError
from ggplug.graph import Activation, Tensor, Weight, ops
from ggplug.models.blocks import attention_inputs, embed, experts, glu, head_norms, unembed
from ggplug.models.cache import LayerCache
from ggplug.models.checkpoint import Checkpoint
from ggplug.models.layer import Layer, layers
from ggplug.models.rope import local_rotary, rotary
from ggplug.models.step import TOKENS, Step


def gemma4(model: Checkpoint, g: Step) -> Tensor:
    x = g(ops.Scale(embed(model, g), model.width**0.5))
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
    return caches[slides].attend(q, scale=1.0)


def _feed_forward(layer: Layer, x: Tensor) -> Tensor:
    g, dense = layer.g, layer.project(glu(layer, x, activation=Activation.GELU), "ffn_down")
    if not layer.has("ffn_gate_inp"):
        return dense
    norm = layer.vector("ffn_gate_inp.scale", x.width)
    router = layer.weight("ffn_gate_inp", layer.size("expert_count"), x.width)
    scores = g(ops.Scale(g(ops.NormProject(x, norm, layer.model.eps, (router,))), x.width**-0.5))
    sparse = experts(layer, layer.norm(x, "pre_ffw_norm_2"), Activation.GELU, scores=scores)
    return g(ops.Add(layer.norm(dense, "post_ffw_norm_1"), layer.norm(sparse, "post_ffw_norm_2")))
