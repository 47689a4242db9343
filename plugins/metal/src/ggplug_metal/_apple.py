"""What is the same on every Apple GPU."""

from ggplug.backend import Device, DeviceInfo, DeviceKind, Memory, Unavailable, host_memory
from ggplug_wgpu import (
    Adapter,
    Api,
    Feature,
    Settings,
    Tuning,
    adapters,
    open_device,
    parse_features,
    parse_runtime,
)

SIMD_GROUP = 32
# Apple's GPUs have no packed dot product.
FEATURES = frozenset(Feature) - {Feature.DOTS}
# Not measured. macOS ends a command buffer that holds up the display for a few tenths of a second,
# and wgpu may then wait for ever (gfx-rs/wgpu#9531). The bound has to suit the smallest M1.
TUNING = Tuning(busy_groups=256, submission_work=2**34)
# The system keeps a third of the memory, or a quarter where there is more than this.
LARGE_MEMORY = 36 << 30


def budget(host: Memory) -> Memory:
    """The GPU's part of the unified memory. What it uses cannot be swapped out."""
    total = host.total - host.total // (4 if host.total > LARGE_MEMORY else 3)
    return Memory(total, min(total, host.free), is_host=True)


def settings(features: str | None, runtime: str | None = None) -> Settings:
    library = parse_runtime(runtime)
    return Settings(
        budget(host_memory()).total,
        FEATURES if features is None else parse_features(features, library, Api.METAL),
        TUNING,
        subgroup_size=SIMD_GROUP,
        unified_memory=True,
    )


def metal_adapters(runtime: str | None) -> list[Adapter]:
    if found := adapters(Api.METAL, parse_runtime(runtime)):
        return found
    raise Unavailable(
        "Metal offers no GPU to this process",
        "Run outside the virtual machine or sandbox, or use -dev cpu.",
    )


def describe(features: str | None, runtime: str | None) -> list[DeviceInfo]:
    settings(features, runtime)  # Refuses a bad option before anything is opened.
    return [
        DeviceInfo(adapter.name, DeviceKind.GPU, budget(host_memory()))
        for adapter in metal_adapters(runtime)
    ]


def open_adapter(index: int, features: str | None, runtime: str | None) -> Device:
    return open_device(metal_adapters(runtime)[index], settings(features, runtime))
