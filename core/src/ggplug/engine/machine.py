"""The devices that a model may use, and the part that the user's settings give to each."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import takewhile

from ggplug.backend import Device, DeviceKind
from ggplug.backend._reference import ReferenceBackend
from ggplug.backend.discovery import Catalog, Choice
from ggplug.engine.settings import Settings
from ggplug.errors import DeviceError, InputError
from ggplug.graph import Node
from ggplug.models.kit.checkpoint import MAX_SIZE
from ggplug.scheduler import Plan, streaming
from ggplug.scheduler.layers import Request
from ggplug.scheduler.pipeline import Pipeline, pipeline_of
from ggplug.scheduler.place import matrices
from ggplug.scheduler.plan import with_streaming


@dataclass(frozen=True)
class Load:
    """The bytes that a plan takes from one device's memory, or from the RAM that several share."""

    devices: tuple[str, ...]
    needed: int
    free: int
    is_host: bool = False
    spared: int = 0
    """The part of `free` that is left to other programs."""

    @property
    def excess(self) -> int:
        return self.needed + self.spared - self.free


class Machine:
    """Opens a device when a plan first needs it, since even an idle GPU costs memory and time."""

    def __init__(self, catalog: Catalog, settings: Settings, owned: ExitStack) -> None:
        self._catalog, self._owned = catalog, owned
        self._always = catalog.candidates(settings.device)
        self.choices = {
            choice.name: choice for choice in catalog.offered(settings.device)
        } | self._always
        for name in (settings.override_tensor or {}).values():
            choice = catalog.choice(name)
            self._always[choice.name] = self.choices.setdefault(choice.name, choice)
        self.host = catalog.fallbacks()[0].name
        self._opened: dict[str, Device] = {}
        self.speeds: dict[str, streaming.Speed] = {}

    def devices(self, names: Collection[str]) -> dict[str, Device]:
        """These, and those that take what they refuse, in order of preference."""
        wanted = [name for name in self.choices if name in names or name in self._always]
        for name in wanted:
            if name not in self._opened:
                self._opened[name] = self.choices[name].open()
                self._owned.callback(self._opened[name].close)
        return {name: self._opened[name] for name in wanted}

    def request(self, settings: Settings, weights: Iterable[str]) -> Request:
        offered = self._catalog.offered(settings.device)
        # As in llama.cpp, a split of only zeros is no split.
        strict = any(proportions := tuple(settings.tensor_split or ()))
        if strict:
            if any(proportions[len(offered) :]):
                raise InputError(
                    f"-ts has {len(proportions)} proportions, but the only devices are "
                    f"{', '.join(choice.name for choice in offered)}; name more with -dev"
                )
            offered, proportions = offered[: len(proportions)], proportions[: len(offered)]
        else:
            offered = list(takewhile(lambda choice: _role(choice) == _role(offered[0]), offered))
            is_named = settings.device != "auto" and len(offered) > 1
            proportions = (
                tuple(choice.info.memory.free or 1 for choice in offered) if is_named else ()
            )
        overrides = [
            (re.compile(pattern), self._catalog.choice(name).name)
            for pattern, name in (settings.override_tensor or {}).items()
        ]
        layers = settings.gpu_layers
        return Request(
            sharers=tuple(choice.name for choice in offered),
            host=self.host,
            proportions=proportions,
            strict=strict,
            gpu_layers=None if layers == "auto" else MAX_SIZE if layers == "all" else int(layers),
            host_experts=MAX_SIZE if settings.cpu_moe else settings.n_cpu_moe,
            # The first pattern that matches wins.
            weights={
                weight: to
                for weight in weights
                for rule, to in overrides[::-1]
                if rule.search(weight)
            },
        )

    def loads(self, plan: Plan) -> list[Load]:
        memory = {name: self.choices[name].info.memory for name in plan.shares}
        loads = [
            Load((name,), share.nbytes, memory[name].free, memory[name].is_host)
            for name, share in plan.shares.items()
        ]
        if len(hosted := tuple(name for name in memory if memory[name].is_host)) > 1:
            needed = sum(plan.shares[name].nbytes for name in hosted)
            loads.append(Load(hosted, needed, max(memory[name].free for name in hosted), True))
        return loads

    def pipeline(self, plan: Plan, settings: Settings) -> Pipeline | None:
        """How to cut prompts, unless the user gave the size."""
        kinds = {name: self.choices[name].info.kind for name in plan.shares}
        return None if settings.micro_batch else pipeline_of(plan, kinds)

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


def _role(choice: Choice) -> tuple[bool, bool]:
    """In `-dev cuda:0,cuda:1,cpu`, the CPU is a fallback and no third sharer."""
    return choice.info.kind is DeviceKind.CPU, choice.name == ReferenceBackend.name
