"""Converts a folder that `transformers` saved to a GGUF file."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from ggplug.convert.encoding import PLAIN_TYPES, Job, encoding
from ggplug.convert.pooling import read_pooler
from ggplug.convert.quantize import parse_type
from ggplug.convert.recipe import read_recipe
from ggplug.convert.vocabulary import sampling_metadata, vocabulary_metadata
from ggplug.errors import ModelError
from ggplug.formats.gguf_writer import write_gguf
from ggplug.formats.importance import Importance
from ggplug.formats.metadata import Metadata
from ggplug.graph import DType
from ggplug.models.kit.tensors import Source, Tensors, wanted_tensor
from ggplug.models.layout import architecture_of, model_metadata, stored_type, tensor_shapes
from ggplug.models.mixes import MIXES, mixed_types

DEFAULT_TYPE = "Q8_0"

VOCABULARY_FILES = (
    *("tokenizer.json", "vocab.txt"),
    # These alone are refused, rather than a file written that has no vocabulary.
    *("tokenizer.model", "vocab.json", "tekken.json", "tiktoken.model"),
)


def convert(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    type: str = DEFAULT_TYPE,
    *,
    name: str | None = None,
    importance: Importance | None = None,
    progress: bool = False,
) -> None:
    """Writes the model in the folder `source` to `out`. `name` is the folder's unless given."""
    type_name, folder = parse_type(type, importance is not None), Path(source).absolute()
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

    shapes = tensor_shapes(shape)
    sources = {
        f"{module}.weight": Source(module, iter([factors.astype(np.float32)]), DType.F32)
        for module, factors in recipe.factors.items()
    }
    shapes |= {f"{module}.weight": factors.shape for module, factors in recipe.factors.items()}
    for tensor, size in shapes.items():
        if tensor not in sources:
            wanted = wanted_tensor(shape, tensor, size, conversion.names)
            sources[tensor] = conversion.read(tensors, wanted)
    for tensor, values in pooler.tensors.items() if pooler else ():
        sources[tensor], shapes[tensor] = Source(tensor, iter([values])), values.shape
    for left in tensors.untaken():
        if not (conversion.is_unread(shape, left) or (pooler and left == "lm_head.weight")):
            raise ModelError(f"{folder}: {shape.architecture} has no place for the tensor {left}")

    keys = {**recipe.settings, **(pooler.keys if pooler else {})}
    metadata = model_metadata(shape, name, type_name)
    metadata |= {f"{shape.architecture}.{key}": value for key, value in keys.items()}
    metadata |= sampling_metadata(folder) | vocabulary
    if pooler and pooler.prompt:
        metadata["tokenizer.chat_template.rerank"] = pooler.prompt
    if segments := shapes.get("token_types.weight"):
        metadata["tokenizer.ggml.token_type_count"] = segments[0]
    inputs = [path for path in folder.iterdir() if path.suffix != ".gguf"]
    if importance:
        metadata |= importance.metadata()
        inputs.append(importance.path)

    if type_name in PLAIN_TYPES:
        types = dict.fromkeys(shapes, DType[type_name])
    else:
        types = mixed_types(MIXES[type_name], Metadata(metadata), shapes, importance is not None)
    jobs = []
    for tensor, found in sources.items():
        dtype = found.stored or stored_type(types.get(tensor, DType.F16), tensor, shapes[tensor])
        jobs.append(
            Job(tensor, dtype, shapes[tensor], found.chunks, found.name, bool(found.stored))
        )
    with encoding(jobs, importance) as weights:
        write_gguf(out, metadata, weights, inputs=inputs, progress=progress)


def _folder_name(folder: Path) -> str:
    return os.fsencode(folder.name).decode(errors="replace")
