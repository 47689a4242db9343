"""Writes a model of a real model's shape with seeded random weights, for benchmarks and tests."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggplug.errors import InputError
from ggplug.formats.gguf_writer import PendingWeight, write_gguf
from ggplug.formats.metadata import Metadata
from ggplug.formats.random_blocks import RANDOM_TYPES, random_rows
from ggplug.graph import DType
from ggplug.models import architectures, encoders
from ggplug.models.families.deepseek2 import Latent
from ggplug.models.families.qwen35 import DeltaNet
from ggplug.models.kit.mamba import Mamba
from ggplug.models.kit.shape import Experts, Router, Shape
from ggplug.models.layout import architecture_of, model_metadata, stored_type, tensor_shapes
from ggplug.models.mixes import MIXES, mixed_types

__all__ = ["SHAPES", "TINY_ENCODERS", "TINY_SHAPES", "TYPES", "Experts", "Shape", "synth"]

SHAPES = {
    "smollm2-135m": Shape("llama", 30, 576, 1536, 9, 3, 64, 49_152, True, 8192, 1e5),
    "llama3.2-1b": Shape("llama", 16, 2048, 8192, 32, 8, 64, 128_256, True, 131_072, 5e5),
    "llama2-7b": Shape("llama", 32, 4096, 11_008, 32, 32, 128, 32_000, False, 4096, 1e4),
    "qwen3-8b": Shape("qwen3", 36, 4096, 12_288, 32, 8, 128, 151_936, False, 40_960, 1e6, 1e-6),
    # OLMoE's sizes in Qwen 3's blocks. Qwen's own smallest mixture takes 18 GB in four bits.
    "olmoe-1b-7b": Shape(
        "qwen3moe", 16, 2048, 1024, 16, 16, 128, 50_304, experts=Experts(64, 8, 1024)
    ),
    # 12 of GLM-4.7-Flash's 47 layers, which take 18 GB in four bits.
    "glm-4.7-flash-12l": Shape(
        "deepseek2",
        *(12, 2048, 10_240, 20, 1, 256, 154_880, False, 202_752, 1e6),
        rotated=64,
        experts=Experts(64, 4, 1536, 1, 1, Router(sigmoid=True, biased=True, scale=1.8)),
        extra=Latent(512, 768, 256),
    ),
    "qwen3.5-0.8b": Shape(
        "qwen35",
        *(24, 1024, 3584, 8, 2, 256, 248_320, True, 262_144, 1e7, 1e-6),
        rotated=64,
        period=4,
        extra=DeltaNet(16, 16, 128),
    ),
    "qwen3.5-9b": Shape(
        "qwen35",
        *(32, 4096, 12_288, 16, 4, 256, 248_320, False, 262_144, 1e7, 1e-6),
        rotated=64,
        period=4,
        extra=DeltaNet(16, 32, 128),
        head=True,
    ),
    "granite4-h-1b": Shape(
        "granitehybrid",
        *(40, 1536, 4096, 12, 4, 128, 100_352, True, 131_072),
        extra=Mamba("MMMMM*MMMM", 4, 48, 64, 128, 1),
    ),
}

TINY_SHAPES = {name: architecture.tiny for name, architecture in architectures().items()}
TINY_ENCODERS = {name: architecture.tiny for name, architecture in encoders().items()}

_MIXES = ("Q4_K_M", "Q5_K_M")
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

    weights, types = [], wanted_types(type.upper(), shape)
    for index, (tensor, size) in enumerate(tensor_shapes(shape).items()):
        dtype = stored_type(types[tensor], tensor, size)
        rng = np.random.default_rng([seed, index])
        weights.append(PendingWeight(tensor, dtype, size, _draw(tensor, dtype, size, shape, rng)))
    write_gguf(out, model_metadata(shape, name, type.upper()), weights, progress=progress)


def wanted_types(type_name: str, shape: Shape) -> defaultdict[str, DType]:
    """Each matrix's type, before `stored_type` fits it to the rows."""
    if type_name not in _MIXES:
        return defaultdict(lambda: DType[type_name])
    mix, shapes = MIXES[type_name], tensor_shapes(shape)
    mixed = mixed_types(mix, Metadata(model_metadata(shape, "", type_name)), shapes)
    return defaultdict(lambda: mix.most, dict.fromkeys(shapes, DType.F16) | mixed)


def _draw(
    tensor: str, dtype: DType, size: tuple[int, ...], shape: Shape, rng: np.random.Generator
) -> Iterator[NDArray[Any]]:
    scale = architecture_of(shape).seeded_scale(shape, tensor)
    if len(size) == 1 or tensor.endswith((".bias", "ssm_a", "ssm_d", "ssm_norm.weight")):
        yield (_draw_vector(tensor, size, rng) * (scale or 1.0)).astype(np.float32)
        return
    rows, inputs = prod(size[:-1]), size[-1]
    embedding = tensor == "token_embd.weight"
    std = inputs**-0.5  # unit inputs give unit outputs
    if re.search("attn_output|ssm_out|out_proj|ffn_down", tensor):
        std *= shape.layers**-0.5  # every layer adds to the residual stream
    elif embedding and not shape.tied_output:
        std = 1.0
    for start in range(0, rows, _CHUNK_ROWS):
        chunk = min(_CHUNK_ROWS, rows - start), inputs
        yield random_rows(dtype, chunk, rng, scale or std, centred=embedding)


def _draw_vector(
    tensor: str, size: tuple[int, ...], rng: np.random.Generator
) -> NDArray[np.float64]:
    if tensor.endswith("ssm_a"):  # heads that remember from about one token to a hundred
        return -(10 ** rng.uniform(-2, 0, size))
    if tensor.endswith("ffn_gate_inp_shexp.weight"):  # a matrix of one row
        return rng.normal(0, size[0] ** -0.5, size)
    return rng.normal(0.0 if tensor.endswith(".bias") else 1.0, _VECTOR_STD, size)
