"""Lays recordings out on one timeline, in the Trace Event format that Perfetto opens."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from ggplug.graph import Tensor
from ggplug.measure.profile import WHOLE_PART, Recording, Timed
from ggplug.scheduler.program import Observation

Event = dict[str, Any]
# Times are whole nanoseconds, so that rounding cannot push a node out of its stage.
_DIGITS = 3


def trace(recordings: Sequence[Recording]) -> dict[str, Any]:
    """Each test is a process that starts at zero, and each device is one of its threads."""
    ids = count()
    events = [
        event | {"pid": index}
        for index, recording in enumerate(recordings, 1)
        for event in _events(recording, ids)
    ]
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _events(recording: Recording, ids: Iterator[int]) -> Iterator[Event]:
    stages = [stage for stage, _ in recording.stages]
    zero = min(
        stage.compiled.loading[0] if stage.compiled.loading else stage.start for stage in stages
    )
    names = dict.fromkeys(stage.compiled.device for stage in stages)
    tracks = {name: index for index, name in enumerate(names, 1)}

    def microseconds(moment: float) -> float:
        return round(1e6 * (moment - zero), _DIGITS)

    def span(name: str, kind: str, device: str, start: float, end: float, **args: Any) -> Event:
        first, last = microseconds(start), microseconds(end)
        times = {"ph": "X", "ts": first, "dur": round(last - first, _DIGITS)}
        return {"name": name, "cat": kind, "tid": tracks[device], **times, "args": args}

    yield {"ph": "M", "name": "process_name", "args": {"name": recording.case.name}}
    for name, track in tracks.items():
        yield {"ph": "M", "name": "thread_name", "tid": track, "args": {"name": name}}

    makers: dict[Tensor, Observation] = {}
    for stage, nodes in recording.stages:
        compiled, device = stage.compiled, stage.compiled.device
        if compiled.loading:
            yield span("load weights", "stream", device, *compiled.loading)
        name = f"step {stage.step - stages[0].step}"
        rows = {extent.value: count for extent, count in stage.live.items()}
        yield span(name, "stage", device, stage.start, stage.end, **rows)
        for node, start, end in _fitted(nodes, stage):
            yield span(node.op, "op", device, start, end, shape=node.shape)
        for tensor in compiled.part.inputs:
            if (source := makers.get(tensor)) and source.compiled.device != device:
                # Copies overlap each other, which only asynchronous events may do.
                copy = {
                    "name": f"{source.compiled.device} -> {device}",
                    "cat": "copy",
                    "id": next(ids),
                    "tid": tracks[device],
                    "args": {"tensor": tensor.name, "bytes": tensor.nbytes(stage.live)},
                }
                yield copy | {"ph": "b", "ts": microseconds(source.end)}
                yield copy | {"ph": "e", "ts": microseconds(stage.start)}
        makers.update(dict.fromkeys(compiled.part.outputs, stage))


def _fitted(nodes: Sequence[Timed], stage: Observation) -> Iterator[tuple[Timed, float, float]]:
    """Nodes are timed in another run, so they are scaled to fill their stage."""
    total, start = sum(node.seconds for node in nodes), stage.start
    for node in nodes:
        if node.seconds and node.op != WHOLE_PART:
            end = min(start + node.seconds / total * (stage.end - stage.start), stage.end)
            yield node, start, end
            start = end
