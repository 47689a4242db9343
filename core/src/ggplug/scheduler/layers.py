"""Chooses which layers each device holds, so that as much as fits stays off the host.

What goes to the host goes in one order, the cheapest loss first: embeddings, then the experts of
each layer, then whole layers. Sizes are summed from the devices' own footprints, so a choice takes
no plan. The caller plans the one that is chosen, and asks again if that turns out too large.
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from ggplug.backend import Device, WeightSet
from ggplug.graph import Graph, Node, State, Weight, ops
from ggplug.scheduler.place import Preferences, is_experts, layer_indices, place
from ggplug.scheduler.plan import weight_set


@dataclass(frozen=True)
class Request:
    """What the user fixed. `sharers` hold the layers that `host` does not.

    With `proportions`, each sharer takes its part of them. Otherwise, or if the proportions are not
    `strict` and do not fit, each is filled before the next. Counts that are None are chosen.
    """

    sharers: tuple[str, ...]
    host: str
    proportions: tuple[float, ...]
    strict: bool
    gpu_layers: int | None
    host_experts: int | None
    weights: Mapping[str, str]


class Spill(NamedTuple):
    """What the host holds: so many first layers, the experts of so many, and the embeddings."""

    layers: int
    experts: int
    lookups: bool


class Layout(NamedTuple):
    spill: Spill
    layers: tuple[str, ...]


class Layers:
    """The ways to lay one graph out. The output counts as its last layer, as in llama.cpp."""

    def __init__(
        self, graph: Graph, request: Request, devices: Callable[[str], Mapping[str, Device]]
    ) -> None:
        """`devices` opens a sharer, with those that take what it refuses."""
        self._graph, self._request, self._devices = graph, request, devices
        indexed = list(zip(graph.nodes, layer_indices(graph.nodes), strict=True))
        self.count = indexed[-1][1] + 1
        self._experts = {
            weight.name: layer
            for node, layer in indexed
            for weight in node.op.operands(Weight)
            if is_experts(weight)
        }
        self._cuts = _cuts(indexed, self.count)
        self._sizes = cache(self._measure)

    def spills(self) -> list[Spill]:
        """From the fastest to the smallest. A given count of layers means whole layers."""
        request = self._request
        layers, experts = (
            self._cuts,
            [0, *sorted({weights + 1 for weights in self._experts.values()})],
        )
        if request.gpu_layers is not None:
            layers, experts = [max(self.count - request.gpu_layers, 0)], [0]
        if request.host_experts is not None:
            experts = [request.host_experts]
        return [
            Spill(layers[0], experts[0], lookups=False),
            *(Spill(layers[0], expert, lookups=True) for expert in experts),
            *(Spill(layer, experts[-1], lookups=True) for layer in layers[1:]),
        ]

    def first(self, spill: Spill) -> Layout:
        """The layout for when memory is no object."""
        request = self._request
        edges = list(accumulate(request.proportions or (1,)))
        span = self.count - spill.layers
        layers = [request.host] * spill.layers
        for block in self._blocks(spill):
            sharer = bisect_right(edges, (block.start - spill.layers) / span * edges[-1])
            layers += [request.sharers[sharer]] * len(block)
        return Layout(spill, tuple(layers))

    def best(self, spills: Sequence[Spill], room: Mapping[str, int]) -> Layout:
        """The layout of the first spill that leaves the sharers within their room, or the last."""

        def fitting(spill: Spill) -> Layout | None:
            tried = self._layouts(spill, room)
            return next((layout for layout in tried if _is_within(self.sizes(layout), room)), None)

        spill = spills[
            bisect_left(spills, True, hi=len(spills) - 1, key=lambda spill: bool(fitting(spill)))
        ]
        return fitting(spill) or [*self._layouts(spill, room)][-1]

    def sizes(self, layout: Layout) -> Counter[str]:
        """The bytes of weights and state in each sharer's layers."""
        sizes: Counter[str] = Counter()
        for layer in range(layout.spill.layers, self.count):
            sizes[layout.layers[layer]] += self._size(layout.layers[layer], layer, layout.spill)
        return sizes

    def preferences(self, layout: Layout) -> Preferences:
        host, spill = self._request.host, layout.spill
        experts = {name: host for name, layer in self._experts.items() if layer < spill.experts}
        pins = experts | dict(self._request.weights)
        return Preferences(layout.layers, pins, host if spill.lookups else None)

    def _layouts(self, spill: Spill, room: Mapping[str, int]) -> Iterator[Layout]:
        request = self._request
        if request.proportions:
            yield self.first(spill)
        if request.strict:
            return
        layers, sharers = [request.host] * spill.layers, list(request.sharers)
        used = 0
        for block in self._blocks(spill):
            while True:
                used += sum(self._size(sharers[0], layer, spill) for layer in block)
                if used <= room[sharers[0]] or len(sharers) == 1:
                    break
                used, sharers = 0, sharers[1:]
            layers += sharers[:1] * len(block)
        yield Layout(spill, tuple(layers))

    def _blocks(self, spill: Spill) -> list[range]:
        edges = [spill.layers, *(cut for cut in self._cuts if cut > spill.layers)]
        return [range(*ends) for ends in pairwise(edges)]

    def _size(self, name: str, layer: int, spill: Spill) -> int:
        sizes = self._sizes(name)
        experts = sizes[layer, "experts"] if layer >= spill.experts else 0
        return sizes[layer, "rest"] + experts + (0 if spill.lookups else sizes[layer, "lookups"])

    def _measure(self, name: str) -> Counter[tuple[int, str]]:
        """The bytes of each kind in each layer, if this device held them all."""
        devices = self._devices(name)
        placed = place(
            self._graph, devices, Preferences((name,) * self.count, self._request.weights)
        )
        layers = layer_indices([each.node for each in placed])
        own = {
            each.node.name: i for each, i in zip(placed, layers, strict=True) if each.device == name
        }
        nodes = tuple(each.node for each in placed if each.device == name)

        groups: dict[tuple[int, str], dict[Weight, tuple[Node, ...]]] = {}
        for weight, users in weight_set(nodes).uses.items():
            # A tied embedding is the output's, since moving the lookup would not free it.
            kind = "lookups" if all(isinstance(user.op, ops.Lookup) for user in users) else "rest"
            kind = "experts" if is_experts(weight) else kind
            groups.setdefault((own[users[-1].name], kind), {})[weight] = users
        footprint = devices[name].footprint
        sizes = Counter({key: footprint(WeightSet(uses)) for key, uses in groups.items()})
        states = {state: own[node.name] for node in reversed(nodes) for state in node.op.states}
        for state, layer in states.items():
            sizes[layer, "rest"] += footprint(state)
        return sizes


def _is_within(sizes: Mapping[str, int], room: Mapping[str, int]) -> bool:
    return all(size <= room[name] for name, size in sizes.items())


def _cuts(indexed: Sequence[tuple[Node, int]], count: int) -> list[int]:
    """The layers before which the device may change: layers that share state stay together."""
    first: dict[State, int] = {}
    reach = list(range(count))
    for node, layer in indexed:
        for state in node.op.states:
            owner = first.setdefault(state, layer)
            reach[owner] = max(reach[owner], layer)
    return [0, *(i + 1 for i, last in enumerate(accumulate(reach, max)) if last == i)]
