"""Gives every tensor and workspace of a part a slot, reusing those whose last reader has run."""

from collections.abc import Iterable
from itertools import count, zip_longest

from ggplug.backend import Device, Part, Scratch, Slot
from ggplug.errors import OutOfMemory
from ggplug.graph import Counts, Graph, Tensor


def plan_part(graph: Graph, device: Device, capacity: Counts) -> Part:
    last_reader = {
        tensor: index
        for index, node in enumerate(graph.nodes)
        for tensor in node.op.operands(Tensor)
    }
    arenas = _Arenas(device.alignment, device.max_arena_bytes)
    slots = {tensor: arenas.take(tensor.name, tensor.nbytes(capacity)) for tensor in graph.inputs}
    workspaces = []
    for index, node in enumerate(graph.nodes):
        for tensor in node.outputs:
            slots[tensor] = arenas.take(tensor.name, tensor.nbytes(capacity))
        workspaces.append(arenas.take(node.name, device.workspace(node, capacity)))
        arenas.release(workspaces[-1])
        for tensor in (*node.op.operands(Tensor), *node.outputs):
            if last_reader.get(tensor, index) == index and tensor not in graph.outputs:
                arenas.release(slots[tensor])
    return Part(graph.nodes, graph.inputs, graph.outputs, capacity, slots, tuple(workspaces))


def scratch_for(parts: Iterable[Part]) -> Scratch:
    """The smallest arenas in which each of the parts can run."""
    sizes: list[int] = []
    for part in parts:
        for slot in (*part.slots.values(), *part.workspaces):
            ends = [0] * slot.arena + [slot.offset + slot.nbytes]
            sizes = [max(pair) for pair in zip_longest(sizes, ends, fillvalue=0)]
    return Scratch(tuple(sizes))


class _Arenas:
    """First fit. Few slots are live at once, so planning time grows in line with the graph."""

    def __init__(self, alignment: int, limit: int | None) -> None:
        self._alignment = alignment
        self._limit = float("inf") if limit is None else limit
        self._live: set[Slot] = set()

    def take(self, name: str, nbytes: int) -> Slot:
        if nbytes > self._limit:
            raise OutOfMemory(
                f"{name} needs {nbytes:,} bytes, and the device's buffers hold {self._limit:,}; "
                "lower the micro-batch size (-ub)"
            )
        fits = (Slot(arena, self._first_gap(arena, nbytes), nbytes) for arena in count())
        slot = next(it for it in fits if it.offset + nbytes <= self._limit)
        self._live.add(slot)
        return slot

    def release(self, slot: Slot) -> None:
        self._live.discard(slot)

    def _first_gap(self, arena: int, nbytes: int) -> int:
        offset = 0
        for start, size in sorted((it.offset, it.nbytes) for it in self._live if it.arena == arena):
            if offset + nbytes <= start:
                break
            offset = -(-(start + size) // self._alignment) * self._alignment
        return offset
