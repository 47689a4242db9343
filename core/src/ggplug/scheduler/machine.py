"""The devices that one model may use, and what its plans would take of them."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from ggplug.backend import Device, DeviceKind
from ggplug.backend._reference import ReferenceBackend
from ggplug.errors import DeviceError
from ggplug.graph import Extent, Node, ops
from ggplug.scheduler import streaming
from ggplug.scheduler.pipeline import Pipeline, pipeline_of
from ggplug.scheduler.place import matrices
from ggplug.scheduler.plan import Plan, with_streaming
from ggplug.scheduler.pool import DevicePool


@dataclass(frozen=True)
class Load:
    """The bytes that a plan takes from one device's memory, or from the RAM that several share."""

    devices: tuple[str, ...]
    needed: int
    free: int
    is_host: bool = False
    spared: int = 0
    """The part of `free` that is left to other programs."""
    paged: int = 0
    """The weights that run faster for any room that is left, though they need none."""

    @property
    def excess(self) -> int:
        return self.needed + self.spared - self.free


class Machine:
    """Opens a device when a plan first needs it, since even an idle GPU costs memory and time."""

    def __init__(self, pool: DevicePool, names: str, pinned: Iterable[str] = ()) -> None:
        """`names` is `auto` or a comma list, and `pinned` are devices that weights are sent to."""
        self.pool, catalog = pool, pool.catalog
        self._always = catalog.candidates(names)
        self.choices = {choice.name: choice for choice in catalog.offered(names)} | self._always
        for choice in map(catalog.choice, pinned):
            self._always[choice.name] = self.choices.setdefault(choice.name, choice)
        self.host = catalog.fallbacks()[0].name
        self.speeds: dict[str, streaming.Speed] = {}

    def devices(self, names: Collection[str]) -> dict[str, Device]:
        """These, and those that take what they refuse, in order of preference."""
        return {
            name: self.pool.open(choice)
            for name, choice in self.choices.items()
            if name in names or name in self._always
        }

    def limits(self) -> dict[Extent, int]:
        """The rows that a step keeps to. A plugin's first device speaks for its others."""
        own = [device.limits for device in self.devices(()).values()]
        return {key: min(each[key] for each in own if key in each) for key in chain(*own)}

    def runs_ahead(self) -> bool:
        """Whether the first device can draw a token and feed it to its next step."""
        first = next(iter(self.devices(()).values()))
        return first.runs_ahead and ops.Sample.name in first.ops

    def loads(self, *plans: Plan) -> list[Load]:
        needed: Counter[str] = Counter()
        paged: Counter[str] = Counter()
        for plan in plans:
            paged.update({name: share.paged_bytes for name, share in plan.shares.items()})
            needed.update({name: share.nbytes for name, share in plan.shares.items()})
        memory = {name: self.pool.memory(name) for name in needed}
        loads = [
            Load((name,), needed[name], own.free, own.is_host, paged=paged[name])
            for name, own in memory.items()
        ]
        if len(hosted := tuple(name for name in memory if memory[name].is_host)) > 1:
            total = sum(needed[name] for name in hosted)
            free = max(memory[name].free for name in hosted)
            loads.append(Load(hosted, total, free, True, paged=paged.total()))
        return loads

    def pipeline(self, plan: Plan) -> Pipeline | None:
        return pipeline_of(plan, {name: self.choices[name].info.kind for name in plan.shares})

    def streamed(self, plan: Plan, target: str, tokens: int | None) -> Plan:
        """The plan, with the host's weights streamed from `tokens` on, or from where that wins."""
        info = self.choices[target].info
        is_worth_measuring = info.kind is DeviceKind.GPU and self.host != ReferenceBackend.name
        if target == self.host or not (is_worth_measuring if tokens is None else tokens):
            return plan
        devices = self.devices([target, *plan.shares])
        moved = streaming.streamable(plan.placed, self.host, devices[target])
        if moved and tokens is None:
            tokens = self._break_even(
                [node for own in moved.values() for node in own], devices, target
            )
        if not (moved and tokens and tokens <= max(plan.limits.values())):
            return plan
        return with_streaming(plan, devices, moved, target, tokens)

    def _break_even(
        self, nodes: Sequence[Node], devices: Mapping[str, Device], target: str
    ) -> int | None:
        weight = max(
            (matrix for node in nodes for matrix in matrices(node)),
            key=lambda matrix: matrix.nbytes,
        )
        try:
            for name in (self.host, target):
                if name not in self.speeds:
                    self.speeds[name] = streaming.measure({name: devices[name]}, weight)
        except DeviceError:  # A device with no room for the probe has none for streaming.
            return None
        return streaming.break_even(nodes, self.speeds[self.host], self.speeds[target])
