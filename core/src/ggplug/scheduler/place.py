"""Gives each node to the device that is preferred for it, or else to the next that runs it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import NamedTuple

from ggplug.backend import Device, Support
from ggplug.errors import DeviceError
from ggplug.formats.reencode import reencodings
from ggplug.graph import Fused, Graph, Node, Operand, State, Weight, ops


@dataclass(frozen=True)
class Preferences:
    """Where things go, unless a device refuses them.

    `layers` has a device for each layer and then one for the output. `weights` sends the nodes that
    read a weight of that name elsewhere, and `lookups` does so for the embeddings.
    """

    layers: tuple[str, ...]
    weights: Mapping[str, str] = field(default_factory=dict)
    lookups: str | None = None

    def pins(self, node: Node) -> list[str]:
        """The devices that the node's weights are sent to by name."""
        names = (weight.name for weight in node.op.operands(Weight))
        return (
            [self.weights[name] for name in names if name in self.weights] if self.weights else []
        )

    def of(self, node: Node, usual: str) -> list[str]:
        """The devices preferred for a node. Several mean that its weights pull different ways."""
        if isinstance(node.op, ops.Lookup):
            usual = self.lookups or usual
        pins = self.pins(node)
        # A fused op's state stays with its layer, wherever its weights go.
        has_state = isinstance(node.op, Fused) and node.op.states
        if (
            not pins
            or has_state
            or any(matrix.name not in self.weights for matrix in matrices(node))
        ):
            pins.append(usual)
        return list(dict.fromkeys(pins))


class Placed(NamedTuple):
    """A node and its device. If another was `preferred`, `refusal` is why that did not get it."""

    node: Node
    device: str
    refusal: str | None = None
    preferred: str | None = None


def matrices(node: Node) -> list[Weight]:
    return [weight for weight in node.op.operands(Weight) if len(weight.shape) > 1]


def is_experts(weight: Weight) -> bool:
    """Latent attention has stacks too, with a matrix for each head, and a token takes them all."""
    return len(weight.shape) == 3 and ".attn_" not in weight.name


def layer_indices(nodes: Sequence[Node]) -> list[int]:
    """Each node's layer. The embedding is in the first, and the output is one past the last."""
    reached = list(accumulate((node.layer or 0 for node in nodes), max))
    end = max((i + 1 for i, node in enumerate(nodes) if node.layer is not None), default=len(nodes))
    return [layer + (index >= end) for index, layer in enumerate(reached)]


def place(
    graph: Graph, devices: Mapping[str, Device], preferences: Preferences | None = None
) -> list[Placed]:
    """`devices` is in order of preference. All nodes that use some state go where it lives."""
    layers = layer_indices(graph.nodes)
    preferences = preferences or Preferences((next(iter(devices)),) * (max(layers, default=0) + 1))
    usual = [preferences.layers[layer] for layer in layers]
    homes = _place_states(graph, devices, preferences, usual)

    def offer(name: str, node: Node) -> Support:
        support = devices[name].offer(node)
        for state in node.op.states:
            if support and homes[state] != name:
                return Support.no(f"its state is on {homes[state]}")
        return support

    def taken(name: str, node: Node) -> Node | None:
        if offer(name, node):
            return node
        other = _reencoded(node, devices[name])
        return other if other is not node and offer(name, other) else None

    def takes_some(name: str, pieces: Sequence[Node]) -> bool:
        return any(taken(name, piece) or takes_some(name, piece.pieces()) for piece in pieces)

    def why_not(name: str, node: Node) -> str:
        # Fusing is optional, so the reasons that matter are those for refusing the pieces.
        pieces = _reencoded(node, devices[name]).primitives()
        return ", ".join(
            dict.fromkeys(filter(None, (offer(name, piece).refusal for piece in pieces)))
        )

    def assign(node: Node, usual: str) -> list[Placed]:
        preferred, *others = preferences.of(node, usual)
        if others and (pieces := node.pieces()):
            return [placed for piece in pieces for placed in assign(piece, usual)]
        for name in dict.fromkeys([preferred, *devices]):
            if own := taken(name, node):
                if name == preferred:
                    return [Placed(own, name)]
                return [Placed(own, name, why_not(preferred, node), preferred)]
            # A node is broken up only for a device that gains by it; the next may take it whole.
            if takes_some(name, pieces := node.pieces()):
                return [placed for piece in pieces for placed in assign(piece, preferred)]
        raise _unplaceable(node.name, {name: offer(name, node).refusal for name in devices})

    return [placed for pair in zip(graph.nodes, usual, strict=True) for placed in assign(*pair)]


def _reencoded(node: Node, device: Device) -> Node:
    """The node, with each weight of a type that the device lacks in the best type that it has."""
    for weight in matrices(node):
        if others := reencodings(weight):
            readers = [
                primitive for primitive in node.primitives() if weight in matrices(primitive)
            ]
            for other in (weight, *others):
                if all(device.offer(_with_weight(reader, weight, other)) for reader in readers):
                    node = _with_weight(node, weight, other)
                    break
    return node


def _with_weight(node: Node, old: Weight, new: Weight) -> Node:
    def swapped(operand: Operand) -> Operand:
        return new if operand == old else operand

    return replace(node, op=replace(node.op, **node.op.arguments(swapped)))


def _place_states(
    graph: Graph, devices: Mapping[str, Device], preferences: Preferences, usual: Sequence[str]
) -> dict[State, str]:
    """State lives with the first layer that uses it, and with any that one node uses beside it."""
    leaders: dict[State, State] = {}
    users: dict[State, list[Node]] = {}
    preferred: dict[State, str] = {}
    for node, device in zip(graph.nodes, usual, strict=True):
        if states := node.op.states:
            leader = next((leaders[state] for state in states if state in leaders), states[0])
            leaders.update(dict.fromkeys(states, leader))
            users.setdefault(leader, []).append(node)
            preferred.setdefault(leader, device)
            # A primitive cannot be parted from its own weights.
            if not isinstance(node.op, Fused) and (pins := preferences.pins(node)):
                preferred[leader] = pins[0]

    homes = {}
    for leader, nodes in users.items():
        refusals: dict[str, str | None] = {}
        for name in dict.fromkeys([preferred[leader], *devices]):
            refusals[name] = next(_state_refusals(devices[name], nodes), None)
            if refusals[name] is None:
                homes[leader] = name
                break
        else:
            raise _unplaceable(leader.name, refusals)
    return {state: homes[leader] for state, leader in leaders.items()}


def _state_refusals(device: Device, nodes: Sequence[Node]) -> Iterator[str]:
    """The device's reasons for refusing those pieces of the nodes that touch state."""
    for node in nodes:
        if node.op.states and (refusal := device.offer(node).refusal) is not None:
            pieces = node.pieces()
            yield from _state_refusals(device, pieces) if pieces else [refusal]


def _unplaceable(name: str, refusals: Mapping[str, str | None]) -> DeviceError:
    reasons = "; ".join(f"{device}: {refusal}" for device, refusal in refusals.items())
    return DeviceError(f"no device can take {name} ({reasons})")
