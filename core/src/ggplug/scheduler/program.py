"""Carries out a plan: loads and compiles once, then runs the stages for each step."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, cycle
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple, Self

import numpy as np

from ggplug._progress import progress_bar
from ggplug.backend import Bindings, Device, Executable, Finished, Part, Pending, Ticket, WeightSet
from ggplug.errors import Error, InputError
from ggplug.graph import Array, Counts, Extent, FileRange, Graph, Tensor
from ggplug.scheduler.dispatch import Dispatcher, Job
from ggplug.scheduler.plan import STREAM_BUFFERS, Branch, Plan, Stage, holds, variant_for


@dataclass(frozen=True)
class Compiled:
    """A part that is ready to run. `loading` is when its weights were streamed, if they were."""

    device: str
    part: Part
    bindings: Bindings
    executable: Executable
    loading: tuple[float, float] | None = None


class Observation(NamedTuple):
    """One stage of one step, from the moment when its inputs were there until its outputs were."""

    step: int
    stage: int
    compiled: Compiled
    inputs: Mapping[Tensor, Array]
    live: Counts
    start: float
    end: float


class _Call(NamedTuple):
    step: int
    inputs: Mapping[Tensor, Array | Pending]
    live: Counts
    wanted: Collection[Tensor]


@dataclass(frozen=True, eq=False)
class _Link:
    """A stage in a route. A streamed one has a `buffer`, and is compiled anew for each run.

    Of the outputs that are `passed_on`, other devices read those that are `sent`, and `kept` has
    the number of stages that read each on this one.
    """

    index: int
    stage: Stage
    variants: Sequence[Compiled]
    states: Sequence[str]
    passed_on: Collection[Tensor]
    sent: Collection[Tensor]
    kept: Mapping[Tensor, int]
    buffer: ExitStack | None


class Program:
    """Owns what it allocates on the devices, but not the devices. One thread runs it at a time.

    `observer`, if set, is called after each stage, while that stage's device is still its own.
    """

    def __init__(
        self,
        plan: Plan,
        devices: Mapping[str, Device],
        dispatcher: Dispatcher | None = None,
        *,
        progress: bool = False,
        deferred: bool = False,
    ) -> None:
        """Programs that share devices must share a `dispatcher`. `deferred` is `WeightSet`'s."""
        self.plan = plan
        self.observer: Callable[[Observation], None] | None = None
        self._devices = devices
        self._graphs: dict[str | None, Plan | Branch] = {None: plan}
        self._graphs.update(plan.branches.items())
        self._dispatcher, self._steps = dispatcher or Dispatcher(), count()
        for name in plan.shares:
            stages = (stage for stage in (*plan.resident, *plan.streaming) if stage.device == name)
            with progress_bar(f"Compiling kernels for {name}", progress) as report:
                devices[name].precompile([part for stage in stages for part in stage.parts], report)
        with ExitStack() as self._handles:
            own = partial(self._own, self._handles)
            self._bindings = {
                name: Bindings(
                    self._load(self._handles, name, replace(share.weights, deferred=deferred)),
                    {cache: own(name, devices[name].allocate(cache)) for cache in share.caches},
                    own(name, devices[name].allocate(share.scratch)),
                )
                for name, share in plan.shares.items()
            }
            self._routes = {
                name: self._route(_eager_order(own.stages)) for name, own in self._graphs.items()
            }
            self._streaming = self._route(plan.streaming)
            self._handles = self._handles.pop_all()

    def run(
        self,
        inputs: Mapping[Tensor, Array | Pending],
        wanted: Collection[Tensor] | None = None,
        branch: str | None = None,
    ) -> Ticket:
        """Queues one step of the main graph, or of a branch. The inputs' rows are the live counts.

        Steps flow through several devices as a pipeline, and each state sees them in the order
        that they were queued. A `Pending` input must have as many rows as some array has.
        """
        self._require_open()
        graph, route = self._graphs[branch].graph, self._routes[branch]
        inputs = {tensor: inputs[tensor] for tensor in graph.inputs}
        live = self._live_counts(inputs)
        wanted = frozenset(graph.outputs if wanted is None else wanted)
        call = _Call(next(self._steps), inputs, live, wanted)
        if not branch and self.plan.stream_from and live[Extent.TOKENS] >= self.plan.stream_from:
            return self._dispatch(self._streaming, call)
        # No step can follow one that only decodes, and waking a thread would add to each token.
        # The same goes for one that verifies drafts, whose every row gives outputs.
        tokens, most_outputs = live[Extent.TOKENS], self.plan.limits.get(Extent.OUTPUTS, 0)
        is_last = (
            tokens == live.get(Extent.SEQUENCES)
            or tokens == live.get(Extent.OUTPUTS) != most_outputs
        )
        is_alone = len(route) == 1 or is_last
        if is_alone and self._dispatcher.is_idle():
            return self._run_here(route, call)
        return self._dispatch(route, call)

    def close(self) -> None:
        """Waits for the stages that are running. A step with stages yet to start fails."""
        self._routes, self._streaming = {}, []
        with self._handles:
            self._dispatcher.drain()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _require_open(self) -> None:
        if not self._routes:
            raise InputError("the program is closed")

    def _run_here(self, route: Sequence[_Link], call: _Call) -> Ticket:
        makers: dict[Tensor, Ticket] = {}
        tickets = []
        for link in route:
            tickets.append(self._start(link, link.variants, call, makers))
            makers.update(dict.fromkeys(link.passed_on, tickets[-1]))
        if len(tickets) == 1:
            return tickets[0]
        step = _Step(lambda: tickets, call.wanted)
        return (
            Finished(step.result())
            if all(isinstance(ticket, Finished) for ticket in tickets)
            else step
        )

    def _dispatch(self, route: Sequence[_Link], call: _Call) -> Ticket:
        call = call._replace(inputs={tensor: np.array(own) for tensor, own in call.inputs.items()})

        def start(link: _Link, load: Job | None, sources: Mapping[Tensor, Job]) -> Ticket:
            self._require_open()
            tickets = {tensor: job.result() for tensor, job in sources.items()}
            return self._start(link, [load.result()] if load else link.variants, call, tickets)

        def await_tickets() -> list[Ticket]:
            self._dispatcher.wait(runs)
            return [job.result() for job in runs]

        makers: dict[Tensor, Job] = {}
        jobs, runs = [], []
        for link in route:
            device, part, load = link.stage.device, link.stage.parts[0], None
            if link.buffer:
                jobs.append(load := Job(device, partial(self._stream, link), (), [link.buffer]))
            sources = {tensor: makers[tensor] for tensor in part.inputs if tensor in makers}
            work, resources = (
                partial(start, link, load, sources),
                [link.buffer or link, *link.states],
            )
            runs.append(Job(device, work, list(sources.values()), resources))
            jobs.append(runs[-1])
            makers.update(dict.fromkeys(part.outputs, runs[-1]))
        self._dispatcher.submit(jobs)
        return _Step(await_tickets, call.wanted)

    def _own(self, handles: ExitStack, name: str, handle: Any) -> Any:
        handles.callback(self._devices[name].free, handle)
        return handle

    def _load(self, handles: ExitStack, name: str, weights: WeightSet) -> Any:
        handle = self._own(handles, name, self._devices[name].load(weights))
        # A device may have opened the files by itself, and one may have been replaced meanwhile.
        sources = (weight.source for weight in weights.uses)
        files = {source.path: source for source in sources if isinstance(source, FileRange)}
        for path, source in files.items():
            with suppress(FileNotFoundError):  # Then no other file has taken its place.
                source.require_unchanged(Path(path).stat())
        return handle

    def _compile(self, handles: ExitStack, name: str, part: Part, bindings: Bindings) -> Compiled:
        executable = self._own(handles, name, self._devices[name].compile(part, bindings))
        return Compiled(name, part, bindings, executable)

    def _route(self, stages: Sequence[Stage]) -> list[_Link]:
        read = Counter(tensor for stage in stages for tensor in stage.parts[0].inputs)
        read_on = Counter(
            (stage.device, tensor) for stage in stages for tensor in stage.parts[0].inputs
        )
        buffers = cycle([self._handles.enter_context(ExitStack()) for _ in range(STREAM_BUFFERS)])
        route = []
        for index, stage in enumerate(stages):
            name, part = stage.device, stage.parts[0]
            parts = () if stage.streamed else stage.parts
            variants = [
                self._compile(self._handles, name, part, self._bindings[name]) for part in parts
            ]
            states = [state.name for state in Graph(part.nodes, ()).states]
            buffer = next(buffers) if stage.streamed else None
            passed_on = read.keys() & part.outputs
            sent = {tensor for tensor in passed_on if read[tensor] > read_on[name, tensor]}
            kept = {tensor: count for tensor in part.outputs if (count := read_on[name, tensor])}
            route.append(_Link(index, stage, variants, states, passed_on, sent, kept, buffer))
        return route

    def _stream(self, link: _Link) -> Compiled:
        """Puts a stage's weights in its buffer, in place of an earlier stage's."""
        self._require_open()
        name, buffer = link.stage.device, link.buffer
        assert buffer
        assert link.stage.streamed
        buffer.close()
        start = perf_counter()
        weights = self._load(buffer, name, link.stage.streamed)
        bindings = Bindings(weights, {}, self._bindings[name].scratch)
        compiled = self._compile(buffer, name, link.stage.parts[0], bindings)
        return replace(compiled, loading=(start, perf_counter()))

    def _start(
        self,
        link: _Link,
        variants: Sequence[Compiled],
        call: _Call,
        makers: Mapping[Tensor, Ticket],
    ) -> Ticket:
        step, inputs, live, wanted = call
        compiled = variants[variant_for(link.stage.parts, live, inputs) if variants[1:] else 0]
        part, executable = compiled.part, compiled.executable
        # A device gets the earlier ticket itself, so that it can fetch the tensor its own way.
        values: dict[Tensor, Array | Pending] = {
            tensor: Pending(makers[tensor], tensor) if tensor in makers else inputs[tensor]
            for tensor in part.inputs
        }
        observer = self.observer
        fetched = link.passed_on if observer else link.sent
        outputs = [tensor for tensor in part.outputs if tensor in wanted or tensor in fetched]
        if observer:
            arrays = {tensor: np.asarray(value) for tensor, value in values.items()}
            start = perf_counter()
            (ticket := executable.run(values, live, outputs)).result()
            observer(Observation(step, link.index, compiled, arrays, live, start, perf_counter()))
        elif link.kept:
            ticket = executable.run_keeping(values, live, outputs, link.kept)
        else:
            ticket = executable.run(values, live, outputs)
        if link.buffer:
            link.buffer.callback(_settle, ticket)
        return ticket

    def _live_counts(self, inputs: Mapping[Tensor, Array | Pending]) -> Counts:
        given: dict[Extent, int] = {}
        for tensor, array in inputs.items():
            if isinstance(array, Pending):
                continue
            given.setdefault(tensor.rows, len(array))
            if array.shape != tensor.shape(given) or array.dtype != tensor.numpy_dtype:
                raise InputError(
                    f"{tensor.name} must be {tensor.numpy_dtype} of shape {tensor.shape(given)}, "
                    f"not {array.dtype} of shape {array.shape}"
                )
        live = dict.fromkeys(self.plan.limits, 0) | given
        if not holds(self.plan.limits, live):
            raise InputError(f"a step of {given} rows is over the limits {self.plan.limits}")
        return live


def _eager_order(stages: Sequence[Stage]) -> list[Stage]:
    """A device gets all that it can start on, before a stage that may block goes to another."""
    unmade = {tensor for stage in stages for tensor in stage.parts[0].outputs}
    waiting, ordered = list(stages), list[Stage]()
    while waiting:
        own = (
            i for i, stage in enumerate(waiting) if ordered and stage.device == ordered[-1].device
        )
        index = next(own, 0)
        ordered.append(
            waiting.pop(index if unmade.isdisjoint(waiting[index].parts[0].inputs) else 0)
        )
        unmade.difference_update(ordered[-1].parts[0].outputs)
    return ordered


def _settle(ticket: Ticket) -> None:
    """Waits for a run whose executable is about to go. Its own step reports any failure."""
    with suppress(Error):
        ticket.result()


@dataclass(frozen=True)
class _Step(Ticket):
    tickets: Callable[[], Sequence[Ticket]]
    wanted: Collection[Tensor]

    def result(self) -> Mapping[Tensor, Array]:
        # Every ticket is awaited, since a stage that only writes a cache can fail too.
        results = [ticket.result() for ticket in self.tickets()]
        # Only what is wanted is read, so a device may leave the rest where it was made.
        return {key: own[key] for own in results for key in own if key in self.wanted}
