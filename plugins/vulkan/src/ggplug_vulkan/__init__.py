"""The Vulkan backend, for AMD, Intel, NVIDIA and mobile GPUs."""

from collections.abc import Mapping, Sequence
from typing import Any

from ggplug.backend import Backend, Device, DeviceInfo, DeviceKind, Option, hookimpl

__all__ = ["ggplug_backend"]


class VulkanBackend(Backend):
    """Listing asks the Vulkan loader, and only opening a device imports a runtime."""

    name = "vulkan"
    interface_versions = (1,)
    kinds = (DeviceKind.GPU, DeviceKind.SOFTWARE)
    options = (
        Option(
            "vulkan_features",
            ("--vulkan-features",),
            str,
            "a comma list of subgroups, f16, dots and matrices, or none (default: the GPU's)",
        ),
        Option(
            "vulkan_runtime",
            ("--vulkan-runtime",),
            str,
            "wgpu, or dawn, which needs ggplug[dawn] and uses the matrix units (default: wgpu)",
        ),
    )

    def devices(self, options: Mapping[str, Any]) -> Sequence[DeviceInfo]:
        from ggplug_vulkan._adapters import describe, ranked

        return [describe(gpu, *_choices(options)) for gpu in ranked()]

    def open(self, index: int, options: Mapping[str, Any]) -> Device:
        from ggplug_vulkan._adapters import open_adapter, ranked

        return open_adapter(ranked(), index, *_choices(options))


def _choices(options: Mapping[str, Any]) -> tuple[str | None, str | None]:
    return options.get("vulkan_features"), options.get("vulkan_runtime")


@hookimpl
def ggplug_backend() -> Backend:
    return VulkanBackend()
