"""What a Vulkan adapter can be made to stand for: any subgroup size, a faulty driver, a Mac."""

from ggplug.backend import Backend, Unavailable
from ggplug_metal import _apple
from ggplug_vulkan import ggplug_backend as vulkan_backend
from ggplug_vulkan._loader import quiet_layers
from ggplug_wgpu import Api, Runtime, adapters, open_device

SHUFFLE = "return subgroupShuffleXor(value, distance);"
# A thread can reach no further than its subgroup, as on a GPU.
EMULATED_SHUFFLE = """
    exchange[thread] = value;
    workgroupBarrier();
    let other = exchange[thread ^ (distance % SUBGROUP)];
    workgroupBarrier();
    return other;
"""


def with_emulated_subgroups(source):
    """A kernel whose subgroups have the size that its settings fix, whatever the adapter's is."""
    is_fixed = "const SUBGROUP = 0u;" not in source and "var<workgroup> exchange" in source
    return source.replace(SHUFFLE, EMULATED_SHUFFLE) if is_fixed else source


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
    """The Metal plugin's settings on Vulkan. It needs `with_emulated_subgroups`."""

    name = "apple"
    interface_versions = (1,)

    def devices(self, options):
        return vulkan_backend().devices({})[:1]

    def open(self, index, options):
        return open_device(vulkan_adapter(), _apple.settings(None))
