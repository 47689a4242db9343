"""A device made of buffers and a queue, with one method per op."""

import threading
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from time import perf_counter
from typing import Any

import numpy as np

from ggplug.backend._interface import Executable, Pending, Ticket
from ggplug.backend._kit_device import OP_PREFIX
from ggplug.backend._storing_device import Places, StoringDevice, extent_of, flat_bytes
from ggplug.backend._work import Bindings, Part, Scratch, WeightSet
from ggplug.errors import DeviceLost
from ggplug.graph import Array, Counts, Extent, State, Tensor

# A caller need not read its tickets, and each keeps its inputs until the device is waited for.
MOST_OPEN_TICKETS = 8
_OWN_PARAMETERS = ("out", "workspace")


class BufferDevice(StoringDevice):
    """Weights stay as they are stored, and activations stay on the device.

    `op_NAME(out, **arguments)` is called once for each node, with a `View` for each operand, and
    returns what `launch` is then given at each step, or a list of those. No two of the device's
    methods are ever called at once.
    """

    def __init__(self, memory_limit: int | None = None) -> None:
        super().__init__(memory_limit)
        self._parameters = self.ops
        self.ops = {
            op: tuple(name for name in names if name not in _OWN_PARAMETERS)
            for op, names in self._parameters.items()
        }
        self._lock = threading.RLock()
        self._open: list[_Queued] = []

    @abstractmethod
    def read(self, buffer: Any, offset: int, into: Array) -> None:
        """Queues a copy into a flat array of bytes, which is not read before the next `wait`."""

    @abstractmethod
    def launch(self, work: Any, rows: int) -> None:
        """Queues what an op's method returned. `rows`, never 0, is the live count of the node's
        results, or of its first tensor if it has none."""

    @abstractmethod
    def wait(self) -> None:
        """Returns when all that was queued has happened, in order."""

    def load(self, weights: WeightSet) -> Any:
        with self._lock:
            return super().load(weights)

    def allocate(self, spec: State | Scratch) -> Any:
        with self._lock:
            return super().allocate(spec)

    def compile(self, part: Part, bindings: Bindings) -> Executable:
        with self._lock:
            return _Launches(self, Places(part, bindings))

    def free(self, handle: Any) -> None:
        with self._lock:
            if handle in self._ledger:
                with suppress(DeviceLost):
                    self._finish()
                super().free(handle)

    def close(self) -> None:
        with self._lock:
            if self._open or self._ledger.total:
                with suppress(DeviceLost):
                    self._finish()
            super().close()

    def _finish(self) -> None:
        """Waits. If that fails, every run that was open has failed."""
        tickets, self._open = self._open, []
        try:
            self.wait()
        except BaseException as error:
            failure = error if isinstance(error, Exception) else None
            self._open = [] if failure else tickets
            for ticket in tickets:
                ticket.error = failure
            raise
        for ticket in tickets:
            ticket.staged = None


class _Launches(Executable):
    def __init__(self, device: BufferDevice, places: Places) -> None:
        self._device, self._handles, part = device, places.handles, places.part
        self._inputs = {tensor: places.tensor(tensor) for tensor in part.inputs}
        self._outputs = {tensor: places.tensor(tensor) for tensor in part.outputs}
        self._nodes: list[tuple[Extent, list[Any]]] = []
        for index, node in enumerate(part.nodes):
            results = tuple(map(places.tensor, node.outputs))
            out = results if results[1:] else next(iter(results), None)
            given: dict[str, Any] = {"out": out, "workspace": places.workspace(index)}
            given = {
                name: given[name] for name in given if name in device._parameters[node.op.name]
            }
            work = getattr(device, OP_PREFIX + node.op.name)(
                **given, **node.op.arguments(places.of)
            )
            self._nodes.append((extent_of(node), work if isinstance(work, list) else [work]))

    def run(
        self, inputs: Mapping[Tensor, Array | Pending], live: Counts, wanted: Collection[Tensor]
    ) -> Ticket:
        device, staged = self._device, self._staged(inputs)
        outputs = {tensor: np.empty(tensor.shape(live), tensor.numpy_dtype) for tensor in wanted}
        with device._lock:
            if len(device._open) >= MOST_OPEN_TICKETS:
                device._finish()
            ticket = self._started(staged, outputs)
            for extent, launches in self._nodes:
                for work in launches if live[extent] else ():
                    device.launch(work, live[extent])
            for tensor, array in outputs.items():
                if array.size:
                    device.read(*self._outputs[tensor][:2], flat_bytes(array))
        return ticket

    def time_nodes(self, inputs: Mapping[Tensor, Array], live: Counts) -> Sequence[float]:
        device, seconds = self._device, []
        with device._lock:
            self._started(self._staged(inputs), {}).result()
            for extent, launches in self._nodes:
                start = perf_counter()
                for work in launches if live[extent] else ():
                    device.launch(work, live[extent])
                device.wait()
                seconds.append(perf_counter() - start)
        return seconds

    def _staged(self, inputs: Mapping[Tensor, Array | Pending]) -> list[Array]:
        """Copies, since the caller may reuse its arrays before the device has read them."""
        return [np.array(inputs[tensor], order="C") for tensor in self._inputs]

    def _started(self, staged: list[Array], outputs: dict[Tensor, Array]) -> Ticket:
        device = self._device
        device._require_held(self._handles)
        device._open.append(ticket := _Queued(device, staged, outputs))
        for view, array in zip(self._inputs.values(), staged, strict=True):
            if array.size:
                device.write(view.buffer, view.offset, flat_bytes(array))
        return ticket


class _Queued(Ticket):
    def __init__(self, device: BufferDevice, staged: list[Array], outputs: dict[Tensor, Array]):
        self._device, self._outputs = device, outputs
        self.staged: list[Array] | None = staged
        """Its inputs, until the device has been waited for."""
        self.error: Exception | None = None

    def result(self) -> Mapping[Tensor, Array]:
        with self._device._lock:
            if self.staged is not None and not self.error:
                self._device._finish()
        if self.error:
            raise self.error
        return self._outputs
