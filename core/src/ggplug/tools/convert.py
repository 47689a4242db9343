"""Converts a folder that `transformers` saved to a GGUF file."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggplug.errors import InputError, ModelError
from ggplug.formats.gguf_writer import PendingWeight, write_gguf
from ggplug.formats.layout import Shape, model_metadata, stored_type, tensor_shapes
from ggplug.formats.safetensors_reader import read_safetensors
from ggplug.graph import DType, Weight
from ggplug.tools.convert_config import read_recipe

DEFAULT_TYPE = "Q8_0"
# All that `gguf.quants` can write.
TYPES = ("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "TQ1_0", "TQ2_0", "MXFP4")

# A module's name in GGUF -> in transformers.
_MODULES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_EMBEDDING, _OUTPUT = "model.embed_tokens.weight", "lm_head.weight"
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
_CHUNK_ROWS = 512


def convert(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    type: str = DEFAULT_TYPE,
    *,
    name: str | None = None,
    progress: bool = False,
) -> None:
    """Writes the model in the folder `source` to `out`. `name` is the folder's unless given."""
    dtype, folder = parse_type(type), Path(source).absolute()
    if not folder.is_dir():
        raise ModelError(f"{source} is not a folder; give the one that holds config.json")
    recipe = read_recipe(folder / "config.json")
    sources = read_safetensors(folder)
    shape = _settle_tying(recipe.shape, sources)

    weights = []
    if (factors := recipe.rope_factors) is not None:
        weights.append(PendingWeight("rope_freqs.weight", DType.F32, factors.shape, [factors]))
    for tensor, weight in _match_tensors(shape, sources, folder).items():
        stored = stored_type(dtype, tensor, weight.shape)
        rotated = tensor.endswith(("attn_q.weight", "attn_k.weight"))
        head_size = shape.head_size if rotated and recipe.interleaves_heads else None
        chunks = _encode(weight, stored, head_size)
        weights.append(PendingWeight(tensor, stored, weight.shape, chunks))

    name = name or os.fsencode(folder.name).decode(errors="replace")
    metadata = model_metadata(shape, name, dtype.name)
    metadata |= {f"{shape.architecture}.{key}": value for key, value in recipe.settings.items()}
    if any((folder / file).exists() for file in VOCABULARY_FILES):
        from ggplug.text.export import vocabulary_metadata

        metadata |= vocabulary_metadata(folder)
    inputs = (path for path in folder.iterdir() if path.suffix != ".gguf")
    write_gguf(out, metadata, weights, inputs=inputs, progress=progress)


def parse_type(name: str) -> DType:
    """The type of that name, in any letter case, if `convert` can write it."""
    if name.upper() not in TYPES:
        raise InputError(
            f"cannot convert to {name!r}; the types are {', '.join(TYPES)}. "
            "For another, convert to F16 and use llama-quantize"
        )
    return DType.parse(name)


def _settle_tying(shape: Shape, sources: Mapping[str, Weight]) -> Shape:
    """Some tied models store the output matrix too. If it differs, it is what they use."""
    if not (shape.tied_output and _OUTPUT in sources and _EMBEDDING in sources):
        return shape
    output, embedding = sources[_OUTPUT], sources[_EMBEDDING]
    same = output.shape == embedding.shape != () and all(
        map(np.array_equal, _float_rows(output), _float_rows(embedding))
    )
    return replace(shape, tied_output=same)


def _match_tensors(shape: Shape, sources: Mapping[str, Weight], folder: Path) -> dict[str, Weight]:
    """Each GGUF tensor's source. All must be there, of the right shape, and none left over."""
    matched = {}
    for tensor, size in tensor_shapes(shape).items():
        *layer, module, kind = tensor.split(".")
        name = (f"model.layers.{layer[1]}." if layer else "") + f"{_MODULES[module]}.{kind}"
        if name not in sources:
            raise ModelError(f"{folder} lacks the tensor {name}")
        if sources[name].shape != size:
            raise ModelError(
                f"{folder}: the tensor {name} has the shape {sources[name].shape}, "
                f"but config.json implies {size}"
            )
        matched[tensor] = sources[name]
    for name in sorted(sources.keys() - {weight.name for weight in matched.values()}):
        if name != _OUTPUT and not name.endswith("rotary_emb.inv_freq"):
            raise ModelError(f"{folder}: {shape.architecture} has no place for the tensor {name}")
    return matched


def _encode(weight: Weight, dtype: DType, head_size: int | None) -> Iterator[NDArray[Any]]:
    """The weight in `dtype`. Given a `head_size`, the two halves of each head are interleaved."""
    import gguf

    # Block scales are f16 too.
    largest = np.finfo(np.float32 if dtype in (DType.F32, DType.BF16) else np.float16).max
    for rows in _float_rows(weight, head_size or _CHUNK_ROWS):
        if not (peak := np.abs(rows).max()) <= largest:
            remedy = "; convert to BF16 or F32" if np.isfinite(peak) else "; the model is damaged"
            raise ModelError(f"{weight.name} holds {peak}, which {dtype.name} cannot store{remedy}")
        if head_size:
            rows = rows.reshape(2, head_size // 2, -1).swapaxes(0, 1).reshape(head_size, -1)
        yield gguf.quants.quantize(rows, gguf.GGMLQuantizationType(dtype.value))


def _float_rows(weight: Weight, step: int = _CHUNK_ROWS) -> Iterator[NDArray[np.float32]]:
    import gguf

    for start in range(0, weight.row_count, step):
        stored = weight.read(start, start + step)
        yield gguf.quants.dequantize(stored, gguf.GGMLQuantizationType(weight.dtype.value))
