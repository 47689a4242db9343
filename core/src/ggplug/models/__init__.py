"""Builds the graphs of one step from a GGUF file, as its architecture says."""

from dataclasses import replace

from ggplug.errors import ModelError
from ggplug.formats.gguf_reader import GgufFile
from ggplug.formats.metadata import Metadata
from ggplug.models.kit.checkpoint import Checkpoint
from ggplug.models.kit.step import Step, StepGraph, StepSettings
from ggplug.models.registry import architectures, find_architecture, named_like

__all__ = [
    "Checkpoint",
    "StepGraph",
    "StepSettings",
    "architectures",
    "build_step",
    "can_have_head",
    "has_head",
    "is_only_head",
    "open_checkpoint",
]


def open_checkpoint(file: GgufFile, head: GgufFile | None = None) -> Checkpoint:
    """`head` is the file that holds its prediction head, which may be the same one."""
    if is_only_head(file):
        raise ModelError(
            "this file holds only a draft model's layers; give the main model, and this with -md"
        )
    model = _checkpoint(file)
    if head:
        # Its weights' names must not be taken for the model's, as by -ot.
        weights = {name: replace(own, name=f"head.{name}") for name, own in head.weights.items()}
        model.head = _checkpoint(replace(head, weights=weights))
    return model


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
    step, graph = Step(settings), find_architecture(model.architecture).graph
    assert graph
    step.output_logits(graph(model, step))
    model.require_layers_used()
    if model.head:
        head = find_architecture(model.head.architecture).head
        if not head or head.of != model.architecture:
            raise ModelError(
                f"a {model.head.architecture} file is no head for {model.architecture}"
            )
        head.graph(model, model.head, step)
    return step.graphs()


def _architecture(file: GgufFile) -> str:
    return file.metadata.text("general.architecture")


def _head_layers(file: GgufFile) -> int:
    return file.metadata.integer(f"{_architecture(file)}.nextn_predict_layers", 0)


def _checkpoint(file: GgufFile) -> Checkpoint:
    metadata, name = file.metadata, _architecture(file)
    if defaults := find_architecture(name).defaults(metadata):
        prefixed = {f"{name}.{key}": value for key, value in defaults.items()}
        metadata = Metadata({**prefixed, **metadata})
    return Checkpoint(name, metadata, file.weights)
