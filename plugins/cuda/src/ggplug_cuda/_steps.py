"""What a node is lowered to. No address is known yet, so planning and compiling share it."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from ggplug.backend import Precision
from ggplug.graph import Operand, Tensor

ALIGNMENT = 256
THREADS = 256
# For kernels that split one result between blocks. Each counter counts the finished blocks.
ARRIVAL_COUNTERS = 1 << 14


class Area(Enum):
    WORKSPACE = auto()
    ARRIVALS = auto()


@dataclass(frozen=True)
class Address:
    """`offset` bytes into an operand, an area, or what lies at an integer address."""

    base: Operand | Area | int
    offset: int = 0

    def __add__(self, nbytes: int) -> "Address":
        return Address(self.base, self.offset + nbytes)


Pointer = Address | Operand | None


@dataclass(frozen=True)
class Module:
    """A file of kernels, with the macros that specialise it."""

    file: str
    macros: tuple[tuple[str, int | str], ...] = ()


def module(name: str, **macros: int | str) -> Module:
    return Module(f"{name}.cu", tuple(macros.items()))


@dataclass(frozen=True)
class Launch:
    """An argument is an int, a float, a `Pointer`, an `Extent` for its `Rows`, or a tuple for a
    struct of these. The kernel reads the `early` tensors before it waits for the previous
    kernel."""

    module: Module
    kernel: str
    blocks: int
    arguments: tuple[Any, ...]
    threads: int = THREADS
    shared_bytes: int = 0
    early: tuple[Tensor, ...] = ()


@dataclass(frozen=True)
class Gemm:
    """x times each of `siblings`, which are (weights, y). The rest is as in `Product`."""

    precision: Precision
    tokens: int
    rows: int
    width: int
    stride: int
    x: Address
    siblings: tuple[tuple[Address, Address], ...]
    bias: Address | None = None
    residual: Address | None = None


Step = Launch | Gemm


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple
