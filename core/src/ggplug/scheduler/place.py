"""Gives each node to the most preferred device that runs it, whole or in pieces."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ggplug.backend import Device, Support
from ggplug.errors import DeviceError
from ggplug.graph import Graph, Node, State


@dataclass(frozen=True)
class Placed:
    """A node and its device. `refusal` is why the first device did not get it."""

    node: Node
    device: str
    refusal: str | None = None


def place(graph: Graph, devices: Mapping[str, Device]) -> list[Placed]:
    """`devices` is in order of preference. All nodes that use a cache go where it lives."""
    homes = _place_caches(graph, devices)
    first = next(iter(devices))

    def offer(name: str, node: Node) -> Support:
        support = devices[name].offer(node)
        for cache in node.op.states:
            if support and homes[cache] != name:
                return Support.no(f"the cache is on {homes[cache]}")
        return support

    def takes_some(name: str, node: Node) -> bool:
        return any(offer(name, piece) or takes_some(name, piece) for piece in node.pieces())

    def why_not_first(node: Node) -> str:
        # Fusing is optional, so the reasons that matter are those for refusing the pieces.
        refusals = (offer(first, piece).refusal for piece in node.primitives())
        return ", ".join(dict.fromkeys(filter(None, refusals)))

    def assign(node: Node, candidates: Sequence[str]) -> Iterator[Placed]:
        for rank, name in enumerate(candidates):
            if offer(name, node):
                yield Placed(node, name, None if name == first else why_not_first(node))
                return
            # A node is broken up only for a device that gains by it; the next may take it whole.
            if takes_some(name, node):
                for piece in node.pieces():
                    yield from assign(piece, candidates[rank:])
                return
        raise _unplaceable(node.name, {name: offer(name, node).refusal for name in devices})

    return [placed for node in graph.nodes for placed in assign(node, list(devices))]


def _place_caches(graph: Graph, devices: Mapping[str, Device]) -> dict[State, str]:
    users: dict[State, list[Node]] = {}
    for node in graph.nodes:
        for cache in node.op.states:
            users.setdefault(cache, []).append(node)

    homes = {}
    for cache, nodes in users.items():
        refusals: dict[str, str | None] = {}
        for name, device in devices.items():
            refusals[name] = next(_cache_refusals(device, nodes), None)
            if refusals[name] is None:
                homes[cache] = name
                break
        else:
            raise _unplaceable(cache.name, refusals)
    return homes


def _cache_refusals(device: Device, nodes: Sequence[Node]) -> Iterator[str]:
    """The device's reasons for refusing those pieces of the nodes that touch a cache."""
    for node in nodes:
        if node.op.states and (refusal := device.offer(node).refusal) is not None:
            pieces = node.pieces()
            yield from _cache_refusals(device, pieces) if pieces else [refusal]


def _unplaceable(name: str, refusals: Mapping[str, str | None]) -> DeviceError:
    reasons = "; ".join(f"{device}: {refusal}" for device, refusal in refusals.items())
    return DeviceError(f"no device can take {name} ({reasons})")
