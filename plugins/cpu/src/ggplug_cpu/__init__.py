"""The CPU backend: C kernels for several instruction sets, chosen at run time."""

from collections.abc import Mapping, Sequence
from typing import Any

from ggplug.backend import (
    Backend,
    BlockEncoder,
    Device,
    DeviceInfo,
    DeviceKind,
    Option,
    hookimpl,
    host_memory,
)
from ggplug.graph import DType

__all__ = ["ggplug_backend"]


class CpuBackend(Backend):
    """The library is loaded by the first call, not by discovery."""

    name = "cpu"
    interface_versions = (1,)
    kinds = (DeviceKind.CPU,)
    options = (
        Option("threads", ("-t", "--threads"), int, "CPU threads (default: the usable cores)"),
        Option(
            "cpu_isa",
            ("--cpu-isa",),
            str,
            "avx512, avxvnni, avx2, sve256, i8mm, neon or portable (default: the best)",
        ),
        Option(
            "cpu_devices",
            ("--cpu-devices",),
            int,
            "show the CPU as this many devices, each with threads of its own (default: 1)",
        ),
    )

    def devices(self, options: Mapping[str, Any]) -> Sequence[DeviceInfo]:
        from ggplug_cpu._native import choose_kernels, processor_name, share_cores

        isa, _ = choose_kernels(options.get("cpu_isa"))
        devices, threads = share_cores(options.get("cpu_devices"), options.get("threads"))
        description = f"{processor_name()}, {isa}, {threads} thread{'s' * (threads > 1)}"
        return [DeviceInfo(description, DeviceKind.CPU, host_memory())] * devices

    def open(self, index: int, options: Mapping[str, Any]) -> Device:
        from ggplug_cpu._device import CpuDevice
        from ggplug_cpu._native import choose_kernels, share_cores

        _, kernels = choose_kernels(options.get("cpu_isa"))
        _, threads = share_cores(options.get("cpu_devices"), options.get("threads"))
        return CpuDevice(kernels, threads)

    def block_encoder(self, dtype: DType) -> BlockEncoder | None:
        from ggplug_cpu._encoder import block_encoder

        return block_encoder(dtype)


@hookimpl
def ggplug_backend() -> Backend:
    return CpuBackend()
