"""From a file and settings to a runner: fits the model to the devices, says how, and loads it."""

import logging
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from ggplug.backend._reference import ReferenceBackend
from ggplug.backend.discovery import Catalog
from ggplug.engine.fitting import ModelFit, fit, layout_flags, machine_for, refusal
from ggplug.engine.runner import Runner
from ggplug.engine.settings import Settings
from ggplug.errors import OutOfMemory
from ggplug.formats.gguf_reader import GgufFile
from ggplug.formats.reencode import original
from ggplug.graph import Extent, Weight
from ggplug.models import open_checkpoint
from ggplug.scheduler import Plan, Program
from ggplug.scheduler.machine import Machine
from ggplug.scheduler.pipeline import Pipeline
from ggplug.scheduler.place import is_experts
from ggplug.scheduler.plan import fallback_lines
from ggplug.scheduler.pool import DevicePool
from ggplug.scheduler.traffic import LESS_TRAFFIC

__all__ = ["Planned", "Settings", "plan_model", "reencoded", "start_runner"]

log = logging.getLogger("ggplug")


@dataclass(frozen=True)
class Planned:
    """A model that is fitted to its devices, with nothing loaded yet."""

    settings: Settings
    machine: Machine
    fit: ModelFit

    @property
    def pipeline(self) -> Pipeline | None:
        """How to cut prompts, unless the user gave the size."""
        return None if self.settings.micro_batch else self.machine.pipeline(self.fit.plan)

    def load(self, *, progress: bool = False) -> Runner:
        plan, pool = self.fit.plan, self.machine.pool
        for line in _plan_notes(plan):
            log.warning("%s", line)
        with ExitStack() as owned:
            pool.join(owned)
            pool.claim(plan, owned)
            devices = self.machine.devices(plan.shares)
            program = Program(plan, devices, pool.dispatcher, progress=progress)
            owned.enter_context(program)
            used, step = {name: devices[name] for name in plan.shares}, self.fit.step
            context = self.fit.context
            return Runner(program, step, context, used, pool, owned.pop_all(), self.pipeline)


def start_runner(
    file: GgufFile, settings: Settings, catalog: Catalog, *, progress: bool = False
) -> Runner:
    """Plans and loads a model that has its devices to itself."""
    with DevicePool(catalog) as pool:
        return plan_model(file, settings, pool).load(progress=progress)


def plan_model(file: GgufFile, settings: Settings, pool: DevicePool) -> Planned:
    """Call this, and then `load`, inside `with pool`."""
    model, machine = open_checkpoint(file), machine_for(settings, pool)
    if settings.device == "auto" and len(machine.choices) == 1:
        causes = " ".join(map(str, pool.catalog.problems())) or "install ggplug-cpu."
        log.warning("only the slow NumPy reference is available: %s", causes)
    refit = partial(fit, model, machine=machine)
    if (chosen := refit(settings)).shortages:
        raise OutOfMemory("\n".join([refusal(chosen, settings, refit), *_plan_notes(chosen.plan)]))

    if chosen.context > model.context:
        log.warning("the model was trained on %d positions, not %d", model.context, chosen.context)
    spill = chosen.layout.spill
    if settings.gpu_layers == "auto" and (
        spill.layers or (spill.experts and not settings.moves_experts)
    ):
        flags = layout_flags(chosen.layout)
        log.warning("to fit, part of the model is on %s, as with %s", machine.host, flags)
    for line in _idle_settings(settings, chosen, machine.host):
        log.warning("%s", line)
    return Planned(settings, machine, chosen)


def _idle_settings(settings: Settings, chosen: ModelFit, host: str) -> Iterator[str]:
    """What the user asked for to no effect, and probably by mistake."""
    weights, tokens = chosen.step.graph.operands(Weight), chosen.plan.limits[Extent.TOKENS]
    wants_gpu = settings.device == "auto" and settings.gpu_layers not in ("auto", 0)
    if wants_gpu and set(chosen.layout.layers) == {host}:
        yield "-ngl has no effect, since no GPU was found; see `ggplug devices`"
    for pattern in settings.override_tensor or ():
        if not any(re.search(pattern, weight.name) for weight in weights):
            yield f"no weight's name matches the pattern '{pattern}' of -ot"
    if (settings.cpu_moe or settings.n_cpu_moe) and not any(map(is_experts, weights)):
        yield "the model has no experts to keep on the CPU; -ngl moves its layers"
    if (settings.stream_from or 0) > tokens:
        yield f"--stream-from has no effect, since a step has at most {tokens:,} tokens (-ub)"


def reencoded(plan: Plan) -> list[dict[str, str | int]]:
    """For each device and pair of types, the weights that are not loaded as they are stored."""
    groups: dict[tuple[str, str, str], Counter[str]] = {}
    for name, share in plan.shares.items():
        for weight in share.weights.uses:
            if (stored := original(weight)) is not weight:
                totals = groups.setdefault((name, stored.dtype.name, weight.dtype.name), Counter())
                totals.update(weights=1, stored_bytes=stored.nbytes, bytes=weight.nbytes)
    return [
        {"device": name, "from": old, "to": new, **totals}
        for (name, old, new), totals in groups.items()
    ]


def _plan_notes(plan: Plan) -> Iterator[str]:
    refused = [placed for placed in plan.placed if placed.refusal not in (None, LESS_TRAFFIC)]
    for name in dict.fromkeys(placed.preferred for placed in refused):
        for line in fallback_lines(placed for placed in refused if placed.preferred == name):
            yield f"{name} does not run all of this model: {line}"
    share = plan.shares.get(ReferenceBackend.name)
    if refused and share and any(weight.dtype.block_size > 1 for weight in share.weights.uses):
        yield (
            f"the reference is slow, and expands its weights to {share.weight_bytes:,} bytes of "
            "float32; a Q4_K_M or Q8_0 file of the model avoids that"
        )
    for group in reencoded(plan):
        yield (
            f"{group['weights']} × {group['from']} weights are re-encoded as {group['to']} for "
            f"{group['device']}, which slows loading and takes {group['bytes']:,} bytes in "
            f"place of {group['stored_bytes']:,}"
        )
