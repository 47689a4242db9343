"""A file's sizes and weights, checked against each other as an architecture asks for them."""

import re
from collections.abc import Mapping
from math import isfinite

from ggplug.errors import ModelError
from ggplug.formats.metadata import Metadata
from ggplug.graph import Weight

# Sizes and positions are 32-bit numbers in kernels.
MAX_SIZE = 2**30


class Checkpoint:
    """Keys are given without the architecture's prefix. Defaults are llama.cpp's."""

    def __init__(
        self, architecture: str, metadata: Metadata, weights: Mapping[str, Weight]
    ) -> None:
        self.architecture = architecture
        self._metadata = metadata
        self._weights = weights
        self._used: set[str] = set()

        self.context = self.size("context_length")
        self.layers = self.size("block_count")
        self.width = self.size("embedding_length")
        self.feed_forward = self.size("feed_forward_length")
        self.heads = self.size("attention.head_count")
        self.kv_heads = self.size("attention.head_count_kv", self.heads)
        self.key_size = self.size("attention.key_length", self.width // self.heads)
        self.value_size = self.size("attention.value_length", self.width // self.heads)
        self.eps = self.number("attention.layer_norm_rms_epsilon")
        if self.heads % self.kv_heads:
            raise ModelError(f"{self.heads} heads cannot share {self.kv_heads} key-value heads")
        embedding = self._find("token_embd.weight")
        self.vocabulary = embedding.shape[0] if embedding.shape else 0

    def size(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        value = self._metadata.integer(f"{self.architecture}.{key}", default)
        if not least <= value <= MAX_SIZE:
            raise ModelError(
                f"{self.architecture}.{key} is {value}, not in {least} to {MAX_SIZE:,}"
            )
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self._metadata.number(f"{self.architecture}.{key}", default)
        if not (isfinite(value) and value >= 0):
            raise ModelError(f"{self.architecture}.{key} is {value}, not a number from 0 up")
        return value

    def text(self, key: str, default: str) -> str:
        return self._metadata.text(f"{self.architecture}.{key}", default)

    def weight(self, name: str, *shape: int) -> Weight:
        weight = self._find(name)
        if weight.shape != shape or not all(0 < size <= MAX_SIZE for size in shape):
            raise ModelError(f"{name} has shape {weight.shape}, but the metadata implies {shape}")
        self._used.add(name)
        return weight

    def optional(self, name: str, *shape: int) -> Weight | None:
        return self.weight(name, *shape) if name in self._weights else None

    def require_layers_used(self) -> None:
        """A stray tensor in a layer is a feature that we would silently leave out.

        Tensors outside the layers, such as a vision tower's, do no harm.
        """
        for name in self._weights:
            layer = re.match(r"blk\.([0-9]{1,9})\.", name)
            if layer and int(layer[1]) < self.layers and name not in self._used:
                raise ModelError(f"the tensor {name} has no place in ggplug's {self.architecture}")

    def _find(self, name: str) -> Weight:
        if name not in self._weights:
            alone = "" if self._weights else "; the file holds no weights at all"
            raise ModelError(f"the model lacks the tensor {name}{alone}")
        return self._weights[name]
