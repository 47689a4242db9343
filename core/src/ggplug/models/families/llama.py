"""Llama and Mistral: pre-norm blocks of grouped-query attention with RoPE, then SwiGLU.

Mixtral has experts in its place.
"""

import numpy as np

from ggplug.backend import hookimpl
from ggplug.errors import ModelError
from ggplug.graph import Tensor, ops
from ggplug.models.kit import (
    SCALINGS,
    Architecture,
    Checkpoint,
    Config,
    ConfigRules,
    Conversion,
    Scaled,
    Shape,
    Step,
    attention,
    count,
    embed,
    experts,
    glu,
    layers,
    llama_tensors,
    number,
    read_with_paired_heads,
    rotary,
    tiny_shape,
    unembed,
)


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


def _llama3_scaling(rope: Config, shape: Shape) -> Scaled:
    """The divisor of each frequency: 1 for the fast ones, `factor` for the slow, a ramp between."""
    low, high = number(rope, "low_freq_factor"), number(rope, "high_freq_factor")
    if low > high:
        raise ModelError(f"low_freq_factor ({low}) is above high_freq_factor ({high})")
    frequencies = shape.rope_base ** -(np.arange(0, shape.head_size, 2) / shape.head_size)
    turns = frequencies * count(rope, "original_max_position_embeddings") / (2 * np.pi)
    kept = np.interp(turns, (low, high), (0.0, 1.0))
    return {}, {"rope_freqs": 1 / ((1 - kept) / number(rope, "factor") + kept)}


@hookimpl
def ggplug_architectures() -> list[Architecture]:
    conversion = Conversion(
        classes={
            "Llama": ConfigRules({"max_position_embeddings": 2048}),
            "Mistral": ConfigRules({"max_position_embeddings": 131_072}, has_window=True),
            **dict.fromkeys(("Idefics3", "SmolVLM"), ConfigRules({"num_attention_heads": 32})),
        },
        rope_scalings={**SCALINGS, "llama3": _llama3_scaling},
        read=read_with_paired_heads,
    )
    return [
        Architecture(
            graph=llama,
            models="Llama 2 and 3, Mistral, Mixtral, SmolLM2, SmolVLM",
            features="Grouped-query attention, and optionally a window or experts",
            tiny=tiny_shape("llama"),
            layer_tensors=llama_tensors,
            optional_sizes=("window",),
            conversion=conversion,
            image_token="<fake_token_around_image>",
        )
    ]
