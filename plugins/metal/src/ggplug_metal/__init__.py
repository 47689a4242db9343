"""The Metal backend, for Apple Silicon."""

import platform
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from ggplug.backend import Backend, Device, DeviceInfo, DeviceKind, Option, Unavailable, hookimpl

__all__ = ["ggplug_backend"]


class MetalBackend(Backend):
    """Anywhere but on Apple Silicon, it says so and imports nothing."""

    name = "metal"
    interface_versions = (1,)
    kinds = (DeviceKind.GPU,)
    options = (
        Option(
            "metal_features",
            ("--metal-features",),
            str,
            "a comma list of subgroups, f16, dots and matrices, or none (default: all but dots)",
        ),
        Option(
            "metal_runtime",
            ("--metal-runtime",),
            str,
            "wgpu, or dawn, which needs ggplug[dawn] and uses the matrix units (default: wgpu)",
        ),
    )

    def devices(self, options: Mapping[str, Any]) -> Sequence[DeviceInfo]:
        _require_apple_silicon()
        from ggplug_metal._apple import describe

        return describe(options.get("metal_features"), options.get("metal_runtime"))

    def open(self, index: int, options: Mapping[str, Any]) -> Device:
        _require_apple_silicon()
        from ggplug_metal._apple import open_adapter

        return open_adapter(index, options.get("metal_features"), options.get("metal_runtime"))


def _require_apple_silicon() -> None:
    system: str = sys.platform
    if system != "darwin":
        raise Unavailable(
            f"Metal exists only on macOS, and this is {platform.system()}",
            "For a GPU here, install ggplug[vulkan] or ggplug[cuda].",
        )
    if platform.machine() != "arm64":
        raise Unavailable(
            f"the metal plugin needs Apple Silicon, and this Python is for {platform.machine()}",
            "On an M-series Mac, install an arm64 Python. On an Intel Mac, use -dev cpu.",
        )


@hookimpl
def ggplug_backend() -> Backend:
    return MetalBackend()
