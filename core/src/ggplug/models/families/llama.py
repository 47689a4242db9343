"""Llama and Mistral: pre-norm blocks of grouped-query attention with RoPE, then SwiGLU.

Mixtral has experts in its place.
"""

import numpy as np

from ggplug.backend import hookimpl
from ggplug.errors import ModelError
from ggplug.graph import Array, Tensor, ops
from ggplug.models.kit import (
    Architecture,
    Checkpoint,
    Config,
    ConfigRules,
    Conversion,
    Shape,
    Source,
    Step,
    Tensors,
    TensorShapes,
    Wanted,
    attention,
    attention_tensors,
    count,
    embed,
    experts,
    float_rows,
    glu,
    glu_tensors,
    layers,
    norm_tensors,
    number,
    read_tensor,
    rotary,
    tiny_shape,
    unembed,
)
from ggplug.models.kit.rope_config import SCALINGS, Scaled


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


def _layer_tensors(shape: Shape, layer: int) -> TensorShapes:
    mixer = norm_tensors(shape, "attn_norm") | attention_tensors(shape)
    return mixer | norm_tensors(shape, "ffn_norm") | glu_tensors(shape)


def _read(tensors: Tensors, wanted: Wanted) -> Source:
    if wanted.module not in ("attn_q", "attn_k"):
        return read_tensor(tensors, wanted)
    weight = tensors.take(wanted.name, wanted.shape)
    return Source(weight.name, map(_paired, float_rows(weight, wanted.model.head_size)))


def _paired(head: Array) -> Array:
    """GGUF's llama rotates neighbouring values, where transformers pairs a head's two halves."""
    return head.reshape(2, len(head) // 2, -1).swapaxes(0, 1).reshape(head.shape)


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
        },
        rope_scalings={**SCALINGS, "llama3": _llama3_scaling},
        read=_read,
    )
    return [
        Architecture(
            graph=llama,
            tiny=tiny_shape("llama"),
            layer_tensors=_layer_tensors,
            optional_sizes=("window",),
            conversion=conversion,
        )
    ]
