"""From a file and settings to a runner: fits the model to the devices, says how, and loads it."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from ggplug.backend._reference import ReferenceBackend
from ggplug.backend.discovery import Catalog
from ggplug.engine.fit import DoesNotFit, Fit, fit
from ggplug.engine.machine import Machine
from ggplug.engine.runner import Runner
from ggplug.engine.settings import Settings
from ggplug.errors import OutOfMemory
from ggplug.formats.gguf_reader import GgufFile
from ggplug.formats.reencode import original
from ggplug.graph import Extent, Weight
from ggplug.models import open_checkpoint
from ggplug.scheduler import Plan, Program
from ggplug.scheduler.place import is_experts
from ggplug.scheduler.plan import fallback_lines
from ggplug.scheduler.traffic import LESS_TRAFFIC

__all__ = ["Settings", "fit_model", "reencoded", "start_runner"]

log = logging.getLogger("ggplug")


def start_runner(
    file: GgufFile,
    settings: Settings,
    catalog: Catalog,
    meanwhile: Callable[[], None] = lambda: None,
    *,
    progress: bool = False,
) -> Runner:
    """`meanwhile` runs on another thread while the devices load, which needs little Python."""
    with ExitStack() as owned:
        machine, chosen = fit_model(file, settings, catalog, owned)
        for line in _plan_notes(chosen.plan):
            log.warning("%s", line)
        devices = machine.devices(chosen.plan.shares)
        with ThreadPoolExecutor(1) as beside:
            beside.submit(meanwhile)
            program = owned.enter_context(Program(chosen.plan, devices, progress=progress))
        used = {name: devices[name] for name in chosen.plan.shares}
        pipeline = machine.pipeline(chosen.plan, settings)
        return Runner(program, chosen.step, chosen.context, used, owned.pop_all(), pipeline)


def fit_model(
    file: GgufFile, settings: Settings, catalog: Catalog, owned: ExitStack
) -> tuple[Machine, Fit]:
    """Plans without loading. `owned` gets the devices that this opens."""
    model = open_checkpoint(file)
    machine = Machine(catalog, settings, owned)
    if settings.device == "auto" and len(machine.choices) == 1:
        causes = " ".join(map(str, catalog.problems())) or "install ggplug-cpu."
        log.warning("only the slow NumPy reference is available: %s", causes)
    try:
        chosen = fit(model, settings, machine)
    except DoesNotFit as error:
        raise OutOfMemory("\n".join([str(error), *_plan_notes(error.refused.plan)])) from None

    if chosen.context > model.context:
        log.warning("the model was trained on %d positions, not %d", model.context, chosen.context)
    spill = chosen.layout.spill
    if settings.gpu_layers == "auto" and (
        spill.layers or (spill.experts and not settings.moves_experts)
    ):
        log.warning("to fit, part of the model is on %s, as with %s", machine.host, chosen.flags())
    for line in _idle_settings(settings, chosen, machine.host):
        log.warning("%s", line)
    return machine, chosen


def _idle_settings(settings: Settings, chosen: Fit, host: str) -> Iterator[str]:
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
