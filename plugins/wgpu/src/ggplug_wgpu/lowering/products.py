"""What the mat-vec and the GEMMs share: a product with one weight, and how its type is read."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from ggplug.backend import CODEBOOK_TYPES
from ggplug.graph import Activation, DType, Tensor, Weight
from ggplug_wgpu._kernels import Kernel
from ggplug_wgpu._layout import VECTOR_BYTES, row_bytes
from ggplug_wgpu._settings import Feature, Settings
from ggplug_wgpu.lowering.rows import ACTIVATIONS
from ggplug_wgpu.lowering.site import Site


class Ending(IntEnum):
    STORE = 0
    ADD_RESIDUAL = 1
    GATE_IN_PLACE = 2
    GATE_PAIRS = 3


@dataclass(frozen=True)
class Product:
    weight: Weight
    y: Tensor
    bias: Weight | None = None
    residual: Tensor | None = None
    gate: Activation | None = None
    """If set, the previous product's y is the gate of this one."""

    def ending(self) -> dict[str, Any]:
        if self.gate:
            activation = ACTIVATIONS.index(self.gate)
            return {"ending": Ending.GATE_IN_PLACE, "activation": activation}
        return {"ending": Ending.ADD_RESIDUAL, "residual": self.residual} if self.residual else {}


def is_int8(weight: Weight, settings: Settings) -> bool:
    """Whether products with this weight round the activations to int8."""
    quantized = len(weight.shape) > 1 and weight.dtype.block_size > 1
    return quantized and Feature.DOTS in settings.features


def unpacking(dtype: DType) -> tuple[str, dict[str, int | str]]:
    """The files that unpack a type, and their constants."""
    if dtype.block_size > 1:
        shared = "formats/blocks" + " formats/codebook" * (dtype in CODEBOOK_TYPES)
        return f"formats/{dtype.name.lower()} {shared}", {}
    return "formats/floats", {"BITS": 8 * dtype.block_bytes, "BRAIN": dtype is DType.BF16}


def geometry(weight: Weight) -> dict[str, Any]:
    sizes = {"width": weight.shape[-1], "row_vectors": row_bytes(weight) // VECTOR_BYTES}
    return sizes | ({"codebook": weight.dtype} if weight.dtype in CODEBOOK_TYPES else {})


def product_kernel(files: str, weight: Weight, site: Site, **constants: int | str) -> Kernel:
    formats, own = unpacking(weight.dtype)
    arithmetic = "int8" if is_int8(weight, site.settings) else "float"
    files = f"{files} input_{{0}} product_{{0}} {formats} results activations".format(arithmetic)
    return site.kernel(files, **constants, **own)
