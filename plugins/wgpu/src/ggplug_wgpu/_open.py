"""Lists and opens adapters. The runtimes and the kernels' code are imported at first use."""

from ggplug.backend import Device
from ggplug_wgpu._settings import Adapter, Api, Runtime, Settings


def adapters(api: Api, runtime: Runtime = Runtime.WGPU) -> list[Adapter]:
    """The adapters that a runtime can use through one API."""
    from ggplug_wgpu.runtimes import gpu_class

    return gpu_class(runtime).adapters(api)


def open_device(adapter: Adapter, settings: Settings) -> Device:
    """Opens an adapter, without any feature that fails its self-test, and with its tuning plan."""
    from ggplug_wgpu._device import WgpuDevice
    from ggplug_wgpu._self_test import sound_features
    from ggplug_wgpu._tuning import plan_for

    device = WgpuDevice(adapter, settings)
    try:
        device.use(features=sound_features(device, adapter), matvecs=plan_for(adapter).read())
    except BaseException:
        device.close()
        raise
    return device
