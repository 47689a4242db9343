"""gpt-oss: attention with sinks, within a window in every other layer, then clamped experts."""

from typing import Any

import numpy as np

from ggplug.backend import hookimpl
from ggplug.formats.rows import alternate_rows
from ggplug.graph import Activation, Array, DType, Tensor, Weight, ops
from ggplug.models.kit import (
    TINY_EXPERTS,
    Architecture,
    Checkpoint,
    ConfigRules,
    Conversion,
    Shape,
    Source,
    Spelling,
    Step,
    Tensors,
    TensorShapes,
    Wanted,
    attention,
    attention_tensors,
    embed,
    expert_tensors,
    experts,
    float_rows,
    layers,
    norm_tensors,
    read_experts,
    read_tensor,
    rotary,
    tiny_shape,
    unembed,
)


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


def _layer_tensors(shape: Shape, layer: int) -> TensorShapes:
    return (
        norm_tensors(shape, "attn_norm")
        | attention_tensors(shape, biases=True)
        | {"attn_output.bias": (shape.width,), "attn_sinks.weight": (shape.heads,)}
        | norm_tensors(shape, "post_attention_norm")
        | expert_tensors(shape, biases=True)
    )


def _read(tensors: Tensors, wanted: Wanted) -> Source:
    """The outputs of gate and up alternate, and experts that are not in MXFP4 are transposed."""
    if not wanted.module.endswith("_exps"):
        return read_tensor(tensors, wanted)
    step = 1 if wanted.module == "ffn_down_exps" else 2
    name = f"{wanted.name}.{'down_proj' if step == 1 else 'gate_up_proj'}"
    own = slice(wanted.module == "ffn_up_exps", None, step)
    total, rows = wanted.shape[0], step * wanted.shape[1]
    if len(wanted.shape) == 2:
        biases = float_rows(tensors.take(f"{name}_bias", (total, rows)))
        return Source(f"{name}_bias", (bias[:, own] for bias in biases))
    inputs = wanted.shape[2]
    if not tensors.has(f"{name}_blocks"):
        matrices = float_rows(tensors.take(name, (total, inputs, rows)), inputs)
        return Source(name, (np.ascontiguousarray(matrix.T[own]) for matrix in matrices))
    blocks = -(-inputs // DType.MXFP4.block_size)
    codes = tensors.take(f"{name}_blocks", (total, rows, blocks, 16), packed=True)
    scales = tensors.take(f"{name}_scales", (total, rows, blocks), packed=True)
    return Source(name, (_mxfp4(codes, scales, i)[own] for i in range(total)), DType.MXFP4)


def _mxfp4(codes: Weight, scales: Weight, expert: int) -> Array:
    """A byte holds values 2i and 2i + 1 in transformers, and i and i + 16 in GGUF."""
    _, rows, blocks = scales.shape
    pairs = codes.read(expert * rows * blocks, (expert + 1) * rows * blocks).reshape(
        rows, blocks, 16
    )
    values = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(rows, blocks, 2, 16)
    exponents = scales.read(expert * rows, (expert + 1) * rows)[..., None]
    return np.concatenate([exponents, values[:, :, 0] | values[:, :, 1] << 4], axis=-1)


def _mend_ollamas(keys: dict[str, Any], weights: dict[str, Weight]) -> None:
    """Its experts' biases may be BF16. In its first files, the outputs of gate and up alternate."""
    for name, weight in list(weights.items()):
        if name.endswith("_exps.bias") and weight.dtype is not DType.F32:
            weights[name] = Weight.from_floats(name, weight.floats())
        if name.endswith("down_exps.weight"):
            keys.setdefault("expert_feed_forward_length", weight.shape[-1])
        if "gate_up_exps" in name and len(weight.shape) > 1:
            del weights[name]
            for first, own in enumerate(name.replace("gate_up", part) for part in ("gate", "up")):
                if name.endswith(".bias"):
                    weights[own] = Weight.from_floats(own, weight.floats()[:, first::2])
                else:
                    weights[own] = alternate_rows(weight, first, own)


_OLLAMA = Spelling(
    architecture="gptoss",
    tensors={
        "attn_out": "attn_output",
        "attn_sinks": "attn_sinks.weight",
        "ffn_norm": "post_attention_norm",
    },
    defaults={"rope.scaling.type": "yarn"},
    pre_tokenizer="gpt-4o",
    mend=_mend_ollamas,
)
_CONFIG_DEFAULTS = {
    "max_position_embeddings": 131_072,
    "head_dim": 64,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150_000.0,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32.0,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
    "sliding_window": 128,
    "sliding_window_pattern": 2,
}
_FIXED = {"attention_bias": (True,), "swiglu_alpha": (1.702,), "swiglu_limit": (7,)}


@hookimpl
def ggplug_architectures() -> list[Architecture]:
    conversion = Conversion(
        classes={"GptOss": ConfigRules(_CONFIG_DEFAULTS, _FIXED, has_window=True)},
        sizes=lambda config: {"experts": read_experts(config, "intermediate_size")},
        names={"ffn_gate_inp": "mlp.router"},
        read=_read,
        reorder=lambda model, module, a, b: (a, b),
    )
    return [
        Architecture(
            graph=gpt_oss,
            models="gpt-oss-20b, gpt-oss-120b",
            features="Attention sinks, windows, clamped experts in MXFP4",
            tiny=tiny_shape("gpt-oss", window=40, period=2, experts=TINY_EXPERTS),
            layer_tensors=_layer_tensors,
            # Most files are older than this key, which the model sets to false.
            defaults=lambda metadata: {"rope.scaling.yarn_truncate": False},
            spellings=(_OLLAMA,),
            conversion=conversion,
        )
    ]
