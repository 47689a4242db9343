"""The metadata and tensors that a decoder has in a GGUF file, in llama.cpp's conventions."""

from typing import Any

import numpy as np

from ggplug.formats.shape import DeltaNet, Experts, Gemma4, Shape
from ggplug.graph import DType

__all__ = ["Shape", "model_metadata", "stored_type", "tensor_shapes"]

Shapes = dict[str, tuple[int, ...]]

# What llama-quantize stores when a type's block does not divide a row. F16 is the last resort.
_SMALLER_BLOCK = {
    DType.Q2_K: DType.Q4_0,
    DType.Q3_K: DType.Q4_0,
    DType.Q4_K: DType.Q5_0,
    DType.Q5_K: DType.Q5_1,
    DType.Q6_K: DType.Q8_0,
    DType.IQ4_XS: DType.IQ4_NL,
    DType.TQ1_0: DType.Q4_0,
    DType.TQ2_0: DType.Q4_0,
}
# The types whose `general.file_type` is not simply MOSTLY_ and their name.
_FILE_TYPE_NAMES = {
    "F32": "ALL_F32",
    "Q3_K": "MOSTLY_Q3_K_S",
    "Q4_K": "MOSTLY_Q4_K_S",
    "Q5_K": "MOSTLY_Q5_K_S",
    "MXFP4": "MOSTLY_MXFP4_MOE",
}
# llama-quantize leaves these as they are, though they are not vectors.
_ALWAYS_F32 = (".bias", "ffn_gate_inp.weight", "ssm_conv1d.weight")


def model_metadata(shape: Shape, name: str, type_name: str) -> dict[str, Any]:
    """All that a model needs in its metadata, given that it has no vocabulary."""
    import gguf

    file_type = _FILE_TYPE_NAMES.get(type_name, f"MOSTLY_{type_name}")
    return {
        "general.architecture": shape.architecture,
        "general.name": name,
        "general.file_type": int(gguf.LlamaFileType[file_type]),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
        **{f"{shape.architecture}.{key}": value for key, value in _sizes(shape).items()},
        "tokenizer.ggml.model": "no_vocab",
    }


def _sizes(shape: Shape) -> dict[str, Any]:
    rotated = shape.rotated or shape.head_size
    sizes = {
        "block_count": shape.layers,
        "context_length": shape.context,
        "embedding_length": shape.width,
        "feed_forward_length": shape.feed_forward,
        "vocab_size": shape.vocabulary,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.head_size,
        "attention.value_length": shape.head_size,
        "attention.layer_norm_rms_epsilon": float(shape.norm_epsilon),
        "attention.sliding_window": shape.window,
        "attention.sliding_window_pattern": shape.window and shape.period,
        "rope.dimension_count": rotated,
        "rope.freq_base": float(shape.rope_base),
    }
    more: dict[str, Any] = {}
    if experts := shape.experts:
        more |= {
            "expert_count": experts.count,
            "expert_used_count": experts.used,
            "expert_feed_forward_length": experts.feed_forward,
            "expert_shared_feed_forward_length": shape.delta_net and shape.feed_forward,
        }
    if net := shape.delta_net:
        more |= {
            "full_attention_interval": shape.period,
            # The pairs that follow an image's time, height and width. Text is the same with any.
            "rope.dimension_sections": np.array(
                [*((rotated // 2 + extra) // 3 for extra in (2, 1, 0)), 0], np.int32
            ),
            "ssm.conv_kernel": net.taps,
            "ssm.state_size": net.head_size,
            "ssm.group_count": net.key_heads,
            "ssm.time_step_rank": net.value_heads,
            "ssm.inner_size": net.value_heads * net.head_size,
        }
    if shape.gemma4:
        more |= _gemma4_sizes(shape, shape.gemma4)
    return {key: value for key, value in (sizes | more).items() if value is not None}


def _gemma4_sizes(shape: Shape, own: Gemma4) -> dict[str, Any]:
    layers = range(shape.layers)
    sizes = {
        "embedding_length_per_layer_input": own.embedding or 0,
        "feed_forward_length": np.array([shape.hidden_size(it) for it in layers], np.int32),
        "attention.head_count_kv": np.array([shape.keys(it)[0] for it in layers], np.int32),
        "attention.sliding_window_pattern": np.array([not shape.is_full(it) for it in layers]),
        "attention.shared_kv_layers": own.shared_layers or 0,
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        sizes |= {key: own.head_size, f"{key}_swa": shape.head_size}
    return sizes


def tensor_shapes(shape: Shape) -> Shapes:
    """Each tensor's name and shape, in the order of use."""
    width = shape.width
    tensors: Shapes = {"token_embd.weight": (shape.vocabulary, width)}
    if shape.gemma4:
        tensors["rope_freqs.weight"] = (shape.gemma4.head_size // 2,)
        if size := shape.gemma4.embedding:
            tensors["per_layer_token_embd.weight"] = (shape.vocabulary, shape.layers * size)
            tensors["per_layer_model_proj.weight"] = (shape.layers * size, width)
            tensors["per_layer_proj_norm.weight"] = (size,)
    for index in range(shape.layers):
        net = None if shape.is_full(index) else shape.delta_net
        mixer = _delta_net(net, width) if net else _attention(shape, index)
        layer = {"attn_norm.weight": (width,), **mixer, **_feed_forward(shape, index)}
        tensors |= {f"blk.{index}.{name}": size for name, size in layer.items()}
    tensors["output_norm.weight"] = (width,)
    if not shape.tied_output:
        tensors["output.weight"] = (shape.vocabulary, width)
    return tensors


def _attention(shape: Shape, layer: int) -> Shapes:
    architecture, width, (kv_heads, size) = shape.architecture, shape.width, shape.keys(layer)
    queries, keys = shape.heads * size, kv_heads * size
    # In Qwen 3.5, each head's gate follows its query.
    rows = {"attn_q": queries * (2 if shape.delta_net else 1), "attn_k": keys, "attn_v": keys}
    if architecture == "phi3":
        rows = {"attn_qkv": sum(rows.values())}
    elif shape.shares_cache(layer):
        rows = {"attn_q": queries}
    elif shape.gemma4 and shape.gemma4.keys_as_values and shape.is_full(layer):
        del rows["attn_v"]

    tensors: Shapes = {f"{name}.weight": (count, width) for name, count in rows.items()}
    if architecture in ("qwen2", "gpt-oss"):
        tensors |= {f"{name}.bias": (count,) for name, count in rows.items()}
    if architecture.startswith(("qwen3", "gemma")):
        tensors |= {f"{name}_norm.weight": (size,) for name in rows if name != "attn_v"}
    tensors["attn_output.weight"] = (width, queries)
    if architecture == "gpt-oss":
        tensors |= {"attn_output.bias": (width,), "attn_sinks.weight": (shape.heads,)}
    return tensors


def _delta_net(net: DeltaNet, width: int) -> Shapes:
    values = net.value_heads * net.head_size
    channels = 2 * net.key_heads * net.head_size + values
    return {
        "attn_qkv.weight": (channels, width),
        "attn_gate.weight": (values, width),
        "ssm_beta.weight": (net.value_heads, width),
        "ssm_alpha.weight": (net.value_heads, width),
        "ssm_conv1d.weight": (channels, net.taps),
        "ssm_a": (net.value_heads,),
        "ssm_dt.bias": (net.value_heads,),
        "ssm_norm.weight": (net.head_size,),
        "ssm_out.weight": (width, values),
    }


def _feed_forward(shape: Shape, layer: int) -> Shapes:
    architecture, width, size = shape.architecture, shape.width, shape.hidden_size(layer)
    norms = ["post_attention_norm" if shape.delta_net or architecture == "gpt-oss" else "ffn_norm"]
    if architecture.startswith("gemma"):
        norms += ["post_attention_norm", "post_ffw_norm"]

    tensors = _experts(shape.experts, width, architecture == "gpt-oss") if shape.experts else {}
    if architecture == "phi3":
        tensors = {"ffn_up.weight": (2 * size, width), "ffn_down.weight": (width, size)}
    elif architecture == "qwen35moe":
        tensors |= {"ffn_gate_inp_shexp.weight": (width,), **_glu("_shexp", size, width)}
    elif shape.gemma4 or not shape.experts:
        tensors |= _glu("", size, width)

    if shape.gemma4:
        if shape.experts:
            norms += ["pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"]
            tensors["ffn_gate_inp.scale"] = (width,)
            tensors["ffn_down_exps.scale"] = (shape.experts.count,)
        if own := shape.gemma4.embedding:
            norms += ["post_norm"]
            tensors |= {"inp_gate.weight": (own, width), "proj.weight": (width, own)}
        tensors["layer_output_scale.weight"] = (1,)
    return {f"{name}.weight": (width,) for name in norms} | tensors


def _experts(experts: Experts, width: int, biased: bool) -> Shapes:
    matrices = _glu("_exps", experts.feed_forward, width)
    tensors: Shapes = {"ffn_gate_inp.weight": (experts.count, width)}
    tensors |= {name: (experts.count, *size) for name, size in matrices.items()}
    if biased:
        tensors |= {name.replace(".weight", ".bias"): size[:-1] for name, size in tensors.items()}
    return tensors


def _glu(suffix: str, size: int, width: int) -> Shapes:
    shapes = {"gate": (size, width), "up": (size, width), "down": (width, size)}
    return {f"ffn_{name}{suffix}.weight": it for name, it in shapes.items()}


def stored_type(wanted: DType, tensor: str, shape: tuple[int, ...]) -> DType:
    """The nearest type to `wanted` whose blocks fit the rows, or F32 for what is kept exact."""
    if len(shape) == 1 or tensor.endswith(_ALWAYS_F32):
        return DType.F32
    while shape[-1] % wanted.block_size:
        wanted = _SMALLER_BLOCK.get(wanted, DType.F16)
    return wanted
