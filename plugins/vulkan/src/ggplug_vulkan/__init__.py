"""The Vulkan backend, for AMD, Intel, NVIDIA and mobile GPUs."""

from collections.abc import Mapping, Sequence
from typing import Any

from ggplug.backend import Backend, Device, DeviceInfo, DeviceKind, Option, hookimpl

__all__ = ["ggplug_backend"]


class VulkanBackend(Backend):
    """Listing asks the Vulkan loader, and only opening a device imports wgpu."""

    name = "vulkan"
    interface_versions = (1,)
    kinds = (DeviceKind.GPU, DeviceKind.SOFTWARE)
    options = (
        Option(
            "vulkan_features",
            ("--vulkan-features",),
            str,
            "a comma list of subgroups, f16 and dots, or none (default: what the GPU has)",
        ),
    )

    def devices(self, options: Mapping[str, Any]) -> Sequence[DeviceInfo]:
        from ggplug_vulkan._adapters import describe, ranked

        return [describe(gpu, options.get("vulkan_features")) for gpu in ranked()]

    def open(self, index: int, options: Mapping[str, Any]) -> Device:
        from ggplug_vulkan._adapters import open_adapter, ranked

        return open_adapter(ranked(), index, options.get("vulkan_features"))


@hookimpl
def ggplug_backend() -> Backend:
    return VulkanBackend()
