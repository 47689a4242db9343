"""Converts the vision tower in a folder that `transformers` saved to an `mmproj` file."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ggplug.convert.encoding import PLAIN_TYPES, Job, encoding
from ggplug.convert.projector_families import FAMILIES, Family, Settings
from ggplug.errors import InputError, ModelError
from ggplug.formats.gguf_reader import GgufFile
from ggplug.formats.gguf_writer import write_gguf
from ggplug.formats.metadata import Metadata
from ggplug.formats.safetensors_reader import read_json, read_safetensors
from ggplug.graph import Array, DType, Weight
from ggplug.models.kit.config import Config, count, section
from ggplug.models.kit.tensors import float_rows
from ggplug.models.layout import stored_type, type_metadata
from ggplug.vision import open_projector
from ggplug.vision.pixels import FILTERS

# A folder may have either or both. The second one's settings win.
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")

# The only values that a GGUF file can mean.
_FIXED_PROCESSOR: Mapping[str, tuple[Any, ...]] = {
    "do_center_crop": (False,),
    "do_pan_and_scan": (False,),
    "do_rescale": (True,),
    "do_resize": (True,),
    "rescale_factor": (1 / 255,),
    "resample": tuple(FILTERS.values()),
}
_FIXED_VISION: Mapping[str, tuple[Any, ...]] = {
    "attention_bias": (False,),
    "hidden_act": ("gelu_pytorch_tanh",),
    "hidden_activation": ("gelu_pytorch_tanh",),
    "temporal_patch_size": (2,),
}


def has_tower(config: Mapping[str, Any]) -> bool:
    """Whether the model of this config.json has a vision tower that can be converted."""
    model_type = config.get("model_type")
    is_known = isinstance(model_type, str) and model_type in FAMILIES
    return is_known and isinstance(config.get("vision_config"), dict)


def convert_projector(
    folder: Path,
    out: Path,
    type: str = "F16",
    *,
    name: str | None = None,
    progress: bool = False,
) -> None:
    """Writes the tower of the model in `folder` to `out`. `name` is the folder's unless given."""
    dtype, folder = projector_type(type), Path(folder).absolute()
    config = read_json(folder / "config.json")
    if not has_tower(config):
        raise ModelError(
            f"{folder} has no vision tower that ggplug converts; "
            f"the model types with one are {', '.join(FAMILIES)}"
        )
    family, processor = FAMILIES[config["model_type"]], _read_processor(folder)
    stored = read_safetensors(folder)
    try:
        vision = {**family.vision_defaults, **config["vision_config"]}
        settings = Settings(config, vision, {**family.processor_defaults, **processor})
        keys, weights = _keys(family, settings), family.weights(settings, stored)
    except ModelError as error:
        raise ModelError(f"{folder}: {error}") from None

    metadata = {
        "general.architecture": "clip",
        "general.type": "mmproj",
        "general.name": name or os.fsencode(folder.name).decode(errors="replace"),
        **type_metadata(dtype.name),
        "clip.has_vision_encoder": True,
        "clip.use_gelu": True,
        family.type_key: family.projector_type,
        **{f"clip.vision.{key}": value for key, value in keys.items()},
    }
    # The reader checks each tensor against the sizes, before anything is written.
    projector = open_projector(GgufFile((folder,), 3, Metadata(metadata), weights))
    metadata["clip.vision.projection_dim"] = projector.text_width

    jobs = []
    for tensor, weight in weights.items():
        own = _stored_type(family, dtype, tensor, weight)
        # An infinite bound is no damage: it leaves that side open.
        is_bound = tensor.endswith(("_min", "_max"))
        jobs.append(Job(tensor, own, weight.shape, float_rows(weight), weight.name, is_bound))
    inputs = (path for path in folder.iterdir() if path.suffix != ".gguf")
    with encoding(jobs) as pending:
        write_gguf(out, metadata, pending, inputs=inputs, progress=progress)


def projector_type(name: str) -> DType:
    if name.upper() not in PLAIN_TYPES:
        raise InputError(
            f"cannot convert a projector to {name!r}; the types are {', '.join(PLAIN_TYPES)}"
        )
    return DType.parse(name)


def _read_processor(folder: Path) -> Config:
    paths = [folder / file for file in PROCESSOR_FILES if (folder / file).exists()]
    if not paths:
        raise ModelError(f"{folder} has neither {' nor '.join(PROCESSOR_FILES)}")
    settings: dict[str, Any] = {}
    for own in map(read_json, paths):
        settings |= {**own, **section(own, "image_processor")}
    return {key: value for key, value in settings.items() if value is not None}


def _keys(family: Family, settings: Settings) -> dict[str, Any]:
    vision, processor = settings.vision, settings.processor
    for own, fixed in ((vision, _FIXED_VISION), (processor, _FIXED_PROCESSOR)):
        for key, values in fixed.items():
            if own.get(key) is not None and own[key] not in values:
                raise ModelError(f"{key} = {own[key]!r:.60} is not supported")
    normalizes = processor.get("do_normalize", True)
    keys = {
        "patch_size": count(vision, "patch_size"),
        "embedding_length": count(vision, "hidden_size"),
        "feed_forward_length": count(vision, "intermediate_size"),
        "image_mean": _colours(processor, "image_mean") if normalizes else np.zeros(3, np.float32),
        "image_std": _colours(processor, "image_std") if normalizes else np.ones(3, np.float32),
        **family.keys(settings),
    }
    if processor["resample"] != family.processor_defaults["resample"]:
        names = {number: name for name, number in FILTERS.items()}
        keys["image_resize_algo"] = names[processor["resample"]]
    return keys


def _colours(processor: Config, key: str) -> Array:
    try:
        return np.broadcast_to(np.array(processor[key], np.float32), 3)
    except (TypeError, ValueError):
        raise ModelError(f"{key} must be three numbers, not {processor[key]!r:.60}") from None


def _stored_type(family: Family, wanted: DType, tensor: str, weight: Weight) -> DType:
    """llama.cpp convolves, transposes or interpolates some matrices, which blocks do not allow."""
    if tensor == "v.position_embd.weight":
        return DType.F32
    if tensor.startswith("v.patch_embd.weight") or tensor in family.unquantized:
        return DType.F16 if wanted is DType.F16 else DType.F32
    return stored_type(wanted, tensor, weight.shape)
