"""Puts the user's settings to the scheduler's fit, and a refusal back into the user's flags."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from types import MappingProxyType
from typing import Any

from ggplug.backend import DeviceKind
from ggplug.backend._reference import ReferenceBackend
from ggplug.backend.discovery import Choice
from ggplug.engine.settings import Settings
from ggplug.errors import InputError
from ggplug.graph import Counts, DType, Extent, Graph, Weight
from ggplug.models import StepGraph, StepSettings, build_step
from ggplug.models.kit.checkpoint import MAX_SIZE, Checkpoint
from ggplug.models.kit.step import MAX_OUTPUT_ROWS, PAGE_SIZE, pages_for
from ggplug.scheduler import Plan
from ggplug.scheduler.fit import Demand, Fit, G, best_fit
from ggplug.scheduler.layers import Layout, Request
from ggplug.scheduler.machine import Machine
from ggplug.scheduler.plan import shorter_contexts
from ggplug.scheduler.pool import DevicePool
from ggplug.scheduler.residency import Paged, Residency

SMALL_MICRO_BATCH = 32
# Each takes as much memory as a sequence's recurrent state: 50 MB in a model of 9B.
DRAFT_SLOTS = 7
# An encoder's buffers grow with its longest text, and few texts are longer than this.
ENCODER_CONTEXT = 8192

ModelFit = Fit[StepGraph]


def machine_for(settings: Settings, pool: DevicePool) -> Machine:
    return Machine(pool, settings.device, (settings.override_tensor or {}).values())


def step_graph(
    model: Checkpoint,
    settings: Settings,
    context: int,
    limits: Counts = MappingProxyType({}),
    samples: bool = False,
) -> StepGraph:
    def within(extent: Extent, wanted: int) -> int:
        return min(wanted, limits.get(extent, wanted))

    # An encoder reads a text in one step.
    tokens = (
        max(settings.most_tokens, context) if model.pooling else min(settings.most_tokens, context)
    )
    own = StepSettings(
        pages_for(context),
        DType.parse(settings.cache_type_k),
        DType.parse(settings.cache_type_v),
        sequences=within(Extent.SEQUENCES, settings.sequences),
        micro_batch=within(Extent.TOKENS, tokens),
        draft_slots=min(settings.draft_max, DRAFT_SLOTS) if settings.drafters else 0,
        most_outputs=within(Extent.OUTPUTS, MAX_OUTPUT_ROWS),
        most_sequences=within(Extent.SEQUENCES, MAX_OUTPUT_ROWS),
        samples=samples,
    )
    return build_step(model, own)


def fit(
    model: Checkpoint,
    settings: Settings,
    machine: Machine,
    companions: Callable[[int], Sequence[Plan]] = lambda context: (),
) -> ModelFit:
    """The best that fits, or else the smallest."""
    demand = Demand(
        build=partial(
            step_graph, model, settings, limits=machine.limits(), samples=machine.runs_ahead()
        ),
        request=partial(_request, settings, machine),
        context=settings.context and int(settings.context),
        trained_context=min(model.context, ENCODER_CONTEXT) if model.pooling else model.context,
        page_size=PAGE_SIZE,
        stream_from=settings.stream_from,
        residency=_residency(settings.load_mode),
        may_page=settings.load_mode == "auto",
        companions=companions,
    )
    best = best_fit(demand, machine)
    if settings.context or model.pooling or best.context == model.context:
        return best
    # Free memory differs from load to load, and parts that are cached for one context should serve.
    devices = machine.devices(best.plan.shares).values()
    buckets = (size for device in devices for size in shorter_contexts(device, best.context + 1))
    bucket = max(buckets, default=0)
    return (
        best_fit(replace(demand, context=bucket), machine) if bucket > best.context // 4 else best
    )


def fit_tower(tower: G, settings: Settings, machine: Machine) -> Fit[G]:
    """Its sizes are its own, so only its layers' places are left to choose."""
    request = partial(_request, settings, machine)
    demand = Demand(
        build=lambda _: tower,
        request=request,
        context=1,
        trained_context=1,
        page_size=1,
        stream_from=0,
        residency=_residency(settings.load_mode),
    )
    return best_fit(demand, machine)


def refusal(refused: ModelFit, settings: Settings, refit: Callable[[Settings], ModelFit]) -> str:
    """What is short, and which settings would fit."""
    needs = ", and ".join(
        f"{shortage.needed:,} bytes on {' and '.join(shortage.devices)}, "
        f"where {shortage.free:,} are free"
        for shortage in refused.shortages
    )
    remedies = ", or with ".join(_remedies(settings, refit))
    advice = f"it would fit with {remedies}" if remedies else "try a smaller model"
    return f"at a context of {refused.context:,} the model needs {needs}; {advice}"


def layout_flags(layout: Layout) -> str:
    """The flags that would ask for it."""
    spill, layers = layout.spill, len(layout.layers)
    experts = f" --n-cpu-moe {min(spill.experts, layers - 1)}" if spill.experts else ""
    return f"-ngl {layers - spill.layers if spill.layers else 'all'}{experts}"


def _residency(load_mode: str) -> Residency:
    return Residency(Paged.ALL if "mmap" in load_mode else Paged.NOTHING, "mlock" in load_mode)


def _request(settings: Settings, machine: Machine, graph: Graph) -> Request:
    catalog = machine.pool.catalog
    offered = catalog.offered(settings.device)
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
        free = (machine.pool.memory(choice.name).free or 1 for choice in offered)
        proportions = tuple(free) if is_named else ()
    overrides = [
        (re.compile(pattern), catalog.choice(name).name)
        for pattern, name in (settings.override_tensor or {}).items()
    ]
    layers = settings.gpu_layers
    return Request(
        sharers=tuple(choice.name for choice in offered),
        host=machine.host,
        proportions=proportions,
        strict=strict,
        gpu_layers=None if layers == "auto" else MAX_SIZE if layers == "all" else int(layers),
        host_experts=MAX_SIZE if settings.cpu_moe else settings.n_cpu_moe,
        # The first pattern that matches wins.
        weights={
            weight.name: to
            for rule, to in overrides[::-1]
            for weight in graph.operands(Weight)
            if rule.search(weight.name)
        },
    )


def _role(choice: Choice) -> tuple[bool, bool]:
    """In `-dev cuda:0,cuda:1,cpu`, the CPU is a fallback and no third sharer."""
    return choice.info.kind is DeviceKind.CPU, choice.name == ReferenceBackend.name


def _remedies(settings: Settings, refit: Callable[[Settings], ModelFit]) -> Iterator[str]:
    """Changes of settings that were each tried: the single ones, or else all of them together."""

    def tried(**changes: Any) -> ModelFit | None:
        changed = replace(settings, **changes)
        best = None if changed == settings else refit(changed)
        return None if best is None or best.shortages else best

    layers = {"gpu_layers": "auto", "cpu_moe": False, "n_cpu_moe": None}
    pins = {"tensor_split": None, "override_tensor": None, "stream_from": None}
    flags = zip(("-ts", "-ot", "--stream-from"), pins, strict=True)
    without = "".join(f" and no {flag}" for flag, name in flags if getattr(settings, name))
    small = min(settings.most_tokens, SMALL_MICRO_BATCH)

    if shorter := tried(context=None):
        yield f"-c {shorter.context}"
    if moved := tried(**layers):
        yield layout_flags(moved.layout)
    elif moved := tried(**layers, **pins):
        yield layout_flags(moved.layout) + without
    if mode := next((mode for mode in ("auto", "mmap") if tried(load_mode=mode)), None):
        yield f"-lm {mode}, which pages weights in from the disk"
    if shorter or moved:
        return
    if both := tried(context=None, **layers, **pins):
        yield f"-c {both.context} {layout_flags(both.layout)}{without}"
    elif both := tried(context=None, micro_batch=small, **layers, **pins):
        yield f"-c {both.context} -ub {small} {layout_flags(both.layout)}{without}"
