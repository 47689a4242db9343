"""Phi 3 and 4: Llama's decoder with LongRoPE, and with sibling matrices stored as one."""

from math import log, sqrt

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
    TensorShapes,
    attention,
    attention_tensors,
    count,
    embed,
    layers,
    norm_tensors,
    number,
    rotary,
    tiny_shape,
    unembed,
)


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


def _layer_tensors(shape: Shape, layer: int) -> TensorShapes:
    rows, size = (shape.heads + 2 * shape.kv_heads) * shape.head_size, shape.feed_forward
    return (
        norm_tensors(shape, "attn_norm")
        | attention_tensors(shape, {"attn_qkv": rows})
        | norm_tensors(shape, "ffn_norm")
        | {"ffn_up.weight": (2 * size, shape.width), "ffn_down.weight": (shape.width, size)}
    )


def _longrope(rope: Config, shape: Shape) -> Scaled:
    original = count(rope, "original_max_position_embeddings")
    factor = number(rope, "factor", shape.context / original)
    magnitude = sqrt(1 + log(max(factor, 1)) / log(max(original, 2)))
    pairs, tensors = (shape.rotated or shape.head_size) // 2, {}
    for length in ("long", "short"):
        key = f"{length}_factor"
        if not isinstance(rope.get(key), list) or len(rope[key]) != pairs:
            raise ModelError(f"{key} must be a list of {pairs} numbers")
        factors = [number({key: factor}, key) for factor in rope[key]]
        tensors[f"rope_factors_{length}"] = np.array(factors)
    attention = number(rope, "attention_factor", magnitude)
    return {"original_context_length": original, "attn_factor": attention}, tensors


_CONFIG_DEFAULTS = {
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
}


@hookimpl
def ggplug_architectures() -> list[Architecture]:
    conversion = Conversion(
        classes={"Phi3": ConfigRules(_CONFIG_DEFAULTS, has_window=True)},
        # LongRoPE has had three names.
        rope_scalings={**SCALINGS, **dict.fromkeys(("longrope", "su", "yarn"), _longrope)},
        names={"ffn_up": "mlp.gate_up_proj"},
    )
    return [
        Architecture(
            graph=phi3,
            models="Phi-3, Phi-3.5-mini, Phi-4, Phi-4-mini",
            features="LongRoPE, partial RoPE, an optional window",
            tiny=tiny_shape("phi3", rotated=48),
            layer_tensors=_layer_tensors,
            optional_sizes=("window", "rotated"),
            conversion=conversion,
        )
    ]
