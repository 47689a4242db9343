"""Moves light nodes between the devices of their layer, so that the least data crosses.

A node is light if it reads no matrix and no state: it costs about the same anywhere. The choice is
a shortest path along the nodes, whose states say which live tensors the latest stage holds.
"""

from collections.abc import Mapping, Sequence
from heapq import nsmallest
from typing import NamedTuple

from ggplug.backend import Device
from ggplug.graph import Tensor
from ggplug.scheduler.place import Placed, Wishes, matrices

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
    placed: Sequence[Placed], devices: Mapping[str, Device], wishes: Wishes
) -> list[Placed]:
    choices = _choices(placed, devices, wishes)
    if all(len(it) == 1 for it in choices):
        return list(placed)
    row_bytes = {it.name: it.dtype.nbytes(it.width) for own in placed for it in own.node.outputs}
    reads = [{it.name for it in own.node.op.operands(Tensor)} & row_bytes.keys() for own in placed]
    last_reader = {name: index for index, names in enumerate(reads) for name in names}

    paths: dict[_State, _Path] = {(None, frozenset(), frozenset()): _Path(0, 0, "", None)}
    for index, own in enumerate(placed):
        made = [it.name for it in own.node.outputs if it.name in last_reader]
        spent = {it for it in reads[index] if last_reader[it] == index}
        longer: dict[_State, _Path] = {}
        for (latest, kept, makers), path in paths.items():
            live = frozenset(it for it in makers if it[0] not in spent)
            for device in choices[index]:
                held = kept if device == latest else frozenset()
                # A device's own tensor crosses twice: to the host, and back.
                cost = sum(
                    row_bytes[it] * (1 + ((it, device) in makers)) for it in reads[index] - held
                )
                cost += path.cost + SWITCH_BYTES * (device != latest)
                step = _Path(cost, path.moves + (device != own.device), device, path)
                held = held.union(reads[index], made) - spent
                state = device, held, live.union((it, device) for it in made)
                longer[state] = min(longer.get(state, step), step, key=_price)
        paths = dict(nsmallest(MAX_PATHS, longer.items(), key=lambda it: _price(it[1])))

    best, moved = min(paths.values(), key=_price), []
    for own in reversed(placed):
        if best.device != own.device:
            own = Placed(
                own.node, best.device, own.refusal or LESS_TRAFFIC, own.wished or own.device
            )
        moved.append(own)
        best = best.before or best
    return moved[::-1]


def _price(path: _Path) -> tuple[int, int]:
    return path.cost, path.moves


def _choices(
    placed: Sequence[Placed], devices: Mapping[str, Device], wishes: Wishes
) -> list[list[str]]:
    """The devices that each node may go to, its present one first."""
    heavy = [bool(it.node.op.states or matrices(it.node) or wishes.pins(it.node)) for it in placed]
    # A plugin whose first kernels are all light keeps them, or its author could never try them.
    working = {it.device for it, is_heavy in zip(placed, heavy, strict=True) if is_heavy}
    in_layer: dict[int | None, dict[str, None]] = {}
    for it in placed:
        in_layer.setdefault(it.node.layer, {})[it.device] = None

    def others(it: Placed) -> list[str]:
        near = (name for name in in_layer[it.node.layer] if name != it.device)
        return [name for name in near if devices[name].offer(it.node)]

    return [
        [it.device]
        if is_heavy or (not it.wished and it.device not in working)
        else [it.device, *others(it)]
        for it, is_heavy in zip(placed, heavy, strict=True)
    ]
