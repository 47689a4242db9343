"""What runs in an actor. Devices and handles stay here; the driver refers to them by number."""

import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ggplug.backend import Bindings, Device, DeviceError, DeviceInfo, Part, find_devices
from ggplug.graph import Array, Counts, Extent, Node, Tensor, Weight
from ggplug_ray import _files


class Run(NamedTuple):
    """A step, in built-in types, since anything else takes Ray several times as long to pack.

    An input is its bytes, or its offset in the next of the call's `fed` objects.
    """

    session: int
    executable: int
    live: dict[str, int]
    inputs: list[bytes | int]
    outputs: list[int]
    is_bundled: bool


def view(data: Any, offset: int, tensor: Tensor, live: Counts) -> Array:
    return np.ndarray(tensor.shape(live), tensor.numpy_dtype, data, offset)


def versions() -> str:
    return ", ".join(f"{name} {version(name)}" for name in ("ggplug-core", "ggplug-ray"))


class Worker:
    """Ray runs calls in order on one thread, except `ping`. Each `open` starts a session."""

    def __init__(self) -> None:
        self._sessions: dict[int, _Session] = {}
        self._numbers = count()

    def ping(self) -> str:
        return versions()

    def survey(self, names: str, options: Mapping[str, Any]) -> list[tuple[str, DeviceInfo]]:
        return [(device.name, device.info) for device in find_devices(names, options)]

    def open(self, name: str, options: Mapping[str, Any]) -> tuple[Any, ...]:
        (found,) = find_devices(name, options)
        device, session = found.open(), next(self._numbers)
        self._sessions[session] = _Session(device)
        ops = {name: tuple(arguments) for name, arguments in device.ops.items()}
        return session, ops, device.alignment, device.max_arena_bytes, dict(device.limits)

    def call(self, session: int, request: bytes) -> Any:
        method, arguments = pickle.loads(request)
        own = self._sessions[session]
        return (getattr(own, method, None) or getattr(own.device, method))(*arguments)

    def run(self, request: bytes, *fed: Any) -> Any:
        """Returns the outputs joined as bytes, or else empty bytes and then each as an object."""
        run, rest = Run(*pickle.loads(request)), iter(fed)
        part, executable = self._sessions[run.session].held(run.executable)
        live = {Extent(name): rows for name, rows in run.live.items()}
        inputs = {}
        for tensor, given in zip(part.inputs, run.inputs, strict=True):
            data, offset = (given, 0) if isinstance(given, bytes) else (next(rest), given)
            inputs[tensor] = view(data, offset, tensor, live)
        wanted = [part.outputs[tensor] for tensor in run.outputs]
        result = executable.run(inputs, live, wanted).result()
        arrays = [np.ascontiguousarray(result[tensor], tensor.numpy_dtype) for tensor in wanted]
        return b"".join(array.tobytes() for array in arrays) if run.is_bundled else (b"", *arrays)

    def close(self, session: int) -> None:
        self._sessions.pop(session).device.close()

    def stamp(self, path: str) -> _files.Stamp | None:
        return _files.stamp(path)

    def digests(self, path: str, spans: Sequence[_files.Span]) -> list[bytes] | None:
        return _files.digests(path, spans)

    def read(self, weight: Weight, start: int, stop: int) -> Array:
        return weight.read(start, stop)


@dataclass
class _Session:
    """Wraps the device's methods whose arguments or results cannot be sent between processes."""

    device: Device
    _held: dict[int, tuple[Part | None, Any]] = field(default_factory=dict)
    _numbers: "count[int]" = field(default_factory=count)

    def held(self, number: int) -> tuple[Any, Any]:
        """An executable's part, or None, and the device's handle."""
        if number not in self._held:
            raise DeviceError("a handle was used after it was freed")
        return self._held[number]

    def load(self, weights: Any) -> int:
        return self._hold(self.device.load(weights))

    def allocate(self, spec: Any) -> int:
        return self._hold(self.device.allocate(spec))

    def compile(self, part: Part, numbers: Bindings) -> int:
        caches = {state: self.held(number)[1] for state, number in numbers.caches.items()}
        bindings = Bindings(self.held(numbers.weights)[1], caches, self.held(numbers.scratch)[1])
        return self._hold(self.device.compile(part, bindings), part)

    def free(self, number: int) -> None:
        if number in self._held:
            self.device.free(self._held.pop(number)[1])

    def time_nodes(self, number: int, inputs: Any, live: Counts) -> Any:
        return self.held(number)[1].time_nodes(inputs, live)

    def counters(self) -> dict[str, int]:
        return dict(self.device.counters())

    def tune(self, nodes: Sequence[Node]) -> tuple[Path | None, list[str]]:
        lines: list[str] = []
        return self.device.tune(nodes, lines.append), lines

    def _hold(self, handle: Any, part: Part | None = None) -> int:
        self._held[number := next(self._numbers)] = part, handle
        return number
