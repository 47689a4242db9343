"""The plugin interface. A backend needs nothing from ggplug but this package and `ggplug.graph`."""

from ggplug.backend._find import FoundDevice, find_devices
from ggplug.backend._hooks import hookimpl
from ggplug.backend._interface import (
    INTERFACE_VERSION,
    Backend,
    Device,
    DeviceInfo,
    DeviceKind,
    Executable,
    Finished,
    Option,
    Pending,
    Precision,
    Support,
    Ticket,
)
from ggplug.backend._memory import Memory, host_memory
from ggplug.backend._op_device import OpDevice
from ggplug.backend._reference import ReferenceDevice
from ggplug.backend._self_test import find_fault
from ggplug.backend._work import Bindings, Part, Scratch, Slot, WeightSet
from ggplug.errors import DeviceError, DeviceLost, InputError, OutOfMemory, Unavailable

__all__ = [
    "INTERFACE_VERSION",
    "Backend",
    "Bindings",
    "Device",
    "DeviceError",
    "DeviceInfo",
    "DeviceKind",
    "DeviceLost",
    "Executable",
    "Finished",
    "FoundDevice",
    "InputError",
    "Memory",
    "OpDevice",
    "Option",
    "OutOfMemory",
    "Part",
    "Pending",
    "Precision",
    "ReferenceDevice",
    "Scratch",
    "Slot",
    "Support",
    "Ticket",
    "Unavailable",
    "WeightSet",
    "find_devices",
    "find_fault",
    "hookimpl",
    "host_memory",
]
