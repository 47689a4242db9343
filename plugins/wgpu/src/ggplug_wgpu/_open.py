"""Lists and opens adapters. Importing wgpu takes half a second, so it is imported at first use."""

from ggplug.backend import Device
from ggplug_wgpu._settings import Adapter, Api, Settings


def adapters(api: Api) -> list[Adapter]:
    """The adapters that wgpu can use through one API."""
    from ggplug_wgpu._native import list_adapters

    return list_adapters(api)


def open_device(adapter: Adapter, settings: Settings) -> Device:
    """Opens an adapter, without any feature that fails its self-test."""
    from ggplug_wgpu._device import WgpuDevice
    from ggplug_wgpu._self_test import sound_features

    device = WgpuDevice(adapter, settings)
    try:
        device.use(sound_features(device, adapter))
    except BaseException:
        device.close()
        raise
    return device
