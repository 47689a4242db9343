"""What a plugin implements.

Core calls a device from one thread at a time, though not always the same one. `Ticket.result` is
the exception: any thread may call it, even while the device is inside another call.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from ggplug.backend._memory import Memory
from ggplug.backend._work import Bindings, Part, Scratch, WeightSet
from ggplug.graph import Array, Counts, DType, Node, State, Tensor, Weight

INTERFACE_VERSION = 1
ESTIMATE_SLACK = 1.25
"""How many times its estimated footprint a device may really take."""


class DeviceKind(StrEnum):
    """What a device is. `auto` picks a GPU, else a CPU, and never a software or remote device."""

    GPU = "gpu"
    CPU = "cpu"
    SOFTWARE = "software"
    REMOTE = "remote"


class Precision(StrEnum):
    """The coarsest form that a node's activations take on a device. Sums are f32 or int32."""

    F32 = "f32"
    TF32 = "tf32"
    F16 = "f16"
    BF16 = "bf16"
    INT8 = "int8"


@dataclass(frozen=True)
class DeviceInfo:
    """A device, before it is opened."""

    description: str
    kind: DeviceKind
    memory: Memory


@dataclass(frozen=True)
class Option:
    """A backend's setting: the keyword `name` of `ggplug.load`, and `flags` on the command line.

    `type` is int, float, str or bool. An option that the user left out is not passed on.
    """

    name: str
    flags: tuple[str, ...]
    type: type
    help: str


@dataclass(frozen=True)
class Support:
    """Whether a device runs a node. Make one with `yes` or `no`."""

    refusal: str | None
    precision: Precision = Precision.F32

    @classmethod
    def yes(cls, precision: Precision = Precision.F32) -> "Support":
        """The device runs the node, and is held to this precision."""
        return cls(None, precision)

    @classmethod
    def no(cls, reason: str) -> "Support":
        """The device does not run the node. The user is shown the reason."""
        return cls(reason)

    def __bool__(self) -> bool:
        return self.refusal is None


class Ticket(ABC):
    """A run that was queued. A device finishes its tickets in the order that it gave them."""

    @abstractmethod
    def result(self) -> Mapping[Tensor, Array]:
        """Waits, then gives the live rows of the wanted outputs, or raises what went wrong.

        May be called many times, and later runs do not change the arrays.
        """


@dataclass(frozen=True)
class Finished(Ticket):
    """The ticket of a device that does its work inside `run`."""

    outputs: Mapping[Tensor, Array]

    def result(self) -> Mapping[Tensor, Array]:
        return self.outputs


@dataclass(frozen=True)
class Pending:
    """An output of an earlier ticket, perhaps another device's, given as an input.

    `numpy.asarray` waits for it. A device that knows the ticket may copy without the host.
    """

    ticket: Ticket
    tensor: Tensor

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.ticket.result()[self.tensor], dtype, copy=copy)


class Executable(ABC):
    """A compiled part. It is built once and run for every step."""

    @abstractmethod
    def run(
        self, inputs: Mapping[Tensor, Array | Pending], live: Counts, wanted: Collection[Tensor]
    ) -> Ticket:
        """Queues one run over the first `live` rows of each extent, which may be none.

        Inputs hold just their live rows, and the caller may reuse the arrays once this returns.
        Rows past the live count never touch a cache. `wanted` is a subset of the part's outputs.
        """

    def run_keeping(
        self,
        inputs: Mapping[Tensor, Array | Pending],
        live: Counts,
        wanted: Collection[Tensor],
        kept: Mapping[Tensor, int],
    ) -> Ticket:
        """As `run`, and each output in `kept` is a `Pending` input of up to that many later runs on
        this device. Unless it is also wanted, it may stay there and be left out of the result."""
        return self.run(inputs, live, list(dict.fromkeys((*wanted, *kept))))

    def time_nodes(self, inputs: Mapping[Tensor, Array], live: Counts) -> Sequence[float] | None:
        """Runs once, and gives the seconds that each node took, if the device can time them."""
        return None


class Device(ABC):
    """An open device. It owns all that it allocates, until `free` or `close`."""

    ops: Mapping[str, Collection[str]]
    """The ops that the device knows, by name, each with the arguments that it understands. Core
    offers no node that sets another. Write the names out: they must not grow when ggplug does."""

    alignment: int = 64
    """Every slot starts at a multiple of this."""

    max_arena_bytes: int | None = None
    """The largest buffer that the device can make, if there is a limit."""

    batch_invariant: bool = False
    """Whether a row's results are the same bit for bit, whatever else is in its step. Only then
    may the clock and earlier replies decide how many tokens are drafted."""

    runs_ahead: bool = False
    """Whether `run` takes a `Pending` of the device's own without waiting for it, and a ticket's
    `result` waits for no later run. With the `sample` op, each token then feeds the next step."""

    limits: Counts = MappingProxyType({})
    """The most rows of each extent that a step may have, where the device has a limit."""

    footprint_is_estimate: bool = False
    """Whether a runtime allocates on the device's behalf, in this process's memory. `footprint` is
    then checked against that memory."""

    @abstractmethod
    def supports(self, node: Node) -> Support:
        """Whether the device runs this node at every capacity. Never raises."""

    @abstractmethod
    def footprint(self, thing: WeightSet | State | Scratch | Part) -> int:
        """The bytes that `load`, `allocate` or `compile` would take. Allocates nothing."""

    @abstractmethod
    def load(self, weights: WeightSet) -> Any:
        """Reads the weights into any layout, and returns a handle. May raise `OutOfMemory`."""

    @abstractmethod
    def allocate(self, spec: State | Scratch) -> Any:
        """Makes state or the arenas, and returns a handle. May raise `OutOfMemory`."""

    @abstractmethod
    def compile(self, part: Part, bindings: Bindings) -> Executable:
        """Prepares a part whose nodes the device said that it supports."""

    @abstractmethod
    def allocated(self) -> int:
        """The bytes that the device holds now."""

    @abstractmethod
    def free(self, handle: Any) -> None:
        """Releases what `load`, `allocate` or `compile` returned, once queued runs are over."""

    @abstractmethod
    def close(self) -> None:
        """Waits for queued runs and releases everything. May be called again."""

    def capacities(self, limit: int) -> Sequence[int]:
        """The row counts, up to `limit`, to compile for. A run takes the smallest that holds it.

        `limit` itself is always used, and is enough where rows past the live count cost nothing.
        """
        return (limit,)

    def contexts(self, limit: int) -> Sequence[int]:
        """The context lengths, up to `limit`, to compile attention for, as with `capacities`.

        A run takes the shortest that holds its positions, and a part's `context` says which it is.
        """
        return (limit,)

    def workspace(self, node: Node, capacity: Counts) -> int:
        """The scratch bytes that the node needs while it runs, beside its inputs and outputs."""
        return 0

    def may_merge(self, node: Node, following: Node, capacity: Counts) -> bool:
        """Whether the device may run these neighbours at once, so that they must share no slot."""
        return False

    def can_page(self, weight: Weight) -> bool:
        """Whether the device can read the weight in place from its file, if it is in `paged`.

        A run must then raise `ModelError` if that file has been written to or cut short.
        """
        return False

    def precompile(self, parts: Sequence[Part], report: Callable[[int, int], None]) -> None:  # noqa: B027
        """Sees all of a model's parts before any is compiled, to build their kernels together.

        If that is slow, it calls `report` with the work that is done and the total, from 0 on.
        """

    def read_bandwidth(self) -> float | None:
        """Measures the bytes per second that the device reads from its memory, if it can."""
        return None

    def peak_rate(self, precision: Precision) -> float | None:
        """Measures the multiplications and additions per second at a precision, if it can."""
        return None

    def counters(self) -> Mapping[str, int]:
        """Figures of the device's own, such as its replays so far, for `ggplug bench` to show."""
        return {}

    def tune(self, nodes: Sequence[Node], report: Callable[[str], None]) -> Path | None:
        """Measures its choices of kernel for these nodes, and stores them for later runs.

        Reports each finding as a line. Returns the file, or None if it has nothing to tune.
        """
        return None

    def offer(self, node: Node) -> Support:
        """How core asks about a node: `supports`, if it stays within `ops`. Do not override."""
        understood = self.ops.get(node.op.name)
        if understood is None:
            return Support.no(f"it has no {node.op.name} op")
        if unknown := [name for name in node.op.arguments() if name not in understood]:
            return Support.no(f"its {node.op.name} op lacks the argument {', '.join(unknown)}")
        return self.supports(node)


BlockEncoder = Callable[[Array, Array | None], Array]
"""Takes float32 rows and perhaps each column's importance, and gives each row's stored bytes."""


class Backend(ABC):
    """A family of devices. Users name them `name:index`, or `name` for the first."""

    name: str

    interface_versions: Collection[int]
    """The versions of this interface that the backend speaks, as literal numbers."""

    options: Sequence[Option] = ()

    kinds: Collection[DeviceKind] = tuple(DeviceKind)
    """What its devices can be. A search for another kind then skips it, and loads no driver."""

    @abstractmethod
    def devices(self, options: Mapping[str, Any]) -> Sequence[DeviceInfo]:
        """Lists the devices, the best first, or raises `Unavailable`."""

    @abstractmethod
    def open(self, index: int, options: Mapping[str, Any]) -> Device:
        """Opens one of the listed devices. `options` holds this backend's own, where given."""

    def block_encoder(self, dtype: DType) -> BlockEncoder | None:
        """What writes that type for `quantize` and `convert`. Many threads call it at once."""
        return None
