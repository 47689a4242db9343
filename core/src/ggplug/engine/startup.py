"""From a file and settings to a runner: opens the devices, fits the context, loads."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass

from ggplug.backend import Device
from ggplug.backend.discovery import Catalog
from ggplug.engine.checks import require_integer
from ggplug.engine.pages import pages_for
from ggplug.engine.runner import Runner
from ggplug.errors import InputError, OutOfMemory
from ggplug.formats.gguf_reader import GgufFile
from ggplug.graph import DType, Extent
from ggplug.models import CacheSettings, StepGraph, build_step, open_checkpoint
from ggplug.models.checkpoint import MAX_SIZE, Checkpoint
from ggplug.models.step import PAGE_SIZE
from ggplug.scheduler import Plan, Program, make_plan

CACHE_TYPES = ("f16", "f32")
MAX_MICRO_BATCH = 2**16
# A row of logits is as large as a hundred rows of activations, so a step gives only this many.
MAX_OUTPUT_ROWS = 128
# Each try at a context is a whole plan, so the search stops this near to the longest.
FIT_TOLERANCE = 0.03

log = logging.getLogger("ggplug")


@dataclass(frozen=True)
class Settings:
    """See `ggplug.load`."""

    device: str = "auto"
    context: int | None = None
    micro_batch: int = 512
    cache_type_k: str = "f16"
    cache_type_v: str = "f16"

    def __post_init__(self) -> None:
        if self.context is not None:
            require_integer("the context", self.context, 1, MAX_SIZE)
        require_integer("the micro-batch size", self.micro_batch, 1, MAX_MICRO_BATCH)
        for name in (self.cache_type_k, self.cache_type_v):
            if str(name).lower() not in CACHE_TYPES:
                raise InputError(f"a cache's type must be {' or '.join(CACHE_TYPES)}, not {name!r}")


def start_runner(file: GgufFile, settings: Settings, catalog: Catalog) -> Runner:
    model = open_checkpoint(file)
    choices = {it.name: it for it in (*catalog.select(settings.device), *catalog.fallbacks())}
    if settings.device == "auto" and len(choices) == 1:
        causes = " ".join(map(str, catalog.problems())) or "install ggplug-cpu."
        log.warning("only the slow NumPy reference is available: %s", causes)
    with ExitStack() as owned:
        devices = {}
        for name, choice in choices.items():
            devices[name] = choice.open()
            owned.callback(devices[name].close)
        free = {name: choice.info.memory.free for name, choice in choices.items()}
        fit = _fit(model, settings, devices, free)
        context, plan = fit.context, fit.plan

        for line in plan.fallbacks():
            log.warning("%s does not run all of this model: %s", next(iter(devices)), line)
        if context > model.context:
            log.warning("the model was trained on %d positions, not %d", model.context, context)
        program = owned.enter_context(Program(plan, devices))
        used = {name: devices[name] for name in plan.shares}
        return Runner(program, fit.step, context, used, owned.pop_all())


@dataclass(frozen=True)
class _Attempt:
    context: int
    step: StepGraph
    plan: Plan
    overfull: str | None
    """A device on which the plan does not fit."""


def _fit(
    model: Checkpoint, settings: Settings, devices: Mapping[str, Device], free: Mapping[str, int]
) -> _Attempt:
    """Plans for the given context, or else for about the longest that fits."""
    types = DType.parse(settings.cache_type_k), DType.parse(settings.cache_type_v)

    def attempt(context: int) -> _Attempt:
        step = build_step(model, CacheSettings(pages_for(context), *types))
        tokens = min(settings.micro_batch, context)
        rows = min(tokens, MAX_OUTPUT_ROWS)
        limits = {Extent.TOKENS: tokens, Extent.OUTPUTS: rows, Extent.SEQUENCES: rows}
        plan = make_plan(step.graph, devices, limits)
        overfull = (name for name, share in plan.shares.items() if share.nbytes > free[name])
        return _Attempt(context, step, plan, next(overfull, None))

    wanted = too_long = attempt(int(settings.context or model.context))
    if not wanted.overfull:
        return wanted
    best, low, high = None, 0, pages_for(wanted.context)
    while high - low > max(high * FIT_TOLERANCE, 1):
        middle = (low + high) // 2
        if (tried := attempt(middle * PAGE_SIZE)).overfull:
            high, too_long = middle, tried
        else:
            low, best = middle, tried
    if best and not settings.context:
        return best
    refused = wanted if settings.context else too_long
    name = refused.overfull or ""
    raise OutOfMemory(
        f"the model needs {refused.plan.shares[name].nbytes:,} bytes on {name} at a context of "
        f"{refused.context:,}, and {free[name]:,} are free; "
        + (f"a context of {best.context:,} would fit" if best else "try a smaller model")
    )
