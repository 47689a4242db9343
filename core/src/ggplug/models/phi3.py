"""Phi 3 and 4: Llama's decoder with LongRoPE, and with sibling matrices stored as one."""

from ggplug.graph import Tensor, ops
from ggplug.models.blocks import attention, embed, unembed
from ggplug.models.checkpoint import Checkpoint
from ggplug.models.layer import layers
from ggplug.models.rope import rotary
from ggplug.models.step import Step


def phi3(model: Checkpoint, g: Step) -> Tensor:
    rope = rotary(model, g)
    window = model.size("attention.sliding_window", 0, least=0) or None
    x = embed(model, g)
    for layer in layers(model, g):
        x, heads = layer.wanted(x, attention(layer, x, rope, window))
        x = layer.add_projection(x, heads, "attn_output")
        size = layer.size("feed_forward_length")
        gate, up = layer.split("ffn_up", size, size)
        hidden = g(ops.NormGlu(x, layer.weight("ffn_norm", x.width), model.eps, gate, up))
        x = layer.add_projection(x, hidden, "ffn_down")
    return unembed(model, g, x)
