"""What a Vulkan adapter can be made to stand for: any subgroup size, a faulty driver, a Mac."""

from dataclasses import replace
from pathlib import Path

from ggplug.backend import Backend, Option, Unavailable
from ggplug_metal import _apple
from ggplug_vulkan import ggplug_backend as vulkan_backend
from ggplug_vulkan._loader import quiet_layers
from ggplug_wgpu import Api, MatrixShape, Runtime, adapters, open_device, parse_runtime
from ggplug_wgpu._kernels import MATRIX_DIRECTIVE, read_file

SHUFFLE = "return subgroupShuffleXor(value, distance);"
# A thread can reach no further than its subgroup, as on a GPU.
EMULATED_SHUFFLE = """
    exchange[thread] = value;
    workgroupBarrier();
    let other = exchange[thread ^ (distance % SUBGROUP)];
    workgroupBarrier();
    return other;
"""
EMULATED_MATRICES = Path(__file__).with_name("emulated_matrices.wgsl").read_text(encoding="utf-8")
APPLE_MATRICES = MatrixShape("f32", "f32", 8, 8, 8, (32, 32))


def with_emulated_subgroups(source):
    """A kernel whose subgroups have the size that its settings fix, whatever the adapter's is."""
    is_fixed = "const SUBGROUP = 0u;" not in source and "var<workgroup> exchange" in source
    return source.replace(SHUFFLE, EMULATED_SHUFFLE) if is_fixed else source


def with_emulated_matrices(source):
    """The same for a kernel that may use the matrix units, which a fixed subgroup cannot share."""
    if "const SUBGROUP = 0u;" not in source:
        source = source.replace(read_file("matrices"), EMULATED_MATRICES)
        source = source.replace(MATRIX_DIRECTIVE, "")
    return with_emulated_subgroups(source)


def editing_sources(edit):
    """A replacement for `Gpu.pipeline` that compiles `edit(source)`."""
    from ggplug_wgpu._native import Gpu

    build = Gpu.pipeline
    return lambda gpu, source, *rest: build(gpu, edit(source), *rest)


def vulkan_adapter(runtime=Runtime.WGPU):
    vulkan_backend().devices({})  # Raises if there is none.
    with quiet_layers():
        if found := adapters(Api.VULKAN, runtime):
            return found[0]
    raise Unavailable(f"{runtime} refuses the driver; docs/wgpu.md names a newer one", "")


class AppleStandIn(Backend):
    """The Metal plugin's settings on Vulkan. It needs `with_emulated_matrices`."""

    name = "apple"
    interface_versions = (1,)
    options = (Option("apple_runtime", ("--apple-runtime",), str, "wgpu or dawn"),)

    def devices(self, options):
        return vulkan_backend().devices({})[:1]

    def open(self, index, options):
        adapter = vulkan_adapter(parse_runtime(options.get("apple_runtime")))
        return open_device(replace(adapter, matrix_shapes=(APPLE_MATRICES,)), _apple.settings(None))
