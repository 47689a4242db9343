"""Gemma 3: SigLIP on the picture stretched to a square. A token is a mean of patches."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ggplug.graph import Array, Builder, DType, Weight, ops
from ggplug.vision.pixels import POOLS
from ggplug.vision.projector import Grid, Projector, Run
from ggplug.vision.siglip import Siglip
from ggplug.vision.tower import Tower

if TYPE_CHECKING:
    from PIL.Image import Image


class Gemma3(Projector):
    placeholder = "<start_of_image>"

    def __init__(self, tower: Tower) -> None:
        pixels = tower.pixels("projector.scale_factor", 4, "bilinear")
        g = Builder(layer=0)
        self._siglip = siglip = Siglip(tower, g, pixels)
        x = g(ops.SpanMean(siglip.output, POOLS))  # (T, D)

        self.text_width = tower.extent("mm.input_projection.weight", -1)
        norm = tower.weight("mm.soft_emb_norm.weight", tower.width)
        projection = tower.weight("mm.input_projection.weight", tower.width, self.text_width)
        self.graph = g.finish(g(ops.NormProject(x, norm, tower.eps, (_transposed(projection),))))
        self.most_tokens, self.limits = siglip.tokens, pixels.limits(siglip.tokens)

    def layout(self, size: tuple[int, int]) -> list[str | Grid]:
        return ["\n\n<start_of_image>", self._siglip.grid, "<end_of_image>\n\n"]

    def encode(self, picture: "Image", run: Run) -> Array:
        return run(self._siglip.inputs(picture))[self.graph.outputs[0]]


def _transposed(weight: Weight) -> Weight:
    """Blocks cannot be turned, so a quantized matrix becomes F32."""
    dtype = weight.dtype if weight.dtype.block_size == 1 else DType.F32
    source = _Transposed(weight, dtype, range(weight.shape[1]))
    return Weight(f"{weight.name}.T", dtype, weight.shape[::-1], source)


@dataclass(frozen=True)
class _Transposed:
    stored: Weight
    dtype: DType
    columns: range

    def read(self, rows: range) -> NDArray[np.uint8]:
        stored, columns = self.stored, self.columns[rows.start : rows.stop]
        data = stored.read() if self.dtype is stored.dtype else stored.floats()
        values = data.view(f"u{self.dtype.nbytes(1)}")[:, columns.start : columns.stop]
        return np.ascontiguousarray(values.T).view(np.uint8)

    def cut(self, name: str, rows: range) -> "_Transposed":
        return replace(self, columns=self.columns[rows.start : rows.stop])
