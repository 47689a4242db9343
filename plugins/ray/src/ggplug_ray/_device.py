"""A device in an actor. A run is one call that is not waited for, and its outputs stay in Ray."""

import pickle
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ggplug.backend import (
    Bindings,
    Device,
    DeviceError,
    DeviceLost,
    Executable,
    Part,
    Pending,
    Precision,
    Scratch,
    Support,
    Ticket,
    WeightSet,
)
from ggplug.graph import Array, Counts, Node, State, Tensor
from ggplug_ray._cluster import Cluster, Offer
from ggplug_ray._files import pack
from ggplug_ray._link import Link
from ggplug_ray._settings import Settings
from ggplug_ray._sources import Sources
from ggplug_ray._worker import FED


class RayDevice(Device):
    def __init__(self, name: str, offer: Offer, cluster: Cluster, settings: Settings) -> None:
        self.link = offer.link
        opened = self.link.call("open", offer.name, offer.options)
        self._session, self.ops, self.alignment, self.max_arena_bytes = opened
        self._sources = Sources(name, self.link, settings.copies, cluster.reader)
        self._feeders: set[Link] = set()
        self._answers: dict[tuple[Any, ...], Any] = {}
        self._calls = self._fetched_bytes = 0
        self._is_closed = False

    def supports(self, node: Node) -> Support:
        # A lost device raises even here: a refusal would move its layers to the driver.
        answer: Support = self._ask_once("supports", node)
        return answer

    def workspace(self, node: Node, capacity: Counts) -> int:
        return int(self._ask_once("workspace", node, capacity))

    def capacities(self, limit: int) -> Sequence[int]:
        return tuple(self._ask_once("capacities", limit))

    def footprint(self, thing: WeightSet | State | Scratch | Part) -> int:
        return int(self.ask("footprint", thing))

    def load(self, weights: WeightSet) -> Any:
        self._answers.clear()  # Planning is over, and its nodes may hold weights.
        self._sources.choose(weights.uses)
        return self.ask("load", weights)

    def allocate(self, spec: State | Scratch) -> Any:
        return self.ask("allocate", spec)

    def compile(self, part: Part, bindings: Bindings) -> Executable:
        return _Executable(self, part, self.ask("compile", part, bindings))

    def allocated(self) -> int:
        return 0 if self._is_closed or self.link.loss else int(self.ask("allocated"))

    def free(self, handle: Any) -> None:
        if not self._is_closed and not any(it.loss for it in self._feeders):
            with suppress(DeviceLost):
                self.ask("free", handle.number if isinstance(handle, _Executable) else handle)

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            with suppress(DeviceLost):
                self.get(self.link.send("close", self._session))

    def read_bandwidth(self) -> float | None:
        rate: float | None = self.ask("read_bandwidth")
        return rate

    def peak_rate(self, precision: Precision) -> float | None:
        rate: float | None = self.ask("peak_rate", precision)
        return rate

    def counters(self) -> Mapping[str, int]:
        own = {
            "ray_calls": self._calls,
            "ray_fetched_bytes": self._fetched_bytes,
            "ray_sent_weight_bytes": self._sources.sent_bytes,
        }
        return {**self.ask("counters"), **own}

    def tune(self, nodes: Sequence[Node], report: Callable[[str], None]) -> Path | None:
        path, lines = self.ask("tune", nodes)
        for line in lines:
            report(line)
        return path and Path(path)

    def ask(self, method: str, *arguments: Any) -> Any:
        return self.get(self._send("call", pack((method, arguments), self._sources.chosen)))

    def queue(self, request: bytes, fed: Sequence[Pending], outputs: Sequence[Tensor]) -> Ticket:
        """Ray starts the call when what it is `fed` is there, and moves that itself."""
        sources = [it.ticket for it in fed if isinstance(it.ticket, _Ticket)]
        self._feeders.update(it.device.link for it in sources)
        given = (source.references[it.tensor] for source, it in zip(sources, fed, strict=True))
        sent = self._send("run", request, *given, results=1 + len(outputs))
        done, *references = sent if outputs else [sent]
        return _Ticket(self, done, dict(zip(outputs, references, strict=True)), sources)

    def get(self, reference: Any) -> Any:
        return self.link.get(reference, tuple(self._feeders))

    def fetch(self, reference: Any) -> Array:
        """A copy, since Ray's own array is read-only and holds on to its object store."""
        array = np.array(self.get(reference))
        self._fetched_bytes += array.nbytes
        return array

    def _send(self, method: str, *arguments: Any, results: int = 1) -> Any:
        if self._is_closed:
            raise DeviceError("the device is closed")
        self._calls += 1
        return self.link.send(method, self._session, *arguments, results=results)

    def _ask_once(self, method: str, *arguments: Any) -> Any:
        """Fitting a model plans it many times, and each question is a round trip."""
        key = (method, *(tuple(it.items()) if isinstance(it, Mapping) else it for it in arguments))
        if key not in self._answers:
            self._answers[key] = self.ask(method, *arguments)
        return self._answers[key]


@dataclass(frozen=True, eq=False)
class _Executable(Executable):
    device: RayDevice
    part: Part
    number: int

    def run(
        self, inputs: Mapping[Tensor, Array | Pending], live: Counts, wanted: Collection[Tensor]
    ) -> Ticket:
        arrays: list[Array | None] = []
        fed = []
        for value in (inputs[it] for it in self.part.inputs):
            if isinstance(value, Pending) and isinstance(value.ticket, _Ticket):
                fed.append(value)
                arrays.append(FED)
            else:
                arrays.append(np.asarray(value))
        outputs = {it: index for index, it in enumerate(self.part.outputs) if it in wanted}
        request = (self.number, arrays, dict(live), list(outputs.values()))
        return self.device.queue(pickle.dumps(request, pickle.HIGHEST_PROTOCOL), fed, list(outputs))

    def time_nodes(self, inputs: Mapping[Tensor, Array], live: Counts) -> Sequence[float] | None:
        seconds: list[float] | None = self.device.ask("time_nodes", self.number, inputs, live)
        return seconds


class _Ticket(Ticket):
    def __init__(
        self,
        device: RayDevice,
        done: Any,
        references: Mapping[Tensor, Any],
        sources: Sequence["_Ticket"],
    ) -> None:
        self.device, self.references = device, references
        self._done, self._sources = done, sources
        self._outputs: _Outputs | None = None

    def result(self) -> Mapping[Tensor, Array]:
        if self._outputs is None:
            # Ray fails this run if one of those failed, and the error to give is the first.
            for source in self._sources:
                source.result()
            self.device.get(self._done)
            self._outputs, self._sources = _Outputs(self.device, self.references), ()
        return self._outputs


class _Outputs(Mapping[Tensor, Array]):
    """Fetches an array when it is first read, so the driver gets none that only workers need."""

    def __init__(self, device: RayDevice, references: Mapping[Tensor, Any]) -> None:
        self._device, self._references = device, references
        self._arrays: dict[Tensor, Array] = {}

    def __getitem__(self, tensor: Tensor) -> Array:
        if tensor not in self._arrays:
            self._arrays[tensor] = self._device.fetch(self._references[tensor])
        return self._arrays[tensor]

    def __contains__(self, tensor: object) -> bool:
        return tensor in self._references

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._references)

    def __len__(self) -> int:
        return len(self._references)
