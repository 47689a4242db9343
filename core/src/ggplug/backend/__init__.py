"""The plugin interface. A backend needs nothing from ggplug but this package and `ggplug.graph`."""

from pathlib import Path

from ggplug.backend._buffer_device import BufferDevice
from ggplug.backend._compile_cache import cache_folder, compiled_once, part_key, write_whole
from ggplug.backend._find import FoundDevice, find_devices
from ggplug.backend._hooks import hookimpl
from ggplug.backend._interface import (
    ESTIMATE_SLACK,
    INTERFACE_VERSION,
    Backend,
    BlockEncoder,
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
from ggplug.backend._ledger import Held, Ledger
from ggplug.backend._mapped_file import MappedFile
from ggplug.backend._memory import Memory, host_memory
from ggplug.backend._op_device import OpDevice
from ggplug.backend._reference import ReferenceDevice
from ggplug.backend._self_test import find_fault, standalone
from ggplug.backend._tuning_plan import TuningPlan
from ggplug.backend._views import BLOCK_TYPES, CacheView, View
from ggplug.backend._work import Bindings, Part, Scratch, Slot, WeightSet
from ggplug.errors import DeviceError, DeviceLost, InputError, ModelError, OutOfMemory, Unavailable
from ggplug.graph._codebooks import CODEBOOK_TYPES, codebook

INCLUDE_FOLDER = Path(__file__).with_name("include")
"""Holds ggplug.h, ggplug_ops.h and ggplug_blocks.h."""

__all__ = [
    "BLOCK_TYPES",
    "CODEBOOK_TYPES",
    "ESTIMATE_SLACK",
    "INCLUDE_FOLDER",
    "INTERFACE_VERSION",
    "Backend",
    "Bindings",
    "BlockEncoder",
    "BufferDevice",
    "CacheView",
    "Device",
    "DeviceError",
    "DeviceInfo",
    "DeviceKind",
    "DeviceLost",
    "Executable",
    "Finished",
    "FoundDevice",
    "Held",
    "InputError",
    "Ledger",
    "MappedFile",
    "Memory",
    "ModelError",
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
    "TuningPlan",
    "Unavailable",
    "View",
    "WeightSet",
    "cache_folder",
    "codebook",
    "compiled_once",
    "find_devices",
    "find_fault",
    "hookimpl",
    "host_memory",
    "part_key",
    "standalone",
    "write_whole",
]
