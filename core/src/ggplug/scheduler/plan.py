"""Runs the passes dry: all that a program will hold, and its size, with nothing allocated."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from ggplug.backend import Device, Part, Scratch, WeightSet
from ggplug.graph import Counts, Graph, Node, State, Tensor, Weight
from ggplug.scheduler.memory import plan_part, scratch_for
from ggplug.scheduler.place import Placed, Preferences, place
from ggplug.scheduler.split import split
from ggplug.scheduler.traffic import reduce_traffic

# One stage's weights are loaded while those of the stage before are in use.
STREAM_BUFFERS = 2


@dataclass(frozen=True)
class Stage:
    """A run of nodes on one device, planned for each of its capacities, the smallest first.

    With `streamed`, these weights are loaded for each run, and are not in the device's share.
    """

    device: str
    parts: tuple[Part, ...]
    streamed: WeightSet | None = None


@dataclass(frozen=True)
class Share:
    """What one device holds, and the bytes that it says each will take.

    `stream_bytes` is the room for streamed weights, which only a long prompt takes up.
    """

    weights: WeightSet
    caches: tuple[State, ...]
    scratch: Scratch
    weight_bytes: int
    cache_bytes: int
    scratch_bytes: int
    stream_bytes: int

    @property
    def nbytes(self) -> int:
        return self.weight_bytes + self.cache_bytes + self.scratch_bytes + self.stream_bytes


@dataclass(frozen=True)
class Crossing:
    """The tensors that the stage at index `target` takes from the one at `source`."""

    source: int
    target: int
    tensors: tuple[Tensor, ...]


@dataclass(frozen=True)
class Plan:
    """Steps of `stream_from` tokens or more take `streaming` in place of `stages`."""

    graph: Graph
    limits: Counts
    placed: tuple[Placed, ...]
    stages: tuple[Stage, ...]
    shares: Mapping[str, Share]
    streaming: tuple[Stage, ...] = ()
    stream_from: int | None = None

    def fallbacks(self) -> list[str]:
        """One line for each kind of node that is not on its preferred device, with the reason."""
        return fallback_lines(self.placed)


def make_plan(
    graph: Graph,
    devices: Mapping[str, Device],
    limits: Counts,
    preferences: Preferences | None = None,
) -> Plan:
    """`devices` is in order of preference, and `limits` has the most rows of each extent.

    Without `preferences`, the first device gets every node that it takes, whatever must cross.
    """
    return completed(draft_plan(graph, devices, limits, preferences), devices)


def draft_plan(
    graph: Graph, devices: Mapping[str, Device], limits: Counts, preferences: Preferences | None
) -> Plan:
    """With only the largest capacity, which decides nearly all of the memory."""
    placed = place(graph, devices, preferences)
    if preferences:
        placed = reduce_traffic(placed, devices, preferences)
    stages = tuple(
        Stage(segment.device, (plan_part(segment.graph, devices[segment.device], dict(limits)),))
        for segment in split(placed, graph.outputs)
    )
    return Plan(graph, limits, tuple(placed), stages, _shares(devices, stages, ()))


def completed(plan: Plan, devices: Mapping[str, Device]) -> Plan:
    """The plan with all the capacities that its devices ask for."""
    stages = []
    for stage in plan.stages:
        device, largest = devices[stage.device], stage.parts[-1]
        graph = Graph(largest.nodes, largest.outputs)
        smaller = (
            plan_part(graph, device, capacity)
            for capacity in _smaller_capacities(device, plan.limits)
        )
        stages.append(Stage(stage.device, (*smaller, largest)))
    if all(len(stage.parts) == 1 for stage in stages):
        return plan
    return replace(plan, stages=tuple(stages), shares=_shares(devices, stages, plan.streaming))


def with_streaming(
    plan: Plan,
    devices: Mapping[str, Device],
    moved: Mapping[str, Sequence[Node]],
    target: str,
    tokens: int,
) -> Plan:
    """Adds stages for long steps, in which `target` runs these pieces of the nodes so named."""
    placed: list[Placed] = []
    for each in plan.placed:
        placed += [Placed(piece, target) for piece in moved.get(each.node.name, ())] or [each]
    names = {piece.name for pieces in moved.values() for piece in pieces}
    stages = []
    for segment in split(placed, plan.graph.outputs, names):
        part = plan_part(segment.graph, devices[segment.device], plan.limits)
        weights = weight_set(part.nodes) if part.nodes[0].name in names else None
        stages.append(Stage(segment.device, (part,), weights))
    shares = _shares(devices, plan.stages, stages)
    return replace(plan, shares=shares, streaming=tuple(stages), stream_from=tokens)


def crossings(stages: Sequence[Stage]) -> list[Crossing]:
    makers = {
        tensor: index for index, stage in enumerate(stages) for tensor in stage.parts[0].outputs
    }
    found: dict[tuple[int, int], list[Tensor]] = {}
    for index, stage in enumerate(stages):
        for tensor in stage.parts[0].inputs:
            if tensor in makers:
                found.setdefault((makers[tensor], index), []).append(tensor)
    return [Crossing(*ends, tuple(tensors)) for ends, tensors in found.items()]


def fallback_lines(placed: Iterable[Placed]) -> list[str]:
    kinds = Counter(
        (each.node.op.name, each.device, each.refusal) for each in placed if each.refusal
    )
    return [f"{n} × {op} on {device}: {why}" for (op, device, why), n in kinds.items()]


def weight_set(nodes: Iterable[Node]) -> WeightSet:
    uses: dict[Weight, list[Node]] = {}
    for node in nodes:
        for weight in dict.fromkeys(node.op.operands(Weight)):
            uses.setdefault(weight, []).append(node)
    return WeightSet({weight: tuple(users) for weight, users in uses.items()})


def _smaller_capacities(device: Device, limits: Counts) -> list[Counts]:
    most = max(limits.values())
    sizes = sorted({size for size in device.capacities(most) if 0 < size < most})
    return [{extent: min(size, limit) for extent, limit in limits.items()} for size in sizes]


def _shares(
    devices: Mapping[str, Device], stages: Sequence[Stage], streaming: Sequence[Stage]
) -> dict[str, Share]:
    shares = {}
    for name, device in devices.items():
        usual, long = (
            [stage for stage in own if stage.device == name] for own in (stages, streaming)
        )
        if usual or long:
            shares[name] = _share(device, usual, long)
    return shares


def _share(device: Device, usual: list[Stage], long: list[Stage]) -> Share:
    nodes = tuple(node for stage in usual for node in stage.parts[0].nodes)
    weights, caches = weight_set(nodes), Graph(nodes, ()).states
    scratch = scratch_for(part for stage in usual + long for part in stage.parts)
    kept = [part for stage in usual + long if not stage.streamed for part in stage.parts]
    loads = [
        device.footprint(stage.streamed) + device.footprint(stage.parts[0])
        for stage in long
        if stage.streamed
    ]
    return Share(
        weights,
        caches,
        scratch,
        weight_bytes=device.footprint(weights),
        cache_bytes=sum(map(device.footprint, caches)),
        scratch_bytes=device.footprint(scratch) + sum(map(device.footprint, kept)),
        stream_bytes=sum(max(loads[i::STREAM_BUFFERS], default=0) for i in range(STREAM_BUFFERS)),
    )
