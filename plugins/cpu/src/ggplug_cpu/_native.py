"""The compiled library, and the choices that it offers. native/api.h documents its calls."""

import ctypes
import platform
from functools import cache
from importlib import import_module
from itertools import count, takewhile
from numbers import Integral
from pathlib import Path
from typing import Any

from ggplug.backend import InputError, OutOfMemory, host_memory

MAX_THREADS = 1024
LIBRARY = str(Path(__file__).with_name("libkernels.so"))

# The build writes both the bindings and the library.
ffi: Any = import_module("ggplug_cpu._ffi").ffi
lib: Any = ffi.dlopen(LIBRARY)
# cffi unloads the library at exit, under any threads that still run. ctypes never does.
ctypes.CDLL(LIBRARY)


def instruction_sets() -> dict[str, Any]:
    """The kernel tables that this processor can run, by name, the best first."""
    tables = takewhile(bool, map(lib.ggplug_kernels, count()))
    return {ffi.string(table.name).decode(): table for table in tables}


def processor_name() -> str:
    name = ffi.new("char[64]")
    lib.ggplug_processor_name(name)
    return " ".join(ffi.string(name).decode(errors="replace").split()) or platform.machine()


def choose_kernels(isa: str | None) -> tuple[str, Any]:
    tables = instruction_sets()
    name = str(isa or next(iter(tables))).lower()
    if name not in tables:
        raise InputError(f"this processor runs {', '.join(tables)}, and not {isa!r}")
    return name, tables[name]


def share_cores(devices: int | None, threads: int | None) -> tuple[int, int]:
    """The devices, and the threads of each. As in llama.cpp, 0 and -1 threads mean the default."""
    devices = _checked_count("cpu_devices", 1 if devices is None else devices)
    if threads in (None, 0, -1):
        return devices, max(lib.ggplug_usable_cores(b"") // devices, 1)
    return devices, _checked_count("threads", threads)


def _checked_count(name: str, value: object) -> int:
    if not (isinstance(value, Integral) and 0 < int(value) <= MAX_THREADS):
        raise InputError(f"{name} must be a whole number from 1 to {MAX_THREADS}, not {value!r}")
    return int(value)


@cache
def _total_memory() -> int:
    return host_memory().total


class Block:
    """Zeroed memory. It is freed at `close`, or later if a reference to `pointer` remains."""

    def __init__(self, nbytes: int, *, dense: bool) -> None:
        size = max(nbytes, 1)
        # A system that overcommits would say yes now, and kill the process later.
        memory = lib.ggplug_allocate(size, dense) if size <= _total_memory() else ffi.NULL
        if not memory:
            raise OutOfMemory(f"the system has no room for {nbytes:,} more bytes")
        self.pointer = ffi.gc(memory, lambda pointer: lib.ggplug_free(pointer, size))
        self.nbytes = nbytes

    def close(self) -> None:
        self.pointer = ffi.NULL
