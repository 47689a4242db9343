"""An `mmproj` file's sizes and weights, checked against each other as a family asks for them."""

import re
from collections.abc import Mapping
from dataclasses import replace
from math import isfinite, isnan, prod

import numpy as np

from ggplug.errors import ModelError
from ggplug.formats.metadata import Metadata
from ggplug.graph import Array, Weight
from ggplug.models.kit.checkpoint import MAX_SIZE
from ggplug.vision.pixels import FILTERS, Pixels

# The most that Qwen's processor gives a picture.
MAX_TOKENS = 16_384
# Published towers merge 2 to 4 patches a side.
MAX_MERGE = 16


class Tower:
    """Keys are given without `clip.vision.`. The token bounds are the user's, if any."""

    def __init__(
        self,
        metadata: Metadata,
        weights: Mapping[str, Weight],
        min_tokens: int | None,
        max_tokens: int | None,
    ) -> None:
        self._metadata = metadata
        self._weights = weights
        self._used: set[str] = set()
        self.min_tokens = min_tokens
        self.max_tokens = max_tokens

        self.layers = self.size("block_count")
        self.width = self.size("embedding_length")
        self.patch = self.size("patch_size")
        self.heads = self.size("attention.head_count")
        if self.width % self.heads:
            raise ModelError(f"{self.heads} heads do not divide the tower's width of {self.width}")
        self.head_size = self.width // self.heads
        self.eps = metadata.number("clip.vision.attention.layer_norm_epsilon")
        if not (isfinite(self.eps) and self.eps >= 0):
            raise ModelError(
                f"the tower's layer_norm_epsilon is {self.eps}, not a number from 0 up"
            )
        if metadata.flag("clip.use_silu", False):
            raise ModelError("clip.use_silu is set, but towers of this type use GELU")

    def size(
        self, key: str, default: int | None = None, *, least: int = 1, most: int = MAX_SIZE
    ) -> int:
        value = self._metadata.integer(f"clip.vision.{key}", default)
        if not least <= value <= most:
            raise ModelError(f"clip.vision.{key} is {value}, not in {least} to {most:,}")
        return value

    def pixels(self, merge_key: str, merge: int, resampling: str) -> Pixels:
        """`merge` and `resampling` are the family's, for a file that does not say."""
        resampling = self._metadata.text("clip.vision.image_resize_algo", resampling)
        if resampling not in FILTERS:
            raise ModelError(f"unknown clip.vision.image_resize_algo {resampling!r:.60}")
        mean, deviation = self._colours("image_mean"), self._colours("image_std")
        if not deviation.all():
            raise ModelError("clip.vision.image_std holds a zero")
        merge = self.size(merge_key, merge, most=MAX_MERGE)
        return Pixels(self.patch, merge, resampling, mean, deviation)

    def token_bounds(self, pixels: Pixels, least: int, most: int) -> tuple[int, int]:
        """The user's bounds, else the file's, else these. A default gives way to the user."""
        area = pixels.token_side**2
        least, most = (
            min(self.size(key, 0, least=0) // area or default, MAX_TOKENS)
            for key, default in (("image_min_pixels", least), ("image_max_pixels", most))
        )
        most = self.max_tokens or max(most, self.min_tokens or 1)
        return self.min_tokens or min(least, most), most

    def has(self, name: str) -> bool:
        return name in self._weights

    def extent(self, name: str, axis: int) -> int:
        """One of a weight's sizes, for those that published metadata leaves out or gets wrong."""
        return (1, 1, *self._find(name).shape)[axis]

    def weight(self, name: str, *shape: int) -> Weight:
        weight = self._find(name)
        # Some writers drop leading dimensions of 1.
        fits = (1,) * len(shape) + weight.shape == (1,) * len(weight.shape) + shape
        if not (fits and all(0 < size <= MAX_SIZE for size in shape)):
            raise ModelError(f"{name} has shape {weight.shape}, but the metadata implies {shape}")
        self._used.add(name)
        return replace(weight, shape=shape)

    def kernel(self, name: str) -> Weight:
        """A convolution whose stride is its size, as a matrix over whole patches."""
        shape = 3, self.patch, self.patch
        return replace(self.weight(name, self.width, *shape), shape=(self.width, prod(shape)))

    def scalar(self, name: str, default: float) -> float:
        """It is read at once, since ops take it as an attribute."""
        value = float(self.weight(name, 1).floats()[0]) if self.has(name) else default
        if isnan(value):
            raise ModelError(f"{name} is not a number; the file is damaged")
        return value

    def require_layers_used(self) -> None:
        """A stray tensor in a layer is a feature that we would silently leave out."""
        for name in self._weights:
            layer = re.match(r"v\.(?:blk|deepstack)\.([0-9]{1,9})\.", name)
            matters = int(layer[1]) < self.layers if layer else name.startswith("v.pre_ln.")
            if matters and name not in self._used:
                raise ModelError(f"the tensor {name} has no place in a tower of this type")

    def _colours(self, key: str) -> Array:
        values = self._metadata.numbers(f"clip.vision.{key}")
        if len(values) != 3 or not (np.abs(values) <= np.finfo(np.float32).max).all():
            raise ModelError(f"clip.vision.{key} must be three finite numbers")
        return values.astype(np.float32)

    def _find(self, name: str) -> Weight:
        if name not in self._weights:
            raise ModelError(f"the projector lacks the tensor {name}")
        return self._weights[name]
