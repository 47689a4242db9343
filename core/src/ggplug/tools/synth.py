"""Writes a model of a real model's shape with seeded random weights, for benchmarks and tests."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggplug.errors import InputError
from ggplug.formats.gguf_writer import PendingWeight, write_gguf
from ggplug.formats.layout import Shape, model_metadata, stored_type, tensor_shapes
from ggplug.formats.random_blocks import RANDOM_TYPES, random_rows
from ggplug.graph import DType

__all__ = ["SHAPES", "TYPES", "Shape", "synth"]

SHAPES = {
    "smollm2-135m": Shape("llama", 30, 576, 1536, 9, 3, 64, 49_152, True, 8192, 1e5),
    "llama3.2-1b": Shape("llama", 16, 2048, 8192, 32, 8, 64, 128_256, True, 131_072, 5e5),
    "llama2-7b": Shape("llama", 32, 4096, 11_008, 32, 32, 128, 32_000, False, 4096, 1e4),
    "qwen3-8b": Shape("qwen3", 36, 4096, 12_288, 32, 8, 128, 151_936, False, 40_960, 1e6, 1e-6),
}
# A mix -> the type of most of its matrices. The rest are Q6_K.
_MIXES = {"Q4_K_M": DType.Q4_K, "Q5_K_M": DType.Q5_K}
TYPES = (*(dtype.name for dtype in RANDOM_TYPES), *_MIXES)

_CHUNK_ROWS = 512
_VECTOR_STD = 0.25


def synth(
    shape: str | Shape,
    out: str | os.PathLike[str],
    type: str,
    *,
    seed: int = 0,
    progress: bool = False,
) -> None:
    """Writes a GGUF file with no vocabulary. `shape` may be a name in `SHAPES`."""
    name = "synthetic"
    if isinstance(shape, str):
        if shape.lower() not in SHAPES:
            raise InputError(f"unknown shape {shape!r}; the known shapes are {', '.join(SHAPES)}")
        name, shape = f"synthetic {shape.lower()}", SHAPES[shape.lower()]
    if type.upper() not in TYPES:
        raise InputError(f"synth cannot write the type {type!r}; it writes {', '.join(TYPES)}")
    if seed < 0:
        raise InputError(f"the seed must not be negative, and is {seed}")

    weights = []
    for index, (tensor, size) in enumerate(tensor_shapes(shape).items()):
        dtype = stored_type(_wanted_type(type.upper(), tensor, shape), size)
        rng = np.random.default_rng([seed, index])
        weights.append(PendingWeight(tensor, dtype, size, _draw(tensor, dtype, size, shape, rng)))
    write_gguf(out, model_metadata(shape, name, type.upper()), weights, progress=progress)


def _wanted_type(type_name: str, tensor: str, shape: Shape) -> DType:
    if type_name not in _MIXES:
        return DType[type_name]
    if tensor == ("token_embd.weight" if shape.tied_output else "output.weight"):
        return DType.Q6_K
    if tensor.endswith(("attn_v.weight", "ffn_down.weight")):
        # llama.cpp's choice: the first and last eighths of the layers, and each third between.
        layer, first, last = int(tensor.split(".")[1]), shape.layers // 8, 7 * shape.layers // 8
        if not first <= layer < last or (layer - first) % 3 == 2:
            return DType.Q6_K
    return _MIXES[type_name]


def _draw(
    tensor: str, dtype: DType, size: tuple[int, ...], shape: Shape, rng: np.random.Generator
) -> Iterator[NDArray[Any]]:
    if len(size) == 1:
        mean = 0.0 if tensor.endswith(".bias") else 1.0
        yield rng.normal(mean, _VECTOR_STD, size).astype(np.float32)
        return
    rows, inputs = size
    embedding = tensor == "token_embd.weight"
    std = inputs**-0.5  # unit inputs give unit outputs
    if tensor.endswith(("attn_output.weight", "ffn_down.weight")):
        std *= shape.layers**-0.5  # every layer adds to the residual stream
    elif embedding and not shape.tied_output:
        std = 1.0
    for start in range(0, rows, _CHUNK_ROWS):
        chunk = min(_CHUNK_ROWS, rows - start), inputs
        yield random_rows(dtype, chunk, rng, std, centred=embedding)
