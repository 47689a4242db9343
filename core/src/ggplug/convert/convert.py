"""Converts a folder that `transformers` saved to a GGUF file."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from ggplug.convert.pooling import read_pooler
from ggplug.convert.recipe import read_recipe
from ggplug.convert.vocabulary import sampling_metadata, vocabulary_metadata
from ggplug.errors import InputError, ModelError
from ggplug.formats.gguf_writer import PendingWeight, write_gguf
from ggplug.graph import Array, DType
from ggplug.models.kit.tensors import Source, Tensors, wanted_tensor
from ggplug.models.layout import architecture_of, model_metadata, stored_type, tensor_shapes

DEFAULT_TYPE = "Q8_0"
# All that `gguf.quants` can write.
TYPES = ("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "TQ1_0", "TQ2_0", "MXFP4")

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json")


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
    shape, conversion = recipe.shape, recipe.conversion
    tensors, name = Tensors(folder, conversion.rename), name or _folder_name(folder)
    has_vocabulary = any((folder / file).exists() for file in VOCABULARY_FILES)
    vocabulary = vocabulary_metadata(folder, shape.vocabulary) if has_vocabulary else {}
    pooler = read_pooler(folder, recipe, tensors, name, vocabulary.get("tokenizer.ggml.tokens", []))
    if pooler:
        shape = replace(shape, tied_output=True)
    elif shape.tied_output and tensors.has_own_output():
        shape = replace(shape, tied_output=False)
    if (head := architecture_of(shape).head) and head.marker and tensors.has(head.marker):
        shape = replace(shape, head=True)

    weights = {
        f"{module}.weight": PendingWeight(
            f"{module}.weight", DType.F32, factors.shape, [factors.astype(np.float32)]
        )
        for module, factors in recipe.factors.items()
    }
    for tensor, size in tensor_shapes(shape).items():
        if tensor not in weights:
            found = conversion.read(tensors, wanted_tensor(shape, tensor, size, conversion.names))
            stored = found.stored or stored_type(dtype, tensor, size)
            chunks = found.chunks if found.stored else _encode(found, stored)
            weights[tensor] = PendingWeight(tensor, stored, size, chunks)
    for tensor, values in pooler.tensors.items() if pooler else ():
        stored = stored_type(dtype, tensor, values.shape)
        chunks = _encode(Source(tensor, iter([values])), stored)
        weights[tensor] = PendingWeight(tensor, stored, values.shape, chunks)
    for left in tensors.untaken():
        if not (conversion.is_unread(shape, left) or (pooler and left == "lm_head.weight")):
            raise ModelError(f"{folder}: {shape.architecture} has no place for the tensor {left}")

    keys = {**recipe.settings, **(pooler.keys if pooler else {})}
    metadata = model_metadata(shape, name, dtype.name)
    metadata |= {f"{shape.architecture}.{key}": value for key, value in keys.items()}
    metadata |= sampling_metadata(folder) | vocabulary
    if pooler and pooler.prompt:
        metadata["tokenizer.chat_template.rerank"] = pooler.prompt
    if segments := weights.get("token_types.weight"):
        metadata["tokenizer.ggml.token_type_count"] = segments.shape[0]
    inputs = (path for path in folder.iterdir() if path.suffix != ".gguf")
    write_gguf(out, metadata, [*weights.values()], inputs=inputs, progress=progress)


def _folder_name(folder: Path) -> str:
    return os.fsencode(folder.name).decode(errors="replace")


def parse_type(name: str) -> DType:
    """The type of that name, in any letter case, if `convert` can write it."""
    if name.upper() not in TYPES:
        raise InputError(
            f"cannot convert to {name!r}; the types are {', '.join(TYPES)}. "
            "For another, convert to F16 and use llama-quantize"
        )
    return DType.parse(name)


def _encode(source: Source, dtype: DType) -> Iterator[Array]:
    import gguf

    # Block scales are f16 too.
    largest = np.finfo(np.float32 if dtype in (DType.F32, DType.BF16) else np.float16).max
    for rows in source.chunks:
        if not (peak := np.abs(rows).max()) <= largest:
            remedy = "; convert to BF16 or F32" if np.isfinite(peak) else "; the model is damaged"
            raise ModelError(f"{source.name} holds {peak}, which {dtype.name} cannot store{remedy}")
        yield gguf.quants.quantize(rows, gguf.GGMLQuantizationType(dtype.value))
