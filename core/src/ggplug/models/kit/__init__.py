"""What an architecture is written in. docs/architecture-tutorial.md shows how."""

from ggplug.models.kit.architecture import Architecture, Conversion, Head
from ggplug.models.kit.blocks import (
    add_mixture,
    attention,
    attention_inputs,
    attention_matrices,
    embed,
    experts,
    final_hidden,
    glu,
    head_norms,
    project_pair,
    route,
    unembed,
    with_image_level,
)
from ggplug.models.kit.cache import LayerCache, Rotary
from ggplug.models.kit.checkpoint import Checkpoint
from ggplug.models.kit.config import (
    Config,
    ConfigRules,
    count,
    number,
    read_experts,
    read_router,
    section,
)
from ggplug.models.kit.layer import Layer, layers
from ggplug.models.kit.layout import (
    TensorShapes,
    attention_tensors,
    expert_tensors,
    glu_tensors,
    llama_tensors,
    mixture_tensors,
    norm_tensors,
)
from ggplug.models.kit.pooling import pool
from ggplug.models.kit.rope import local_rotary, rotary
from ggplug.models.kit.rope_config import SCALINGS, Scaled, rope_type, section_keys
from ggplug.models.kit.shape import TINY_EXPERTS, Experts, Router, Shape, Sizes, tiny_shape
from ggplug.models.kit.spelling import Spelling
from ggplug.models.kit.step import Step
from ggplug.models.kit.tensors import (
    Source,
    Tensors,
    Wanted,
    float_rows,
    read_tensor,
    read_with_norms_from_zero,
    read_with_paired_heads,
)

__all__ = [
    "SCALINGS",
    "TINY_EXPERTS",
    "Architecture",
    "Checkpoint",
    "Config",
    "ConfigRules",
    "Conversion",
    "Experts",
    "Head",
    "Layer",
    "LayerCache",
    "Rotary",
    "Router",
    "Scaled",
    "Shape",
    "Sizes",
    "Source",
    "Spelling",
    "Step",
    "TensorShapes",
    "Tensors",
    "Wanted",
    "add_mixture",
    "attention",
    "attention_inputs",
    "attention_matrices",
    "attention_tensors",
    "count",
    "embed",
    "expert_tensors",
    "experts",
    "final_hidden",
    "float_rows",
    "glu",
    "glu_tensors",
    "head_norms",
    "layers",
    "llama_tensors",
    "local_rotary",
    "mixture_tensors",
    "norm_tensors",
    "number",
    "pool",
    "project_pair",
    "read_experts",
    "read_router",
    "read_tensor",
    "read_with_norms_from_zero",
    "read_with_paired_heads",
    "rope_type",
    "rotary",
    "route",
    "section",
    "section_keys",
    "tiny_shape",
    "unembed",
    "with_image_level",
]
