"""Asks the Vulkan loader what wgpu does not tell: why there is no GPU, and each one's memory."""

import ctypes
import os
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from typing import Any

from ggplug.backend import Memory, Unavailable, host_memory

LIBRARY = {"win32": "vulkan-1.dll", "darwin": "libvulkan.1.dylib", "android": "libvulkan.so"}.get(
    sys.platform, "libvulkan.so.1"
)
LOADER_REMEDY = (
    "Install libvulkan1 (Debian, Ubuntu), vulkan-loader (Fedora) or vulkan-icd-loader (Arch). "
    "On Windows it comes with the GPU's driver, and on a Mac use the metal plugin."
)
DRIVER_PACKAGES = (
    "mesa-vulkan-drivers for AMD and Intel (vulkan-radeon or vulkan-intel on Arch), "
    "or NVIDIA's own driver (nvidia-vulkan-icd on Debian)"
)
# What the driver, the pipelines and the desktop may still take of a card's memory.
RESERVE_BYTES = 384 << 20

# Numbers from vulkan_core.h. The offsets are those of a 64-bit process.
VERSION_1_1, VERSION_1_3 = 1 << 22 | 1 << 12, 1 << 22 | 3 << 12
INSTANCE_CREATE_INFO = 1
PROPERTIES_2, MEMORY_PROPERTIES_2 = 1_000_059_001, 1_000_059_006
MEMORY_BUDGET, DOT_PRODUCT_PROPERTIES = 1_000_237_000, 1_000_280_001
# NVIDIA's and AMD's structures that count a GPU's cores, and where in them the count is.
CORE_COUNTS = {1_000_154_001: 16, 1_000_227_000: 20}
DEVICE_LOCAL = 1
HEADER = 16
HEAP_COUNT, HEAPS, MAX_HEAPS = HEADER + 260, HEADER + 264, 16
PACKED_SIGNED_DOTS = HEADER + 16
# Room for the largest of these structures.
STRUCTURE_BYTES = 1024


class Kind(IntEnum):
    OTHER = 0
    INTEGRATED = 1
    DISCRETE = 2
    VIRTUAL = 3
    SOFTWARE = 4


@dataclass(frozen=True)
class PhysicalDevice:
    name: str
    kind: Kind
    vendor_id: int
    device_id: int
    memory: Memory
    has_fast_dots: bool
    cores: int = 0
    """Its multiprocessors or compute units, where the driver tells."""


@contextmanager
def quiet_layers() -> Iterator[None]:
    """Mesa's layer that orders GPUs looks for a Wayland display, and complains without one."""
    names = ("XDG_RUNTIME_DIR", "MESA_VK_DEVICE_SELECT", "DRI_PRIME", "NODEVICE_SELECT")
    if any(name in os.environ for name in names):
        yield
        return
    os.environ["NODEVICE_SELECT"] = "1"
    try:
        yield
    finally:
        os.environ.pop("NODEVICE_SELECT", None)


def physical_devices() -> list[PhysicalDevice]:
    """In the loader's order, with the memory that is free now."""
    vulkan, handles = _instance()
    return [_describe(vulkan, handle) for handle in handles]


@cache
def _instance() -> tuple[Any, list[ctypes.c_void_p]]:
    """Kept for the life of the process, since making one starts every driver."""
    try:
        vulkan = ctypes.CDLL(LIBRARY)
    except OSError:
        raise Unavailable(f"the Vulkan loader, {LIBRARY}, is missing", LOADER_REMEDY) from None
    application = ctypes.create_string_buffer(struct.pack("IPPIPII", 0, 0, 0, 0, 0, 0, VERSION_1_3))
    fields = (INSTANCE_CREATE_INFO, 0, 0, ctypes.addressof(application), 0, 0, 0, 0)
    instance, count, handles = ctypes.c_void_p(), ctypes.c_uint32(), []
    with quiet_layers():
        if not vulkan.vkCreateInstance(
            struct.pack("IPIPIPIP", *fields), None, ctypes.byref(instance)
        ):
            vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), None)
            found = (ctypes.c_void_p * count.value)()
            vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), found)
            handles = [ctypes.c_void_p(address) for address in found[: count.value]]
    handles = [handle for handle in handles if _api_version(vulkan, handle) >= VERSION_1_1]
    if not handles:
        raise Unavailable(
            "the Vulkan loader is installed, but no driver offers a device with Vulkan 1.1",
            f"Install {DRIVER_PACKAGES}.",
        )
    return vulkan, handles


def _api_version(vulkan: Any, handle: ctypes.c_void_p) -> int:
    properties = ctypes.create_string_buffer(STRUCTURE_BYTES)
    vulkan.vkGetPhysicalDeviceProperties(handle, properties)
    return int(struct.unpack_from("I", properties)[0])


def _ask(function: Any, handle: ctypes.c_void_p, kind: int, extension: int) -> tuple[bytes, bytes]:
    """A structure and one that extends it. A driver that lacks the extension leaves it zero."""
    extra = ctypes.create_string_buffer(struct.pack("I", extension), STRUCTURE_BYTES)
    head = struct.pack("IP", kind, ctypes.addressof(extra))
    main = ctypes.create_string_buffer(head, STRUCTURE_BYTES)
    function(handle, main)
    return main.raw, extra.raw


def _describe(vulkan: Any, handle: ctypes.c_void_p) -> PhysicalDevice:
    ask = vulkan.vkGetPhysicalDeviceProperties2
    properties, dots = _ask(ask, handle, PROPERTIES_2, DOT_PRODUCT_PROPERTIES)
    vendor_id, device_id, kind, name = struct.unpack_from("8xIII256s", properties, HEADER)
    cores = max(
        struct.unpack_from("I", _ask(ask, handle, PROPERTIES_2, extension)[1], offset)[0]
        for extension, offset in CORE_COUNTS.items()
    )
    ask = vulkan.vkGetPhysicalDeviceMemoryProperties2
    memory = usable_memory(Kind(kind), *_ask(ask, handle, MEMORY_PROPERTIES_2, MEMORY_BUDGET))
    has_fast_dots = bool(struct.unpack_from("I", dots, PACKED_SIGNED_DOTS)[0])
    name = name.partition(b"\0")[0].decode(errors="replace")
    return PhysicalDevice(name, Kind(kind), vendor_id, device_id, memory, has_fast_dots, cores)


def usable_memory(kind: Kind, properties: bytes, budgets: bytes) -> Memory:
    """A card's largest device-local heap. An integrated GPU is also limited by the host's free
    memory, and a software one has the host's memory."""
    if kind is Kind.SOFTWARE:
        return host_memory()
    heaps = []
    for i in range(struct.unpack_from("I", properties, HEAP_COUNT)[0]):
        size, flags = struct.unpack_from("QI", properties, HEAPS + 16 * i)
        (budget,) = struct.unpack_from("Q", budgets, HEADER + 8 * i)
        (used,) = struct.unpack_from("Q", budgets, HEADER + 8 * (MAX_HEAPS + i))
        if flags & DEVICE_LOCAL:
            heaps.append((size, max((budget or size) - used - RESERVE_BYTES, 0)))
    total, free = max(heaps)
    if kind is not Kind.INTEGRATED:
        return Memory(total, free)
    return Memory(total, min(free, host_memory().free), is_host=True)
