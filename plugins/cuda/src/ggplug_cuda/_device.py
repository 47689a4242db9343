"""A GPU as a device. A run is a few copies around the replay of one graph."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

from ggplug.backend import (
    Bindings,
    Device,
    DeviceError,
    Executable,
    InputError,
    Part,
    Pending,
    Precision,
    Scratch,
    Slot,
    Support,
    Ticket,
    WeightSet,
)
from ggplug.graph import (
    Array,
    Counts,
    Extent,
    Fused,
    KVCache,
    Node,
    Operand,
    RecurrentState,
    State,
    Tensor,
    Weight,
)
from ggplug_cuda import _ceilings
from ggplug_cuda._layout import cache_bytes, weight_bytes
from ggplug_cuda._lowering import OPS, lower, modules_of, refusals
from ggplug_cuda._merging import launches_by_node, may_merge
from ggplug_cuda._queue import Call, Locate, Queue, quietly
from ggplug_cuda._scope import Scope
from ggplug_cuda._settings import Feature, Settings
from ggplug_cuda._steps import ALIGNMENT, Area, Module, Step, round_up
from ggplug_cuda._tickets import Tickets
from ggplug_cuda._tuning import tune
from ggplug_cuda._upload import Uploader

if TYPE_CHECKING:
    from ggplug_cuda._driver import Gpu

# Larger capacities double. Each has a graph, so their number grows with the limit's logarithm.
SMALL_CAPACITIES = (1, 4, 16)


@dataclass(eq=False)
class _Held:
    """Blocks of the card's memory, with `room` for `nbytes` or more, and where each weight lies."""

    nbytes: int
    room: int
    blocks: list[int] = field(default_factory=list)
    weights: dict[Weight, int] = field(default_factory=dict)


class _Demands(NamedTuple):
    workspace_bytes: int
    modules: Sequence[Module]


class CudaDevice(Device):
    ops = OPS
    alignment = ALIGNMENT
    runs_ahead = True

    def __init__(self, gpu: "Gpu", settings: Settings, choices: Mapping[str, str]) -> None:
        """`choices` is the tuning plan."""
        self.gpu, self.settings, self.choices = gpu, settings, choices
        self.queue = Queue(gpu, Feature.OVERLAP in settings.features)
        self.tickets = Tickets(self.queue)
        self.held: set[_Held | _Compiled] = set()
        self.counts = {"replays": 0, "launches": 0, "captures": 0}
        self._outlines = WeakKeyDictionary[Node, str]()
        self._demands: dict[object, _Demands] = {}
        # Weights that were freed while other runs went on, as streamed ones are. CUDA would make
        # their release wait for those runs, so the block goes to the next load instead.
        self._retired: _Held | None = None
        self._is_closed = False

    def scope(self, capacity: Counts) -> Scope:
        return Scope(self.gpu.card, self.settings, self.choices, capacity)

    def supports(self, node: Node) -> Support:
        if isinstance(node.op, Fused) and not self.settings.fusion:
            return Support.no("fusion is off")
        refusal = next(refusals(node, self.scope(dict.fromkeys(Extent, 1))), None)
        return Support.no(refusal) if refusal else Support.yes(self.settings.precision(node.op))

    def capacities(self, limit: int) -> Sequence[int]:
        doubling = (SMALL_CAPACITIES[-1] << shift for shift in range(1, limit.bit_length()))
        return [*(size for size in (*SMALL_CAPACITIES, *doubling) if size < limit), limit]

    def workspace(self, node: Node, capacity: Counts) -> int:
        return self.demands(node, capacity).workspace_bytes

    def may_merge(self, node: Node, following: Node, capacity: Counts) -> bool:
        return may_merge(node, following, capacity)

    def demands(self, node: Node, capacity: Counts) -> _Demands:
        # Layers repeat, and a fit plans many times.
        outline = self._outlines.get(node) or self._outlines.setdefault(node, _outline(node))
        key = (outline, *capacity.items())
        if key not in self._demands:
            modules = modules_of(node, scope := self.scope(capacity))
            self._demands[key] = _Demands(scope.workspace_bytes, modules)
        return self._demands[key]

    def modules(self, parts: Sequence[Part]) -> list[Module]:
        modules: list[Module] = []
        for part in parts:
            merged = launches_by_node(part, self.scope(part.capacity))
            for index, node in enumerate(part.nodes):
                if index in merged:
                    modules += [launch.module for launch in merged[index]]
                else:
                    modules += self.demands(node, part.capacity).modules
        return list(dict.fromkeys(modules))

    def precompile(self, parts: Sequence[Part], report: Callable[[int, int], None]) -> None:
        self.queue.kernels.load(self.modules(parts), report)

    def footprint(self, thing: WeightSet | State | Scratch | Part) -> int:
        return 0 if isinstance(thing, Part) else sum(_block_sizes(thing))

    def load(self, weights: WeightSet) -> Any:
        with ExitStack() as undo:
            (nbytes,) = _block_sizes(weights)
            held = self._reuse(nbytes) or self._hold([nbytes])
            undo.callback(self.free, held)
            starts = accumulate(map(weight_bytes, weights.uses), initial=held.blocks[0])
            held.weights = dict(zip(weights.uses, starts, strict=False))
            if held.weights:
                self._uploader.upload(held.weights)
            undo.pop_all()
        return held

    def allocate(self, spec: State | Scratch) -> Any:
        return self._hold(_block_sizes(spec))

    def compile(self, part: Part, bindings: Bindings) -> Executable:
        self.held.add(compiled := _Compiled(self, part, bindings))
        return compiled

    def allocated(self) -> int:
        return sum(thing.nbytes for thing in self.held if isinstance(thing, _Held))

    def free(self, handle: Any) -> None:
        if handle not in self.held:
            return
        self.tickets.finish(handle)
        self.held.remove(handle)
        if isinstance(handle, _Compiled):
            if handle.graph:
                quietly(self.gpu.destroy_graph, handle.graph)
            return
        self._release_retired()
        self._retired = handle
        if not (handle.weights and self.tickets.is_busy()):
            self._release_retired()

    def close(self) -> None:
        if not self._is_closed:
            self.queue.drain()
            self.tickets.close()
            for handle in list(self.held):
                self.free(handle)
            self._release_retired()
            self._is_closed = True
            self.queue.close()

    def counters(self) -> Mapping[str, int]:
        graphs = [thing for thing in self.held if isinstance(thing, _Compiled) and thing.graph]
        nbytes = sum(compiled.graph_bytes for compiled in graphs)
        return self.counts | {"graphs": len(graphs), "graph_bytes": nbytes}

    def read_bandwidth(self) -> float:
        return _ceilings.read_bandwidth(self.queue)

    def peak_rate(self, precision: Precision) -> float | None:
        return _ceilings.peak_rate(self.queue, precision)

    def tune(self, nodes: Sequence[Node], report: Callable[[str], None]) -> Path | None:
        return tune(self, nodes, report)

    @cached_property
    def _uploader(self) -> Uploader:
        return Uploader(self.queue)

    def _hold(self, sizes: Sequence[int]) -> _Held:
        if self._is_closed:
            raise DeviceError("the device is closed")
        self._release_retired()
        self.held.add(held := _Held(sum(sizes), room=sum(sizes)))
        with ExitStack() as undo:
            undo.callback(self.free, held)
            for size in sizes:
                held.blocks.append(size and self.gpu.allocate(size))
            undo.pop_all()
        return held

    def _reuse(self, nbytes: int) -> _Held | None:
        if not self._retired or not 0 < nbytes <= self._retired.room:
            return None
        held, self._retired = _Held(nbytes, self._retired.room, self._retired.blocks), None
        self.held.add(held)
        return held

    def _release_retired(self) -> None:
        if retired := self._retired:
            self.queue.drain()
            self.tickets.finish()
            self._retired = None
            for block in filter(None, retired.blocks):
                quietly(self.gpu.release, block)


class _Compiled(Executable):
    def __init__(self, device: CudaDevice, part: Part, bindings: Bindings) -> None:
        self._device, self._part, self._bindings = device, part, bindings
        self._needs = {self, bindings.weights, bindings.scratch, *bindings.caches.values()}
        self.graph = self.graph_bytes = 0
        for node, workspace in zip(part.nodes, part.workspaces, strict=True):
            if device.workspace(node, part.capacity) > workspace.nbytes:
                raise DeviceError(f"{node.name} was planned with too little workspace; plan again")
        device.queue.kernels.load(device.modules([part]))

    @cached_property
    def _nodes(self) -> list[list[tuple[Step, Locate]]]:
        part, scope = self._part, self._device.scope
        merged = launches_by_node(part, scope(part.capacity))
        return [
            [
                (step, partial(self._locate, workspace=part.workspaces[index]))
                for step in (
                    merged[index] if index in merged else lower(node, scope(part.capacity))
                )
            ]
            for index, node in enumerate(part.nodes)
        ]

    @cached_property
    def _work(self) -> Call:
        """Made by the first run, since a model has many capacities and most replies use two."""
        device, steps = self._device, [step for node in self._nodes for step in node]
        calls, counts = device.queue.bind(steps, set(self._part.inputs)), device.counts
        launches, replays = len(calls), bool(calls) and Feature.GRAPHS in device.settings.features
        if replays:
            before = device.gpu.free_bytes()
            self.graph = device.gpu.capture(calls, device.queue.stream)
            self.graph_bytes = max(before - device.gpu.free_bytes(), 0)
            counts["captures"] += 1
            calls = [partial(device.gpu.replay, self.graph, device.queue.stream)]

        def work() -> None:
            for call in calls:
                call()
            counts["replays"] += replays
            counts["launches"] += launches

        return work

    def run(
        self, inputs: Mapping[Tensor, Array | Pending], live: Counts, wanted: Collection[Tensor]
    ) -> Ticket:
        return self.run_keeping(inputs, live, wanted, {})

    def run_keeping(
        self,
        inputs: Mapping[Tensor, Array | Pending],
        live: Counts,
        wanted: Collection[Tensor],
        kept: Mapping[Tensor, int],
    ) -> Ticket:
        self._check(live)
        return self._issue(inputs, live, self._work, wanted, kept)

    def time_nodes(self, inputs: Mapping[Tensor, Array], live: Counts) -> Sequence[float]:
        self._check(live)
        queue, seconds = self._device.queue, list[float]()
        groups: list[list[Call]] = [queue.bind(node) for node in self._nodes]
        self._issue(inputs, live, lambda: seconds.extend(queue.time(groups)), (), {}).result()
        return seconds

    def _check(self, live: Counts) -> None:
        if not self._needs <= self._device.held:
            raise DeviceError("the memory of this executable has been freed")
        for extent, capacity in self._part.capacity.items():
            if not 0 <= live[extent] <= capacity:
                raise InputError(f"{live[extent]} {extent} do not fit a capacity of {capacity}")

    def _issue(
        self,
        inputs: Mapping[Tensor, Array | Pending],
        live: Counts,
        work: Call,
        wanted: Collection[Tensor],
        kept: Mapping[Tensor, int],
    ) -> Ticket:
        own, tickets = (
            {tensor: inputs[tensor] for tensor in self._part.inputs},
            self._device.tickets,
        )
        return tickets.issue(live, own, work, list(wanted), self._locate, self._needs, kept)

    def _locate(self, base: Operand | Area, workspace: Slot | None = None) -> int:
        bindings = self._bindings
        if isinstance(base, Weight):
            return int(bindings.weights.weights[base])
        if isinstance(base, State):
            return int(bindings.caches[base].blocks[0])
        slot = self._part.slots[base] if isinstance(base, Tensor) else workspace
        assert slot
        return int(bindings.scratch.blocks[slot.arena] + slot.offset)


def _block_sizes(thing: WeightSet | State | Scratch) -> list[int]:
    match thing:
        case WeightSet():
            return [sum(map(weight_bytes, thing.uses))]
        case KVCache():
            return [cache_bytes(thing)]
        case RecurrentState():
            return [round_up(4 * thing.slots * thing.size, ALIGNMENT)]
    return [round_up(arena, ALIGNMENT) for arena in thing.arenas]


def _outline(node: Node) -> str:
    """A cache key: all that lowering reads of the node. It is a string, whose hash is cached."""
    return repr((node.op.name, node.op.arguments(_operand_outline)))


def _operand_outline(operand: Operand) -> object:
    if isinstance(operand, Weight):
        return operand.dtype, operand.shape
    if isinstance(operand, Tensor):
        return operand.rows, operand.row_shape
    return replace(operand, name="")
