"""A device made of one method per op, so that a first backend fits on a page."""

import inspect
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from time import perf_counter
from typing import Any, ClassVar

import numpy as np

from ggplug.backend._interface import (
    Device,
    Executable,
    Finished,
    Pending,
    Precision,
    Support,
    Ticket,
)
from ggplug.backend._memory import host_memory
from ggplug.backend._work import Bindings, Part, Scratch, Slot, WeightSet
from ggplug.errors import OutOfMemory
from ggplug.graph import (
    Array,
    Counts,
    DType,
    KVArrays,
    KVCache,
    Node,
    Operand,
    RecurrentState,
    State,
    Tensor,
    Weight,
)

OP_PREFIX = "op_"
NOT_WEIGHTS = {DType.I8, DType.I16, DType.I32, DType.I64, DType.F64, DType.Q1_0}


class OpDevice(Device):
    """Runs a part by calling `op_NAME(**arguments)` for each node.

    A method's parameters declare the arguments that it understands. It receives the live rows of
    its tensors and the float32 values of its weights, both as `upload` made them, caches as
    `KVArrays` of two uploaded arrays, and recurrent state as one. It returns its result, a tuple of
    them, or None.

    The array library owns the intermediate results, so planned slots go unused and uncounted.
    """

    precision: ClassVar[Precision] = Precision.F32
    weight_types: ClassVar[Collection[DType]] = frozenset(DType) - NOT_WEIGHTS
    cache_types: ClassVar[Collection[DType]] = (DType.F32, DType.F16)

    def __init__(self, memory_limit: int | None = None) -> None:
        """`memory_limit` is the most bytes to hold; by default, the host's total."""
        self.ops = {
            name.removeprefix(OP_PREFIX): tuple(inspect.signature(getattr(self, name)).parameters)
            for name in dir(self)
            if name.startswith(OP_PREFIX)
        }
        self._memory_limit = host_memory().total if memory_limit is None else memory_limit
        self._held: set[_Held] = set()

    def upload(self, array: Array) -> Any:
        """Turns a NumPy array into the device's kind of array."""
        return array

    def download(self, array: Any) -> Array:
        """Turns the device's kind of array into a NumPy array."""
        return np.asarray(array)

    def supports(self, node: Node) -> Support:
        for weight in node.op.operands(Weight):
            if weight.dtype not in self.weight_types:
                return Support.no(f"it has no {weight.dtype.name} weights")
        for cache in node.op.operands(KVCache):
            for dtype in (cache.key_type, cache.value_type):
                if dtype not in self.cache_types:
                    return Support.no(f"it has no {dtype.name} cache")
        return Support.yes(self.precision)

    def footprint(self, thing: WeightSet | State | Scratch | Part) -> int:
        if isinstance(thing, WeightSet):
            return sum(DType.F32.nbytes(prod(weight.shape)) for weight in thing.uses)
        if isinstance(thing, KVCache):
            halves = ((thing.key_type, thing.key_size), (thing.value_type, thing.value_size))
            head = sum(size * (2 if dtype is DType.F16 else 4) for dtype, size in halves)
            return thing.pages * thing.page_size * thing.heads * head
        if isinstance(thing, RecurrentState):
            return DType.F32.nbytes(thing.slots * thing.size)
        return 0

    def load(self, weights: WeightSet) -> Any:
        self._require_room(weights)
        arrays = {weight: weight.floats().copy() for weight in weights.uses}
        nbytes = sum(array.nbytes for array in arrays.values())
        return self._hold({weight: self.upload(array) for weight, array in arrays.items()}, nbytes)

    def allocate(self, spec: State | Scratch) -> Any:
        if isinstance(spec, Scratch):
            return self._hold(None, 0)
        self._require_room(spec)
        if isinstance(spec, RecurrentState):
            slots = np.zeros((spec.slots, spec.size), np.float32)
            return self._hold(self.upload(slots), slots.nbytes)
        host = KVArrays.zeros(spec)
        arrays = replace(host, keys=self.upload(host.keys), values=self.upload(host.values))
        return self._hold(arrays, host.keys.nbytes + host.values.nbytes)

    def compile(self, part: Part, bindings: Bindings) -> Executable:
        return _Interpreter(self, part, bindings)

    def allocated(self) -> int:
        return sum(held.nbytes for held in self._held)

    def free(self, handle: Any) -> None:
        if handle in self._held:
            self._held.remove(handle)
            handle.value = None

    def close(self) -> None:
        for held in list(self._held):
            self.free(held)

    def _require_room(self, thing: WeightSet | State) -> None:
        needed, free = self.footprint(thing), self._memory_limit - self.allocated()
        if needed > free:
            raise OutOfMemory(f"{needed:,} bytes are needed and {free:,} are free")

    def _hold(self, value: Any, nbytes: int) -> "_Held":
        held = _Held(value, nbytes)
        self._held.add(held)
        return held


@dataclass(eq=False)
class _Held:
    value: Any
    nbytes: int


@dataclass(frozen=True, eq=False)
class _Interpreter(Executable):
    device: OpDevice
    part: Part
    bindings: Bindings

    def run(
        self, inputs: Mapping[Tensor, Array | Pending], live: Counts, wanted: Collection[Tensor]
    ) -> Ticket:
        values = self._uploaded(inputs)
        for node in self.part.nodes:
            self._apply(node, values)
        arrays = {
            tensor: self.device.download(values[self.part.slots[tensor]]) for tensor in wanted
        }
        return Finished(
            {tensor: np.array(array, tensor.numpy_dtype) for tensor, array in arrays.items()}
        )

    def time_nodes(self, inputs: Mapping[Tensor, Array], live: Counts) -> Sequence[float]:
        values, seconds = self._uploaded(inputs), []
        for node in self.part.nodes:
            start = perf_counter()
            self._apply(node, values)
            # A library may work lazily, and a download is the one way to wait for it.
            for tensor in node.outputs:
                self.device.download(values[self.part.slots[tensor]])
            seconds.append(perf_counter() - start)
        return seconds

    def _uploaded(self, inputs: Mapping[Tensor, Array | Pending]) -> dict[Slot, Any]:
        """Keyed by slot, so that a result is dropped when the plan reuses its place."""
        part = self.part
        return {
            part.slots[tensor]: self.device.upload(np.array(inputs[tensor]))
            for tensor in part.inputs
        }

    def _apply(self, node: Node, values: dict[Slot, Any]) -> None:
        slots = self.part.slots

        def value(operand: Operand) -> Any:
            if isinstance(operand, Tensor):
                return values[slots[operand]]
            if isinstance(operand, Weight):
                return self.bindings.weights.value[operand]
            return self.bindings.caches[operand].value

        # NaN travels on to the logits, where the engine reports it.
        with np.errstate(all="ignore"):
            result = getattr(self.device, OP_PREFIX + node.op.name)(**node.op.arguments(value))
        results = result if isinstance(result, tuple) else (result,) * len(node.outputs)
        values.update(zip((slots[tensor] for tensor in node.outputs), results, strict=True))
