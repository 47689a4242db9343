"""Architectures. Each builds the graph of one step from a GGUF file."""

from collections.abc import Callable

from ggplug.errors import ModelError
from ggplug.formats.gguf_reader import GgufFile
from ggplug.formats.ollama import respelled
from ggplug.graph import Tensor
from ggplug.models import gemma3, gemma4, gpt_oss, llama, phi3, qwen, qwen35
from ggplug.models.checkpoint import Checkpoint
from ggplug.models.step import CacheSettings, Step, StepGraph

ARCHITECTURES: dict[str, Callable[[Checkpoint, Step], Tensor]] = {
    "llama": llama.llama,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3moe": qwen.qwen3moe,
    "qwen35": qwen35.qwen35,
    "qwen35moe": qwen35.qwen35moe,
    "gemma3": gemma3.gemma3,
    "gemma4": gemma4.gemma4,
    "gpt-oss": gpt_oss.gpt_oss,
    "phi3": phi3.phi3,
}

__all__ = ["ARCHITECTURES", "CacheSettings", "StepGraph", "build_step", "open_checkpoint"]


def open_checkpoint(file: GgufFile) -> Checkpoint:
    architecture = file.metadata.text("general.architecture")
    if architecture not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise ModelError(f"unknown architecture {architecture!r}; ggplug runs {known}")
    return Checkpoint(architecture, respelled(file.metadata), file.weights)


def build_step(checkpoint: Checkpoint, cache: CacheSettings) -> StepGraph:
    step = Step(cache)
    logits = ARCHITECTURES[checkpoint.architecture](checkpoint, step)
    checkpoint.require_layers_used()
    return step.with_reductions(logits)
