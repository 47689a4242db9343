"""Puts a scenario on one device, through the plugin interface alone."""

import copy
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Self

from ggplug.backend import (
    Bindings,
    Device,
    Executable,
    Part,
    Pending,
    Scratch,
    Slot,
    Ticket,
    WeightSet,
)
from ggplug.graph import Array, Graph, State, Tensor
from ggplug.scheduler import make_plan, scratch_for, variant_for
from ggplug_conformance.scenario import Arrays, Run, limits_of, require


class Rig:
    """The runs' graphs, each compiled for its largest run, with their state shared.

    With `exact`, each tensor has an arena of just its size, so a memory checker sees an overrun.
    With `audit`, every allocation must match its `footprint`.
    """

    def __init__(
        self, device: Device, runs: Sequence[Run], *, exact: bool = False, audit: bool = False
    ) -> None:
        self._device, self._runs, self._audit = device, runs, audit
        self._caches: dict[State, Any] = {}
        with ExitStack() as self._owned:
            graphs = dict.fromkeys(run.graph for run in runs)
            self._compiled = {graph: self._compile(graph, exact) for graph in graphs}
            self._owned = self._owned.pop_all()

    def queue(
        self,
        run: Run,
        inputs: Mapping[Tensor, Array | Pending] | None = None,
        wanted: Collection[Tensor] | None = None,
    ) -> Ticket:
        """Starts a run at the smallest capacity that holds it, as core does."""
        live, (parts, executables) = run.live, self._compiled[run.graph]
        executable = executables[variant_for(parts, live, run.inputs)]
        # Copies keep a device that writes to its inputs from changing what the oracle reads.
        inputs = (
            {tensor: run.inputs[tensor].copy() for tensor in run.inputs}
            if inputs is None
            else inputs
        )
        return executable.run(inputs, live, run.graph.outputs if wanted is None else wanted)

    def play(self) -> list[Arrays]:
        """Makes each run in turn, and gives the results of those that are not poison."""
        results = [(run, copied(self.queue(run).result())) for run in self._runs]
        return [outputs for run, outputs in results if not run.poison]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._owned.close()

    def _compile(self, graph: Graph, exact: bool) -> tuple[Sequence[Part], list[Executable]]:
        device = self._device
        limits = limits_of([run for run in self._runs if run.graph == graph])
        plan = make_plan(graph, {"device": device}, limits)
        share, parts = plan.shares["device"], plan.stages[0].parts
        if exact:
            parts = (_with_own_arenas(parts[-1]),)
        for cache in share.caches:
            if cache not in self._caches:
                self._caches[cache] = self._take(cache, device.allocate)
        bindings = Bindings(
            self._take(share.weights, device.load),
            {cache: self._caches[cache] for cache in share.caches},
            self._take(scratch_for(parts), device.allocate),
        )
        return parts, [
            self._take(own, lambda part: device.compile(part, bindings)) for own in parts
        ]

    def _take(self, thing: WeightSet | State | Scratch | Part, make: Callable[[Any], Any]) -> Any:
        device = self._device
        before, promised = (device.allocated(), device.footprint(thing)) if self._audit else (0, 0)
        handle = make(thing)
        self._owned.callback(device.free, handle)
        if self._audit:
            taken = device.allocated() - before
            kind = type(thing).__name__
            require(
                taken == promised, f"a {kind} took {taken:,} bytes; footprint said {promised:,}"
            )
        return handle


def copied(outputs: Arrays) -> Arrays:
    """A result as it is now, whatever the device does to its arrays later."""
    return {tensor: copy.copy(array) for tensor, array in outputs.items()}


def _with_own_arenas(part: Part) -> Part:
    arenas = itertools.count()

    def alone(slot: Slot) -> Slot:
        return Slot(next(arenas) if slot.nbytes else 0, 0, slot.nbytes)

    slots = {tensor: alone(slot) for tensor, slot in part.slots.items()}
    return replace(part, slots=slots, workspaces=tuple(map(alone, part.workspaces)))
