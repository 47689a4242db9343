"""Qwen 2 and 3: Llama's decoder, with RoPE pairs half a head apart."""

from ggplug.graph import Tensor, ops
from ggplug.models.blocks import attention, embed, experts, glu, unembed
from ggplug.models.checkpoint import Checkpoint
from ggplug.models.layer import layers
from ggplug.models.rope import rotary
from ggplug.models.step import Step


def qwen2(model: Checkpoint, g: Step) -> Tensor:
    """Has biases on Q, K and V, which `attention` applies wherever a file has them."""
    return _decoder(model, g)


def qwen3(model: Checkpoint, g: Step) -> Tensor:
    """Normalizes each head of Q and K before RoPE."""
    return _decoder(model, g, normalized_heads=True)


def qwen3moe(model: Checkpoint, g: Step) -> Tensor:
    """Qwen 3, with a mixture of experts for each feed-forward block."""
    return _decoder(model, g, normalized_heads=True, sparse=True)


def _decoder(
    model: Checkpoint, g: Step, *, normalized_heads: bool = False, sparse: bool = False
) -> Tensor:
    rope = rotary(model, g)
    x = embed(model, g)
    for layer in layers(model, g):
        x, heads = layer.wanted(x, attention(layer, x, rope, normalized_heads=normalized_heads))
        x = layer.add_projection(x, heads, "attn_output")
        if sparse:
            x = g(ops.Add(x, experts(layer, layer.norm(x, "ffn_norm"))))
        else:
            x = layer.add_projection(x, glu(layer, x), "ffn_down")
    return unembed(model, g, x)
