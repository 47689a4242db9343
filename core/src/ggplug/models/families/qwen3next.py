"""Qwen3-Next: the model that Qwen 3.5's mixtures grew from. Its DeltaNets keep their heads in
`transformers`' order, in which the value heads that share a key head are neighbours."""

from dataclasses import replace
from typing import Any

import numpy as np

from ggplug.backend import hookimpl
from ggplug.errors import ModelError
from ggplug.formats.columns import pick_rows
from ggplug.graph import Array, Tensor, Weight, ops
from ggplug.models.families import qwen35
from ggplug.models.families.qwen35 import DeltaNet
from ggplug.models.kit import (
    Architecture,
    Checkpoint,
    Layer,
    Shape,
    Source,
    Step,
    Tensors,
    TensorShapes,
    Wanted,
    float_rows,
)
from ggplug.models.kit.hybrid import read_recurrent

_, _QWEN35 = qwen35.ggplug_architectures()


def qwen3next(model: Checkpoint, g: Step) -> Tensor:
    return qwen35.decoder(model, g, _delta_net, qwen35.sparse)


def _delta_net(layer: Layer, x: Tensor) -> Tensor:
    g, net = layer.g, qwen35.net_of(layer)
    weights = (*_input_matrices(layer, net), layer.weight("ssm_ba", 2 * net.value_heads, x.width))
    norm = layer.weight("attn_norm", x.width)
    qkv, gate, both = g.add(ops.NormProject(x, norm, layer.model.eps, weights))
    # Each key head has the betas of its value heads, and then their alphas.
    group = net.value_heads // net.key_heads
    beta, alpha = (g(ops.Slice(both, 2 * group, start, group)) for start in (0, group))
    return qwen35.delta_rule(layer, net, qkv, gate, beta, alpha, grouped=True)


def _input_matrices(layer: Layer, net: DeltaNet) -> tuple[Weight, ...]:
    if not layer.has("ssm_in"):
        return layer.siblings("attn_qkv_gate", attn_qkv=net.channels, attn_gate=net.values)
    # The first published files have one matrix, in the checkpoint's order.
    whole = layer.weight("ssm_in", net.channels + net.values, layer.model.width)
    if any(whole.name in adapter.pairs for adapter in layer.model.adapters):
        raise ModelError(f"ggplug cannot apply an adapter to {whole.name}; merge it first")
    return tuple(
        pick_rows(whole, f"{whole.name}[{module}]", rows) for module, rows in _rows(net).items()
    )


def _rows(net: DeltaNet) -> dict[str, Array]:
    """Where GGUF's matrices lie in the checkpoint's, which has each key head's q, k, v and gate."""
    heads = np.arange(net.channels + net.values).reshape(net.key_heads, -1)
    sizes = [net.head_size, net.head_size, net.values // net.key_heads]
    *qkv, gate = (part.ravel() for part in np.split(heads, np.cumsum(sizes), axis=1))
    return {"attn_qkv": np.concatenate(qkv), "attn_gate": gate}


def _keys(shape: Shape) -> dict[str, Any]:
    return {**_QWEN35.keys(shape), "rope.dimension_sections": None}


def _layer_tensors(shape: Shape, layer: int) -> TensorShapes:
    tensors = _QWEN35.layer_tensors(shape, layer)
    if tensors.pop("ssm_beta.weight", None) and tensors.pop("ssm_alpha.weight"):
        tensors["ssm_ba.weight"] = (2 * shape.extra.value_heads, shape.width)
    return tensors


def _read(tensors: Tensors, wanted: Wanted) -> Source:
    if ".linear_attn." not in wanted.name:
        return qwen35.read(tensors, wanted)
    if wanted.module not in ("attn_qkv", "attn_gate"):
        return read_recurrent(tensors, wanted)
    net = wanted.model.extra
    whole = tensors.take(wanted.name, (net.channels + net.values, wanted.model.width))
    return Source(whole.name, float_rows(pick_rows(whole, whole.name, _rows(net)[wanted.module])))


def _reorder(model: Checkpoint, module: str, a: Array, b: Array) -> tuple[Array, Array]:
    rows = _rows(qwen35.net_of(model)).get(module)
    return a, b if rows is None else b[rows]


@hookimpl
def ggplug_architectures() -> list[Architecture]:
    assert _QWEN35.conversion
    assert _QWEN35.head
    names = dict.fromkeys(("attn_qkv", "attn_gate"), "linear_attn.in_proj_qkvz")
    conversion = replace(
        _QWEN35.conversion,
        classes={"Qwen3Next": replace(qwen35.RULES, fixed={"norm_topk_prob": (True,)})},
        keys=lambda shape, config: {},
        names={**_QWEN35.conversion.names, **names, "ssm_ba": "linear_attn.in_proj_ba"},
        read=_read,
        reorder=_reorder,
    )
    architecture = replace(
        _QWEN35,
        graph=qwen3next,
        models="Qwen3-Next, Qwen3-Coder-Next",
        features="As `qwen35moe`, with its heads in another order",
        tiny=replace(_QWEN35.tiny, architecture="qwen3next"),
        layer_tensors=_layer_tensors,
        keys=_keys,
        conversion=conversion,
        head=replace(_QWEN35.head, of="qwen3next"),
        image_token=None,
    )
    return [architecture]
