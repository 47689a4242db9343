"""Gemma 3: five layers in six attend to a window, and each block is normalized on both sides."""

from ggplug.graph import Activation, Tensor, ops
from ggplug.models.blocks import attention, embed, glu, unembed
from ggplug.models.checkpoint import Checkpoint
from ggplug.models.layer import layers
from ggplug.models.rope import local_rotary, rotary
from ggplug.models.step import Step

LAYERS_OF_27B = 62


def gemma3(model: Checkpoint, g: Step) -> Tensor:
    window = model.size("attention.sliding_window", 0, least=0)
    local, full = (local_rotary(model, model.key_size), window), (rotary(model, g), None)
    query_heads = model.size("attention.head_count")
    scale = score_divisor(model.layers, model.width, query_heads, model.key_size) ** -0.5
    x = g(ops.Scale(embed(model, g), model.width**0.5))
    for layer in layers(model, g):
        reach = local if window and layer.slides(period=6) else full
        x, heads = layer.wanted(x, attention(layer, x, *reach, normalized_heads=True, scale=scale))
        x = g(ops.Add(x, layer.norm(layer.project(heads, "attn_output"), "post_attention_norm")))
        y = layer.project(glu(layer, x, activation=Activation.GELU), "ffn_down")
        x = g(ops.Add(x, layer.norm(y, "post_ffw_norm")))
    return unembed(model, g, x, cap=model.number("final_logit_softcapping", 0.0))


def score_divisor(depth: int, width: int, heads: int, head_size: int) -> float:
    """Scores are divided by its root. The 27B model differs, and files tell it only by depth."""
    return width / heads if depth == LAYERS_OF_27B else head_size
