"""Orders the GPUs, tunes for each, and finds it again among a runtime's adapters."""

from collections.abc import Sequence
from dataclasses import replace

from ggplug.backend import Device, DeviceInfo, DeviceKind, Unavailable
from ggplug_vulkan._loader import (
    DRIVER_PACKAGES,
    Kind,
    PhysicalDevice,
    physical_devices,
    quiet_layers,
)
from ggplug_wgpu import (
    Api,
    Feature,
    Settings,
    Tuning,
    adapters,
    open_device,
    parse_features,
    parse_runtime,
)

PREFERENCE = (Kind.DISCRETE, Kind.INTEGRATED, Kind.VIRTUAL, Kind.OTHER, Kind.SOFTWARE)
NVIDIA, AMD, INTEL, ARM, QUALCOMM, MESA = 0x10DE, 0x1002, 0x8086, 0x13B5, 0x5143, 0x10005

# No row has been tuned on a GPU. They follow from each design's registers and core count.
_MOBILE = Tuning(matvec_threads=64, matvec_rows=2, busy_groups=64, submission_work=2**33)
TUNINGS = {
    NVIDIA: Tuning(busy_groups=1024),
    AMD: Tuning(matvec_threads=256, matvec_rows=2),
    INTEL: Tuning(matvec_rows=2, busy_groups=256),
    ARM: _MOBILE,
    QUALCOMM: _MOBILE,
    MESA: Tuning(matvec_threads=64, matvec_rows=2, matrix_tiles=(64,), busy_groups=8),
}
# The workgroups of 128 threads that fill one core.
CORE_GROUPS = 8
# This includes entry-level cards, which are no faster than an integrated GPU.
DISCRETE_SUBMISSION_WORK = 2**36


def ranked() -> list[PhysicalDevice]:
    return sorted(physical_devices(), key=lambda gpu: PREFERENCE.index(gpu.kind))


def settings_for(gpu: PhysicalDevice, features: str | None, runtime: str | None = None) -> Settings:
    tuning = TUNINGS.get(gpu.vendor_id, _MOBILE)
    if gpu.kind is Kind.DISCRETE:
        tuning = replace(tuning, submission_work=DISCRETE_SUBMISSION_WORK)
    if gpu.cores:
        tuning = replace(tuning, busy_groups=CORE_GROUPS * gpu.cores)
    usual = frozenset(
        feature for feature in Feature if feature is not Feature.DOTS or gpu.has_fast_dots
    )
    library = parse_runtime(runtime)
    chosen = usual if features is None else parse_features(features, library, Api.VULKAN)
    return Settings(gpu.memory.total, chosen, tuning)


def describe(gpu: PhysicalDevice, features: str | None, runtime: str | None) -> DeviceInfo:
    settings_for(gpu, features, runtime)  # Refuses a bad option before anything is opened.
    if gpu.kind is not Kind.SOFTWARE:
        return DeviceInfo(f"{gpu.name}, {gpu.kind.name.lower()}", DeviceKind.GPU, gpu.memory)
    advice = "in software; a GPU needs mesa-vulkan-drivers or its maker's driver"
    return DeviceInfo(f"{gpu.name}, {advice}", DeviceKind.SOFTWARE, gpu.memory)


def open_adapter(
    gpus: Sequence[PhysicalDevice], index: int, features: str | None, runtime: str | None
) -> Device:
    gpu, library = gpus[index], parse_runtime(runtime)
    identity = gpu.name, gpu.vendor_id, gpu.device_id
    # Identical cards keep the loader's order in both lists.
    earlier = sum(
        (other.name, other.vendor_id, other.device_id) == identity for other in gpus[:index]
    )
    with quiet_layers():
        same = [
            adapter
            for adapter in adapters(Api.VULKAN, library)
            if (adapter.name, adapter.vendor_id, adapter.device_id) == identity
        ]
    if earlier >= len(same):
        raise Unavailable(
            f"{library} does not accept the Vulkan driver of {gpu.name}",
            f"Install or update {DRIVER_PACKAGES}.",
        )
    return open_device(same[earlier], settings_for(gpu, features, runtime))
