"""Keeps weights, state and arenas in a device's buffers, in plain layouts."""

from abc import abstractmethod
from collections.abc import Collection, Iterator
from typing import Any, ClassVar

import numpy as np

from ggplug.backend._interface import Support
from ggplug.backend._kit_device import KitDevice
from ggplug.backend._ledger import Held
from ggplug.backend._views import CacheView, View, cache_view, state_layout, weight_layout
from ggplug.backend._work import Bindings, Part, Scratch, Slot, WeightSet
from ggplug.errors import DeviceError
from ggplug.graph import Array, DType, Extent, KVCache, Node, Operand, State, Tensor, Weight

# Weights pass through the host's memory in pieces of this size.
STAGING_BYTES = 16 << 20
_FLOATS = (DType.F32, DType.F16, DType.BF16)


class StoringDevice(KitDevice):
    weight_types: ClassVar[Collection[DType]] = (DType.F32, DType.F16)

    @abstractmethod
    def new_buffer(self, nbytes: int) -> Any:
        """Memory with any contents. Raises `OutOfMemory`."""

    def free_buffer(self, buffer: Any) -> None:
        """Called once nothing that uses the buffer is queued."""

    @abstractmethod
    def write(self, buffer: Any, offset: int, data: Array) -> None:
        """Queues a copy of a flat array of bytes, which stays as it is until the next `wait`."""

    def supports(self, node: Node) -> Support:
        views = [*map(weight_layout, node.op.operands(Weight))]
        views += [view for state in node.op.states for view in state_layout(state)]
        limit = self.max_arena_bytes
        if limit is not None and any(view.nbytes > limit for view in views):
            return Support.no(f"its buffers hold {limit:,} bytes at most")
        return super().supports(node)

    def footprint(self, thing: WeightSet | State | Scratch | Part) -> int:
        if isinstance(thing, WeightSet):
            return sum(weight_layout(weight).nbytes for weight in thing.uses)
        if isinstance(thing, Scratch | Part):
            return sum(thing.arenas) if isinstance(thing, Scratch) else 0
        return sum(view.nbytes for view in state_layout(thing))

    def load(self, weights: WeightSet) -> Any:
        with self._ledger.taking(self.footprint(weights)) as held:
            held.value = {
                weight: self._placed(held, weight_layout(weight)) for weight in weights.uses
            }
            for weight, view in held.value.items():
                for offset, data in _pieces(weight):
                    self.write(view.buffer, offset, data)
                    self._finish()
        return held

    def allocate(self, spec: State | Scratch) -> Any:
        with self._ledger.taking(self.footprint(spec)) as held:
            if isinstance(spec, Scratch):
                held.value = [self._buffer(held, nbytes) for nbytes in spec.arenas]
            else:
                views = [self._placed(held, view) for view in state_layout(spec)]
                held.value = cache_view(spec, *views) if isinstance(spec, KVCache) else views[0]
        return held

    def _require_held(self, handles: Collection[object]) -> None:
        if not all(handle in self._ledger for handle in handles):
            raise DeviceError("the memory of this part has been freed")

    def _finish(self) -> None:
        """Waits for the copies that are queued."""

    def _takes(self, weight: Weight) -> bool:
        return super()._takes(weight) or (len(weight.shape) == 1 and weight.dtype in _FLOATS)

    def _placed(self, held: Held, view: View) -> View:
        return view._replace(buffer=self._buffer(held, view.nbytes))

    def _buffer(self, held: Held, nbytes: int) -> Any:
        buffer = self.new_buffer(max(nbytes, 1))  # Few drivers make an empty one.
        held.callback(self.free_buffer, buffer)
        return buffer


class Places:
    """Gives the view of each of a part's operands."""

    def __init__(self, part: Part, bindings: Bindings) -> None:
        self.part, self._bindings = part, bindings
        self.handles = (bindings.weights, bindings.scratch, *bindings.caches.values())

    def of(self, operand: Operand) -> View | CacheView:
        if isinstance(operand, Tensor):
            return self.tensor(operand)
        if isinstance(operand, Weight):
            view: View = self._bindings.weights.value[operand]
            return view
        state: View | CacheView = self._bindings.caches[operand].value
        return state

    def tensor(self, tensor: Tensor) -> View:
        shape = tensor.shape(self.part.capacity)
        return View(*self._address(self.part.slots[tensor]), tensor.dtype, shape, tensor.rows)

    def workspace(self, index: int) -> View:
        slot = self.part.workspaces[index]
        return View(*self._address(slot), DType.I8, (slot.nbytes,))

    def _address(self, slot: Slot) -> tuple[Any, int]:
        return self._bindings.scratch.value[slot.arena], slot.offset


def extent_of(node: Node) -> Extent:
    """The live count that says how much work the node has."""
    return (*node.outputs, *node.op.operands(Tensor))[0].rows


def flat_bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def _pieces(weight: Weight) -> Iterator[tuple[int, Array]]:
    if len(weight.shape) == 1:
        yield 0, flat_bytes(weight.floats())
        return
    rows = max(STAGING_BYTES // weight.row_bytes, 1)
    for start in range(0, weight.row_count, rows):
        yield start * weight.row_bytes, flat_bytes(weight.read(start, start + rows))
