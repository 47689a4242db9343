"""Moves light nodes between the devices of their layer, so that the least data crosses.

A node is light if it reads no matrix and no state: it costs about the same anywhere. The choice is
a shortest path along the nodes, whose states say which live tensors the latest stage holds.
"""

from collections.abc import Mapping, Sequence
from heapq import nsmallest
from typing import NamedTuple

from ggplug.backend import Device
from ggplug.graph import Tensor
from ggplug.scheduler.place import Placed, Preferences, matrices

LESS_TRAFFIC = "less data crosses that way"
# What changing device costs by itself, as bytes in a row.
SWITCH_BYTES = 1024
# A model has few live tensors, and so fewer states than this. It bounds the time on other graphs.
MAX_PATHS = 32

# The latest stage's device and the live tensors that it holds, and then the maker of each live
# tensor, as (name, device). A device keeps nothing from one of its stages to the next.
_State = tuple[str | None, frozenset[str], frozenset[tuple[str, str]]]


class _Path(NamedTuple):
    cost: int
    moves: int
    device: str
    before: "_Path | None"


def reduce_traffic(
    placed: Sequence[Placed], devices: Mapping[str, Device], preferences: Preferences
) -> list[Placed]:
    choices = _choices(placed, devices, preferences)
    if all(len(choice) == 1 for choice in choices):
        return list(placed)
    row_bytes = {
        tensor.name: tensor.dtype.nbytes(tensor.width)
        for own in placed
        for tensor in own.node.outputs
    }
    reads = [
        {tensor.name for tensor in own.node.op.operands(Tensor)} & row_bytes.keys()
        for own in placed
    ]
    last_reader = {name: index for index, names in enumerate(reads) for name in names}

    paths: dict[_State, _Path] = {(None, frozenset(), frozenset()): _Path(0, 0, "", None)}
    for index, own in enumerate(placed):
        made = [tensor.name for tensor in own.node.outputs if tensor.name in last_reader]
        spent = {tensor for tensor in reads[index] if last_reader[tensor] == index}
        longer: dict[_State, _Path] = {}
        for (latest, kept, makers), path in paths.items():
            live = frozenset(maker for maker in makers if maker[0] not in spent)
            for device in choices[index]:
                held = kept if device == latest else frozenset()
                # A device's own tensor crosses twice: to the host, and back.
                cost = sum(
                    row_bytes[tensor] * (1 + ((tensor, device) in makers))
                    for tensor in reads[index] - held
                )
                cost += path.cost + SWITCH_BYTES * (device != latest)
                step = _Path(cost, path.moves + (device != own.device), device, path)
                held = held.union(reads[index], made) - spent
                state = device, held, live.union((tensor, device) for tensor in made)
                longer[state] = min(longer.get(state, step), step, key=_price)
        paths = dict(nsmallest(MAX_PATHS, longer.items(), key=lambda entry: _price(entry[1])))

    best, moved = min(paths.values(), key=_price), []
    for own in reversed(placed):
        if best.device != own.device:
            own = Placed(
                own.node, best.device, own.refusal or LESS_TRAFFIC, own.preferred or own.device
            )
        moved.append(own)
        best = best.before or best
    return moved[::-1]


def _price(path: _Path) -> tuple[int, int]:
    return path.cost, path.moves


def _choices(
    placed: Sequence[Placed], devices: Mapping[str, Device], preferences: Preferences
) -> list[list[str]]:
    """The devices that each node may go to, its present one first."""
    heavy = [
        bool(each.node.op.states or matrices(each.node) or preferences.pins(each.node))
        for each in placed
    ]
    # A plugin whose first kernels are all light keeps them, or its author could never try them.
    working = {each.device for each, is_heavy in zip(placed, heavy, strict=True) if is_heavy}
    in_layer: dict[int | None, dict[str, None]] = {}
    for each in placed:
        in_layer.setdefault(each.node.layer, {})[each.device] = None

    def others(each: Placed) -> list[str]:
        near = (name for name in in_layer[each.node.layer] if name != each.device)
        return [name for name in near if devices[name].offer(each.node)]

    return [
        [each.device]
        if is_heavy or (not each.preferred and each.device not in working)
        else [each.device, *others(each)]
        for each, is_heavy in zip(placed, heavy, strict=True)
    ]
