"""A GPU as a device: it owns the buffers, and keeps count of their bytes."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ggplug.backend import (
    Bindings,
    Device,
    DeviceError,
    DeviceLost,
    Executable,
    MappedFile,
    ModelError,
    OutOfMemory,
    Part,
    Scratch,
    Support,
    WeightSet,
)
from ggplug.graph import Counts, Node, State, Weight
from ggplug_wgpu._executable import Compiled, workspace_sizes
from ggplug_wgpu._layout import (
    ALIGNMENT,
    Shard,
    round_up,
    row_count,
    shard_bytes,
    shard_starts,
    stored_bytes,
)
from ggplug_wgpu._mapping import can_map, map_weights
from ggplug_wgpu._native import READBACK, SHARED_RESULTS, STORAGE, View
from ggplug_wgpu._queue import Queue
from ggplug_wgpu._settings import Adapter, Settings
from ggplug_wgpu._support import OPS, support
from ggplug_wgpu._tuning import Tuner, plan_for
from ggplug_wgpu._upload import summing, upload
from ggplug_wgpu.lowering import workspace_parts
from ggplug_wgpu.lowering.linear import Linear

# Larger than any GPU's caches, and read often enough to hide the wait for the result.
SWEEP_BYTES = 2**29
SWEEPS = 8
SWEEP_ROUNDS = 3


@dataclass(eq=False)
class _Held:
    """Buffers, with the shards in them. An executable's also lists the others that it uses."""

    buffers: list[View] = field(default_factory=list)
    shards: dict[Weight | State, list[Shard]] = field(default_factory=dict)
    uses: Collection["_Held"] = ()
    mapped: dict[View, MappedFile] = field(default_factory=dict)
    mapped_bytes: int = 0


class WgpuDevice(Device):
    ops = OPS
    alignment = ALIGNMENT
    runs_ahead = True

    def __init__(self, adapter: Adapter, settings: Settings) -> None:
        self._adapter = adapter
        self._queue = Queue(adapter, settings)
        self._held: dict[_Held | Compiled, _Held] = {}
        self.max_arena_bytes = self.settings.binding_bytes

    @property
    def settings(self) -> Settings:
        return self._queue.settings

    def use(self, **changes: Any) -> None:
        """Changes settings, while the device has no executable."""
        self._queue.settings = replace(self.settings, **changes)

    def supports(self, node: Node) -> Support:
        return support(node, self.settings)

    def workspace(self, node: Node, capacity: Counts) -> int:
        return sum(workspace_sizes(workspace_parts(node, capacity, self.settings)))

    def can_page(self, weight: Weight) -> bool:
        return self._queue.gpu.can_wrap and can_map(weight, self.settings.binding_bytes)

    def footprint(self, thing: WeightSet | State | Scratch | Part) -> int:
        """Mapped weights count too, since a GPU pins the pages that it reads."""
        if isinstance(thing, Scratch | Part):
            return sum(self._buffer_sizes(thing))
        stored = thing.uses if isinstance(thing, WeightSet) else [thing]
        return sum(stored_bytes(operand, self.settings.binding_bytes) for operand in stored)

    def _buffer_sizes(self, thing: Scratch | Part) -> list[int]:
        """Of the arenas, or of the buffers through which a part's outputs reach the host."""
        if isinstance(thing, Part):
            outputs = () if self.settings.unified_memory else thing.outputs
            return [round_up(tensor.nbytes(thing.capacity) or 1, ALIGNMENT) for tensor in outputs]
        return [round_up(arena or 1, ALIGNMENT) for arena in thing.arenas]

    def load(self, weights: WeightSet) -> Any:
        """What is deferred stays in its file if it can, since a copy would be no faster to read."""
        if weights.deferred and (paged := frozenset(filter(self.can_page, weights.uses))):
            # Nobody asked for a mapping, and a copy meets any fault of the file's again.
            with suppress(DeviceError, ModelError):
                return self._load(replace(weights, paged=paged))
        return self._load(weights)

    def _load(self, weights: WeightSet) -> _Held:
        limit = self.settings.binding_bytes
        copied = [weight for weight in weights.uses if weight not in weights.paged]
        with self._taking(self.footprint(weights), "the weights") as held:
            held.shards.update(map_weights(weights.paged, limit, partial(self._wrap, held)).items())
            held.mapped_bytes = sum(stored_bytes(weight, limit) for weight in weights.paged)
            held.shards.update(upload(self._queue, copied, partial(self._buffer, held)).items())
        return held

    def allocate(self, spec: State | Scratch) -> Any:
        name = "the activations" if isinstance(spec, Scratch) else spec.name
        with self._taking(self.footprint(spec), name) as held:
            if isinstance(spec, Scratch):
                for nbytes in self._buffer_sizes(spec):
                    shared = self.settings.unified_memory
                    self._buffer(held, nbytes, SHARED_RESULTS if shared else STORAGE)
                return held
            starts, held.shards[spec] = shard_starts(spec, self.settings.binding_bytes), []
            for first in starts:
                count = min(row_count(spec) - first, starts.step)
                view = self._buffer(held, shard_bytes(spec, count), STORAGE)
                held.shards[spec].append(Shard(first, count, view))
        return held

    def compile(self, part: Part, bindings: Bindings) -> Executable:
        with self._taking(self.footprint(part), "the results") as held:
            held.uses = (bindings.weights, bindings.scratch, *bindings.caches.values())
            if not all(weight in self._held for weight in held.uses):
                raise DeviceError("the memory of this part has been freed")
            readbacks = [self._buffer(held, size, READBACK) for size in self._buffer_sizes(part)]
            shards = {key: value for weight in held.uses for key, value in weight.shards.items()}
            outputs = dict(zip(part.outputs, readbacks, strict=False))
            arenas, files = bindings.scratch.buffers, set(bindings.weights.mapped.values())
            compiled = Compiled(self._queue, part, arenas, shards, outputs, files)
            self._held[compiled] = self._held.pop(held)
        return compiled

    def allocated(self) -> int:
        return sum(
            held.mapped_bytes + sum(view.nbytes for view in held.buffers)
            for held in self._held.values()
        )

    def free(self, handle: Any) -> None:
        with self._queue.lock:
            if handle not in self._held:
                return
            with suppress(DeviceLost):
                self._queue.fetch_latest()
            self._queue.gpu.wait()
            for key, held in self._held.items():
                if isinstance(key, Compiled) and (key is handle or handle in held.uses):
                    key.close()
            freed = self._held.pop(handle)
            for view in (*freed.buffers, *freed.mapped):
                view.buffer.release()
            freed.mapped.clear()  # The caller may keep the handle, which must not keep a file open.

    def close(self) -> None:
        with self._queue.lock:
            for handle in list(self._held):
                self.free(handle)
            self._queue.close()

    def read_bandwidth(self) -> float:
        seconds = []
        with self._sweeping(SWEEPS) as (sweep, nbytes):
            for _ in range(SWEEP_ROUNDS):
                started = time.perf_counter()
                sweep()
                seconds.append(time.perf_counter() - started)
        return nbytes / min(seconds)

    def tune(self, nodes: Sequence[Node], report: Callable[[str], None]) -> Path | None:
        """Choices for other models stay in the plan."""
        products = [node for node in nodes if isinstance(node.op, Linear) and self.offer(node)]
        if not products:
            return None
        if not self._queue.gpu.has_timestamps:
            report(f"{self._adapter.name} cannot time its kernels")
            return None
        with self._sweeping(1) as (flush, _):
            found = Tuner(self, self._queue, flush, report).fastest(products)
        return plan_for(self._adapter).write({**self.settings.matvecs, **found})

    def counters(self) -> Mapping[str, int]:
        return dict(self._queue.counts)

    @contextmanager
    def _sweeping(self, times: int) -> Iterator[tuple[Callable[[], int], int]]:
        """A function that reads more than the GPU's caches hold, and the bytes that it reads."""
        nbytes = min(SWEEP_BYTES, (self.settings.memory - self.allocated()) // 2)
        size = round_up(min(nbytes, self.settings.binding_bytes), ALIGNMENT)
        with self._taking(nbytes, "a measurement") as held:
            views = [self._buffer(held, size, STORAGE) for _ in range(max(nbytes // size, 1))]
            with summing(self._queue, views * times) as sweep:
                yield sweep, size * len(views) * times
            self.free(held)

    @contextmanager
    def _taking(self, nbytes: int, purpose: str) -> Iterator[_Held]:
        """A holder for new buffers, all of which are freed if anything goes wrong."""
        with self._queue.lock:
            if self._queue.is_closed:
                raise DeviceError(f"{self._queue.gpu.name} has been closed")
            if nbytes > (room := self.settings.memory - self.allocated()):
                raise OutOfMemory(
                    f"{self._queue.gpu.name} has {room:,} bytes left, and needs {nbytes:,} for "
                    f"{purpose}; lower -c or -ngl"
                )
            held = _Held()
            self._held[held] = held
            try:
                yield held
            except BaseException:
                self.free(held)
                raise

    def _buffer(self, held: _Held, nbytes: int, usage: int) -> View:
        held.buffers.append(self._queue.gpu.buffer(nbytes, usage))
        return held.buffers[-1]

    def _wrap(self, held: _Held, file: MappedFile, offset: int, nbytes: int) -> View:
        pages = np.frombuffer(file.pages, np.uint8, offset=offset)
        view = self._queue.gpu.wrap(pages.ctypes.data, nbytes, pages)
        held.mapped[view] = file
        return view
