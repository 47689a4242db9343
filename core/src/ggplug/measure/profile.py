"""Finds where a test's time goes, by op and shape, and holds it against each device's peaks.

A test runs twice. The first run is timed as a whole and by stage. In the second, each stage is
repeated with its nodes timed one by one, which disturbs whatever runs beside it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from ggplug._progress import Report
from ggplug.backend import Device, Precision
from ggplug.engine.runner import Runner
from ggplug.graph import Extent, Graph, KVCache, Node, Tensor, Work
from ggplug.measure.bench import Case, prepared
from ggplug.scheduler.place import matrices
from ggplug.scheduler.program import Observation

VERSION = 1
WHOLE_PART = "(all ops)"


@dataclass(frozen=True)
class Timed:
    """One run of a node, or of a whole part where the device cannot time nodes."""

    op: str
    shape: str
    precision: Precision
    seconds: float
    work: Work


@dataclass(frozen=True)
class Recording:
    """A test's stages as they ran, each with its nodes."""

    case: Case
    seconds: float
    stages: Sequence[tuple[Observation, Sequence[Timed]]]


def record(runner: Runner, case: Case, report: Report = lambda done, total: None) -> Recording:
    """`report` is told of the steps of both runs."""
    program, seen, nodes = runner.program, list[Observation](), {}

    prompt_steps = -(-case.n_parallel * case.n_prompt // program.plan.limits[Extent.TOKENS])
    steps, expected = set[int](), 2 * (prompt_steps + case.n_gen)

    def time_nodes(stage: Observation) -> None:
        nodes[stage.step, stage.stage] = stage.compiled.executable.time_nodes(
            stage.inputs, stage.live
        )

    def observed(observer: Callable[[Observation], None]) -> float:
        def observe(stage: Observation) -> None:
            observer(stage)
            steps.add(stage.step)
            report(len(steps), max(expected, len(steps)))

        run = ready()
        program.observer = observe
        try:
            return run()[-1]
        finally:
            program.observer = None

    report(0, expected)
    with prepared(runner, case) as ready:
        seconds = observed(seen.append)
        observed(time_nodes)
    seen.sort(key=lambda stage: (stage.step, stage.stage))
    stages = [
        (stage, _timed(stage, nodes[key], runner.devices[stage.compiled.device]))
        for stage, key in zip(seen, sorted(nodes), strict=True)
    ]
    return Recording(case, seconds, stages)


def _timed(stage: Observation, seconds: Sequence[float] | None, device: Device) -> list[Timed]:
    part = stage.compiled.part
    if seconds is None:
        work = Graph(part.nodes, part.outputs).work(stage.inputs, stage.live)
        precision = device.offer(max(part.nodes, key=lambda node: len(matrices(node)))).precision
        shape = f"{len(part.nodes)} nodes"
        return [Timed(WHOLE_PART, shape, precision, stage.end - stage.start, work)]
    return [
        Timed(
            node.op.name,
            _shape(node),
            device.offer(node).precision,
            taken,
            Graph((node,), node.outputs).work(stage.inputs, stage.live),
        )
        for node, taken in zip(part.nodes, seconds, strict=True)
    ]


def _shape(node: Node) -> str:
    if weights := matrices(node):
        return " + ".join(
            f"{weight.dtype.name} {'×'.join(map(str, weight.shape))}" for weight in weights
        )
    for kv in node.op.operands(KVCache):
        return f"{kv.key_type.name}/{kv.value_type.name} {kv.heads}×{kv.key_size}"
    return str(node.op.operands(Tensor)[0].width)


def summarize(recordings: Sequence[Recording], devices: Mapping[str, Device]) -> dict[str, Any]:
    """What docs/cli.md lists. Measures the devices' peaks."""
    bandwidth = cache(lambda name: devices[name].read_bandwidth())
    peak_rate = cache(lambda name, precision: devices[name].peak_rate(precision))

    def row(name: str, runs: Sequence[Timed]) -> dict[str, Any]:
        first, seconds = runs[0], sum(run.seconds for run in runs)
        nbytes, operations = (
            sum(amounts) / seconds if seconds else 0.0
            for amounts in zip(*(run.work for run in runs), strict=True)
        )
        rates = {
            "memory": (nbytes, bandwidth(name)),
            first.precision.value: (operations, peak_rate(name, first.precision)),
        }
        shares = {bound: rate / peak for bound, (rate, peak) in rates.items() if peak}
        return {
            "device": name,
            "op": first.op,
            "shape": first.shape,
            "calls": len(runs),
            "ms": 1e3 * seconds,
            "gb_s": nbytes / 1e9,
            "gflop_s": operations / 1e9,
            "bound": max(shares, key=shares.__getitem__, default=None),
            "share_of_peak": max(shares.values(), default=None),
        }

    tests = []
    for recording in recordings:
        alike: dict[tuple[str, str, str], list[Timed]] = {}
        for stage, nodes in recording.stages:
            for node in nodes:
                alike.setdefault((stage.compiled.device, node.op, node.shape), []).append(node)
        rows = sorted(
            (row(key[0], runs) for key, runs in alike.items()), key=lambda row: -row["ms"]
        )
        tests.append({"test": recording.case.name, "ms": 1e3 * recording.seconds, "ops": rows})
    return {"version": VERSION, "tests": tests}
