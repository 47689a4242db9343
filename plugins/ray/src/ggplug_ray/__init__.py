"""The Ray backend: each device is another plugin's device, in an actor on a node of a cluster."""

from collections.abc import Mapping, Sequence
from typing import Any

from ggplug.backend import Backend, Device, DeviceInfo, DeviceKind, Option, hookimpl
from ggplug_ray._settings import Settings

__all__ = ["ggplug_backend"]


class RayBackend(Backend):
    """Ray is imported only once there is a valid `--ray`."""

    name = "ray"
    interface_versions = (1,)
    kinds = (DeviceKind.REMOTE,)
    options = (
        Option("ray", ("--ray",), str, "a Ray cluster: HOST:PORT, auto, or local:N for N workers"),
        Option("ray_device", ("--ray-device",), str, "what each node offers, as -dev there (auto)"),
        Option(
            "ray_copies",
            ("--ray-copies",),
            str,
            "the folder of each node's copy of the model (default: the same as here)",
        ),
        Option("threads", ("-t", "--threads"), int, "CPU threads (default: the usable cores)"),
    )

    def devices(self, options: Mapping[str, Any]) -> Sequence[DeviceInfo]:
        settings = Settings.parse(options)

        from ggplug_ray._cluster import join

        return [found.info for found in join(settings).survey(settings)]

    def open(self, index: int, options: Mapping[str, Any]) -> Device:
        settings = Settings.parse(options)

        from ggplug_ray._cluster import join
        from ggplug_ray._device import RayDevice

        cluster = join(settings)
        return RayDevice(f"{self.name}:{index}", cluster.offer(index, settings), cluster, settings)


@hookimpl
def ggplug_backend() -> Backend:
    return RayBackend()
