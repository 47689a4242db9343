"""A file's sizes and weights, checked against each other as an architecture asks for them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import isfinite

import numpy as np

from ggplug.errors import ModelError
from ggplug.formats.metadata import Metadata
from ggplug.formats.reencode import fold_scales
from ggplug.graph import Weight
from ggplug.models.kit.adapters import Adapter

# Sizes and positions are 32-bit numbers in kernels.
MAX_SIZE = 2**30


class Checkpoint:
    """Keys are given without the architecture's prefix. Defaults are llama.cpp's."""

    def __init__(
        self, architecture: str, metadata: Metadata, weights: Mapping[str, Weight]
    ) -> None:
        self.architecture = architecture
        self._metadata = metadata
        self._weights = fold_scales(weights)
        self._used: set[str] = set()
        self.head: Checkpoint | None = None
        """The prediction head that is to run with it."""
        self.pooling: str | None = None
        """How its tokens' states become one vector or score, if it is to run as an encoder."""
        self.adapters: Sequence[Adapter] = ()
        self.image_levels = 0
        """If it is to see, how many vectors it gets for each row of an image."""

        if "prism.hadamard.version" in metadata:
            raise ModelError("ggplug cannot run weights that prism.hadamard has rotated")
        self.context = self.size("context_length")
        # The last blocks may be a prediction head. In some heads' own files, all of them are.
        blocks = self.size("block_count")
        self.layers = max(blocks - self.size("nextn_predict_layers", 0, least=0), 0) or blocks
        self.width = self.size("embedding_length")
        even_share = self.width // self.size("attention.head_count", layer=0)
        self.key_size = self.size("attention.key_length", even_share)
        self.value_size = self.size("attention.value_length", even_share)
        self.eps = self.number("attention.layer_norm_rms_epsilon")

    @property
    def vocabulary(self) -> int:
        return (*self._find("token_embd.weight").shape, 0)[0]

    @property
    def embedding(self) -> Weight:
        return self.weight("token_embd.weight", self.vocabulary, self.width)

    @property
    def output(self) -> Weight:
        return self.optional("output.weight", self.vocabulary, self.width) or self.embedding

    def size(
        self, key: str, default: int | None = None, *, least: int = 1, layer: int | None = None
    ) -> int:
        """Given a `layer`, the key may also be an array with an entry for each layer."""
        name = f"{self.architecture}.{key}"
        if layer is not None and self.is_array(key):
            values = self._metadata.numbers(name)
            if len(values) < max(self.layers, layer + 1) or values.dtype.kind == "f":
                raise ModelError(f"{name} must have an integer for each of {self.layers} layers")
            value = int(values[layer])
        else:
            value = self._metadata.integer(name, default)
        if not least <= value <= MAX_SIZE:
            raise ModelError(f"{name} is {value}, not in {least} to {MAX_SIZE:,}")
        return value

    def sizes(self, key: str) -> list[int]:
        return [int(size) for size in self._metadata.numbers(f"{self.architecture}.{key}")]

    def is_array(self, key: str) -> bool:
        return isinstance(self._metadata.get(f"{self.architecture}.{key}"), np.ndarray)

    def flag(self, key: str, default: bool) -> bool:
        return self._metadata.flag(f"{self.architecture}.{key}", default)

    def number(self, key: str, default: float | None = None) -> float:
        value = self._metadata.number(f"{self.architecture}.{key}", default)
        if not (isfinite(value) and value >= 0):
            raise ModelError(f"{self.architecture}.{key} is {value}, not a number from 0 up")
        return value

    def text(self, key: str, default: str) -> str:
        return self._metadata.text(f"{self.architecture}.{key}", default)

    def weight(self, name: str, *shape: int) -> Weight:
        weight = self._find(name)
        # llama-quantize drops leading dimensions of 1.
        fits = (1,) * len(shape) + weight.shape == (1,) * len(weight.shape) + shape
        if not (fits and all(0 < size <= MAX_SIZE for size in shape)):
            raise ModelError(f"{name} has shape {weight.shape}, but the metadata implies {shape}")
        self._used.add(name)
        return replace(weight, shape=shape)

    def optional(self, name: str, *shape: int) -> Weight | None:
        return self.weight(name, *shape) if self.has(name) else None

    def has(self, name: str) -> bool:
        return name in self._weights

    def shape(self, name: str) -> tuple[int, ...]:
        """For a tensor whose size no key gives."""
        return self._find(name).shape

    def skip(self, name: str) -> None:
        """For a tensor that files may hold and that the model never reads."""
        self._used.add(name)

    def require_layers_used(self) -> None:
        """A stray tensor in a layer is a feature that we would silently leave out.

        Tensors outside the layers, such as a vision tower's, do no harm.
        """
        for name in self._weights:
            layer = re.match(r"blk\.([0-9]{1,9})\.", name)
            matters = int(layer[1]) < self.layers if layer else name.startswith("output.")
            if matters and name not in self._used:
                raise ModelError(f"the tensor {name} has no place in ggplug's {self.architecture}")

    def _find(self, name: str) -> Weight:
        if name not in self._weights:
            alone = "" if self._weights else "; the file holds no weights at all"
            raise ModelError(f"the model lacks the tensor {name}{alone}")
        return self._weights[name]
