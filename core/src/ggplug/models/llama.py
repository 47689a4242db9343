"""Llama and Mistral: pre-norm blocks of grouped-query attention with RoPE, then SwiGLU.

Mixtral has experts in its place.
"""

from ggplug.graph import Tensor, ops
from ggplug.models.blocks import attention, embed, experts, glu, unembed
from ggplug.models.checkpoint import Checkpoint
from ggplug.models.layer import layers
from ggplug.models.rope import rotary
from ggplug.models.step import Step


def llama(model: Checkpoint, g: Step) -> Tensor:
    # GGUF stores the rows of Q and K in the order that makes each RoPE pair adjacent.
    rope = rotary(model, g, interleaved=True)
    window = model.size("attention.sliding_window", 0, least=0) or None
    x = embed(model, g)
    for layer in layers(model, g):
        x, heads = layer.wanted(x, attention(layer, x, rope, window))
        x = layer.add_projection(x, heads, "attn_output")
        if layer.has("ffn_gate_inp"):
            size = layer.size("feed_forward_length")
            x = g(ops.Add(x, experts(layer, layer.norm(x, "ffn_norm"), size=size)))
        else:
            x = layer.add_projection(x, glu(layer, x), "ffn_down")
    return unembed(model, g, x)
