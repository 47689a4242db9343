"""From a file and settings to a runner: opens the devices, fits the context, loads."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass

from ggplug.backend import Device, Memory
from ggplug.backend._reference import ReferenceBackend
from ggplug.backend.discovery import Catalog
from ggplug.engine.checks import require_integer
from ggplug.engine.pages import pages_for
from ggplug.engine.runner import Runner
from ggplug.errors import InputError, OutOfMemory
from ggplug.formats.gguf_reader import GgufFile
from ggplug.graph import DType, Extent, _rounding
from ggplug.models import CacheSettings, StepGraph, build_step, open_checkpoint
from ggplug.models.checkpoint import MAX_SIZE, Checkpoint
from ggplug.models.step import PAGE_SIZE
from ggplug.scheduler import Plan, Program, make_plan

CACHE_TYPES = tuple(it.name.lower() for it in _rounding.CACHE_TYPES)
MAX_MICRO_BATCH = MAX_SEQUENCES = 2**16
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
    sequences: int = 4

    def __post_init__(self) -> None:
        if not isinstance(self.device, str):
            raise InputError(f"the device must be a name or a comma list, not {self.device!r}")
        if self.context is not None:
            require_integer("the context", self.context, 1, MAX_SIZE)
        require_integer("the micro-batch size", self.micro_batch, 1, MAX_MICRO_BATCH)
        require_integer("the number of sequences", self.sequences, 1, MAX_SEQUENCES)
        for name in (self.cache_type_k, self.cache_type_v):
            if str(name).lower() not in CACHE_TYPES:
                raise InputError(
                    f"a cache's type must be one of {', '.join(CACHE_TYPES)}, not {name!r}"
                )


def start_runner(file: GgufFile, settings: Settings, catalog: Catalog) -> Runner:
    model = open_checkpoint(file)
    choices = catalog.candidates(settings.device)
    if settings.device == "auto" and len(choices) == 1:
        causes = " ".join(map(str, catalog.problems())) or "install ggplug-cpu."
        log.warning("only the slow NumPy reference is available: %s", causes)
    with ExitStack() as owned:
        devices = {}
        for name, choice in choices.items():
            devices[name] = choice.open()
            owned.callback(devices[name].close)
        memory = {name: choice.info.memory for name, choice in choices.items()}
        fit = _fit(model, settings, devices, memory)
        context, plan = fit.context, fit.plan

        for line in _fallback_notes(plan, next(iter(devices))):
            log.warning("%s", line)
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
    shortage: str | None


def _fit(
    model: Checkpoint,
    settings: Settings,
    devices: Mapping[str, Device],
    memory: Mapping[str, Memory],
) -> _Attempt:
    """Plans for the given context, or else for about the longest that fits."""
    types = DType.parse(settings.cache_type_k), DType.parse(settings.cache_type_v)

    def attempt(context: int) -> _Attempt:
        tokens = min(settings.micro_batch, context)
        cache = CacheSettings(pages_for(context), *types, settings.sequences, tokens)
        step = build_step(model, cache)
        rows = min(tokens, MAX_OUTPUT_ROWS)
        limits = {Extent.TOKENS: tokens, Extent.OUTPUTS: rows, Extent.SEQUENCES: rows}
        plan = make_plan(step.graph, devices, limits)
        return _Attempt(context, step, plan, _shortage(plan, context, memory))

    wanted = too_long = attempt(int(settings.context or model.context))
    if not wanted.shortage:
        return wanted
    best, low, high = None, 0, pages_for(wanted.context)
    while high - low > max(high * FIT_TOLERANCE, 1):
        middle = (low + high) // 2
        if (tried := attempt(middle * PAGE_SIZE)).shortage:
            high, too_long = middle, tried
        else:
            low, best = middle, tried
    if best and not settings.context:
        return best
    refused = wanted if settings.context else too_long
    remedy = f"a context of {best.context:,} would fit" if best else "try a smaller model"
    notes = _fallback_notes(refused.plan, next(iter(devices)))
    raise OutOfMemory("\n".join([f"{refused.shortage}; {remedy}", *notes]))


def _shortage(plan: Plan, context: int, memory: Mapping[str, Memory]) -> str | None:
    hosted = [name for name in plan.shares if memory[name].is_host]
    for name in plan.shares:
        sharers = hosted if name in hosted else [name]
        needed = sum(plan.shares[it].nbytes for it in sharers)
        if needed > memory[name].free:
            return (
                f"the model needs {needed:,} bytes on {' and '.join(sharers)} at a context of "
                f"{context:,}, and {memory[name].free:,} are free"
            )
    return None


def _fallback_notes(plan: Plan, first: str) -> list[str]:
    notes = [f"{first} does not run all of this model: {line}" for line in plan.fallbacks()]
    share = plan.shares.get(ReferenceBackend.name)
    if notes and share and any(it.dtype.block_size > 1 for it in share.weights.uses):
        notes.append(
            f"the reference is slow, and expands its weights to {share.weight_bytes:,} bytes of "
            "float32; a Q4_K_M or Q8_0 file of the model avoids that"
        )
    return notes
