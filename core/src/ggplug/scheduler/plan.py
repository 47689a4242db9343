"""Runs the passes dry: all that a program will hold, and its size, with nothing allocated."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from ggplug.backend import Device, Part, Scratch, WeightSet
from ggplug.graph import Counts, Graph, Node, State, Weight
from ggplug.scheduler.memory import plan_part, scratch_for
from ggplug.scheduler.place import Placed, place
from ggplug.scheduler.split import split


@dataclass(frozen=True)
class Stage:
    """A run of nodes on one device, planned for each of its capacities, the smallest first."""

    device: str
    parts: tuple[Part, ...]


@dataclass(frozen=True)
class Share:
    """What one device holds, and the bytes that it says each will take."""

    weights: WeightSet
    caches: tuple[State, ...]
    scratch: Scratch
    weight_bytes: int
    cache_bytes: int
    scratch_bytes: int

    @property
    def nbytes(self) -> int:
        return self.weight_bytes + self.cache_bytes + self.scratch_bytes


@dataclass(frozen=True)
class Plan:
    graph: Graph
    limits: Counts
    placed: tuple[Placed, ...]
    stages: tuple[Stage, ...]
    shares: Mapping[str, Share]

    def fallbacks(self) -> list[str]:
        """One line for each kind of node that the first device did not get, with its reason."""
        kinds = Counter(
            (it.node.op.name, it.device, it.refusal) for it in self.placed if it.refusal
        )
        return [f"{n} × {op} on {device}: {why}" for (op, device, why), n in kinds.items()]


def make_plan(graph: Graph, devices: Mapping[str, Device], limits: Counts) -> Plan:
    """`devices` is in order of preference, and `limits` has the most rows of each extent."""
    placed = place(graph, devices)
    stages = []
    for segment in split(placed, graph.outputs):
        device = devices[segment.device]
        parts = (plan_part(segment.graph, device, it) for it in _capacities(device, limits))
        stages.append(Stage(segment.device, tuple(parts)))
    shares = {
        name: _share(device, own)
        for name, device in devices.items()
        if (own := [stage for stage in stages if stage.device == name])
    }
    return Plan(graph, limits, tuple(placed), tuple(stages), shares)


def _capacities(device: Device, limits: Counts) -> list[Counts]:
    most = max(limits.values())
    sizes = sorted({most, *(size for size in device.capacities(most) if 0 < size < most)})
    return [{extent: min(size, limit) for extent, limit in limits.items()} for size in sizes]


def _share(device: Device, stages: list[Stage]) -> Share:
    nodes = tuple(node for stage in stages for node in stage.parts[0].nodes)
    parts = [part for stage in stages for part in stage.parts]
    uses: dict[Weight, tuple[Node, ...]] = {}
    for node in nodes:
        for weight in dict.fromkeys(node.op.operands(Weight)):
            uses[weight] = (*uses.get(weight, ()), node)
    weights, caches, scratch = (
        WeightSet(uses),
        Graph(nodes, ()).states,
        scratch_for(parts),
    )
    return Share(
        weights,
        caches,
        scratch,
        weight_bytes=device.footprint(weights),
        cache_bytes=sum(map(device.footprint, caches)),
        scratch_bytes=device.footprint(scratch) + sum(map(device.footprint, parts)),
    )
