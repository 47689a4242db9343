"""Runs the passes dry: all that a program will hold, and its size, with nothing allocated."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from ggplug.backend import Device, Part, Pending, Scratch, WeightSet
from ggplug.graph import Array, Counts, Graph, Node, State, Tensor, Weight
from ggplug.scheduler.memory import attention_in, plan_part, scratch_for
from ggplug.scheduler.place import Placed, Preferences, place
from ggplug.scheduler.residency import Residency
from ggplug.scheduler.split import split
from ggplug.scheduler.traffic import reduce_traffic

# One stage's weights are loaded while those of the stage before are in use.
STREAM_BUFFERS = 2


class Stage(NamedTuple):
    """A run of nodes on one device, planned for each capacity and context, the smallest first.

    With `streamed`, these weights are loaded for each run, and are not in the device's share.
    """

    device: str
    parts: tuple[Part, ...]
    streamed: WeightSet | None = None


class Share(NamedTuple):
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

    @property
    def paged_bytes(self) -> int:
        """Beside `nbytes`, the weights that stay in memory only while the system has room."""
        return 0 if self.weights.locked else sum(weight.nbytes for weight in self.weights.paged)


class Crossing(NamedTuple):
    """The tensors that the stage at index `target` takes from the one at `source`."""

    source: int
    target: int
    tensors: tuple[Tensor, ...]


class Branch(NamedTuple):
    """A further graph over the main one's weights and state, such as a prediction head."""

    graph: Graph
    placed: tuple[Placed, ...]
    stages: tuple[Stage, ...]


@dataclass(frozen=True)
class Plan:
    """Steps of `stream_from` tokens or more take `streaming` in place of `stages`."""

    graph: Graph
    limits: Counts
    placed: tuple[Placed, ...]
    stages: tuple[Stage, ...]
    shares: Mapping[str, Share]
    branches: Mapping[str, Branch] = field(default_factory=dict)
    streaming: tuple[Stage, ...] = ()
    stream_from: int | None = None
    residency: Residency = field(default_factory=Residency)

    @property
    def resident(self) -> list[Stage]:
        """The stages of all its graphs, less those that stream."""
        return [*self.stages, *(stage for own in self.branches.values() for stage in own.stages)]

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
    return completed(rough_plan(graph, devices, limits, preferences, {}, Residency()), devices)


def joined(graph: Graph, branches: Mapping[str, Graph]) -> Graph:
    """All the nodes. They are placed together, so that each state has one home."""
    nodes = (node for own in (graph, *branches.values()) for node in own.nodes)
    return Graph(tuple(nodes), graph.outputs) if branches else graph


def rough_plan(
    graph: Graph,
    devices: Mapping[str, Device],
    limits: Counts,
    preferences: Preferences | None,
    branches: Mapping[str, Graph],
    residency: Residency,
) -> Plan:
    """With only the largest capacity, which decides nearly all of the memory.

    The names of a branch's nodes start with its own name and a dot.
    """
    main: list[Placed] = []
    others: dict[str, list[Placed]] = {name: [] for name in branches}
    for each in place(joined(graph, branches), devices, preferences):
        others.get(each.node.name.partition(".")[0], main).append(each)

    def staged(own: Graph, placed: list[Placed]) -> tuple[tuple[Placed, ...], tuple[Stage, ...]]:
        if preferences:
            placed = reduce_traffic(placed, devices, preferences)
        stages = (
            Stage(run.device, (plan_part(run.graph, devices[run.device], dict(limits)),))
            for run in split(placed, own.outputs)
        )
        return tuple(placed), tuple(stages)

    planned = {name: Branch(own, *staged(own, others[name])) for name, own in branches.items()}
    plan = Plan(graph, limits, *staged(graph, main), {}, planned, residency=residency)
    return _with_shares(plan, devices)


def completed(plan: Plan, devices: Mapping[str, Device]) -> Plan:
    """The plan with all the capacities and contexts that its devices ask for."""

    def complete(stage: Stage) -> Stage:
        device, largest = devices[stage.device], stage.parts[-1]
        graph = Graph(largest.nodes, largest.outputs)
        capacities = _smaller_capacities(device, plan.limits)
        parts = (*(plan_part(graph, device, own) for own in capacities), largest)
        shorter = shorter_contexts(device, largest.context)
        variants = ((*(replace(part, context=own) for own in shorter), part) for part in parts)
        return Stage(stage.device, tuple(chain.from_iterable(variants)))

    branches = {
        name: branch._replace(stages=tuple(map(complete, branch.stages)))
        for name, branch in plan.branches.items()
    }
    whole = replace(plan, stages=tuple(map(complete, plan.stages)), branches=branches)
    is_same = all(len(stage.parts) == 1 for stage in whole.resident)
    return plan if is_same else _with_shares(whole, devices)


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
    return _with_shares(replace(plan, streaming=tuple(stages), stream_from=tokens), devices)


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


def shorter_contexts(device: Device, limit: int) -> list[int]:
    return sorted({size for size in device.contexts(limit) if 0 < size < limit}) if limit else []


def variant_for(
    parts: Sequence[Part], live: Counts, inputs: Mapping[Tensor, Array | Pending]
) -> int:
    """The index of the first of a stage's parts that holds the step."""
    longest = parts[-1].context
    if parts[0].context < longest:
        addresses = {op.positions for op in attention_in(parts[0].nodes)}
        if addresses <= inputs.keys():
            longest = max(int(np.max(inputs[tensor], initial=0)) for tensor in addresses) + 1
    return next(
        index
        for index, part in enumerate(parts)
        if holds(part.capacity, live) and part.context >= longest
    )


def holds(capacity: Counts, live: Counts) -> bool:
    return all(live[extent] <= capacity[extent] for extent in live)


def _smaller_capacities(device: Device, limits: Counts) -> list[Counts]:
    most = max(limits.values())
    sizes = sorted({size for size in device.capacities(most) if 0 < size < most})
    return [{extent: min(size, limit) for extent, limit in limits.items()} for size in sizes]


def _with_shares(plan: Plan, devices: Mapping[str, Device]) -> Plan:
    shares = {}
    for name, device in devices.items():
        usual, long = (
            [stage for stage in own if stage.device == name]
            for own in (plan.resident, plan.streaming)
        )
        if usual or long:
            shares[name] = _share(device, usual, long, plan.residency)
    return replace(plan, shares=shares)


def _share(device: Device, usual: list[Stage], long: list[Stage], residency: Residency) -> Share:
    nodes = tuple(node for stage in usual for node in stage.parts[0].nodes)
    weights, caches = residency.applied(weight_set(nodes), device), Graph(nodes, ()).states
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
