"""Reads a LoRA adapter for a model, from llama.cpp's GGUF file or from PEFT's folder."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from ggplug.errors import ModelError
from ggplug.formats.gguf_reader import GgufFile, read_gguf
from ggplug.formats.safetensors_reader import read_file, read_json
from ggplug.graph import Array, Weight
from ggplug.models import open_checkpoint
from ggplug.models.kit import Checkpoint, Config, Conversion, number, section
from ggplug.models.kit import tensors as checkpoint
from ggplug.models.kit.adapters import EMBEDDING, OUTPUT, Adapter, LowRank
from ggplug.models.registry import find_architecture

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
# With any of these, the sum of the base and the two matrices is not the model that was trained.
_REFUSED = ("use_dora", "alora_invocation_tokens", "fan_in_fan_out", "layer_replication")
_CHANGES_THE_BASE = re.compile("pissa|olora|corda|loftq")
_COPY, _COMPARED_ROWS = ".base_layer.weight", 256
_PEFT_NAME = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_(?:embedding_)?([AB])(?:\.weight)?")


def read_adapter(path: str | os.PathLike[str], scale: float, base: GgufFile, index: int) -> Adapter:
    """`index` keeps its weights' names apart from those of the model's other adapters."""
    given = Path(path).absolute()
    given = given.parent if given.name in (CONFIG_FILE, WEIGHTS_FILE) else given
    if not os.path.exists(given):  # noqa: PTH110, since it never raises
        raise ModelError(f"{path}: no such adapter; give a GGUF file or a PEFT folder")
    try:
        pairs = _from_peft(given, base) if given.is_dir() else _from_gguf(read_gguf(given), base)
        if not pairs:
            raise ModelError("it has no weights")
    except ModelError as error:
        raise ModelError(f"the adapter {given.name} cannot be used: {error}") from None
    named = {
        name: LowRank(
            replace(pair.a, name=f"{name}.lora_a.{index}"),
            replace(pair.b, name=f"{name}.lora_b.{index}"),
            pair.factor,
        )
        for name, pair in pairs.items()
    }
    return Adapter(given.name, scale, named)


def _from_gguf(file: GgufFile, base: GgufFile) -> dict[str, LowRank]:
    metadata = file.metadata
    if metadata.text("adapter.type", "") != "lora":
        raise ModelError("it is a GGUF file, but its adapter.type is not lora")
    if "adapter.alora.invocation_tokens" in metadata:
        raise ModelError("ggplug has no adapters that start at certain tokens (aLoRA)")
    halves: dict[str, dict[str, Weight]] = {}
    for name, weight in file.weights.items():
        if found := re.fullmatch(r"(.+)\.lora_([ab])", name):
            halves.setdefault(found[1], {})[found[2]] = weight
        elif not (name.endswith("_norm.weight") and _is_unchanged(weight, base)):
            raise ModelError(f"its tensor {name} is no half of a low-rank pair")
    alpha, pairs = metadata.number("adapter.lora.alpha", 0.0), {}
    for name, own in halves.items():
        a, b = _checked(name, own, base)
        pairs[name] = LowRank(a, b, alpha / b.shape[-1] or 1.0)
    theirs, ours = (own.metadata.text("general.architecture") for own in (file, base))
    if pairs and theirs != ours:
        raise ModelError(f"its tensor {min(pairs)} is for {theirs}, and the model is a {ours}")
    return pairs


def _is_unchanged(norm: Weight, base: GgufFile) -> bool:
    """Adapters that were extracted from a merged model carry its norms too."""
    return norm.name in base.weights and (
        norm.floats().tolist() == base.weights[norm.name].floats().tolist()
    )


def _is_copy(saved: Weight, stored: Weight) -> bool:
    """By the rows at both ends, where added tokens lie, and allowing for two-bit rounding."""
    if saved.shape != stored.shape:
        return False
    for first in (0, max(saved.row_count - _COMPARED_ROWS, 0)):
        theirs, ours = (
            own.cut("", first, first + _COMPARED_ROWS).floats() for own in (saved, stored)
        )
        if np.linalg.norm(theirs - ours) > np.linalg.norm(ours) * 0.4:
            return False
    return True


def _matrix(name: str, base: GgufFile) -> Weight:
    matrix = base.weights.get(name) or (base.weights.get(EMBEDDING) if name == OUTPUT else None)
    if not matrix or len(matrix.shape) < 2:
        raise ModelError(f"it changes {name}, a matrix that the model lacks")
    return matrix


def _checked(
    name: str, halves: Mapping[str, Weight], base: GgufFile, rows: int = 0
) -> tuple[Weight, Weight]:
    """`rows` are those that B must have, if not the matrix's own."""
    matrix = _matrix(name, base)
    if len(halves) < 2:
        raise ModelError(f"it has only one half of the pair for {name}")
    a, b = halves["a"], halves["b"]
    *experts, outputs, inputs = matrix.shape
    rank = max((1, *b.shape)[-1], 1)
    wanted = (*experts, rank, inputs), (*experts, rows or outputs, rank)
    if name == EMBEDDING:
        wanted = (outputs, rank), (inputs, rank)
    if (a.shape, b.shape) != wanted:
        raise ModelError(
            f"its pair for {name} has the shapes {a.shape} and {b.shape}, where this model needs "
            f"{wanted[0]} and {wanted[1]}"
        )
    return a, b


def _from_peft(folder: Path, base: GgufFile) -> dict[str, LowRank]:
    config, model = read_json(folder / CONFIG_FILE), open_checkpoint(base)
    _require_plain(config)
    if not (conversion := find_architecture(model.architecture).conversion):
        raise ModelError(f"ggplug does not know transformers' names for {model.architecture}")
    ours: dict[str | None, list[str]] = {}
    for name in dict.fromkeys((*base.weights, OUTPUT)):
        if "_exps." not in name:
            ours.setdefault(checkpoint.checkpoint_name(name, conversion.names)[1], []).append(name)
    halves: dict[str, dict[str, Weight]] = {}
    copies: dict[str, Weight] = {}
    for key, weight in read_file(folder / WEIGHTS_FILE).items():
        if found := _PEFT_NAME.fullmatch(key):
            halves.setdefault(found[1], {})[found[2].lower()] = weight
        elif key.endswith(_COPY):  # PEFT saves a copy of an embedding that it adapts.
            copies[key.removeprefix("base_model.model.").removesuffix(_COPY)] = weight
        else:
            raise ModelError(f"its tensor {key} is no half of a low-rank pair; merge it first")
    pairs = {}
    for module, own in halves.items():
        if not (names := ours.get(checkpoint.text_name(conversion.rename(f"{module}.weight")))):
            if "b" in own and not own["b"].floats().any():
                continue  # Training on text leaves a vision tower's pairs as they began.
            raise ModelError(f"it changes {module}, a matrix that the model lacks")
        if module in copies and not _is_copy(copies[module], _matrix(names[0], base)):
            raise ModelError(f"its {module} is not this model's; merge it first")
        if names == [EMBEDDING] and "a" in own:
            own["a"] = Weight.from_floats("", own["a"].floats().T)
        # One matrix of the checkpoint may be several of the file.
        rows = sum(base.weights[name].row_count for name in names) if names[1:] else 0
        for name in names:
            a, b = _reordered(model, conversion, name, *_checked(name, own, base, rows))
            pairs[name] = LowRank(a, b, _factor(config, module, b.shape[-1]))
    return pairs


def _require_plain(config: Config) -> None:
    if config.get("peft_type", "LORA") != "LORA":
        raise ModelError(f"it is of the kind {config['peft_type']!r:.60}, not LoRA; merge it first")
    start = "init_lora_weights"
    refused = [
        *filter(config.get, _REFUSED),
        *[start] * bool(_CHANGES_THE_BASE.match(str(config.get(start)))),
    ]
    if refused:
        raise ModelError(
            f"{refused[0]} = {config[refused[0]]!r:.60} is not supported; merge it first"
        )


def _factor(config: Config, module: str, rank: int) -> float:
    alphas = section(config, "alpha_pattern")
    try:
        key = next((key for key in alphas if re.fullmatch(rf"(.*\.)?({key})", module)), None)
    except re.error as error:
        raise ModelError(f"a key of its alpha_pattern is not valid: {error}") from None
    alpha = number(alphas, key) if key else number(config, "lora_alpha", 8)
    return alpha / float(rank**0.5 if config.get("use_rslora") else rank)


def _reordered(
    model: Checkpoint, conversion: Conversion, name: str, a: Weight, b: Weight
) -> tuple[Weight, Weight]:
    """A half that keeps its order stays in its file."""
    module = name.split(".")[-2]
    if conversion.read in (checkpoint.read_tensor, checkpoint.read_with_norms_from_zero):
        return a, b
    if conversion.read is checkpoint.read_with_paired_heads:
        return a, _paired(b, model.key_size) if module in ("attn_q", "attn_k") else b
    if not conversion.reorder:
        raise ModelError(f"{model.architecture} takes adapters only as GGUF files")
    stored = a.floats(), b.floats()
    changed = conversion.reorder(model, module, *stored)
    a, b = (
        weight if new is old else Weight.from_floats("", new)
        for weight, old, new in zip((a, b), stored, changed, strict=True)
    )
    return a, b


def _paired(b: Weight, head_size: int) -> Weight:
    heads: list[Array] = [*map(checkpoint.paired, checkpoint.float_rows(b, head_size))]
    return Weight.from_floats("", np.concatenate(heads))
