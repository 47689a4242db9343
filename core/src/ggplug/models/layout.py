"""All the metadata and tensors that a model of some shape has in a GGUF file."""

from dataclasses import fields
from typing import Any

from ggplug.errors import InputError, ModelError
from ggplug.graph import DType
from ggplug.graph._codebooks import CODEBOOK_TYPES
from ggplug.models.kit import Architecture, Shape, TensorShapes
from ggplug.models.kit.blocks import SIGMOID, SOFTMAX
from ggplug.models.registry import find_architecture

# What llama-quantize stores when a type's block does not divide a row. F16 is the last resort.
_SMALLER_BLOCK = {
    DType.Q2_K: DType.Q4_0,
    DType.Q3_K: DType.Q4_0,
    DType.Q4_K: DType.Q5_0,
    DType.Q5_K: DType.Q5_1,
    DType.Q6_K: DType.Q8_0,
    **dict.fromkeys((*CODEBOOK_TYPES, DType.IQ4_XS), DType.IQ4_NL),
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
_ALWAYS_F32 = (
    ".bias",
    "ffn_gate_inp.weight",
    "ssm_conv1d.weight",
    "shortconv.conv.weight",
    "ssm_a",
    "ssm_d",
    "ssm_norm.weight",
    "position_embd.weight",
    "token_types.weight",
    "cls.weight",
    "cls.output.weight",
)


def model_metadata(shape: Shape, name: str, type_name: str) -> dict[str, Any]:
    """All that a model needs in its metadata, given that it has no vocabulary."""
    return {
        "general.architecture": shape.architecture,
        "general.name": name,
        **type_metadata(type_name),
        **{f"{shape.architecture}.{key}": value for key, value in _keys(shape).items()},
        "tokenizer.ggml.model": "no_vocab",
    }


def type_metadata(type_name: str) -> dict[str, Any]:
    import gguf

    file_type = _FILE_TYPE_NAMES.get(type_name, f"MOSTLY_{type_name}")
    return {
        "general.file_type": int(gguf.LlamaFileType[file_type]),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
    }


def _keys(shape: Shape) -> dict[str, Any]:
    keys = {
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
        "rope.dimension_count": shape.rotated or shape.head_size,
        "rope.freq_base": float(shape.rope_base),
    }
    if experts := shape.experts:
        keys |= {
            "expert_count": experts.count,
            "expert_used_count": experts.used,
            "expert_feed_forward_length": experts.feed_forward,
            "expert_shared_count": experts.shared,
            "leading_dense_block_count": experts.dense_layers,
        }
    if router := experts and experts.router:
        keys |= {
            "expert_gating_func": SIGMOID if router.sigmoid else SOFTMAX,
            "expert_weights_norm": router.normalized,
            "expert_weights_scale": float(router.scale),
            "expert_group_count": router.groups,
            "expert_group_used_count": router.used_groups,
        }
    if shape.head:
        keys |= {"block_count": shape.layers + 1, "nextn_predict_layers": 1}
    keys |= architecture_of(shape).keys(shape)
    return {key: value for key, value in keys.items() if value is not None}


def tensor_shapes(shape: Shape) -> TensorShapes:
    """Each tensor's name and shape, in the order of use."""
    architecture = architecture_of(shape)
    tensors: TensorShapes = {"token_embd.weight": (shape.vocabulary, shape.width)}
    tensors |= architecture.model_tensors(shape)
    for index in range(shape.layers):
        layer = architecture.layer_tensors(shape, index)
        tensors |= {f"blk.{index}.{name}": size for name, size in layer.items()}
    if architecture.has_final_norm:
        tensors["output_norm.weight"] = (shape.width,)
    if not (shape.tied_output or architecture.is_encoder):
        tensors["output.weight"] = (shape.vocabulary, shape.width)
    if shape.head and architecture.head:
        tensors |= architecture.head.tensors(shape)
    return tensors


def architecture_of(shape: Shape) -> Architecture:
    """Raises if the shape lacks a size that its architecture needs, or has one too many."""
    try:
        architecture = find_architecture(shape.architecture)
    except ModelError as error:
        raise InputError(str(error)) from None
    checked = {field.name for field in fields(shape) if field.default is None}
    checked -= {*architecture.optional_sizes}
    given, needed = (
        {name for name in checked if getattr(sizes, name)} for sizes in (shape, architecture.tiny)
    )
    if missing := needed - given:
        raise InputError(f"{shape.architecture} needs {' and '.join(sorted(missing))}")
    if extra := given - needed:
        raise InputError(f"{shape.architecture} has no use for {' and '.join(sorted(extra))}")
    if shape.head and not (architecture.graph and architecture.head):
        raise InputError(f"a {shape.architecture} model has no prediction head in its own file")
    return architecture


def is_exact(tensor: str, shape: tuple[int, ...]) -> bool:
    return len(shape) == 1 or tensor.endswith(_ALWAYS_F32)


def stored_type(wanted: DType, tensor: str, shape: tuple[int, ...]) -> DType:
    """The nearest type to `wanted` whose blocks fit the rows, or F32 for what is kept exact."""
    if is_exact(tensor, shape):
        return DType.F32
    while shape[-1] % wanted.block_size:
        wanted = _SMALLER_BLOCK.get(wanted, DType.F16)
    return wanted
