"""From a file and settings to a runner: opens the devices, fits the context, loads."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass

from ggplug.backend import Device
from ggplug.backend.discovery import Catalog
from ggplug.engine.checks import require_integer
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
    with ExitStack() as owned:
        devices = {}
        for name, choice in choices.items():
            devices[name] = choice.open()
            owned.callback(devices[name].close)
        free = {name: choice.info.memory.free for name, choice in choices.items()}
        context, step, plan = _fit(model, settings, devices, free)

        for line in plan.fallbacks():
            log.warning("%s does not run all of this model: %s", next(iter(devices)), line)
        if context > model.context:
            log.warning("the model was trained on %d positions, not %d", model.context, context)
        program = owned.enter_context(Program(plan, devices))
        used = {name: devices[name] for name in plan.shares}
        return Runner(program, step, context, used, owned.pop_all())


def _fit(
    model: Checkpoint, settings: Settings, devices: Mapping[str, Device], free: Mapping[str, int]
) -> tuple[int, StepGraph, Plan]:
    """Plans for the given context, or else for the longest that fits."""
    context = settings.context or model.context
    types = DType.parse(settings.cache_type_k), DType.parse(settings.cache_type_v)
    while True:
        pages = -(-context // PAGE_SIZE)
        step = build_step(model, CacheSettings(pages, *types))
        tokens = min(settings.micro_batch, context)
        rows = min(tokens, MAX_OUTPUT_ROWS)
        limits = {Extent.TOKENS: tokens, Extent.OUTPUTS: rows, Extent.SEQUENCES: rows}
        plan = make_plan(step.graph, devices, limits)

        name = next((it for it, share in plan.shares.items() if share.nbytes > free[it]), None)
        if name is None:
            return context, step, plan
        share = plan.shares[name]
        # The page table makes scratch grow with the context too, so the guess errs low.
        room = max(free[name] - share.nbytes + share.cache_bytes, 0)
        fitting = pages * room // share.cache_bytes * PAGE_SIZE if share.cache_bytes else 0
        if settings.context or pages == 1:
            remedy = f"a context of {fitting:,} would fit" if fitting else "try a smaller model"
            raise OutOfMemory(
                f"the model needs {share.nbytes:,} bytes on {name} at a context of {context:,}, "
                f"and {free[name]:,} are free; {remedy}"
            )
        context = fitting or max(pages // 16, 1) * PAGE_SIZE
