"""The metadata and tensors that a decoder has in a GGUF file, in llama.cpp's conventions."""

from dataclasses import dataclass, fields
from typing import Any

from ggplug.errors import InputError
from ggplug.graph import DType

# Architecture -> the tensors that each of its layers has beyond Llama's.
_EXTRA_TENSORS = {
    "llama": (),
    "qwen2": ("attn_q.bias", "attn_k.bias", "attn_v.bias"),
    "qwen3": ("attn_q_norm.weight", "attn_k_norm.weight"),
}
# What llama-quantize stores when a type's block does not divide a row. F16 is the last resort.
_SMALLER_BLOCK = {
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
    "Q4_K": "MOSTLY_Q4_K_S",
    "Q5_K": "MOSTLY_Q5_K_S",
    "MXFP4": "MOSTLY_MXFP4_MOE",
}
_LIMITS = {"layers": 4096, "head_size": 4096}


@dataclass(frozen=True)
class Shape:
    """The sizes of a `llama`, `qwen2` or `qwen3` model."""

    architecture: str
    layers: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    tied_output: bool = False
    context: int = 4096
    rope_base: float = 10_000.0
    norm_epsilon: float = 1e-5

    def __post_init__(self) -> None:
        if self.architecture not in _EXTRA_TENSORS:
            known = ", ".join(_EXTRA_TENSORS)
            raise InputError(f"unknown architecture {self.architecture!r}; the known are {known}")
        for field in fields(self):
            value = getattr(self, field.name)
            limit = _LIMITS.get(field.name, 2**31 - 1)
            if field.type is int and not (type(value) is int and 0 < value <= limit):
                raise InputError(f"{field.name} must be from 1 to {limit}, not {value!r}")
            if field.type is float and not (type(value) in (int, float) and 0 < value < 1e38):
                raise InputError(f"{field.name} must be a positive number, not {value!r}")
        if self.heads % self.kv_heads:
            raise InputError(f"{self.heads} heads cannot share {self.kv_heads} KV heads evenly")
        if self.head_size % 2:
            raise InputError(f"RoPE needs an even head size, not {self.head_size}")


def model_metadata(shape: Shape, name: str, type_name: str) -> dict[str, Any]:
    """All that a model needs in its metadata, given that it has no vocabulary."""
    import gguf

    file_type = _FILE_TYPE_NAMES.get(type_name, f"MOSTLY_{type_name}")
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
        "rope.dimension_count": shape.head_size,
        "rope.freq_base": float(shape.rope_base),
    }
    return {
        "general.architecture": shape.architecture,
        "general.name": name,
        "general.file_type": int(gguf.LlamaFileType[file_type]),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
        **{f"{shape.architecture}.{key}": value for key, value in sizes.items()},
        "tokenizer.ggml.model": "no_vocab",
    }


def tensor_shapes(shape: Shape) -> dict[str, tuple[int, ...]]:
    """Each tensor's name and shape, in the order of use."""
    width = shape.width
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    extras = {
        "attn_q.bias": (queries,),
        "attn_k.bias": (keys,),
        "attn_v.bias": (keys,),
        "attn_q_norm.weight": (shape.head_size,),
        "attn_k_norm.weight": (shape.head_size,),
    }
    layer = {
        "attn_norm.weight": (width,),
        "attn_q.weight": (queries, width),
        "attn_k.weight": (keys, width),
        "attn_v.weight": (keys, width),
        **{name: extras[name] for name in _EXTRA_TENSORS[shape.architecture]},
        "attn_output.weight": (width, queries),
        "ffn_norm.weight": (width,),
        "ffn_gate.weight": (shape.feed_forward, width),
        "ffn_up.weight": (shape.feed_forward, width),
        "ffn_down.weight": (width, shape.feed_forward),
    }
    return {
        "token_embd.weight": (shape.vocabulary, width),
        **{f"blk.{i}.{name}": size for i in range(shape.layers) for name, size in layer.items()},
        "output_norm.weight": (width,),
        **({} if shape.tied_output else {"output.weight": (shape.vocabulary, width)}),
    }


def stored_type(wanted: DType, shape: tuple[int, ...]) -> DType:
    """F32 for a vector; for a matrix, the nearest type to `wanted` whose blocks fit its rows."""
    if len(shape) == 1:
        return DType.F32
    while shape[-1] % wanted.block_size:
        wanted = _SMALLER_BLOCK.get(wanted, DType.F16)
    return wanted
