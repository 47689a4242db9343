"""Cases, the device under test, and the standard way to check a scenario on it."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from ggplug.backend import Device, Precision, ReferenceDevice
from ggplug.backend.discovery import Choice
from ggplug.graph import Graph
from ggplug.scheduler import Program, make_plan
from ggplug_conformance.draw import Draw
from ggplug_conformance.oracle import judge
from ggplug_conformance.perf import Speed, measure
from ggplug_conformance.rig import Rig, copied
from ggplug_conformance.routing import judge_routed
from ggplug_conformance.scenario import Arrays, Scenario, Unsupported, Wrong, limits_of


@dataclass(frozen=True)
class Finding:
    """The details of a case that passed. `error` is the largest share of a tolerance used."""

    precision: Precision | None = None
    error: float | None = None
    speed: Speed | None = None


@dataclass(frozen=True)
class Trial:
    choice: Choice
    device: Device
    rng: np.random.Generator
    perf: bool = False

    def refusal(self, scenario: Scenario) -> str | None:
        for node in scenario.nodes:
            if (reason := self.device.offer(node).refusal) is not None:
                own = node in scenario.subject.nodes
                return reason if own else f"the check needs {node.op.name}, and {reason}"
        return self._excess(scenario)

    def _excess(self, scenario: Scenario) -> str | None:
        needed, limits = limits_of(scenario.runs), self.device.limits
        over = (extent for extent in limits if needed[extent] > limits[extent])
        return next((f"it takes {limits[extent]:,} {extent} a step" for extent in over), None)

    def require_claimed(self, scenario: Scenario) -> None:
        if (reason := self.refusal(scenario)) is not None:
            raise Unsupported(reason)

    def judge(self, scenario: Scenario, observed: list[Arrays]) -> float:
        return judge(
            scenario.checked, observed, lambda node: self.device.offer(node).precision, self.rng
        )

    def check(self, scenario: Scenario) -> Finding:
        """Runs the scenario in fresh memory of exact size, then in planned memory full of NaN."""
        self.require_claimed(scenario)
        with Rig(self.device, scenario.checked, exact=True) as rig:
            fresh = rig.play()
        error = self.judge(scenario, fresh)
        with Rig(self.device, scenario.runs) as rig:
            poisoned = rig.play()
            speed = measure(rig, scenario) if self.perf else None
        if not identical(fresh, poisoned):
            try:
                error = max(error, self.judge(scenario, poisoned))
            except Wrong as wrong:
                raise Wrong(f"right in fresh memory, but not after a run on NaN: {wrong}") from None
        return Finding(self.device.offer(scenario.subject.nodes[0]).precision, error, speed)

    def check_placed(self, scenario: Scenario) -> Finding:
        """Runs one graph as core would: nodes that the device refuses are decomposed, or run on the
        reference. A wrong result always fails, but a pass needs every node on the device.

        It can be wrong with any share of the nodes on the device, but passes only with all.
        """
        if excess := self._excess(scenario):
            raise Unsupported(excess)
        with closing(ReferenceDevice()) as reference:
            devices = {"the device": self.device, "the reference": reference}
            plan = make_plan(scenario.subject, devices, limits_of(scenario.runs))
            if "the device" not in plan.shares:
                raise Unsupported(plan.fallbacks()[0])
            with Program(plan, devices) as program:
                results = {run: program.run(copied(run.inputs)).result() for run in scenario.runs}
            precisions = {
                placed.node: devices[placed.device].offer(placed.node).precision
                for placed in plan.placed
            }
        placed = Graph(tuple(precisions), scenario.subject.outputs)
        steps = [{**run.inputs, **results[run]} for run in scenario.checked]
        error = judge_routed(placed, steps, precisions.__getitem__, self.rng)
        if fallbacks := plan.fallbacks():
            raise Unsupported(f"right, but with {'; '.join(fallbacks)}")
        return Finding(max(precisions.values(), key=list(Precision).index), error)


@dataclass(frozen=True)
class Case:
    """The id is `op/type/details`. Its first two parts are the case's row in a report."""

    id: str
    quick: bool
    run: Callable[[Trial], Finding | None]
    rule: str = ""
    """The promise that a failure breaks, where its id does not say that."""


@dataclass(frozen=True)
class OpCase:
    """A case that only builds a scenario, so that contract cases can reuse it."""

    id: str
    quick: bool
    build: Callable[[Draw], Scenario]

    @property
    def op(self) -> str:
        return self.id.partition("/")[0]

    def run(self, trial: Trial) -> Finding:
        if self.op not in trial.device.ops:  # Drawing the weights would take most of the time.
            raise Unsupported(f"it has no {self.op} op")
        return trial.check(self.build(Draw(trial.rng)))


def identical(first: list[Arrays], second: list[Arrays]) -> bool:
    return all(
        tensor in b and np.array_equal(a[tensor], b[tensor], equal_nan=True)
        for a, b in zip(first, second, strict=True)
        for tensor in a
    )
