"""The Mamba-2 block: its graph, its tensors and keys, and its place in a checkpoint."""

from dataclasses import dataclass
from math import inf
from typing import Any

import numpy as np

from ggplug.errors import InputError, ModelError
from ggplug.graph import Array, Tensor, Weight, ops
from ggplug.models.kit.checkpoint import Checkpoint
from ggplug.models.kit.config import ConfigRules
from ggplug.models.kit.hybrid import ATTENTION, Hybrid, by_layer, read_recurrent
from ggplug.models.kit.layer import Layer
from ggplug.models.kit.layout import TensorShapes
from ggplug.models.kit.shape import Shape
from ggplug.models.kit.tensors import Source, Tensors, Wanted, paired, read_with_paired_heads

# transformers 5 has its own spelling of infinity in JSON.
_NO_LIMIT = ([0, inf], [0, {"__float__": "Infinity"}])
MAMBA_RULES = ConfigRules(
    fixed={
        "time_step_limit": _NO_LIMIT,
        "mamba_dt_limit": _NO_LIMIT,
        "mamba_hidden_act": ("silu", "swish"),
        "mamba_conv_bias": (True,),
        "use_conv_bias": (True,),
        "mamba_proj_bias": (False,),
        "use_bias": (False,),
    }
)
_MODULES = {
    "ssm_in": "in_proj",
    "ssm_conv1d": "conv1d",
    "ssm_dt.bias": "dt_bias",
    "ssm_a": "A_log",
    "ssm_d": "D",
    "ssm_norm": "norm",
    "ssm_out": "out_proj",
}


def mamba(layer: Layer, x: Tensor) -> Tensor:
    """From the layer's norm up to the block's output matrix."""
    g, eps, taps = layer.g, layer.model.eps, layer.size("ssm.conv_kernel", least=2)
    groups, heads = layer.size("ssm.group_count"), layer.size("ssm.time_step_rank")
    size, values = layer.size("ssm.state_size"), layer.size("ssm.inner_size")
    if heads % groups or values % heads:
        raise ModelError(f"{values} values are not {heads} heads in {groups} groups")
    channels = values + 2 * groups * size
    weights = layer.split("ssm_in", values, channels, heads)
    gate, xbc, dt = g.add(ops.NormProject(x, layer.weight("attn_norm", x.width), eps, weights))

    slots, state = g.slot_addresses, g.state("conv", (taps - 1) * channels)
    kernel = layer.vector("ssm_conv1d.weight", channels, taps)
    offsets = layer.optional("ssm_conv1d.bias", channels)
    xbc = g(ops.CausalConv(state, xbc, kernel, *slots, bias=offsets))

    state, bias = g.state("scan", size * values), layer.vector("ssm_dt.bias", heads)
    rate, skip = layer.vector("ssm_a", heads, 1), layer.vector("ssm_d", heads, 1)
    y = g(ops.SelectiveScan(state, xbc, dt, rate, bias, skip, groups, size, *slots))
    y = g(ops.Glu(gate, y))

    norm = layer.vector("ssm_norm.weight", groups, values // groups)
    if groups == 1:
        return g(ops.RmsNorm(y, norm, eps))
    # Each group is normalized alone, and has weights of its own.
    ones = Weight.from_floats(layer.name("ssm_norm.ones"), np.ones(values // groups))
    return g(ops.Mul(g(ops.RmsNorm(y, ones, eps)), norm))  # (T, values)


@dataclass(frozen=True)
class Mamba(Hybrid):
    """Each head keeps `state_size` × `head_size` values. The heads of a group share B and C."""

    heads: int
    head_size: int
    state_size: int
    groups: int

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.heads % self.groups:
            raise InputError(f"{self.heads} heads of Mamba cannot form {self.groups} groups")


def mamba_keys(shape: Shape) -> dict[str, Any]:
    own: Mamba = shape.extra
    return {
        "attention.head_count_kv": by_layer(shape, {ATTENTION: shape.kv_heads}),
        "ssm.conv_kernel": own.taps,
        "ssm.state_size": own.state_size,
        "ssm.group_count": own.groups,
        "ssm.time_step_rank": own.heads,
        "ssm.inner_size": own.heads * own.head_size,
    }


def mamba_tensors(shape: Shape) -> TensorShapes:
    own: Mamba = shape.extra
    values = own.heads * own.head_size
    channels = values + 2 * own.groups * own.state_size
    return {
        "ssm_in.weight": (values + channels + own.heads, shape.width),
        "ssm_conv1d.weight": (channels, own.taps),
        "ssm_conv1d.bias": (channels,),
        "ssm_dt.bias": (own.heads,),
        "ssm_a": (own.heads, 1),
        "ssm_d": (own.heads, 1),
        "ssm_norm.weight": (own.groups, values // own.groups),
        "ssm_out.weight": (shape.width, values),
    }


def mamba_names(block: str) -> dict[str, str]:
    """For a checkpoint in which the block has that name."""
    return {module: f"{block}.{name}" for module, name in _MODULES.items()}


def read_mamba_hybrid(tensors: Tensors, wanted: Wanted) -> Source:
    """llama.cpp pairs the rows of Q and K in these models, even in those without RoPE."""
    return read_recurrent(tensors, wanted, read_with_paired_heads)


def reorder_mamba_hybrid(model: Checkpoint, module: str, a: Array, b: Array) -> tuple[Array, Array]:
    if module not in ("attn_q", "attn_k"):
        return a, b
    return a, np.concatenate([*map(paired, np.split(b, len(b) // model.key_size))])
