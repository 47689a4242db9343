"""Qwen3-VL and Qwen 3.5: one pass over the picture at about its own size.

A patch's position enters twice: through a learned square table that is stretched over the picture,
and through RoPE. A token is an MLP of neighbouring patches, side by side. With DeepStack, some
inner layers give a feature for each token too.
"""

from collections.abc import Iterator
from itertools import product
from math import ceil, floor, isqrt, sqrt
from typing import TYPE_CHECKING

import numpy as np

from ggplug.graph import Array, Builder, DType, Extent, Tensor, ops
from ggplug.vision.blocks import (
    encoder_layer,
    indices,
    layer_norm,
    layers,
    mlp,
    rotation,
    token_rows,
)
from ggplug.vision.pixels import POSITIONS
from ggplug.vision.projector import Grid, Projector, Run
from ggplug.vision.tower import Tower

if TYPE_CHECKING:
    from PIL.Image import Image

# The processor's least, and llama.cpp's most. The processor's most is four times that.
MIN_TOKENS, MAX_TOKENS = 64, 4096
ROPE_BASE = 10_000.0

# The four entries of the table around a patch, each with its share.
_CORNERS = [
    (indices(f"corner{i}"), Tensor(f"share{i}", DType.F32, Extent.TOKENS, (1,))) for i in range(4)
]


class Qwen3VL(Projector):
    placeholder = "<|image_pad|>"
    opening, closing = "<|vision_start|>", "<|vision_end|>"

    def __init__(self, tower: Tower) -> None:
        self._pixels = pixels = tower.pixels("spatial_merge_size", 2, "bicubic")
        self._least, self.most_tokens = tower.token_bounds(pixels, MIN_TOKENS, MAX_TOKENS)
        self.limits = pixels.limits(self.most_tokens)
        self.text_width = tower.extent("mm.2.weight", -2)
        self._table_side = isqrt(tower.extent("v.position_embd.weight", -2))

        # The convolution spans two frames of a video, and a picture stands for both.
        g = Builder(layer=0)
        bias = tower.weight("v.patch_embd.bias", tower.width)
        x = g(ops.MatmulAdd(pixels.patches, tower.kernel("v.patch_embd.weight"), bias))
        x = g(ops.MatmulAdd(pixels.patches, tower.kernel("v.patch_embd.weight.1"), x))
        table = tower.weight("v.position_embd.weight", self._table_side**2, tower.width)
        for corner, share in _CORNERS:
            x = g(ops.Add(x, g(ops.WeightedSum(g(ops.Lookup(table, corner)), share))))

        rotate = rotation(tower, g, ROPE_BASE, axes=(0, 1), gap=tower.head_size // 2)
        features = {}
        for index, layer in enumerate(layers(tower, g)):
            x = encoder_layer(tower, g, layer, x, rotate)
            if tower.has(f"v.deepstack.{index}.fc1.weight"):
                features[f"v.deepstack.{index}"] = x
        self.graph = g.finish(layer_norm(tower, g, "v.post_ln", x), *features.values())
        self.levels = len(self.graph.outputs)

        g, width = Builder("merger.", g.layer), pixels.merge**2 * tower.width
        self._merged = [token_rows(f"merged{level}", width) for level in range(self.levels)]
        outputs = [mlp(tower, g, "mm.0", "mm.2", self._merged[0], self.text_width, exact=True)]
        for module, merged in zip(features, self._merged[1:], strict=True):
            y = layer_norm(tower, g, f"{module}.norm", merged)
            up, down = f"{module}.fc1", f"{module}.fc2"
            outputs.append(mlp(tower, g, up, down, y, self.text_width, exact=True))
        self.branches = {"merger": g.finish(*outputs)}

    def layout(self, size: tuple[int, int]) -> list[str | Grid]:
        return [self._grid(size)]

    def encode(self, picture: "Image", run: Run) -> Array:
        inputs = self._pixels.inputs(picture, self._grid(picture.size))
        patches = run(inputs | dict(self._corners(inputs[POSITIONS])))
        levels = zip(self._merged, self.graph.outputs, strict=True)
        results = run({own: patches[x].reshape(-1, own.width) for own, x in levels}, "merger")
        return np.hstack([results[output] for output in self.branches["merger"].outputs])

    def _grid(self, size: tuple[int, int]) -> Grid:
        """The nearest whole tokens, scaled into the bounds if they lie outside."""
        (width, height), side, most = size, self._pixels.token_side, self.most_tokens
        rows, columns = round(height / side), round(width / side)
        if rows * columns < self._least:
            growth = sqrt(self._least * side**2 / (height * width))
            rows, columns = (ceil(length * growth / side) for length in (height, width))
        if rows * columns > most:
            excess = sqrt(height * width / (most * side**2))
            # A sliver is one token thick, and is squeezed to stay within the limit.
            rows, columns = (
                min(max(floor(length / excess / side), 1), most) for length in (height, width)
            )
        return Grid(rows, columns)

    def _corners(self, positions: Array) -> Iterator[tuple[Tensor, Array]]:
        """Bilinear interpolation, with the table's corners on the picture's."""
        last = self._table_side - 1
        exact = positions * last / np.maximum(positions.max(axis=0), 1)
        before = exact.astype(np.int32)
        for (corner, share), step in zip(_CORNERS, product((0, 1), repeat=2), strict=True):
            rows, columns = np.minimum(before + step, last).T
            shares = np.where(step, exact - before, 1 - (exact - before))
            yield corner, (rows * self._table_side + columns).astype(np.int32)
            yield share, shares.prod(axis=1, keepdims=True).astype(np.float32)
