"""A device's stream, and the binding of steps to addresses on it."""

import struct
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from ggplug.backend import DeviceError
from ggplug.graph import Extent, Operand, Tensor
from ggplug_cuda._blas import Product
from ggplug_cuda._kernels import Kernels
from ggplug_cuda._steps import (
    ALIGNMENT,
    ARRIVAL_COUNTERS,
    Address,
    Area,
    Gemm,
    Launch,
    Step,
    module,
)

if TYPE_CHECKING:
    from ggplug_cuda._driver import Gpu

Call = Callable[[], None]
Locate = Callable[[Operand | Area], int]

EXTENTS = (Extent.TOKENS, Extent.OUTPUTS, Extent.SEQUENCES, Extent.COPIES)
INT, FLOAT, POINTER = map(struct.Struct, "ifQ")
# What NVIDIA recommends for Hopper, and more than enough for the others.
BLAS_WORKSPACE_BYTES = 32 << 20
# More than Python takes to queue a step, even through cuBLASLt.
HOLD_MICROSECONDS = 200


def nowhere(base: Operand | Area) -> int:
    raise AssertionError(f"{base} has no address")


class Queue:
    """Owns the stream, and what all of its steps share. `step` is the kernels' `Step` struct."""

    def __init__(self, gpu: "Gpu", overlap: bool) -> None:
        self.gpu = gpu
        self._overlap = overlap and gpu.card.can_overlap
        self._blas_workspace = 0
        self._warm: set[Product] = set()
        with ExitStack() as self._owned:
            self.defer(gpu.close)
            self.kernels = Kernels(gpu)
            self.defer(self.kernels.close)
            self.stream = gpu.create_stream()
            self.defer(gpu.destroy_stream, self.stream)
            self.step = self.reserve(ALIGNMENT + 4 * ARRIVAL_COUNTERS)
            gpu.fill(self.step, 0, ALIGNMENT + 4 * ARRIVAL_COUNTERS, self.stream)
            self._owned = self._owned.pop_all()

    def defer(self, release: Callable[..., None], *arguments: Any) -> None:
        """Calls `release` at `close`. Errors are ignored, since the device may be lost."""
        self._owned.callback(quietly, release, *arguments)

    def reserve(self, nbytes: int) -> int:
        """Memory that lasts until `close`. It comes from the card's reserve, not from a plan."""
        address = self.gpu.allocate(nbytes)
        self.defer(self.gpu.release, address)
        return address

    @contextmanager
    def borrow(self, nbytes: int, byte: int) -> Iterator[Address]:
        """Memory for a measurement, filled with one byte."""
        address = self.gpu.allocate(nbytes)
        try:
            self.gpu.fill(address, byte, nbytes, self.stream)
            yield Address(address)
        finally:
            self.drain()
            quietly(self.gpu.release, address)

    def bind(
        self, steps: Sequence[tuple[Step, Locate]], inputs: Set[Tensor] = frozenset()
    ) -> list[Call]:
        """A call for each step. A kernel may overlap the kernel before it, if all that it reads
        early is among the `inputs`, which no step writes."""
        self.kernels.load(step.module for step, _ in steps if isinstance(step, Launch))
        calls, may_overlap = [], False
        for step, locate in steps:
            if isinstance(step, Launch):
                overlap = may_overlap and all(operand in inputs for operand in step.early)
                calls.append(self.launcher(step, locate, self.stream, overlap=overlap))
            else:
                calls.append(self._multiplier(step, locate))
            may_overlap = self._overlap and isinstance(step, Launch)
        return calls

    def launcher(
        self, launch: Launch, locate: Locate, stream: int, *, overlap: bool = False
    ) -> Call:
        function = self.kernels.function(launch.module, launch.kernel)
        parameters = [self._packed(argument, locate)[0] for argument in launch.arguments]
        shape = (launch.blocks, launch.threads, launch.shared_bytes)
        return self.gpu.launcher(function, shape, parameters, stream, overlap=overlap)

    def time(self, groups: Sequence[Sequence[Call]]) -> list[float]:
        """The seconds that each group of calls takes on the card."""
        gpu, hold = self.gpu, HOLD_MICROSECONDS * sum(len(group) + 1 for group in groups)
        with ExitStack() as owned:
            events = []
            for _ in range(len(groups) + 1):
                events.append(gpu.create_event(timed=True))
                owned.callback(quietly, gpu.destroy_event, events[-1])
            self.launcher(Launch(module("probes"), "hold", 1, (hold,), 32), nowhere, self.stream)()
            for calls, event in zip([(), *groups], events, strict=True):
                for call in calls:
                    call()
                gpu.record(event, self.stream)
            gpu.wait(events[-1])
            return [gpu.seconds(*ends) for ends in pairwise(events)]

    def drain(self) -> None:
        """Waits for all that is queued. Errors are ignored here, since tickets report them."""
        quietly(self.gpu.synchronize, self.stream)

    def close(self) -> None:
        self._owned.close()

    def _multiplier(self, gemm: Gemm, locate: Locate) -> Call:
        self._blas_workspace = self._blas_workspace or self.reserve(BLAS_WORKSPACE_BYTES)
        x, bias, residual = (self._address(at, locate) for at in (gemm.x, gemm.bias, gemm.residual))
        shape = (gemm.precision, gemm.tokens, gemm.rows, gemm.width, gemm.stride)
        rest = (self._blas_workspace, BLAS_WORKSPACE_BYTES, bias, residual)
        siblings = sorted(
            (self._address(w, locate), self._address(y, locate)) for w, y in gemm.siblings
        )
        products = [Product(*shape, x, weights, y, *rest) for weights, y in siblings]
        first, last = products[0], products[-1]
        if first.y < last.y:  # A batch's strides must not be negative.
            products = [replace(first, twin=(last.weights - first.weights, last.y - first.y))]
        calls = [self.gpu.multiplier(product, self.stream) for product in products]

        def multiply() -> None:
            for call in calls:
                call()

        # The library loads a kernel when it is first used, which should not be in a capture.
        unplaced = replace(
            products[0], x=0, weights=0, y=0, bias=bool(bias), residual=bool(residual)
        )
        if (kind := replace(unplaced, twin=unplaced.twin and (0, 0))) not in self._warm:
            multiply()
            self._warm.add(kind)
        return multiply

    def _address(self, pointer: Address | Operand | None, locate: Locate) -> int:
        if not isinstance(pointer, Address):
            return locate(pointer) if pointer else 0
        if pointer.base is Area.ARRIVALS:
            return self.step + ALIGNMENT
        return pointer.offset + (
            pointer.base if isinstance(pointer.base, int) else locate(pointer.base)
        )

    def _packed(self, value: Any, locate: Locate) -> tuple[bytes, int]:
        """Its bytes and its alignment, by C's rules."""
        if type(value) is Extent:
            value = (Address(self.step), EXTENTS.index(value))
        data, widest = b"", 4
        # One loop for a struct's own fields, since a model has a hundred thousand of them.
        for field in value if type(value) is tuple else (value,):
            if isinstance(field, int):
                data += INT.pack(field)
            elif isinstance(field, float):
                data += FLOAT.pack(field)
            else:
                if type(field) in (tuple, Extent):
                    packed, alignment = self._packed(field, locate)
                else:
                    packed, alignment = POINTER.pack(self._address(field, locate)), 8
                data += bytes(-len(data) % alignment) + packed
                widest = max(widest, alignment)
        return data + bytes(-len(data) % widest), widest


def quietly(release: Callable[..., None], *arguments: Any) -> None:
    with suppress(DeviceError):
        release(*arguments)
