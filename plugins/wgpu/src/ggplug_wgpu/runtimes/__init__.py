"""What differs between the two libraries that implement WebGPU's C interface."""

from importlib import import_module

from ggplug.backend import Unavailable
from ggplug_wgpu._native import Gpu
from ggplug_wgpu._settings import Runtime

PACKAGES = {Runtime.WGPU: "wgpu", Runtime.DAWN: "wgpudawn"}


def gpu_class(runtime: Runtime) -> type[Gpu]:
    """Imports the library, which takes a part of a second."""
    if runtime is Runtime.WGPU:
        from ggplug_wgpu.runtimes.wgpu import WgpuGpu

        return WgpuGpu
    try:
        import_module("wgpudawn._lib")
    except ImportError as problem:
        raise Unavailable(
            f"the dawn runtime does not load ({problem})", "Install ggplug[dawn]."
        ) from None
    from ggplug_wgpu.runtimes.dawn import DawnGpu

    return DawnGpu
