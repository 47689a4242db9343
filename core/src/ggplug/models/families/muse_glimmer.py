"""Muse Glimmer: gated attention, with a window and RoPE in three layers of four, and neither in
the fourth. Each block is normalized on both sides.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ggplug.backend import hookimpl
from ggplug.errors import ModelError
from ggplug.graph import Activation, Array, Tensor, Weight, ops
from ggplug.models.kit import (
    NO_ROPE,
    SCALINGS,
    Architecture,
    Checkpoint,
    Config,
    ConfigRules,
    Conversion,
    Layer,
    Shape,
    Sizes,
    Source,
    Step,
    Tensors,
    TensorShapes,
    Wanted,
    attention,
    attention_tensors,
    count,
    embed,
    glu,
    glu_tensors,
    layers,
    local_rotary,
    norm_tensors,
    number,
    paired,
    read_with_norms_from_zero,
    read_with_paired_heads,
    tiny_shape,
    unembed,
)

# No key holds it.
POST_NORM_EPS = 1e-8
PERIOD = 4


@dataclass(frozen=True)
class QueryScale(Sizes):
    """Heads of Q and K are normalized without weights. Files hold this factor as Q's weights."""

    factor: float


def muse_glimmer(model: Checkpoint, g: Step) -> Tensor:
    rope = replace(local_rotary(model, model.key_size), interleaved=True)
    local, full = (rope, model.size("attention.sliding_window")), (NO_ROPE, None)
    x = embed(model, g)
    x = g(ops.RmsNorm(x, Weight.from_floats("token_embd.ones", np.ones(x.width)), model.eps))
    for layer in layers(model, g):
        reach = local if layer.slides(PERIOD) else full
        x, heads = layer.wanted(x, attention(layer, x, *reach, normalized_heads=True))
        norm = layer.weight("attn_norm", x.width)
        gate = layer.weight("attn_gate", heads.width, x.width)
        gates = g(ops.NormProject(x, norm, model.eps, (gate,)))
        y = layer.project(g(ops.Glu(gates, heads, Activation.SIGMOID)), "attn_output")
        x = _add_normalized(layer, x, y, "post_attention_norm")
        x = _add_normalized(layer, x, layer.project(glu(layer, x), "ffn_down"), "post_ffw_norm")
    cap = model.number("final_logit_softcapping", 0.0)
    return unembed(model, g, x, cap, model.number("logit_scale"))


def _add_normalized(layer: Layer, x: Tensor, y: Tensor, norm: str) -> Tensor:
    y = layer.g(ops.RmsNorm(y, layer.weight(norm, y.width), POST_NORM_EPS))
    return layer.g(ops.Add(x, y))


def _layer_tensors(shape: Shape, layer: int) -> TensorShapes:
    return (
        norm_tensors(shape, "attn_norm")
        | attention_tensors(shape, normalized_heads=True)
        | {"attn_gate.weight": (shape.heads * shape.head_size, shape.width)}
        | norm_tensors(shape, "post_attention_norm", "ffn_norm", "post_ffw_norm")
        | glu_tensors(shape)
    )


def _counted_from_the_end(config: Config) -> list[bool]:
    """Whether each layer has a window and RoPE, where config.json does not say."""
    depth = min(count(config, "num_hidden_layers"), 4096)
    return [(depth - 1 - layer) % PERIOD > 0 for layer in range(depth)]


def _respell(config: Config) -> Config:
    kinds = "full_attention", "sliding_attention"
    usual = [kinds[slides] for slides in _counted_from_the_end(config)]
    return {"layer_types": config.get("layer_types") or usual}


def _config_keys(shape: Shape, config: Config) -> dict[str, Any]:
    bases = [0 if shape.is_full(layer) else shape.rope_base for layer in range(shape.layers)]
    usual = [shape.rope_base * turns for turns in _counted_from_the_end(config)]
    if (config.get("layer_rope_theta") or usual) != bases:
        raise ModelError(f"this layer_rope_theta is not supported; muse-glimmer has {bases}")
    cap = "final_logit_softcapping"
    return {cap: number(config, cap), "logit_scale": number(config, "output_multiplier")}


def _read(tensors: Tensors, wanted: Wanted) -> Source:
    if wanted.module in ("attn_q_norm", "attn_k_norm"):
        factor = wanted.model.extra.factor if wanted.module == "attn_q_norm" else 1
        return Source(wanted.name, iter([np.full(wanted.shape, factor, np.float32)]))
    if wanted.name.endswith("layernorm.weight"):
        return read_with_norms_from_zero(tensors, wanted)
    return read_with_paired_heads(tensors, wanted)


def _reorder(model: Checkpoint, module: str, a: Array, b: Array) -> tuple[Array, Array]:
    if module not in ("attn_q", "attn_k"):
        return a, b
    return a, np.concatenate([*map(paired, np.split(b, len(b) // model.key_size))])


_DEFAULTS = {
    "max_position_embeddings": 131_072,
    "head_dim": 128,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "sliding_window": 2048,
    "sliding_window_pattern": PERIOD,
    "final_logit_softcapping": 20.0,
    "output_multiplier": 26**-0.5,
    "qk_scale_factor": 3.87,
}
_FIXED = {"hidden_activation": ("silu",), "post_norm_eps": (POST_NORM_EPS,)}


@hookimpl
def ggplug_architectures() -> list[Architecture]:
    conversion = Conversion(
        classes={"MuseGlimmer": ConfigRules(_DEFAULTS, _FIXED, has_window=True)},
        respell=_respell,
        sizes=lambda config: {"extra": QueryScale(number(config, "qk_scale_factor"))},
        keys=_config_keys,
        rope_scalings={"default": SCALINGS["default"]},
        names={
            "attn_gate": "self_attn.gate_proj",
            "ffn_norm": "pre_feedforward_layernorm",
            "post_ffw_norm": "post_feedforward_layernorm",
        },
        read=_read,
        reorder=_reorder,
    )
    return [
        Architecture(
            graph=muse_glimmer,
            models="Muse Glimmer",
            features="Gated attention, windows, layers without RoPE",
            tiny=tiny_shape("muse-glimmer", window=40, period=2),
            layer_tensors=_layer_tensors,
            keys=lambda shape: {"logit_scale": 0.9, "final_logit_softcapping": 20.0},
            defaults=lambda metadata: {
                "rope.freq_base_swa": metadata.number("muse-glimmer.rope.freq_base", 10000.0)
            },
            optional_sizes=("extra",),
            conversion=conversion,
        )
    ]
