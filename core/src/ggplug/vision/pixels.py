"""Cuts a picture into a tower's inputs.

Patches go token by token, and row by row within a token. Attention does not mind the order, and
the patches that are merged into one token are then adjacent rows.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ggplug.graph import Array, DType, Extent, Tensor
from ggplug.vision.projector import Grid

if TYPE_CHECKING:
    from PIL.Image import Image

# llama.cpp's name for a filter -> Pillow's number, which processors' settings use too.
FILTERS = {"lanczos": 1, "bilinear": 2, "bicubic": 3}

SPANS = Tensor("spans", DType.I32, Extent.TOKENS, (2,))
POSITIONS = Tensor("positions", DType.I32, Extent.TOKENS, (2,))
"""A patch's row and column."""
POOLS = Tensor("pools", DType.I32, Extent.OUTPUTS, (2,))
"""The span of each token's patches."""


@dataclass(frozen=True, eq=False)
class Pixels:
    """A token is `merge` patches a side, and a patch is `patch` pixels a side."""

    patch: int
    merge: int
    resampling: str
    mean: Array
    deviation: Array

    @property
    def token_side(self) -> int:
        return self.patch * self.merge

    @property
    def patches(self) -> Tensor:
        """A row holds a patch's red values, then its green, then its blue."""
        return Tensor("patches", DType.F32, Extent.TOKENS, (3 * self.patch**2,))

    def limits(self, tokens: int) -> dict[Extent, int]:
        return {Extent.TOKENS: tokens * self.merge**2, Extent.OUTPUTS: tokens}

    def resized(self, picture: "Image", size: tuple[int, int]) -> "Image":
        return picture.resize(size, FILTERS[self.resampling])

    def inputs(self, picture: "Image", grid: Grid) -> dict[Tensor, Array]:
        """The patches of the picture, stretched to fill the grid, and where each one lies."""
        merge, patch = self.merge, self.patch
        size = grid.columns * self.token_side, grid.rows * self.token_side
        colours = np.asarray(self.resized(picture, size))
        colours = colours.reshape(grid.rows, merge, patch, grid.columns, merge, patch, 3)
        colours = colours.transpose(0, 3, 1, 4, 6, 2, 5).reshape(-1, 3, patch**2)
        values = (colours / np.float32(255) - self.mean[:, None]) / self.deviation[:, None]

        places = np.indices((grid.rows * merge, grid.columns * merge), np.int32)
        places = places.reshape(2, grid.rows, merge, grid.columns, merge).transpose(1, 3, 2, 4, 0)
        count = len(values)
        starts = np.arange(0, count, merge**2, dtype=np.int32)
        return {
            self.patches: np.ascontiguousarray(values.reshape(count, -1)),
            POSITIONS: np.ascontiguousarray(places.reshape(count, 2)),
            SPANS: np.full((count, 2), (0, count), np.int32),
            POOLS: np.stack([starts, starts + merge**2], axis=1),
        }
