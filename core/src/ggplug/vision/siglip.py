"""SigLIP: a vision transformer for square pictures of one size, with learned positions."""

from typing import TYPE_CHECKING

from ggplug.errors import ModelError
from ggplug.graph import Array, Builder, Tensor, ops
from ggplug.vision.blocks import encoder_layer, indices, layer_norm, layers
from ggplug.vision.pixels import POSITIONS, Pixels
from ggplug.vision.projector import Grid
from ggplug.vision.tower import Tower

if TYPE_CHECKING:
    from PIL.Image import Image

_PLACES = indices("places")


class Siglip:
    """Adds the encoder to `g`. It sees `side` pixels a side, which make a `grid` of tokens."""

    def __init__(self, tower: Tower, g: Builder, pixels: Pixels) -> None:
        self._pixels = pixels
        self.side = tower.size("image_size")
        # Pixels past the last whole patch are never seen, as in SigLIP's 384 with patches of 14.
        self._patches_across = across = self.side // pixels.patch
        if across == 0 or across % pixels.merge:
            raise ModelError(
                f"a picture of {self.side} pixels a side does not divide into tokens of "
                f"{pixels.merge} × {pixels.merge} patches of {pixels.patch} pixels"
            )
        self.grid = Grid(across // pixels.merge, across // pixels.merge)
        self.tokens = self.grid.rows * self.grid.columns

        places = tower.weight("v.position_embd.weight", across**2, tower.width)
        kernel = tower.kernel("v.patch_embd.weight")
        x = g(ops.MatmulAdd(pixels.patches, kernel, tower.weight("v.patch_embd.bias", tower.width)))
        x = g(ops.Add(x, g(ops.Lookup(places, _PLACES))))
        for layer in layers(tower, g):
            x = encoder_layer(tower, g, layer, x)
        self.output = layer_norm(tower, g, "v.post_ln", x)  # (P, D)

    def inputs(self, picture: "Image") -> dict[Tensor, Array]:
        seen = self._patches_across * self._pixels.patch
        square = self._pixels.resized(picture, (self.side, self.side)).crop((0, 0, seen, seen))
        inputs = self._pixels.inputs(square, self.grid)
        rows, columns = inputs[POSITIONS].T
        return inputs | {_PLACES: rows * self._patches_across + columns}
