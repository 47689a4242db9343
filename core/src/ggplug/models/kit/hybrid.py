"""Models whose layers are of several kinds, in an order that a file gives layer by layer."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from ggplug.errors import InputError, ModelError
from ggplug.graph import Array
from ggplug.models.kit.shape import Shape, Sizes
from ggplug.models.kit.tensors import Source, Tensors, Wanted, read_tensor

# The kinds of layer, in Nemotron's letters.
RECURRENT, ATTENTION, DENSE, SPARSE = "M*-E"
_KINDS = {
    **dict.fromkeys(("conv", "mamba", "linear_attention"), RECURRENT),
    **dict.fromkeys(("attention", "full_attention"), ATTENTION),
    "mlp": DENSE,
    "moe": SPARSE,
}


@dataclass(frozen=True)
class Hybrid(Sizes):
    """A `Shape.extra`. `kinds` has a letter for each layer, and repeats if there are more layers.

    The recurrent layers have a convolution of `taps` tokens.
    """

    kinds: str
    taps: int

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.kinds or set(self.kinds) - set(_KINDS.values()):
            raise InputError(f"{self.kinds!r:.60} is no order of layers")
        if self.taps < 2:
            raise InputError("a convolution needs two taps or more")

    def kind(self, layer: int) -> str:
        return self.kinds[layer % len(self.kinds)]


def by_layer(shape: Shape, sizes: dict[str, int]) -> Array:
    """A key with a size for the layers of some kinds, and 0 for the others."""
    return np.array([sizes.get(shape.extra.kind(i), 0) for i in range(shape.layers)], np.int32)


def read_kinds(types: object, layers: int, known: Collection[str] = (RECURRENT, ATTENTION)) -> str:
    """From config.json's `layer_types`."""
    kinds = [_KINDS.get(str(name), "?") for name in types] if isinstance(types, list) else []
    if len(kinds) != layers or not all(kind in known for kind in kinds):
        raise ModelError(f"layer_types = {types!r:.200} is not supported for {layers} layers")
    return "".join(kinds)


def read_recurrent(
    tensors: Tensors, wanted: Wanted, otherwise: Callable[[Tensors, Wanted], Source] = read_tensor
) -> Source:
    """GGUF has other shapes for taps and for each head's constants, and A for its logarithm."""
    shape = wanted.shape
    if re.search(r"conv(1d)?\.weight$", wanted.name):
        stored: tuple[int, ...] = (shape[0], 1, shape[-1])
    elif wanted.module in ("ssm_a", "ssm_d", "ssm_norm"):
        stored = (prod(shape),)
    else:
        return otherwise(tensors, wanted)
    source = read_tensor(tensors, replace(wanted, shape=stored))
    values = np.concatenate([*source.chunks]).reshape(shape)
    return Source(source.name, iter([-np.exp(values) if wanted.module == "ssm_a" else values]))
