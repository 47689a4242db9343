"""Finds the devices of a cluster, and keeps one actor for each until this process ends."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import psutil
import ray

from ggplug.backend import DeviceInfo, DeviceKind, InputError, Memory, Unavailable
from ggplug_ray._link import Link
from ggplug_ray._settings import AUTO, Settings
from ggplug_ray._start import connect

RayNode = Mapping[str, Any]

# The slot of the actor that reads the driver's files for workers that lack them.
_READER = -1
_lock = threading.RLock()


@dataclass(frozen=True)
class Offer:
    """A device on a node: its name on that node, and the actor that will open it."""

    link: Link
    name: str
    options: Mapping[str, Any]
    info: DeviceInfo


class Cluster:
    def __init__(self) -> None:
        self.address = AUTO
        self._home = ray.get_runtime_context().get_node_id()
        self._links: dict[tuple[str, int], Link] = {}
        self._peers: set[Link] = set()
        self._surveys: dict[Settings, list[Offer]] = {}

    def survey(self, settings: Settings) -> list[Offer]:
        """The devices and their memory as they are now: this node's first, then by address."""
        with _lock:
            nodes = [node for node in self._nodes() if node["Resources"].keys() & {"CPU", "GPU"}]
            if not nodes:
                raise Unavailable(
                    "no node of the Ray cluster has a CPU or a GPU",
                    "Add a node with `ray start --address HOST:PORT`.",
                )
            self._start([(node, slot) for node in nodes for slot in range(settings.workers or 1)])
            offers = [offer for node in nodes for offer in self._offers(node, settings)]
            self._surveys[settings] = offers
            return offers

    def offer(self, index: int, settings: Settings) -> Offer:
        """One of the devices as they were last listed, with a new actor if its own has died."""
        with _lock:
            offers = self._surveys.get(settings) or self.survey(settings)
            if offers[index].link.is_alive():
                return offers[index]
            if len(again := self.survey(settings)) != len(offers):
                raise Unavailable(
                    f"the Ray cluster has changed since its worker on {offers[index].link.node} "
                    "was lost",
                    "Load the model again; `ggplug devices --ray ADDRESS` lists what is left.",
                )
            return again[index]

    def reader(self) -> Link:
        with _lock:
            return self._start([(self._nodes()[0], _READER)])[0]

    def _nodes(self) -> list[RayNode]:
        def order(node: RayNode) -> tuple[Any, ...]:
            address = [number.zfill(4) for number in node["NodeManagerAddress"].split(".")]
            return node["NodeID"] != self._home, address, node["NodeID"]

        nodes = ray.nodes()  # type: ignore[no-untyped-call]
        return sorted((node for node in nodes if node["Alive"]), key=order)

    def _offers(self, node: RayNode, settings: Settings) -> Iterator[Offer]:
        threads = settings.threads
        if threads is None and settings.workers:
            cores = min(node["Resources"]["CPU"], psutil.cpu_count(logical=False) or 1)
            threads = max(int(cores) // settings.workers, 1)
        options = {"threads": threads}
        found = self._links[node["NodeID"], 0].call("survey", settings.device, options)
        slots = range(settings.workers or len(found))
        for slot, link in zip(slots, self._start([(node, slot) for slot in slots]), strict=True):
            name, info = found[slot % len(found)]
            # Another machine's RAM is no part of this one's budget.
            is_host = info.memory.is_host and node["NodeID"] == self._home
            # Core divides this machine's RAM itself, but cannot see local workers share a card.
            sharers = 1 if is_host else len(slots[slot % len(found) :: len(found)])
            memory = Memory(info.memory.total, info.memory.free // sharers, is_host)
            info = DeviceInfo(
                f"{name} on {link.node}: {info.description}", DeviceKind.REMOTE, memory
            )
            yield Offer(link, name, options, info)

    def _start(self, places: Sequence[tuple[RayNode, int]]) -> list[Link]:
        """A live actor in each slot. The missing ones start together."""
        keys = [(node["NodeID"], slot) for node, slot in places]
        started = []
        for key, (node, _) in zip(keys, places, strict=True):
            if key not in self._links or not self._links[key].is_alive():
                self._links[key] = Link(node, self._peers)
                started.append(self._links[key])
        for link in started:
            link.is_alive()
        return [self._links[key] for key in keys]


def join(settings: Settings) -> Cluster:
    """The process's one cluster. `auto` takes it as it is, even if the program joined it itself."""
    with _lock:
        is_new = not ray.is_initialized()
        if is_new:
            connect(settings.address)
        context = ray.get_runtime_context()
        cluster = _cluster_of(context.get_node_id(), context.get_job_id())
        if is_new:
            cluster.address = settings.address
        if settings.address not in (AUTO, cluster.address, context.gcs_address):
            raise InputError(
                f"this process is already in the Ray cluster at {context.gcs_address}, and can be "
                "in only one; use ray='auto' for it, or call ray.shutdown() first"
            )
        return cluster


@cache
def _cluster_of(node: str, job: str) -> Cluster:
    """Actors end with their job, so each connection to Ray has a cluster of its own."""
    return Cluster()
