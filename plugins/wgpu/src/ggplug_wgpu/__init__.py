"""WGSL kernels and their runtime, which the Vulkan and Metal plugins share. It has no backend."""

from ggplug_wgpu._open import adapters, open_device
from ggplug_wgpu._settings import (
    Adapter,
    Api,
    Feature,
    MatrixShape,
    Runtime,
    Settings,
    Tile,
    Tuning,
    parse_features,
    parse_runtime,
)

__all__ = [
    "Adapter",
    "Api",
    "Feature",
    "MatrixShape",
    "Runtime",
    "Settings",
    "Tile",
    "Tuning",
    "adapters",
    "open_device",
    "parse_features",
    "parse_runtime",
]
