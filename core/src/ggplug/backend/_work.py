"""What the scheduler hands to a device. All but `Bindings` is plain data that can be pickled."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ggplug.graph import Counts, Node, State, Tensor, Weight


@dataclass(frozen=True)
class WeightSet:
    """All the weights of one device, each with the nodes that will read it there.

    The uses let one copy of a tied embedding serve lookup and matmul, and let the siblings of a
    fused node be laid out together.
    """

    uses: Mapping[Weight, tuple[Node, ...]]
    paged: frozenset[Weight] = frozenset()
    """Those to read in place from their mapped files, of the ones that `Device.can_page`. They
    are outside the footprint, unless they are locked or the device pins them."""
    locked: bool = False
    """A device that lives in RAM should keep the weights from being swapped or paged out."""
    deferred: bool = False
    """The device may start to run before it has read all the weights, from their mapped files."""


@dataclass(frozen=True)
class Scratch:
    """The sizes of the arenas for a device's tensors. Its parts run in turn and share them."""

    arenas: tuple[int, ...]


@dataclass(frozen=True)
class Slot:
    """A run of bytes in an arena."""

    arena: int
    offset: int
    nbytes: int


@dataclass(frozen=True)
class Part:
    """Nodes that run in order on one device, at one capacity, with their memory planned.

    `slots` places every tensor, in C order. `workspaces` has one slot for each node, of the size
    that `Device.workspace` asked for. A node's inputs, outputs and workspace never overlap. Past
    its last reader, a slot is reused, unless it holds one of the part's outputs.
    """

    nodes: tuple[Node, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    capacity: Counts
    slots: Mapping[Tensor, Slot]
    workspaces: tuple[Slot, ...]
    context: int = 0
    """Its attention reads no position from this on. It is 0 in a part without attention."""


@dataclass(frozen=True)
class Bindings:
    """What the device's own `load` and `allocate` returned, for one part to use."""

    weights: Any
    caches: Mapping[State, Any]
    scratch: Any
