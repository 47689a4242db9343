"""How a plugin reaches the devices of other plugins, to wrap them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ggplug.backend._interface import Device, DeviceInfo
from ggplug.backend.discovery import Catalog, discover


@dataclass(frozen=True)
class FoundDevice:
    """A device of this machine. `name` is as users write it, and `open()` gives a new `Device`."""

    name: str
    info: DeviceInfo
    open: Callable[[], Device]


def find_devices(
    names: str = "auto", options: Mapping[str, Any] | None = None
) -> list[FoundDevice]:
    """The devices that `-dev NAMES` would spread a model over, or raises `Unavailable`.

    `auto` is every GPU of the first plugin that has one, else the CPU. `options` are the plugins'
    own, by the names that `ggplug.load` takes.
    """
    choices = Catalog(discover(), options or {}).offered(names)
    return [FoundDevice(choice.name, choice.info, choice.open) for choice in choices]
