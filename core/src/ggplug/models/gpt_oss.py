"""gpt-oss: attention with sinks, within a window in every other layer, then clamped experts."""

from ggplug.graph import Activation, Tensor, ops
from ggplug.models.blocks import attention, embed, experts, unembed
from ggplug.models.checkpoint import Checkpoint
from ggplug.models.layer import layers
from ggplug.models.rope import rotary
from ggplug.models.step import Step


def gpt_oss(model: Checkpoint, g: Step) -> Tensor:
    rope, window = rotary(model, g), model.size("attention.sliding_window")
    x = embed(model, g)
    for layer in layers(model, g):
        reach = window if layer.slides(period=2) else None
        x, heads = layer.wanted(x, attention(layer, x, rope, reach, sinks=True))
        x = layer.add_projection(x, heads, "attn_output")
        y = experts(layer, layer.norm(x, "post_attention_norm"), Activation.CLAMPED_SILU)
        x = g(ops.Add(x, y))
    return unembed(model, g, x)
