"""The CPU backend: C kernels for four instruction sets, chosen at run time."""

from collections.abc import Mapping, Sequence
from typing import Any

from ggplug.backend import Backend, Device, DeviceInfo, DeviceKind, Option, hookimpl, host_memory

__all__ = ["ggplug_backend"]


class CpuBackend(Backend):
    """The library is loaded by the first call, not by discovery."""

    name = "cpu"
    interface_versions = (1,)
    options = (
        Option("threads", ("-t", "--threads"), int, "CPU threads (default: the usable cores)"),
        Option(
            "cpu_isa", ("--cpu-isa",), str, "avx512, avx2, neon or portable (default: the best)"
        ),
    )

    def devices(self, options: Mapping[str, Any]) -> Sequence[DeviceInfo]:
        from ggplug_cpu._native import choose_kernels, choose_threads, processor_name

        isa, _ = choose_kernels(options.get("cpu_isa"))
        threads = choose_threads(options.get("threads"))
        description = f"{processor_name()}, {isa}, {threads} thread{'s' * (threads > 1)}"
        return [DeviceInfo(description, DeviceKind.CPU, host_memory())]

    def open(self, index: int, options: Mapping[str, Any]) -> Device:
        from ggplug_cpu._device import CpuDevice
        from ggplug_cpu._native import choose_kernels, choose_threads

        _, kernels = choose_kernels(options.get("cpu_isa"))
        return CpuDevice(kernels, choose_threads(options.get("threads")))


@hookimpl
def ggplug_backend() -> Backend:
    return CpuBackend()
