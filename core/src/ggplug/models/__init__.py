"""Builds the graphs of one step from a GGUF file, as its architecture says."""

from dataclasses import replace

from ggplug.errors import InputError, ModelError
from ggplug.formats.gguf_reader import GgufFile
from ggplug.formats.metadata import Metadata
from ggplug.graph import DType, Weight
from ggplug.models.kit.adapters import Adapters
from ggplug.models.kit.checkpoint import Checkpoint
from ggplug.models.kit.pooling import POOLINGS
from ggplug.models.kit.step import Step, StepGraph, StepSettings
from ggplug.models.published import respelled
from ggplug.models.registry import (
    architectures,
    built_in_architectures,
    encoders,
    find_architecture,
    named_like,
)

__all__ = [
    "Checkpoint",
    "StepGraph",
    "StepSettings",
    "architectures",
    "build_step",
    "built_in_architectures",
    "can_have_head",
    "can_see",
    "encoders",
    "has_head",
    "is_only_head",
    "open_checkpoint",
    "pooling_of",
    "respelled",
]


def open_checkpoint(file: GgufFile, head: GgufFile | None = None) -> Checkpoint:
    """`head` is the file that holds its prediction head, which may be the same one."""
    if is_only_head(file):
        raise ModelError(
            "this file holds only a draft model's layers; give the main model, and this with -md"
        )
    model = _checkpoint(file)
    model.pooling = pooling_of(file)
    if head:
        # Its weights' names must not be taken for the model's, as by -ot.
        weights = {name: replace(own, name=f"head.{name}") for name, own in head.weights.items()}
        model.head = _checkpoint(replace(head, weights=weights))
    return model


def pooling_of(file: GgufFile, wanted: str | None = None) -> str | None:
    """How the model pools, by the user's word or else its own. None if it is to write text."""
    name, metadata = _architecture(file), file.metadata
    number = metadata.integer(f"{name}.pooling_type", 0)
    pooling = wanted or dict(enumerate(POOLINGS)).get(number, "none")
    is_causal = metadata.flag(f"{name}.attention.causal", True)
    if pooling != "none" or (is_causal and not find_architecture(name).is_encoder):
        return None if pooling == "none" else pooling
    if wanted:
        raise InputError("ggplug gives one vector for each text; leave out --pooling none")
    return "rank" if "cls.output.weight" in file.weights else "mean"


def can_see(file: GgufFile) -> bool:
    """Whether a projector for images may have been published with it."""
    token = find_architecture(_architecture(file)).image_token
    return bool(token) and token in file.metadata.strings("tokenizer.ggml.tokens", [])


def has_head(file: GgufFile) -> bool:
    return bool(_head_layers(file) and find_architecture(_architecture(file)).head)


def is_only_head(file: GgufFile) -> bool:
    name = _architecture(file)
    if not find_architecture(name).graph:
        return True
    if not (layers := _head_layers(file)):
        return False
    has_layers = any(weight.startswith("blk.0.") for weight in file.weights)
    return layers >= file.metadata.integer(f"{name}.block_count") or not has_layers


def can_have_head(file: GgufFile) -> bool:
    name = _architecture(file)
    records = (*named_like(name).values(), find_architecture(name))
    return any(record.head and record.head.of == name for record in records)


def build_step(model: Checkpoint, settings: StepSettings) -> StepGraph:
    architecture = find_architecture(model.architecture)
    assert architecture.graph
    if model.pooling:  # It has no cache, so nothing must be done for a cache's sake.
        settings = replace(settings, key_type=DType.F32, value_type=DType.F32)
    step = Step(settings)
    step.pooling, step.adapters = (
        model.pooling,
        Adapters(model.adapters) if model.adapters else None,
    )
    step.is_causal = model.flag("attention.causal", not architecture.is_encoder)
    result = architecture.graph(model, step)
    if model.pooling:
        step.outputs["pooled"] = result
    else:
        step.output_logits(result)
        if settings.samples:
            step.output_sample()
    model.require_layers_used()
    if step.adapters:
        read = {weight.name for weight in step.finish().operands(Weight)} - step.adapters.applied
        if missed := read.intersection(
            name for adapter in model.adapters for name in adapter.pairs
        ):
            raise ModelError(f"ggplug cannot apply an adapter to {min(missed)}; merge it first")
    if model.head:
        head = find_architecture(model.head.architecture).head
        if not head or head.of != model.architecture:
            raise ModelError(
                f"a {model.head.architecture} file is no head for {model.architecture}"
            )
        head.graph(model, model.head, step)
    return step.graphs()


def _architecture(file: GgufFile) -> str:
    if file.metadata.text("general.type", "") == "adapter":
        raise ModelError("this file is an adapter; give the model, and this with --lora")
    if (name := file.metadata.text("general.architecture")) == "clip":
        raise ModelError("this file is a projector; give the model, and this with --mmproj")
    return name


def _head_layers(file: GgufFile) -> int:
    return file.metadata.integer(f"{_architecture(file)}.nextn_predict_layers", 0)


def _checkpoint(file: GgufFile) -> Checkpoint:
    metadata, name = file.metadata, _architecture(file)
    if defaults := find_architecture(name).defaults(metadata):
        prefixed = {f"{name}.{key}": value for key, value in defaults.items()}
        metadata = Metadata({**prefixed, **metadata})
    return Checkpoint(name, metadata, file.weights)
