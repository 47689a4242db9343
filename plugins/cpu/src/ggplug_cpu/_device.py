"""The CPU as a device. A run is one native call, made on the caller's thread without the GIL."""

import os
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from ggplug.backend import (
    Bindings,
    Device,
    DeviceError,
    Executable,
    Finished,
    InputError,
    Ledger,
    Part,
    Pending,
    Precision,
    Scratch,
    Support,
    Ticket,
    WeightSet,
)
from ggplug.graph import Array, Counts, DType, KVCache, Node, RecurrentState, State, Tensor, Weight
from ggplug_cpu._lowering import Lowering, cache_struct, workspace_bytes
from ggplug_cpu._native import Block, ffi, lib
from ggplug_cpu._support import OPS, support
from ggplug_cpu._weights import ALIGNMENT, Weights, can_map, footprint, lay_out

# Larger than any processor's caches.
SWEEP_BYTES = 1 << 30
# A Zen 5 core reads one stream fastest, and a Zen 3 core several.
SWEEP_STREAMS = (1, 4)
CEILING_ROUNDS = 5


class CpuDevice(Device):
    ops = OPS
    alignment = ALIGNMENT
    batch_invariant = True

    def __init__(self, kernels: Any, threads: int) -> None:
        self._kernels = kernels
        self._threads = threads
        self.ledger = Ledger()
        self._pool = ffi.NULL
        self._pool_process = 0

    def supports(self, node: Node) -> Support:
        return support(node, self._kernels.page_size)

    def workspace(self, node: Node, capacity: Counts) -> int:
        return workspace_bytes(node, capacity, self._kernels, self._threads)

    def can_page(self, weight: Weight) -> bool:
        return can_map(weight)

    def footprint(self, thing: WeightSet | State | Scratch | Part) -> int:
        if isinstance(thing, WeightSet):
            return footprint(thing, self._kernels)
        if isinstance(thing, KVCache):
            return thing.pages * int(self._kernels.page_bytes(cache_struct(thing)))
        if isinstance(thing, RecurrentState):
            return thing.slots * DType.F32.nbytes(thing.size)
        return sum(thing.arenas) if isinstance(thing, Scratch) else 0

    def load(self, weights: WeightSet) -> Any:
        offsets, nbytes = lay_out(weights, self._kernels)
        with self.ledger.taking(self.footprint(weights)) as held:
            block = held.enter_context(closing(Block(nbytes, dense=True)))
            held.value = held.enter_context(closing(Weights(block, offsets, self._kernels)))
            held.value.load(weights, self._threads)
        return held

    def allocate(self, spec: State | Scratch) -> Any:
        sizes = spec.arenas if isinstance(spec, Scratch) else [self.footprint(spec)]
        with self.ledger.taking(sum(sizes)) as held:
            held.value = [held.enter_context(closing(Block(size, dense=False))) for size in sizes]
        return held

    def compile(self, part: Part, bindings: Bindings) -> Executable:
        return _Plan(self, part, bindings, Lowering(part, bindings, self._kernels))

    def allocated(self) -> int:
        return self.ledger.total

    def free(self, handle: Any) -> None:
        self.ledger.free(handle)

    def close(self) -> None:
        self.ledger.close()
        if self._pool_process == os.getpid():
            lib.ggplug_pool_destroy(self._pool)
        self._pool_process = 0

    def read_bandwidth(self) -> float:
        with closing(Block(SWEEP_BYTES, dense=True)) as block:
            # Untouched pages would all read from the one page of zeros.
            np.frombuffer(ffi.buffer(block.pointer, SWEEP_BYTES), np.uint8).fill(1)

            def sweep(streams: int) -> float:
                self._kernels.sweep(self.pool(), block.pointer, SWEEP_BYTES, streams)
                return SWEEP_BYTES

            return max(_best_rate(partial(sweep, stream)) for stream in SWEEP_STREAMS)

    def peak_rate(self, precision: Precision) -> float | None:
        if precision not in (Precision.INT8, Precision.F32):
            return None
        return _best_rate(lambda: self._kernels.spin(self.pool(), precision is Precision.F32))

    def pool(self) -> Any:
        """The thread pool, started at first use, and again in the child after a fork."""
        if self._pool_process != os.getpid():
            self._pool = lib.ggplug_pool_create(self._threads)
            if not self._pool:
                raise DeviceError(f"the system refused to start {self._threads} threads; lower -t")
            self._pool_process = os.getpid()
        return self._pool


class _Plan(Executable):
    def __init__(
        self, device: CpuDevice, part: Part, bindings: Bindings, lowering: Lowering
    ) -> None:
        self._device = device
        self._part = part
        self._handles = {bindings.weights, bindings.scratch, *bindings.caches.values()}
        self._weights: Weights = bindings.weights.value
        self._lowering = lowering
        self._arrays = {tensor: self._view(tensor) for tensor in (*part.inputs, *part.outputs)}

    def run(
        self, inputs: Mapping[Tensor, Array | Pending], live: Counts, wanted: Collection[Tensor]
    ) -> Ticket:
        self._set_inputs(inputs, live)
        self._run_steps(0, len(self._lowering.steps))
        return Finished(
            {tensor: self._arrays[tensor][: live[tensor.rows]].copy() for tensor in wanted}
        )

    def time_nodes(self, inputs: Mapping[Tensor, Array], live: Counts) -> Sequence[float]:
        self._set_inputs(inputs, live)
        seconds = [0.0] * len(self._part.nodes)
        for step, node in enumerate(self._lowering.node_of_step):
            started = time.perf_counter()
            self._run_steps(step, 1)
            seconds[node] += time.perf_counter() - started
        return seconds

    def _set_inputs(self, inputs: Mapping[Tensor, Array | Pending], live: Counts) -> None:
        if not all(handle in self._device.ledger for handle in self._handles):
            raise DeviceError("the memory of this executable has been freed")
        for extent, capacity in self._part.capacity.items():
            if not 0 <= live[extent] <= capacity:
                raise InputError(f"{live[extent]} {extent} do not fit a capacity of {capacity}")
            self._lowering.live[extent][0] = live[extent]
        for tensor in self._part.inputs:
            self._arrays[tensor][: live[tensor.rows]] = np.asarray(inputs[tensor])

    def _run_steps(self, first: int, count: int) -> None:
        steps = self._lowering.steps + first
        refused = self._weights.run(partial(lib.ggplug_run, self._device.pool(), steps, count))
        if refused >= 0:
            node = self._part.nodes[self._lowering.node_of_step[first + refused]]
            raise InputError(f"{node.name} was given an index out of range")

    def _view(self, tensor: Tensor) -> Array:
        slot = self._part.slots[tensor]
        data = ffi.buffer(self._lowering.address(slot), slot.nbytes)
        return np.ndarray(tensor.shape(self._part.capacity), tensor.numpy_dtype, data)


def _best_rate(work: Callable[[], float]) -> float:
    def rate() -> float:
        started = time.perf_counter()
        return work() / (time.perf_counter() - started)

    return max(rate() for _ in range(CEILING_ROUNDS))
