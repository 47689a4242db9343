"""Idefics 3 and SmolVLM: SigLIP on each tile of a picture, and then on a small copy of the whole.

A token is the projection of neighbouring patches, side by side.
"""

from collections.abc import Iterator
from math import ceil
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ggplug.graph import Array, Builder, ops
from ggplug.vision.blocks import token_rows
from ggplug.vision.projector import Grid, Projector, Run
from ggplug.vision.siglip import Siglip
from ggplug.vision.tower import Tower

if TYPE_CHECKING:
    from PIL.Image import Image

# Older files do not give the longest side. This is what the published processors have.
TILES_ACROSS = 4
# The processor's own limit, in pixels.
MAX_SIDE = 4096

_EDGE = "<fake_token_around_image>"


class _Tiling(NamedTuple):
    """The picture is scaled to `size`, and that is stretched to fill rows × columns tiles."""

    size: tuple[int, int]
    rows: int
    columns: int

    @property
    def is_split(self) -> bool:
        return self.rows * self.columns > 1


class Idefics3(Projector):
    placeholder = "<image>"

    def __init__(self, tower: Tower) -> None:
        self._pixels = pixels = tower.pixels("projector.scale_factor", 2, "lanczos")
        g = Builder(layer=0)
        self._siglip = siglip = Siglip(tower, g, pixels)
        self.graph = g.finish(siglip.output)

        self.text_width = tower.extent("mm.model.fc.weight", -2)
        self._merged = token_rows("merged", pixels.merge**2 * tower.width)
        projection = tower.weight("mm.model.fc.weight", self.text_width, self._merged.width)
        g = Builder("merger.", g.layer)
        self.branches = {"merger": g.finish(g(ops.Matmul(self._merged, projection)))}

        self.most_tokens, self.limits = siglip.tokens, pixels.limits(siglip.tokens)
        longest = tower.size("preproc_image_size", 0, least=0) or TILES_ACROSS * siglip.side
        self._longest, self._budget = min(longest, MAX_SIDE), tower.max_tokens

    def layout(self, size: tuple[int, int]) -> list[str | Grid]:
        tiling, grid = self._tiling(size), self._siglip.grid
        parts: list[str | Grid] = []
        if tiling.is_split:
            for row, column in np.ndindex(tiling.rows, tiling.columns):
                newline = "\n" if row and not column else ""
                parts += [f"{newline}{_EDGE}<row_{row + 1}_col_{column + 1}>", grid]
        gap = "\n\n" if parts else ""
        return [*parts, f"{gap}{_EDGE}<global-img>", grid, _EDGE]

    def encode(self, picture: "Image", run: Run) -> Array:
        (output,), embeddings = self.branches["merger"].outputs, []
        for tile in self._tiles(picture):
            patches = run(self._siglip.inputs(tile))[self._siglip.output]
            merged = patches.reshape(-1, self._merged.width)
            embeddings.append(run({self._merged: merged}, "merger")[output])
        return np.concatenate(embeddings)

    def _tiles(self, picture: "Image") -> Iterator["Image"]:
        tiling, side = self._tiling(picture.size), self._siglip.side
        picture = self._pixels.resized(picture, tiling.size)
        picture = self._pixels.resized(picture, (tiling.columns * side, tiling.rows * side))
        if tiling.is_split:
            for row, column in np.ndindex(tiling.rows, tiling.columns):
                left, top = column * side, row * side
                yield picture.crop((left, top, left + side, top + side))
        yield picture

    def _tiling(self, size: tuple[int, int]) -> _Tiling:
        """The processor's, or with a shorter longest side if that has too many tokens."""
        side = self._siglip.side
        tiling = _tiling(size, self._longest, side)
        while self._budget and tiling.is_split:
            if (tiling.rows * tiling.columns + 1) * self._siglip.tokens <= self._budget:
                break
            tiling = _tiling(size, (max(tiling.rows, tiling.columns) - 1) * side, side)
        return tiling


def _tiling(size: tuple[int, int], longest: int, side: int) -> _Tiling:
    """The divisions are in the processor's order, so that they round as its own do."""
    ratio = size[0] / size[1]
    shortest = int(longest / ratio if ratio >= 1 else longest * ratio)
    shortest = max(shortest + shortest % 2, 1)
    width, height = (longest, shortest) if ratio >= 1 else (shortest, longest)

    ratio, most = width / height, ceil(max(width, height) / side)
    fewest = max(ceil(int(most * side / ratio if ratio >= 1 else most * side * ratio) / side), 1)
    return _Tiling((width, height), *((fewest, most) if ratio >= 1 else (most, fewest)))
