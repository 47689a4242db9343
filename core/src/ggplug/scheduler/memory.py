"""Gives every tensor and workspace of a part a slot, reusing those whose last reader has run."""

from bisect import insort
from collections.abc import Iterable

from ggplug.backend import Device, Part, Scratch, Slot
from ggplug.errors import DeviceError, OutOfMemory
from ggplug.graph import Counts, Graph, Node, Tensor, ops

_EMPTY = Slot(0, 0, 0)


def plan_part(graph: Graph, device: Device, capacity: Counts) -> Part:
    for extent, most in device.limits.items():
        if capacity.get(extent, 0) > most:
            raise DeviceError(
                f"the device takes {most:,} {extent} a step, not {capacity[extent]:,}"
            )
    last_reader = {
        tensor: index
        for index, node in enumerate(graph.nodes)
        for tensor in node.op.operands(Tensor)
    }
    arenas = _Arenas(device.alignment, device.max_arena_bytes)
    slots = {tensor: arenas.take(tensor.name, tensor.nbytes(capacity)) for tensor in graph.inputs}
    workspaces, spent = [], []
    for index, node in enumerate(graph.nodes):
        for tensor in node.outputs:
            slots[tensor] = arenas.take(tensor.name, tensor.nbytes(capacity))
        workspaces.append(arenas.take(node.name, device.workspace(node, capacity)))
        spent.append(workspaces[-1])
        for tensor in {*node.op.operands(Tensor), *node.outputs}:
            if last_reader.get(tensor, index) == index and tensor not in graph.outputs:
                spent.append(slots[tensor])
        is_last = index + 1 == len(graph.nodes)
        if not is_last and not device.may_merge(node, graph.nodes[index + 1], capacity):
            while spent:
                arenas.release(spent.pop())
    reach = (op.page_table.width * op.cache.page_size for op in attention_in(graph.nodes))
    ends = graph.inputs, graph.outputs
    return Part(graph.nodes, *ends, capacity, slots, tuple(workspaces), max(reach, default=0))


def attention_in(nodes: Iterable[Node]) -> list[ops.Attention]:
    return [node.op for node in nodes if isinstance(node.op, ops.Attention)]


def scratch_for(parts: Iterable[Part]) -> Scratch:
    """The smallest arenas in which each of the parts can run."""
    sizes: dict[int, int] = {}
    for part in parts:
        for slot in (*part.slots.values(), *part.workspaces):
            sizes[slot.arena] = max(sizes.get(slot.arena, 0), slot.offset + slot.nbytes)
    return Scratch(tuple(sizes[arena] for arena in range(len(sizes))))


class _Arenas:
    """First fit. Few slots are live at once, so planning time grows in line with the graph."""

    def __init__(self, alignment: int, limit: int | None) -> None:
        self._alignment = alignment
        self._limit = float("inf") if limit is None else limit
        self._live: list[list[tuple[int, int]]] = []  # Each arena's starts and ends, in order.

    def take(self, name: str, nbytes: int) -> Slot:
        if nbytes > self._limit:
            raise OutOfMemory(
                f"{name} needs {nbytes:,} bytes, and the device's buffers hold {self._limit:,}; "
                "lower the micro-batch size (-ub)"
            )
        if not nbytes:
            return _EMPTY
        for arena, live in enumerate(self._live):
            if (offset := self._first_gap(live, nbytes)) + nbytes <= self._limit:
                insort(live, (offset, offset + nbytes))
                return Slot(arena, offset, nbytes)
        self._live.append([(0, nbytes)])
        return Slot(len(self._live) - 1, 0, nbytes)

    def release(self, slot: Slot) -> None:
        if slot.nbytes:
            self._live[slot.arena].remove((slot.offset, slot.offset + slot.nbytes))

    def _first_gap(self, live: list[tuple[int, int]], nbytes: int) -> int:
        offset = 0
        for start, end in live:
            if offset + nbytes <= start:
                break
            offset = end + -end % self._alignment
        return offset
