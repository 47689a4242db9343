"""Chooses what the user left open, the layers and then the context, from the free memory."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Generic, Protocol, TypeVar

from ggplug.backend._reference import ReferenceBackend
from ggplug.graph import Counts, Graph
from ggplug.scheduler.layers import Layers, Layout, Request, Spill
from ggplug.scheduler.machine import Load, Machine
from ggplug.scheduler.plan import Plan, completed, joined, rough_plan
from ggplug.scheduler.residency import Paged, Residency

# Layers leave the GPU before the context falls below this, as in llama.cpp.
USEFUL_CONTEXT = 4096
# Each try at a context is a whole plan, so the search stops this near to the longest.
FIT_TOLERANCE = 0.03
# Memory is nearly a straight line in the context. Where it is not, halving takes over.
INTERPOLATIONS = 4


class Graphs(Protocol):
    """The arguments of `rough_plan` that a model gives."""

    @property
    def graph(self) -> Graph: ...

    @property
    def branches(self) -> Mapping[str, Graph]: ...

    @property
    def limits(self) -> Counts: ...


G = TypeVar("G", bound=Graphs)


@dataclass(frozen=True, kw_only=True)
class Demand(Generic[G]):
    """A model to fit. What is None is chosen."""

    build: Callable[[int], G]
    """Its graphs for a context."""
    request: Callable[[Graph], Request]
    context: int | None
    trained_context: int
    page_size: int
    stream_from: int | None
    residency: Residency = field(default_factory=Residency)
    may_page: bool = False
    """Whether sparse weights are paged in place of being resident, if memory is short."""
    companions: Callable[[int], Sequence[Plan]] = lambda context: ()
    """The plans of models that must fit beside it at a context."""


@dataclass(frozen=True)
class Fit(Generic[G]):
    context: int
    step: G
    layout: Layout
    plan: Plan
    loads: Sequence[Load]

    @property
    def shortages(self) -> list[Load]:
        return [load for load in self.loads if load.excess > 0]


def best_fit(demand: Demand[G], machine: Machine) -> Fit[G]:
    """The best that fits, or else the smallest."""
    held = _best_as_given(demand, machine)
    useful = demand.context or min(demand.trained_context, USEFUL_CONTEXT)
    if not demand.may_page or not (held.shortages or held.context < useful):
        return held
    residency, shares = replace(demand.residency, paged=Paged.SPARSE), held.plan.shares
    devices = machine.devices(shares)
    if not any(residency.applied(shares[name].weights, devices[name]).paged for name in shares):
        return held
    paged = _best_as_given(replace(demand, residency=residency), machine)
    return paged if held.shortages or paged.context > held.context else held


def _best_as_given(demand: Demand[G], machine: Machine) -> Fit[G]:
    def complete(rough: Fit[G]) -> Fit[G]:
        plan = completed(rough.plan, machine.devices(rough.plan.shares))
        loads = machine.loads(plan, *demand.companions(rough.context))
        return replace(rough, plan=plan, loads=loads)

    rough = _search(demand, machine, lambda fit: fit)
    best = complete(rough)
    if best.shortages and not rough.shortages:
        best = _search(demand, machine, complete)
    # Streaming that nobody asked for is never the reason that a model is refused.
    if best.shortages and best.plan.streaming and demand.stream_from is None:
        return _best_as_given(replace(demand, stream_from=0), machine)
    return best


def _search(demand: Demand[G], machine: Machine, finish: Callable[[Fit[G]], Fit[G]]) -> Fit[G]:
    """Each rough fit goes through `finish` before it is judged."""

    spared: dict[tuple[str, ...], int] = {}

    def sparing(fit: Fit[G]) -> Fit[G]:
        loads = [replace(load, spared=spared.get(load.devices, 0)) for load in fit.loads]
        return replace(fit, loads=loads)

    def attempt(context: int, like: Fit[G] | None = None, *, adapt: bool = True) -> Fit[G]:
        return sparing(_attempt(demand, machine, finish, context, like, adapt))

    if demand.context:
        return attempt(demand.context)
    trained, page = demand.trained_context, demand.page_size
    useful = min(trained, USEFUL_CONTEXT)
    if useful < trained:
        whole = attempt(trained, adapt=False)
        if all(
            (load.needed + load.paged) * (1 + load.is_host) <= load.free for load in whole.loads
        ):
            return whole
    first = attempt(useful)
    if first.shortages:
        least = attempt(min(useful, page))
        return least if least.shortages else _longest(attempt, least, first, page)
    if useful == trained:
        return first
    # A longer context that nobody asked for takes at most half of the RAM that weights leave.
    for load in (load for load in first.loads if load.is_host):
        spared[load.devices] = min((load.paged - load.excess) // 2, -load.excess)
    first, whole = sparing(first), sparing(whole)
    if first.layout != whole.layout or len(set(first.layout.layers) - {machine.host}) > 1:
        whole = attempt(trained, first)
    if not whole.shortages:
        return whole
    return _longest(lambda context: attempt(context, first), first, whole, page)


def _attempt(
    demand: Demand[G],
    machine: Machine,
    finish: Callable[[Fit[G]], Fit[G]],
    context: int,
    like: Fit[G] | None,
    adapt: bool,
) -> Fit[G]:
    """The fastest layout that fits at one context. `like` fixes what spills, and the devices."""
    step, companions = demand.build(context), demand.companions(context)
    whole = joined(step.graph, step.branches)
    request = demand.request(whole)
    if like and not request.proportions:
        used = tuple(sharer for sharer in request.sharers if sharer in like.layout.layers)
        request = replace(request, sharers=used or request.sharers)
    layers = Layers(whole, request, lambda name: machine.devices([name]))
    spills: Sequence[Spill] = [like.layout.spill] if like else layers.spills()
    # The reference is too slow to be chosen for layers, and is chosen only to be used.
    if machine.host in request.sharers or ReferenceBackend.name in (machine.host, *request.sharers):
        spills = spills[:1]

    def planned(layout: Layout) -> Fit[G]:
        devices, preferences = machine.devices(layout.layers), layers.preferences(layout)
        plan = rough_plan(
            step.graph, devices, step.limits, preferences, step.branches, demand.residency
        )
        target = next(
            (layer for layer in layout.layers if layer != machine.host), request.sharers[0]
        )
        plan = machine.streamed(plan, target, demand.stream_from)
        return finish(Fit(context, step, layout, plan, machine.loads(plan, *companions)))

    if not adapt or (len(spills) == 1 and (request.strict or len(request.sharers) == 1)):
        return planned(layers.first(spills[0]))
    room = {
        name: machine.pool.memory(name).free
        - sum(plan.shares[name].nbytes for plan in companions if name in plan.shares)
        for name in request.sharers
    }
    # With `like`, memory is known to be short, so the layout that ignores it is not tried.
    tried = planned(layers.best(spills, room) if like else layers.first(spills[0]))
    for round in count(1 if like else 0):
        over = {
            shortage.devices[0]: shortage.excess
            for shortage in tried.shortages
            if len(shortage.devices) == 1
        }
        if not over.keys() & room.keys():
            break
        # The sums leave out scratch, which a plan shows. The first plan is no guide to it, though:
        # it may hold the output's scratch on a device that will not have the output.
        if round:
            sizes = layers.sizes(tried.layout)
            room |= {
                name: min(room[name], sizes[name] - over[name]) for name in over if name in room
            }
        if (layout := layers.best(spills, room)) != tried.layout:
            tried = planned(layout)
        elif round:
            break
    return tried


def _longest(
    attempt: Callable[[int], Fit[G]], fitting: Fit[G], too_long: Fit[G], page_size: int
) -> Fit[G]:
    for round in count():
        low, high = (-(-fit.context // page_size) for fit in (fitting, too_long))
        step = max(int(low * FIT_TOLERANCE), 1)
        if high - low <= step:
            break
        pages = (low + high) // 2
        if round < INTERPOLATIONS:
            slack = {load.devices: -load.excess for load in fitting.loads}
            room = (
                (slack.get(shortage.devices, 0), shortage.excess) for shortage in too_long.shortages
            )
            pages = low + max(
                min((high - low) * left // (left + excess) for left, excess in room), step
            )
            # A try that is just too long would gain nothing. One that fits here ends the search.
            pages = min(pages, high - max(int(high * FIT_TOLERANCE / (1 + FIT_TOLERANCE)), 1))
        if (tried := attempt(pages * page_size)).shortages:
            too_long = tried
        else:
            fitting = tried
    return fitting
