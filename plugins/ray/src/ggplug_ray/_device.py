"""A device in an actor. A run is one call that is not waited for, and its outputs stay in Ray."""

import pickle
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate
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
from ggplug_ray._worker import Run, view

# Ray returns less than 100 KB in the call's reply, and leaves more in the node's object store.
BUNDLE_BYTES = 96_000


class RayDevice(Device):
    def __init__(self, name: str, offer: Offer, cluster: Cluster, settings: Settings) -> None:
        self.link = offer.link
        opened = self.link.call("open", offer.name, offer.options)
        self.session, self.ops, self.alignment, self.max_arena_bytes, self.limits = opened
        self._sources = Sources(name, self.link, settings.copies, cluster.reader)
        self.feeders: set[Link] = set()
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

    def contexts(self, limit: int) -> Sequence[int]:
        return tuple(self._ask_once("contexts", limit))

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
        if not self._is_closed and not any(feeder.loss for feeder in self.feeders):
            with suppress(DeviceLost):
                self.ask("free", handle.number if isinstance(handle, _Executable) else handle)

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            with suppress(DeviceLost):
                self.get(self.link.send("close", self.session))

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
        request = pack((method, arguments), self._sources.chosen)
        return self.get(self.send("call", self.session, request))

    def send(self, method: str, *arguments: Any, results: int = 1) -> Any:
        if self._is_closed:
            raise DeviceError("the device is closed")
        self._calls += 1
        return self.link.send(method, *arguments, results=results)

    def get(self, reference: Any) -> Any:
        return self.link.get(reference, tuple(self.feeders))

    def fetch(self, reference: Any) -> Any:
        data = self.get(reference)
        self._fetched_bytes += memoryview(data).nbytes
        return data

    def _ask_once(self, method: str, *arguments: Any) -> Any:
        """Fitting a model plans it many times, and each question is a round trip."""
        key = (
            method,
            *(
                tuple(argument.items()) if isinstance(argument, Mapping) else argument
                for argument in arguments
            ),
        )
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
        values: list[bytes | int] = []
        sources, fed = [], []
        for tensor in self.part.inputs:
            value = inputs[tensor]
            if isinstance(value, Pending) and isinstance(source := value.ticket, _Ticket):
                reference, offset = source.places[value.tensor]
                self.device.feeders.add(source.device.link)
                sources.append(source)
                fed.append(reference)
                values.append(offset)
            else:
                values.append(np.asarray(value, tensor.numpy_dtype).tobytes())

        outputs = {
            tensor: index for index, tensor in enumerate(self.part.outputs) if tensor in wanted
        }
        *offsets, total = accumulate((tensor.nbytes(live) for tensor in outputs), initial=0)
        counts, is_bundled = (
            {extent.value: int(live[extent]) for extent in live},
            total <= BUNDLE_BYTES,
        )
        run = Run(self.device.session, self.number, counts, values, [*outputs.values()], is_bundled)
        # Ray delays the call until the `fed` objects are ready, and transfers them itself.
        send = partial(self.device.send, "run", pickle.dumps(tuple(run)), *fed)
        if is_bundled:
            reply = send()
            places = [(reply, offset) for offset in offsets]
        else:
            reply, *references = send(results=1 + len(outputs))
            places = [(reference, 0) for reference in references]
        return _Ticket(
            self.device, reply, dict(zip(outputs, places, strict=True)), dict(live), sources
        )

    def time_nodes(self, inputs: Mapping[Tensor, Array], live: Counts) -> Sequence[float] | None:
        seconds: list[float] | None = self.device.ask("time_nodes", self.number, inputs, live)
        return seconds


@dataclass(eq=False)
class _Ticket(Ticket):
    """`places` has each output's object and its offset there. The `reply` is always small."""

    device: RayDevice
    reply: Any
    places: Mapping[Tensor, tuple[Any, int]]
    live: Counts
    sources: Sequence["_Ticket"]
    _bundle: bytes | None = None

    def result(self) -> Mapping[Tensor, Array]:
        if self._bundle is None:
            # Ray fails this run if a source run failed, so raise the source's error first.
            for source in self.sources:
                source.result()
            self._bundle, self.sources = self.device.fetch(self.reply), ()
        return _Outputs(self)

    def read(self, tensor: Tensor) -> Array:
        """A copy, since Ray's own array is read-only and holds on to its object store."""
        reference, offset = self.places[tensor]
        data = self._bundle if reference is self.reply else self.device.fetch(reference)
        return view(data, offset, tensor, self.live).copy()


class _Outputs(Mapping[Tensor, Array]):
    """Fetches an array when it is read, so the driver gets no large one that only workers need."""

    def __init__(self, ticket: _Ticket) -> None:
        self._ticket, self._read = ticket, cache(ticket.read)

    def __getitem__(self, tensor: Tensor) -> Array:
        return self._read(tensor)

    def __contains__(self, tensor: object) -> bool:
        return tensor in self._ticket.places

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._ticket.places)

    def __len__(self) -> int:
        return len(self._ticket.places)
