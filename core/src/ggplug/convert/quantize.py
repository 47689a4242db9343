"""Writes a GGUF model again in smaller types."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from ggplug.convert.encoding import Job, encoding
from ggplug.errors import InputError, ModelError
from ggplug.formats.gguf_reader import GgufFile, stored_entries
from ggplug.formats.gguf_writer import write_gguf
from ggplug.formats.importance import Importance
from ggplug.formats.reencode import fold_scales, original, reencodings
from ggplug.graph import DType
from ggplug.models import respelled
from ggplug.models.layout import stored_type, type_metadata
from ggplug.models.mixes import ALIASES, EMBEDDINGS, MIXES, OUTPUT, mixed_types

# The output is one file, with the usual alignment.
_DROPPED_KEYS = ("split.no", "split.count", "split.tensors.count", "general.alignment")


@dataclass(frozen=True, kw_only=True)
class Overrides:
    """Departures from a mix, as llama.cpp's flags of these names give them."""

    pure: bool = False
    allow_requantize: bool = False
    leave_output_tensor: bool = False
    output_tensor_type: DType | None = None
    token_embedding_type: DType | None = None
    tensor_types: Sequence[tuple[re.Pattern[str], DType]] = ()

    def type_of(self, tensor: str, is_output: bool) -> DType | None:
        named = next((dtype for name, dtype in self.tensor_types if name.search(tensor)), None)
        embedding = self.token_embedding_type if tensor in EMBEDDINGS else None
        return embedding or (self.output_tensor_type if is_output else None) or named


def parse_type(name: str, has_importance: bool = False) -> str:
    """The key in `MIXES` for a type's name in any letter case."""
    known = ALIASES.get(name.upper(), name.upper())
    if known not in MIXES:
        raise InputError(f"cannot convert to {name!r}; the types are {', '.join(MIXES)}")
    if known == "Q2_K_S" and not has_importance:
        raise InputError(
            "Q2_K_S is too coarse without an importance matrix; give --imatrix, or use Q2_K"
        )
    return known


def plan(file: GgufFile, type: str, overrides: Overrides, has_importance: bool) -> list[Job]:
    """What becomes of each tensor."""
    mix, path = MIXES[parse_type(type, has_importance)], file.paths[0]
    architecture = file.metadata.text("general.architecture", "")
    if not file.weights or f"{architecture}.block_count" not in file.metadata:
        raise ModelError(f"{path} is not a language model; for a projector, use convert --mmproj")
    # What NVFP4's and FP8's scales are folded into is read as F32, so that it is rounded only once.
    weights = {
        name: weight if original(weight) is weight else reencodings(weight)[-1]
        for name, weight in fold_scales(file.weights).items()
    }
    shapes = {name: weight.shape for name, weight in weights.items()}
    types = mixed_types(mix, file.metadata, shapes, has_importance)
    for pattern, _ in overrides.tensor_types:
        if not any(map(pattern.search, types)):
            raise InputError(f"--tensor-type {pattern.pattern} matches no matrix that is quantized")
    if overrides.leave_output_tensor:
        types.pop(OUTPUT, None)

    jobs, misfits = [], 0
    for name, weight in weights.items():
        dtype, source = weight.dtype, original(weight).dtype
        if name in types:
            is_output = name == (OUTPUT if OUTPUT in weights else EMBEDDINGS[0])
            wanted = overrides.type_of(name, is_output)
            wanted = wanted or (mix.most if overrides.pure else types[name])
            dtype = stored_type(wanted, name, weight.shape)
            misfits += dtype is not wanted
        if source.block_size > 1 and dtype is not source and not overrides.allow_requantize:
            raise InputError(
                f"{name} is {source.name} already, and making it {dtype.name} would add to its "
                "error; start from an F16 or BF16 file, or give --allow-requantize"
            )
        jobs.append(Job(name, dtype, weight.shape, weight, name, dtype is weight.dtype))
    if misfits:
        notice = "%d of %d matrices get a larger type, as the block does not divide their rows"
        logging.getLogger("ggplug").warning(notice, misfits, len(types))
    return jobs


def quantize(
    file: GgufFile,
    out: str | os.PathLike[str],
    type: str,
    *,
    importance: Importance | None = None,
    overrides: Overrides | None = None,
    threads: int | None = None,
    progress: bool = False,
) -> list[Job]:
    """Writes the model to `out` in llama.cpp's spelling, and gives what became of each tensor."""
    ours, entries = respelled(file), stored_entries(file)
    jobs = plan(ours, type, overrides or Overrides(), importance is not None)
    metadata = {
        **{
            key: entries[key] if key in entries and value is file.metadata[key] else value
            for key, value in ours.metadata.items()
            if key not in _DROPPED_KEYS
        },
        "general.architecture": ours.metadata.text("general.architecture"),
        **type_metadata(parse_type(type, importance is not None)),
        **(importance.metadata() if importance else {}),
    }
    inputs = (*file.paths, *([importance.path] if importance else []))
    with encoding(jobs, importance, threads) as weights:
        write_gguf(out, metadata, weights, inputs=inputs, progress=progress)
    return jobs
