"""Builds the graph of one step from a GGUF file, as its architecture says."""

from ggplug.formats.gguf_reader import GgufFile
from ggplug.formats.metadata import Metadata
from ggplug.models.kit.checkpoint import Checkpoint
from ggplug.models.kit.step import Step, StepGraph, StepSettings
from ggplug.models.registry import architectures, find_architecture

__all__ = ["StepGraph", "StepSettings", "architectures", "build_step", "open_checkpoint"]


def open_checkpoint(file: GgufFile) -> Checkpoint:
    metadata, name = file.metadata, file.metadata.text("general.architecture")
    if defaults := find_architecture(name).defaults(metadata):
        prefixed = {f"{name}.{key}": value for key, value in defaults.items()}
        metadata = Metadata({**prefixed, **metadata})
    return Checkpoint(name, metadata, file.weights)


def build_step(checkpoint: Checkpoint, settings: StepSettings) -> StepGraph:
    step = Step(settings)
    step.output_logits(find_architecture(checkpoint.architecture).graph(checkpoint, step))
    checkpoint.require_layers_used()
    return step.graphs()
