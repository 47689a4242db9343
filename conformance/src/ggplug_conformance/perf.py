"""Times a scenario's subject, and gives rates from the bytes and operations that it requires."""

from dataclasses import dataclass
from statistics import median
from time import perf_counter

from ggplug.graph import Work
from ggplug_conformance.rig import Rig
from ggplug_conformance.scenario import Run, Scenario

MIN_SECONDS = 0.05
MIN_REPEATS = 5


@dataclass(frozen=True)
class Speed:
    microseconds: float
    gb_per_s: float
    gflop_per_s: float


def measure(rig: Rig, scenario: Scenario) -> Speed:
    """The median time of the subject's last run, from host arrays in to host arrays out."""
    run = [run for run in scenario.checked if run.graph == scenario.subject][-1]
    times: list[float] = []
    while len(times) < MIN_REPEATS or sum(times) < MIN_SECONDS:
        start = perf_counter()
        rig.queue(run, run.inputs).result()
        times.append(perf_counter() - start)
    seconds = median(times)
    nbytes, flops = work(run)
    return Speed(seconds * 1e6, nbytes / seconds / 1e9, flops / seconds / 1e9)


def work(run: Run) -> Work:
    return run.graph.work(run.inputs, run.live)
