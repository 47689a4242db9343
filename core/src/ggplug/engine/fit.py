"""Chooses what the user left open, the layers and then the context, from the free memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from ggplug.backend._reference import ReferenceBackend
from ggplug.engine.kv_cache import pages_for
from ggplug.engine.machine import Load, Machine
from ggplug.engine.settings import Settings
from ggplug.errors import OutOfMemory
from ggplug.graph import DType, Extent, Weight
from ggplug.models import CacheSettings, StepGraph, build_step
from ggplug.models.kit.checkpoint import Checkpoint
from ggplug.models.kit.step import PAGE_SIZE
from ggplug.scheduler import Plan
from ggplug.scheduler.layers import Layers, Layout, Spill
from ggplug.scheduler.plan import completed, draft_plan

# A row of logits is as large as a hundred rows of activations, so a step gives only this many.
MAX_OUTPUT_ROWS = 128
# Layers leave the GPU before the context falls below this, as in llama.cpp.
USEFUL_CONTEXT = 4096
# Each try at a context is a whole plan, so the search stops this near to the longest.
FIT_TOLERANCE = 0.03
# Memory is nearly a straight line in the context. Where it is not, halving takes over.
INTERPOLATIONS = 4
SMALL_MICRO_BATCH = 32


@dataclass(frozen=True)
class Fit:
    context: int
    step: StepGraph
    layout: Layout
    plan: Plan
    loads: Sequence[Load]

    @property
    def shortages(self) -> list[Load]:
        return [load for load in self.loads if load.excess > 0]

    def flags(self) -> str:
        """The flags that would ask for this layout."""
        spill, layers = self.layout.spill, len(self.layout.layers)
        experts = f" --n-cpu-moe {min(spill.experts, layers - 1)}" if spill.experts else ""
        return f"-ngl {layers - spill.layers if spill.layers else 'all'}{experts}"


class DoesNotFit(OutOfMemory):
    """`refused` is the plan that was too large."""

    refused: Fit


def fit(model: Checkpoint, settings: Settings, machine: Machine) -> Fit:
    best = _search(model, settings, machine)
    if not best.shortages:
        return best
    needs = ", and ".join(
        f"{shortage.needed:,} bytes on {' and '.join(shortage.devices)}, "
        f"where {shortage.free:,} are free"
        for shortage in best.shortages
    )
    remedies = ", or with ".join(_remedies(model, settings, machine))
    advice = f"it would fit with {remedies}" if remedies else "try a smaller model"
    error = DoesNotFit(f"at a context of {best.context:,} the model needs {needs}; {advice}")
    error.refused = best
    raise error


def step_graph(model: Checkpoint, settings: Settings, context: int) -> StepGraph:
    types = DType.parse(settings.cache_type_k), DType.parse(settings.cache_type_v)
    tokens = min(settings.most_tokens, context)
    return build_step(model, CacheSettings(pages_for(context), *types, settings.sequences, tokens))


def _search(model: Checkpoint, settings: Settings, machine: Machine) -> Fit:
    """The best that fits, or else the smallest."""
    draft = _search_as_given(model, settings, machine, lambda plan: plan)
    best = _completed(draft, machine)
    if best.shortages and not draft.shortages:
        best = _search_as_given(model, settings, machine, lambda plan: _completed(plan, machine))
    # Streaming that nobody asked for is never the reason that a model is refused.
    if best.shortages and best.plan.streaming and settings.stream_from is None:
        return _search(model, replace(settings, stream_from=0), machine)
    return best


def _completed(draft: Fit, machine: Machine) -> Fit:
    plan = completed(draft.plan, machine.devices(draft.plan.shares))
    return replace(draft, plan=plan, loads=machine.loads(plan))


def _search_as_given(
    model: Checkpoint, settings: Settings, machine: Machine, finish: Callable[[Fit], Fit]
) -> Fit:
    """Each draft goes through `finish` before it is judged."""

    spared: dict[tuple[str, ...], int] = {}

    def sparing(fit: Fit) -> Fit:
        loads = [replace(load, spared=spared.get(load.devices, 0)) for load in fit.loads]
        return replace(fit, loads=loads)

    def attempt(context: int, like: Fit | None = None, *, adapt: bool = True) -> Fit:
        return sparing(_attempt(model, settings, machine, finish, context, like, adapt))

    if settings.context:
        return attempt(int(settings.context))
    useful = min(model.context, USEFUL_CONTEXT)
    if useful < model.context:
        whole = attempt(model.context, adapt=False)
        if all(load.needed * (1 + load.is_host) <= load.free for load in whole.loads):
            return whole
    first = attempt(useful)
    if first.shortages:
        least = attempt(min(useful, PAGE_SIZE))
        return least if least.shortages else _longest(attempt, least, first)
    if useful == model.context:
        return first
    # A longer context that nobody asked for takes at most half of the RAM that is left.
    spared.update((load.devices, -load.excess // 2) for load in first.loads if load.is_host)
    first, whole = sparing(first), sparing(whole)
    if first.layout != whole.layout or len(set(first.layout.layers) - {machine.host}) > 1:
        whole = attempt(model.context, first)
    return (
        _longest(lambda context: attempt(context, first), first, whole)
        if whole.shortages
        else whole
    )


def _attempt(
    model: Checkpoint,
    settings: Settings,
    machine: Machine,
    finish: Callable[[Fit], Fit],
    context: int,
    like: Fit | None,
    adapt: bool,
) -> Fit:
    """The fastest layout that fits at one context. `like` fixes what spills, and the devices."""
    tokens = min(settings.most_tokens, context)
    rows = min(tokens, MAX_OUTPUT_ROWS)
    limits = {Extent.TOKENS: tokens, Extent.OUTPUTS: rows, Extent.SEQUENCES: rows}
    step = step_graph(model, settings, context)

    weights = step.graph.operands(Weight) if settings.override_tensor else ()
    request = machine.request(settings, (weight.name for weight in weights))
    if like and not request.proportions:
        used = tuple(sharer for sharer in request.sharers if sharer in like.layout.layers)
        request = replace(request, sharers=used or request.sharers)
    layers = Layers(step.graph, request, lambda name: machine.devices([name]))
    spills: Sequence[Spill] = [like.layout.spill] if like else layers.spills()
    # The reference is too slow to be chosen for layers, and is chosen only to be used.
    if machine.host in request.sharers or ReferenceBackend.name in (machine.host, *request.sharers):
        spills = spills[:1]

    def planned(layout: Layout) -> Fit:
        devices = machine.devices(layout.layers)
        plan = draft_plan(step.graph, devices, limits, layers.preferences(layout))
        target = next(
            (layer for layer in layout.layers if layer != machine.host), request.sharers[0]
        )
        plan = machine.streamed(plan, target, settings.stream_from)
        return finish(Fit(context, step, layout, plan, machine.loads(plan)))

    if not adapt or (len(spills) == 1 and (request.strict or len(request.sharers) == 1)):
        return planned(layers.first(spills[0]))
    room = {name: machine.choices[name].info.memory.free for name in request.sharers}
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


def _longest(attempt: Callable[[int], Fit], fitting: Fit, too_long: Fit) -> Fit:
    for round in count():
        low, high = pages_for(fitting.context), pages_for(too_long.context)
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
        if (tried := attempt(pages * PAGE_SIZE)).shortages:
            too_long = tried
        else:
            fitting = tried
    return fitting


def _remedies(model: Checkpoint, settings: Settings, machine: Machine) -> Iterator[str]:
    """Changes of settings that were each tried: the single ones, or else all of them together."""

    def tried(**changes: Any) -> Fit | None:
        changed = replace(settings, **changes)
        best = None if changed == settings else _search(model, changed, machine)
        return None if best is None or best.shortages else best

    layers = {"gpu_layers": "auto", "cpu_moe": False, "n_cpu_moe": None}
    pins = {"tensor_split": None, "override_tensor": None, "stream_from": None}
    flags = zip(("-ts", "-ot", "--stream-from"), pins, strict=True)
    without = "".join(f" and no {flag}" for flag, name in flags if getattr(settings, name))
    small = min(settings.most_tokens, SMALL_MICRO_BATCH)

    if shorter := tried(context=None):
        yield f"-c {shorter.context}"
    if moved := tried(**layers):
        yield moved.flags()
    elif moved := tried(**layers, **pins):
        yield moved.flags() + without
    if shorter or moved:
        return
    if both := tried(context=None, **layers, **pins):
        yield f"-c {both.context} {both.flags()}{without}"
    elif both := tried(context=None, micro_batch=small, **layers, **pins):
        yield f"-c {both.context} -ub {small} {both.flags()}{without}"
