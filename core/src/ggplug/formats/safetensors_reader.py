"""Finds the weights in a folder that `transformers` saved."""

import json
import os
import re
from pathlib import Path
from typing import Any

from ggplug.errors import ModelError
from ggplug.graph import DType, FileRange, Weight

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

# GGUF has no unsigned type. MXFP4 checkpoints keep their blocks in this one.
BYTES = DType.I8
_TYPES = {"F32": DType.F32, "F16": DType.F16, "BF16": DType.BF16, "U8": BYTES}


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in one of a model's files."""
    if not isinstance(value := read_any_json(path), dict):
        raise ModelError(f"{path} does not hold a JSON object")
    return value


def read_any_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from error


def indexed_files(index: Path) -> list[str]:
    """The names of the files that a sharded model's index lists."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ModelError(f"{index} lacks its weight_map")
    for name in weight_map.values():
        if not (isinstance(name, str) and re.fullmatch(r"[^/\\:\0]+\.safetensors", name)):
            raise ModelError(f"{index} lists {name!r}, which is not a safetensors file beside it")
    return sorted(set(weight_map.values()))


def read_safetensors(folder: Path) -> dict[str, Weight]:
    """The weights of a model in one file or in shards, under their names in `transformers`."""
    if (folder / SINGLE_FILE).exists():
        return read_file(folder / SINGLE_FILE)
    if not (folder / INDEX_FILE).exists():
        raise ModelError(f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}")
    weights: dict[str, Weight] = {}
    for name in indexed_files(folder / INDEX_FILE):
        shard = read_file(folder / name)
        if repeated := weights.keys() & shard.keys():
            raise ModelError(f"{folder / name} repeats another shard's tensor {min(repeated)!r}")
        weights.update(shard)
    return weights


def read_file(path: Path) -> dict[str, Weight]:
    import safetensors

    try:
        with path.open("rb") as file:
            stamp = FileRange.stamp_of(os.fstat(file.fileno()))
            if file.read(23) == b"version https://git-lfs":
                raise ModelError(f"{path} is a Git LFS pointer; run `git lfs pull`")
            # The library checks the header against the file. It cannot give BF16 to NumPy and
            # keeps the offsets to itself, so the checked header is then read here.
            with safetensors.safe_open(path, "numpy"):
                file.seek(0)
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                data_start = file.tell()
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror or error}") from error
    except safetensors.SafetensorError as error:
        raise ModelError(f"{path} is cut short, damaged or not safetensors: {error}") from error

    header.pop("__metadata__", None)
    weights = {}
    for name, entry in header.items():
        if name.endswith("embeddings.position_ids"):  # BERT saves this range with its weights.
            continue
        if entry["dtype"] not in _TYPES:
            raise ModelError(
                f"{path}: the tensor {name!r} has the type {entry['dtype']}; "
                f"only {', '.join(_TYPES)} can be converted"
            )
        source = FileRange(str(path), data_start + entry["data_offsets"][0], stamp)
        weights[name] = Weight(name, _TYPES[entry["dtype"]], tuple(entry["shape"]), source)
    return weights
