"""Carries out a plan: loads and compiles once, then runs the stages for each step."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self

from ggplug.backend import Bindings, Device, Executable, Part, Pending, Ticket
from ggplug.errors import InputError
from ggplug.graph import Array, Counts, Extent, Tensor
from ggplug.scheduler.plan import Plan


class Program:
    """Owns what it allocates on the devices, but not the devices. One thread runs it at a time."""

    def __init__(self, plan: Plan, devices: Mapping[str, Device]) -> None:
        self.plan = plan
        with ExitStack() as handles:

            def owned(name: str, handle: Any) -> Any:
                handles.callback(devices[name].free, handle)
                return handle

            bindings = {
                name: Bindings(
                    owned(name, devices[name].load(share.weights)),
                    {it: owned(name, devices[name].allocate(it)) for it in share.caches},
                    owned(name, devices[name].allocate(share.scratch)),
                )
                for name, share in plan.shares.items()
            }
            self._stages: list[list[tuple[Part, Executable]]] = []
            for stage in plan.stages:
                name = stage.device
                compiled = [
                    owned(name, devices[name].compile(it, bindings[name])) for it in stage.parts
                ]
                self._stages.append(list(zip(stage.parts, compiled, strict=True)))
            self._handles = handles.pop_all()
        self._crossing = {it for stage in plan.stages for it in stage.parts[0].inputs}

    def run(
        self, inputs: Mapping[Tensor, Array], wanted: Collection[Tensor] | None = None
    ) -> Ticket:
        """Runs one step. The inputs' row counts are the live counts."""
        if not self._stages:
            raise InputError("the program is closed")
        live = self._live_counts(inputs)
        wanted = self.plan.graph.outputs if wanted is None else wanted
        values: dict[Tensor, Array | Pending] = dict(inputs)
        tickets = []
        for variants in self._stages:
            part, executable = next(it for it in variants if _holds(it[0].capacity, live))
            outputs = [it for it in part.outputs if it in wanted or it in self._crossing]
            ticket = executable.run({it: values[it] for it in part.inputs}, live, outputs)
            values.update({it: Pending(ticket, it) for it in outputs})
            tickets.append(ticket)
        return _Step(tickets, wanted)

    def close(self) -> None:
        self._stages = []
        self._handles.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _live_counts(self, inputs: Mapping[Tensor, Array]) -> Counts:
        given: dict[Extent, int] = {}
        for tensor in self.plan.graph.inputs:
            array = inputs[tensor]
            given.setdefault(tensor.rows, len(array))
            if array.shape != tensor.shape(given) or array.dtype != tensor.numpy_dtype:
                raise InputError(
                    f"{tensor.name} must be {tensor.numpy_dtype} of shape {tensor.shape(given)}, "
                    f"not {array.dtype} of shape {array.shape}"
                )
        live = dict.fromkeys(self.plan.limits, 0) | given
        if not _holds(self.plan.limits, live):
            raise InputError(f"a step of {given} rows is over the limits {self.plan.limits}")
        return live


def _holds(capacity: Counts, live: Counts) -> bool:
    return all(live[extent] <= capacity[extent] for extent in live)


@dataclass(frozen=True)
class _Step(Ticket):
    tickets: Sequence[Ticket]
    wanted: Collection[Tensor]

    def result(self) -> Mapping[Tensor, Array]:
        # Every ticket is awaited, since a stage that only writes a cache can fail too.
        results = {tensor: array for it in self.tickets for tensor, array in it.result().items()}
        return {tensor: results[tensor] for tensor in self.wanted}
