"""Builds the graph of one step from a GGUF file, as its architecture says."""

from ggplug.formats.gguf_reader import GgufFile
from ggplug.formats.metadata import Metadata
from ggplug.models.kit.checkpoint import Checkpoint
from ggplug.models.kit.step import CacheSettings, Step, StepGraph
from ggplug.models.registry import architectures, find_architecture

__all__ = ["CacheSettings", "StepGraph", "architectures", "build_step", "open_checkpoint"]


def open_checkpoint(file: GgufFile) -> Checkpoint:
    metadata, name = file.metadata, file.metadata.text("general.architecture")
    if defaults := find_architecture(name).defaults(metadata):
        prefixed = {f"{name}.{key}": value for key, value in defaults.items()}
        metadata = Metadata({**prefixed, **metadata})
    return Checkpoint(name, metadata, file.weights)


def build_step(checkpoint: Checkpoint, cache: CacheSettings) -> StepGraph:
    step = Step(cache)
    logits = find_architecture(checkpoint.architecture).graph(checkpoint, step)
    checkpoint.require_layers_used()
    return step.with_reductions(logits)
