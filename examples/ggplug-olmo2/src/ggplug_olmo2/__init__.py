"""OLMo 2: Llama's decoder, with each block's norm after it and a norm on all of Q and of K."""

import ggplug
from ggplug.graph import Tensor, ops
from ggplug.models import kit


def olmo2(model: kit.Checkpoint, g: kit.Step) -> Tensor:
    rope = kit.rotary(model, g)
    x = kit.embed(model, g)  # (tokens, width)
    for layer in kit.layers(model, g):
        x, heads = layer.wanted(x, _attention(layer, x, rope))
        x = g(ops.Add(x, layer.norm(layer.project(heads, "attn_output"), "post_attention_norm")))
        size = layer.size("feed_forward_length")
        hidden = g(ops.Glu(layer.project(x, "ffn_gate", size), layer.project(x, "ffn_up", size)))
        x = g(ops.Add(x, layer.norm(layer.project(hidden, "ffn_down"), "post_ffw_norm")))
    return kit.unembed(model, g, x)  # (outputs, vocabulary)


def _attention(layer: kit.Layer, x: Tensor, rope: kit.Rotary) -> Tensor:
    (heads, kv_heads), size = layer.head_counts(), layer.model.key_size
    q = layer.norm(layer.project(x, "attn_q", heads * size), "attn_q_norm")
    k = layer.norm(layer.project(x, "attn_k", kv_heads * size), "attn_k_norm")
    v = layer.project(x, "attn_v", kv_heads * size)
    cache = kit.LayerCache(layer.g, kv_heads, size, size)
    return cache.attend(cache.write(q, k, v, rope), size**-0.5)  # (tokens, heads × size)


def _layer_tensors(shape: kit.Shape, layer: int) -> kit.TensorShapes:
    return {
        **kit.attention_tensors(shape),
        "attn_q_norm.weight": (shape.heads * shape.head_size,),
        "attn_k_norm.weight": (shape.kv_heads * shape.head_size,),
        **kit.glu_tensors(shape),
        **kit.norm_tensors(shape, "post_attention_norm", "post_ffw_norm"),
    }


@ggplug.hookimpl
def ggplug_architectures() -> list[kit.Architecture]:
    defaults = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}
    return [
        kit.Architecture(
            graph=olmo2,
            tiny=kit.tiny_shape("olmo2"),
            layer_tensors=_layer_tensors,
            conversion=kit.Conversion(
                classes={"Olmo2": kit.ConfigRules(defaults)},
                names={"post_ffw_norm": "post_feedforward_layernorm"},
            ),
        )
    ]
