"""What an architecture is written in. docs/architecture-tutorial.md shows how."""

from ggplug.models.kit.architecture import Architecture, Conversion
from ggplug.models.kit.blocks import (
    attention,
    attention_inputs,
    embed,
    experts,
    glu,
    head_norms,
    unembed,
)
from ggplug.models.kit.cache import LayerCache, Rotary
from ggplug.models.kit.checkpoint import Checkpoint
from ggplug.models.kit.config import Config, ConfigRules, count, number, read_experts, section
from ggplug.models.kit.layer import Layer, layers
from ggplug.models.kit.layout import (
    TensorShapes,
    attention_tensors,
    expert_tensors,
    glu_tensors,
    norm_tensors,
)
from ggplug.models.kit.rope import rotary
from ggplug.models.kit.shape import Experts, Shape, tiny_shape
from ggplug.models.kit.step import Step
from ggplug.models.kit.tensors import Source, Tensors, Wanted, float_rows, read_tensor

__all__ = [
    "Architecture",
    "Checkpoint",
    "Config",
    "ConfigRules",
    "Conversion",
    "Experts",
    "Layer",
    "LayerCache",
    "Rotary",
    "Shape",
    "Source",
    "Step",
    "TensorShapes",
    "Tensors",
    "Wanted",
    "attention",
    "attention_inputs",
    "attention_tensors",
    "count",
    "embed",
    "expert_tensors",
    "experts",
    "float_rows",
    "glu",
    "glu_tensors",
    "head_norms",
    "layers",
    "norm_tensors",
    "number",
    "read_experts",
    "read_tensor",
    "rotary",
    "section",
    "tiny_shape",
    "unembed",
]
