"""A device made of one method per op, so that a first backend fits on a page."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from time import perf_counter
from typing import Any, ClassVar

import numpy as np

from ggplug.backend._interface import (
    Executable,
    Finished,
    Pending,
    Ticket,
)
from ggplug.backend._kit_device import OP_PREFIX, KitDevice
from ggplug.backend._work import Bindings, Part, Scratch, Slot, WeightSet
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

NOT_WEIGHTS = {DType.I8, DType.I16, DType.I32, DType.I64, DType.F64}


class OpDevice(KitDevice):
    """Runs a part by calling `op_NAME(**arguments)` for each node.

    A method's parameters declare the arguments that it understands. It receives the live rows of
    its tensors and the float32 values of its weights, both as `upload` made them, caches as
    `KVArrays` of two uploaded arrays, and recurrent state as one. It returns its result, a tuple of
    them, or None.

    The array library owns the intermediate results, so planned slots go unused and uncounted.
    """

    weight_types: ClassVar[Collection[DType]] = frozenset(DType) - NOT_WEIGHTS

    def upload(self, array: Array) -> Any:
        """Turns a NumPy array into the device's kind of array."""
        return array

    def download(self, array: Any) -> Array:
        """Turns the device's kind of array into a NumPy array."""
        return np.asarray(array)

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
        # What is counted is what is uploaded, whatever a subclass's footprint says.
        with self._ledger.taking(OpDevice.footprint(self, weights)) as held:
            held.value = {weight: self.upload(weight.floats().copy()) for weight in weights.uses}
        return held

    def allocate(self, spec: State | Scratch) -> Any:
        with self._ledger.taking(OpDevice.footprint(self, spec)) as held:
            if isinstance(spec, RecurrentState):
                held.value = self.upload(np.zeros((spec.slots, spec.size), np.float32))
            elif isinstance(spec, KVCache):
                host = KVArrays.zeros(spec)
                keys, values = self.upload(host.keys), self.upload(host.values)
                held.value = replace(host, keys=keys, values=values)
        return held

    def compile(self, part: Part, bindings: Bindings) -> Executable:
        return _Interpreter(self, part, bindings)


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
