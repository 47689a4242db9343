"""The CUDA backend: kernels that NVRTC compiles for the card, replayed as graphs."""

from collections.abc import Mapping, Sequence
from typing import Any

from ggplug.backend import Backend, Device, DeviceInfo, DeviceKind, Option, hookimpl

__all__ = ["ggplug_backend"]


class CudaBackend(Backend):
    """The driver is loaded by the first call, and CuPy only if there is a driver."""

    name = "cuda"
    interface_versions = (1,)
    kinds = (DeviceKind.GPU,)
    options = (
        Option("cuda_graphs", ("--cuda-graphs",), bool, "replay steps as graphs (default: on)"),
        Option("cuda_fusion", ("--cuda-fusion",), bool, "run fused ops whole (default: on)"),
        Option(
            "cuda_overlap",
            ("--cuda-overlap",),
            bool,
            "overlap kernels on Hopper and later (default: on)",
        ),
        Option("cuda_wgmma", ("--cuda-wgmma",), bool, "use Hopper's wgmma (default: on)"),
        Option(
            "cuda_path",
            ("--cuda-path",),
            str,
            "matvec|f16_tiles|int8_tiles|blas, wherever it can run (default: by size)",
        ),
        Option(
            "cuda_precision",
            ("--cuda-precision",),
            str,
            "OP=f32|tf32|f16|int8, in a comma list (default: by the type of each weight)",
        ),
    )

    def devices(self, options: Mapping[str, Any]) -> Sequence[DeviceInfo]:
        from ggplug_cuda._discovery import find_cards

        return [card.info() for card in find_cards()]

    def open(self, index: int, options: Mapping[str, Any]) -> Device:
        from ggplug_cuda._discovery import find_cards
        from ggplug_cuda._settings import Settings

        settings, card = Settings.parse(options), find_cards()[index]

        from ggplug_cuda._driver import Gpu
        from ggplug_cuda._self_test import open_tested

        return open_tested(Gpu(card), settings)


@hookimpl
def ggplug_backend() -> Backend:
    return CudaBackend()
