"""A backend that is a shared library with the interface of include/ggplug.h."""

import ctypes
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from ctypes import addressof, byref, c_void_p
from dataclasses import fields
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from ggplug.backend import _c_structs as c
from ggplug.backend._interface import (
    Backend,
    Device,
    DeviceInfo,
    DeviceKind,
    Executable,
    Finished,
    Option,
    Pending,
    Precision,
    Support,
    Ticket,
)
from ggplug.backend._memory import Memory, host_memory
from ggplug.backend._storing_device import Places, StoringDevice, extent_of
from ggplug.backend._views import CacheView, View, cache_view, state_layout, weight_layout
from ggplug.backend._work import Bindings, Part
from ggplug.errors import DeviceError, DeviceLost, OutOfMemory, Unavailable
from ggplug.graph import (
    Activation,
    Array,
    Counts,
    DType,
    Extent,
    KVCache,
    Node,
    Operand,
    Tensor,
    Weight,
)

MAX_DEVICES = 256
# The header's enums follow these orders.
_EXTENTS, _PRECISIONS, _KINDS = list(Extent), list(Precision), list(DeviceKind)
_OK, _OUT_OF_MEMORY, _DEVICE_LOST, _UNAVAILABLE = 0, 2, 3, 4


class LibraryBackend(Backend):
    """The library is loaded when its devices are first asked for."""

    interface_versions = (1,)

    def __init__(self, name: str, path: str | Path) -> None:
        self.name, self._path = name, path
        self._option = f"{name.replace('-', '_')}_options"
        self.options = (Option(self._option, (f"--{name}-options",), str, "text for its library"),)

    def devices(self, options: Mapping[str, Any]) -> Sequence[DeviceInfo]:
        found: list[DeviceInfo] = []
        try:
            while len(found) < MAX_DEVICES:
                found.append(_device_info(self._described(len(found), options)))
        except Unavailable:
            if not found:
                raise
        return found

    def open(self, index: int, options: Mapping[str, Any]) -> Device:
        info, handle = self._described(index, options), c_void_p()
        _checked(self._table.open, index, self._text(options), byref(handle))
        return _Device(self._table, handle, info)

    @cached_property
    def _table(self) -> Any:
        try:
            entry = ctypes.CDLL(str(self._path)).ggplug_backend
        except (OSError, AttributeError) as error:
            raise Unavailable(
                f"the library of {self.name} cannot be loaded: {error}",
                "Install what it needs, or build it again.",
            ) from None
        entry.restype = ctypes.POINTER(ctypes.c_uint32)
        size, version = given[:2] if (given := entry()) else (0, c.VERSION)
        if version != c.VERSION:
            raise Unavailable(
                f"the library of {self.name} was built for version {version} of the C interface, "
                f"and this ggplug speaks {c.VERSION}",
                "Upgrade ggplug, or build the library with this ggplug's headers.",
            )
        # An older library's table is shorter, and what it lacks stays NULL.
        ctypes.memmove(byref(table := c.Table()), given, min(size, ctypes.sizeof(c.Table)))
        if missing := [name for name in c.REQUIRED if not getattr(table, name)]:
            raise Unavailable(
                f"the table of {self.name} lacks {', '.join(missing)}",
                "Report this to its authors.",
            )
        return table

    def _described(self, index: int, options: Mapping[str, Any]) -> Any:
        info = c.DeviceInfo(kind=_KINDS.index(DeviceKind.SOFTWARE), alignment=Device.alignment)
        _checked(self._table.describe, index, self._text(options), byref(info))
        return info

    def _text(self, options: Mapping[str, Any]) -> bytes:
        return str(options.get(self._option, "")).encode(errors="surrogateescape")


def _device_info(info: Any) -> DeviceInfo:
    memory = Memory(info.total_bytes, info.free_bytes) if info.total_bytes else host_memory()
    return DeviceInfo(info.description.decode(errors="replace"), _KINDS[info.kind], memory)


def _checked(function: Callable[..., int], *arguments: Any) -> None:
    message = ctypes.create_string_buffer(c.MESSAGE_BYTES)
    if (status := function(*arguments, message)) == _OK:
        return
    cause = message.value.decode(errors="replace") or f"its library gave the status {status}"
    if status == _UNAVAILABLE:
        raise Unavailable(cause, "Check its driver.")
    raise {_OUT_OF_MEMORY: OutOfMemory, _DEVICE_LOST: DeviceLost}.get(status, DeviceError)(cause)


class _Device(StoringDevice):
    """The base class keeps its buffers. A step is the library's own work, in one call."""

    weight_types = cache_types = frozenset(DType)  # The library is asked.

    def __init__(self, table: Any, handle: c_void_p, info: Any) -> None:
        super().__init__(_device_info(info).memory.total)
        self.table, self.handle, self._is_open = table, handle, True
        self.alignment, self.max_arena_bytes = info.alignment, info.max_buffer_bytes or None
        self.claims: dict[str, int] = {}
        ops, address = {}, table.claims
        for _ in range(table.claim_count):
            claim = c.Claim.from_address(address)
            self.claims[claim.op.decode()] = address
            ops[claim.op.decode()] = tuple(claim.arguments.decode().split())
            address += claim.struct_size
        self.ops = ops

    def supports(self, node: Node) -> Support:
        if not (fits := super().supports(node)):
            return fits
        structs, message = _Structs(self), ctypes.create_string_buffer(c.MESSAGE_BYTES)
        described = structs.unplaced(node, dict.fromkeys(Extent, 0))
        precision = self.table.supports(self.handle, described, message)
        if 0 <= precision < len(_PRECISIONS):
            return Support.yes(_PRECISIONS[precision])
        return Support.no(message.value.decode(errors="replace") or "its library refuses it")

    def workspace(self, node: Node, capacity: Counts) -> int:
        structs, measure = _Structs(self), self.table.workspace
        return int(measure(self.handle, structs.unplaced(node, capacity))) if measure else 0

    def new_buffer(self, nbytes: int) -> Any:
        _checked(self.table.new_buffer, self.handle, nbytes, byref(buffer := c_void_p()))
        return buffer.value

    def free_buffer(self, buffer: Any) -> None:
        self.table.free_buffer(self.handle, buffer)

    def write(self, buffer: Any, offset: int, data: Array) -> None:
        _checked(self.table.write, self.handle, buffer, offset, data.ctypes.data, data.nbytes)

    def compile(self, part: Part, bindings: Bindings) -> Executable:
        with self._ledger.taking(0) as held:
            program = _Program(self, Places(part, bindings), held)
            held.callback(self.table.release, self.handle, program.handle)
            held.value = program  # The library may read its structs until they are released.
        return program

    def free(self, handle: Any) -> None:
        super().free(handle.held if isinstance(handle, _Program) else handle)

    def close(self) -> None:
        super().close()
        if self._is_open:
            self._is_open = False
            self.table.close(self.handle)


class _Structs:
    """Makes structs and gives their addresses, which are good for as long as it lives."""

    def __init__(self, device: _Device) -> None:
        self._claims, self._kept = device.claims, list[Any]()

    def unplaced(self, node: Node, capacity: Counts) -> int:
        def layout(operand: Operand) -> View | CacheView:
            if isinstance(operand, Tensor):
                return View(None, 0, operand.dtype, operand.shape(capacity), operand.rows)
            if isinstance(operand, Weight):
                return weight_layout(operand)
            views = state_layout(operand)
            return cache_view(operand, *views) if isinstance(operand, KVCache) else views[0]

        return self.node(node, layout, View(None, 0, DType.I8, (0,)))

    def node(
        self, node: Node, place: Callable[[Operand], View | CacheView], workspace: View
    ) -> int:
        values: dict[str, Any] = {}
        for field in fields(node.op):
            value = getattr(node.op, field.name)
            if isinstance(value, tuple):
                values[field.name] = self.array(own and self.view(place(own)) for own in value)
                values[f"{field.name}_count"] = len(value)
            elif isinstance(value, Operand):
                values[field.name] = self.view(place(value))
            elif value is not None:
                is_named = isinstance(value, Activation)
                values[field.name] = list(Activation).index(value) if is_named else value
        arguments = self.keep(c.arguments_struct(type(node.op))(**values))
        outputs = self.array(self.view(place(tensor)) for tensor in node.outputs)
        head = _EXTENTS.index(extent_of(node)), node.name.encode(), self._claims[node.op.name]
        return self.keep(c.Node(*head, arguments, len(node.outputs), outputs, self.view(workspace)))

    def view(self, view: View | CacheView) -> int:
        if isinstance(view, CacheView):
            return self.keep(c.Cache(*view[2:], self.view(view.keys), self.view(view.values)))
        stack = (1, *view.shape[:1]) if view.extent else (1, 1, *view.shape[:-1])
        sizes = prod(stack[:-1]), stack[-1], view.width, view.row_bytes
        extent = _EXTENTS.index(view.extent) if view.extent else -1
        return self.keep(c.View(view.dtype.value, view.buffer, view.offset, *sizes, extent))

    def array(self, addresses: Iterable[int | None]) -> int:
        items = list(addresses)
        return self.keep((c_void_p * len(items))(*items))

    def keep(self, struct: Any) -> int:
        self._kept.append(struct)
        return addressof(struct)


class _Program(Executable):
    def __init__(self, device: _Device, places: Places, held: object) -> None:
        self._device, self._part, self.held = device, places.part, held
        self._handles, self._structs = (*places.handles, held), _Structs(device)
        part, structs = places.part, self._structs
        nodes = (structs.node(n, places.of, places.workspace(i)) for i, n in enumerate(part.nodes))
        ends = [
            structs.array(structs.view(places.tensor(tensor)) for tensor in tensors)
            for tensors in (part.inputs, part.outputs)
        ]
        counts = map(len, (part.nodes, part.inputs, part.outputs))
        whole = structs.keep(c.Part(*counts, structs.array(nodes), *ends, part.context))
        self.handle = c_void_p()
        _checked(device.table.compile, device.handle, whole, byref(self.handle))
        self._live = (ctypes.c_int32 * len(_EXTENTS))()
        self._inputs = (c_void_p * len(part.inputs))()
        self._outputs = (c_void_p * len(part.outputs))()
        self._step = c.Step(
            addressof(self._live), addressof(self._inputs), addressof(self._outputs)
        )

    def run(
        self, inputs: Mapping[Tensor, Array | Pending], live: Counts, wanted: Collection[Tensor]
    ) -> Ticket:
        device, part = self._device, self._part
        device._require_held(self._handles)
        given = [np.ascontiguousarray(inputs[tensor]) for tensor in part.inputs]
        outputs = {tensor: np.empty(tensor.shape(live), tensor.numpy_dtype) for tensor in wanted}
        self._live[:] = [live.get(extent, 0) for extent in _EXTENTS]
        self._inputs[:] = [array.ctypes.data for array in given]
        self._outputs[:] = [outputs[t].ctypes.data if t in outputs else None for t in part.outputs]
        _checked(device.table.run, device.handle, self.handle, addressof(self._step))
        return Finished(outputs)

    def time_nodes(self, inputs: Mapping[Tensor, Array], live: Counts) -> Sequence[float] | None:
        count = len(self._part.nodes)
        self._step.seconds = seconds = (ctypes.c_double * count)(*[-1] * count)
        try:
            self.run(inputs, live, ())
        finally:
            self._step.seconds = None
        return list(seconds) if min(seconds) >= 0 else None
