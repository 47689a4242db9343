"""The blocks that towers are made of.

Shapes: P patches, T the tokens that they are merged into, D the tower's width.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from ggplug.errors import ModelError
from ggplug.graph import Builder, DType, Extent, Tensor, Weight, ops
from ggplug.vision.pixels import POSITIONS, SPANS
from ggplug.vision.tower import Tower

Rotation = Callable[[Tensor], Tensor]


def indices(name: str) -> Tensor:
    """An input with one index for each patch."""
    return Tensor(name, DType.I32, Extent.TOKENS)


def token_rows(name: str, width: int) -> Tensor:
    """An input of a branch, with one row for each token."""
    return Tensor(name, DType.F32, Extent.OUTPUTS, (width,))


def layers(tower: Tower, g: Builder) -> Iterator[str]:
    """The prefix of each layer's weights. What follows the loop stays with the last layer."""
    for layer in range(tower.layers):
        g.layer = layer
        yield f"v.blk.{layer}"


def linear(tower: Tower, g: Builder, module: str, x: Tensor, width: int) -> Tensor:
    weight = tower.weight(f"{module}.weight", width, x.width)
    return g(ops.MatmulAdd(x, weight, tower.weight(f"{module}.bias", width)))


def layer_norm(tower: Tower, g: Builder, module: str, x: Tensor) -> Tensor:
    weight, bias = (tower.weight(f"{module}.{kind}", x.width) for kind in ("weight", "bias"))
    return g(ops.LayerNorm(x, weight, bias, tower.eps))


def mlp(
    tower: Tower, g: Builder, up: str, down: str, x: Tensor, width: int, *, exact: bool = False
) -> Tensor:
    hidden = linear(tower, g, up, x, tower.extent(f"{up}.weight", -2))
    return linear(tower, g, down, g(ops.Gelu(hidden, exact)), width)


def rotation(tower: Tower, g: Builder, base: float, axes: tuple[int, int], gap: int) -> Rotation:
    """RoPE in two dimensions: half of a head's pairs turn with each of a patch's `axes`."""
    if tower.head_size % 4:
        raise ModelError(f"a head of {tower.head_size} values cannot be turned in two dimensions")
    pairs = tower.head_size // 4
    own = 1 / np.float32(base) ** (np.arange(pairs, dtype=np.float32) / pairs)
    frequencies = Weight.from_floats("v.rope.frequencies", np.tile(own, 2))
    which = Weight.from_floats("v.rope.axes", np.repeat(axes, pairs))
    return lambda x: g(ops.AxialRope(x, POSITIONS, frequencies, which, tower.head_size, gap))


def encoder_layer(
    tower: Tower, g: Builder, layer: str, x: Tensor, rotate: Rotation | None = None
) -> Tensor:
    """A vision transformer's layer, with norms before its two blocks."""
    q, k, v = _attention_inputs(tower, g, layer, layer_norm(tower, g, f"{layer}.ln1", x))
    if rotate:
        q, k = rotate(q), rotate(k)
    mixed = g(ops.SpanAttention(q, k, v, SPANS, tower.head_size, tower.head_size**-0.5))
    x = g(ops.Add(x, linear(tower, g, f"{layer}.attn_out", mixed, tower.width)))

    up, down = f"{layer}.ffn_up", f"{layer}.ffn_down"
    if tower.extent(f"{up}.weight", -1) != tower.width:
        up, down = down, up  # llama.cpp's older converters swapped these names.
    y = mlp(tower, g, up, down, layer_norm(tower, g, f"{layer}.ln2", x), tower.width)
    return g(ops.Add(x, y))  # (P, D)


def _attention_inputs(tower: Tower, g: Builder, layer: str, x: Tensor) -> list[Tensor]:
    width = tower.width
    if not tower.has(f"{layer}.attn_qkv.weight"):
        return [linear(tower, g, f"{layer}.attn_{name}", x, width) for name in "qkv"]
    weights = tower.weight(f"{layer}.attn_qkv.weight", 3 * width, width)
    biases = tower.weight(f"{layer}.attn_qkv.bias", 3 * width)
    if width % biases.dtype.block_size:
        raise ModelError(f"{biases.name} must hold floats, not {biases.dtype.name}")
    biases, results = replace(biases, shape=(3, width)), []
    for i, name in enumerate("qkv"):
        weight = weights.cut(f"{layer}.attn_{name}.weight", i * width, (i + 1) * width)
        bias = replace(biases.cut(f"{layer}.attn_{name}.bias", i, i + 1), shape=(width,))
        results.append(g(ops.MatmulAdd(x, weight, bias)))
    return results
