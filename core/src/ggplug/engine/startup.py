"""From a file and settings to a runner: fits the model to the devices, says how, and loads it."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

from ggplug.backend import ESTIMATE_SLACK, Device, DeviceKind
from ggplug.backend._memory import resident_bytes
from ggplug.backend._reference import ReferenceBackend
from ggplug.backend.discovery import Catalog
from ggplug.engine.attachments import Attachments, encoder_settings, fitted_tower, read_attachments
from ggplug.engine.drafting import (
    Drafters,
    cannot_go_back,
    draft_settings,
    require_same_vocabulary,
    with_head,
)
from ggplug.engine.encoder import Encoder, not_for_text
from ggplug.engine.fitting import ModelFit, fit, layout_flags, machine_for, refusal, step_graph
from ggplug.engine.runner import Runner, Speculation
from ggplug.engine.settings import Settings
from ggplug.errors import Crowded, InputError, OutOfMemory
from ggplug.formats.gguf_reader import GgufFile
from ggplug.formats.reencode import original
from ggplug.graph import Extent, Weight
from ggplug.models import Checkpoint, StepGraph, open_checkpoint
from ggplug.models.kit.step import LAST_POSITIONS, MAX_DRAFT, PAGE_SIZE
from ggplug.models.registry import find_architecture
from ggplug.scheduler import Plan, Program
from ggplug.scheduler.fit import USEFUL_CONTEXT
from ggplug.scheduler.machine import Machine
from ggplug.scheduler.pipeline import Pipeline
from ggplug.scheduler.place import is_experts
from ggplug.scheduler.plan import fallback_lines
from ggplug.scheduler.pool import DevicePool
from ggplug.scheduler.traffic import LESS_TRAFFIC

if TYPE_CHECKING:
    from ggplug.engine.tower import Tower

__all__ = ["Planned", "Settings", "plan_model", "reencoded", "start_runner"]

# It may be built while the model loads.
_TOKENIZER_BYTES = 192 << 20

log = logging.getLogger("ggplug")


class Planned(NamedTuple):
    """A model that is fitted to its devices, with nothing loaded yet."""

    settings: Settings
    machine: Machine
    fit: ModelFit
    draft: "Planned | None" = None
    attachments: Attachments = Attachments()

    @property
    def pipeline(self) -> Pipeline | None:
        """How to cut prompts, unless the user gave the size."""
        return None if self.settings.micro_batch else self.machine.pipeline(self.fit.plan)

    def load(self, *, progress: bool = False, deferred: bool = False) -> Runner:
        """`deferred` brings the first token sooner, and makes the next few slower."""
        if self.fit.step.pooling:
            raise InputError(not_for_text(ranks=self.fit.step.pooling == "rank"))
        with ExitStack() as owned:
            loaded = self._loaded(owned, progress, deferred)
            draft = owned.enter_context(self.draft.load(progress=progress)) if self.draft else None
            tower = self._tower(owned)
            runner = Runner(*loaded, owned.pop_all(), self.pipeline, self._speculation(draft))
        runner.tower, runner.adapters, runner.planned = tower, self.attachments.adapters, self
        return runner

    def load_encoder(self, *, progress: bool = False) -> Encoder:
        with ExitStack() as owned:
            loaded, tokens = self._loaded(owned, progress), self.settings.most_tokens
            encoder = Encoder(*loaded, owned.pop_all(), step_tokens=tokens)
        encoder.planned = self
        return encoder

    def _loaded(
        self, owned: ExitStack, progress: bool, deferred: bool = False
    ) -> tuple[Program, StepGraph, int, dict[str, Device], DevicePool]:
        plan, pool = self.fit.plan, self.machine.pool
        for line in _plan_notes(plan):
            log.warning("%s", line)
        pool.join(owned)
        pool.claim(plan, owned)
        devices = self.machine.devices(plan.shares)
        with self._checking_estimates(devices):
            program = Program(plan, devices, pool.dispatcher, progress=progress, deferred=deferred)
            owned.enter_context(program)
        used = {name: devices[name] for name in plan.shares}
        return program, self.fit.step, self.fit.context, used, pool

    def _tower(self, owned: ExitStack) -> "Tower | None":
        """Its memory is set aside now, so that the first image finds it."""
        if not (fitted := self.attachments.tower):
            return None
        from ggplug.engine.tower import Tower

        plan, pool, later = fitted.plan, self.machine.pool, owned.enter_context(ExitStack())
        devices = self.machine.devices(plan.shares)
        pool.claim(plan, owned)

        def load() -> Program:
            for line in _plan_notes(plan):
                log.warning("for images, %s", line)
            pool.dispatcher.drain()
            return later.enter_context(Program(plan, devices, pool.dispatcher))

        return Tower(fitted.step, load)

    @contextmanager
    def _checking_estimates(self, devices: Mapping[str, Device]) -> Iterator[None]:
        """The fit rests on footprints, so the user hears of an estimate that is far too low."""
        shares = self.fit.plan.shares
        estimated = [name for name in shares if devices[name].footprint_is_estimate]
        before = resident_bytes() if estimated else 0
        yield
        hosted = (name for name in shares if self.machine.choices[name].info.memory.is_host)
        planned = sum(shares[name].nbytes for name in {*estimated, *hosted})
        taken = resident_bytes() - before if estimated else 0
        if taken > ESTIMATE_SLACK * planned + _TOKENIZER_BYTES:
            log.warning(
                "loading took %s bytes of memory where %s were planned, since the estimates of %s "
                "are too low; if memory runs short, lower the context (-c)",
                *(f"{taken:,}", f"{planned:,}", " and ".join(estimated)),
            )

    def _speculation(self, draft: Runner | None) -> Speculation | None:
        settings, lookup = self.settings, "ngram" in self.settings.drafters
        if not (lookup or draft or self.fit.step.others):
            return None
        kinds = {self.machine.choices[name].info.kind for name in self.fit.layout.layers}
        is_on_gpu = kinds == {DeviceKind.GPU} and not self.fit.layout.spill.experts
        most = min(settings.draft_max, MAX_DRAFT)
        return Speculation(most, settings.draft_min_confidence, lookup, draft, is_on_gpu)


def start_runner(
    file: GgufFile, settings: Settings, catalog: Catalog, *, progress: bool = False
) -> Runner:
    """Plans and loads a model that has its devices to itself, with no head and no draft model."""
    with DevicePool(catalog) as pool:
        return plan_model(file, settings, pool).load(progress=progress)


def plan_model(
    file: GgufFile,
    settings: Settings,
    pool: DevicePool,
    drafters: Drafters | None = None,
    projector: GgufFile | None = None,
    *,
    others_may_leave: bool = False,
) -> Planned:
    """Call this, and then `load`, inside `with pool`.

    If `others_may_leave`, it raises `Crowded` sooner than squeeze the model in beside them.
    """
    machine = machine_for(settings, pool)
    if settings.device == "auto" and len(machine.choices) == 1:
        causes = " ".join(map(str, pool.catalog.problems())) or "install ggplug-cpu."
        log.warning("only the slow NumPy reference is available: %s", causes)
    attachments = read_attachments(file, settings)
    if projector and not attachments.pooling:
        attachments = attachments._replace(tower=fitted_tower(file, projector, settings, machine))
    drafters = Drafters() if attachments.pooling or not drafters else drafters
    plan = partial(_planned, file, settings, machine, drafters, others_may_leave and pool.is_taken)
    try:
        return plan(attachments)
    except OutOfMemory:
        if not attachments.tower or settings.mmproj:
            raise
    planned = plan(attachments._replace(tower=None))
    log.warning("the model cannot take images, since there is no room for its projector")
    return planned


def _planned(
    file: GgufFile,
    settings: Settings,
    machine: Machine,
    drafters: Drafters,
    others_may_leave: bool,
    extra: Attachments,
) -> Planned:
    model, small = extra.attach(with_head(file, drafters, settings)), None
    if drafters.draft:
        require_same_vocabulary(file, drafters.draft)
        small = open_checkpoint(drafters.draft)
    if model.pooling:
        settings = encoder_settings(settings, model, machine)
    if extra.tower and LAST_POSITIONS in step_graph(model, settings, PAGE_SIZE).graph.inputs:
        # An image's rows go in one step, beside a token of each reply.
        least = extra.tower.step.most_tokens + settings.sequences
        if least > settings.most_tokens:
            if settings.micro_batch:
                log.warning("a step takes up to %d tokens, to hold a whole image", least)
            settings = replace(settings, micro_batch=least)

    planned = _fitted(model, small, settings, machine, extra)
    is_paged = settings.load_mode == "auto" and any(load.paged for load in planned.fit.loads)
    if others_may_leave and (is_paged or _hardships(planned, model.context)):
        _require_room_alone(file, planned)
        raise Crowded("the model needs memory that other models hold")
    if planned.draft and (cause := cannot_go_back(planned.draft.fit.step, planned.draft.machine)):
        log.warning("the draft model is not used: %s", cause)
        planned = _fitted(model, small := None, settings, machine, extra)
    was_asked_for = bool(settings.required_drafters or small or drafters.is_head_required)
    if plain := _better_without_speculation(file, planned, model.context, was_asked_for):
        model, small, planned = extra.attach(open_checkpoint(file)), None, plain
    if planned.fit.shortages:
        why = refusal(
            planned.fit,
            planned.settings,
            lambda own: _fitted(model, small, own, machine, extra).fit,
        )
        raise OutOfMemory("\n".join([why, *_plan_notes(planned.fit.plan)]))
    _warn(planned, model)
    return planned


def _fitted(
    model: Checkpoint,
    small: Checkpoint | None,
    settings: Settings,
    machine: Machine,
    extra: Attachments,
) -> Planned:
    """At each context that is tried, the draft model `small` is fitted first."""
    towers = [extra.tower.plan] if extra.tower else []
    if not small:
        return Planned(
            settings, machine, fit(model, settings, machine, lambda _: towers), None, extra
        )
    own = draft_settings(settings)
    own_machine = machine_for(own, machine.pool)

    @cache
    def draft_at(context: int) -> ModelFit:
        return fit(small, replace(own, context=min(context, small.context)), own_machine)

    chosen = fit(model, settings, machine, lambda context: [draft_at(context).plan, *towers])
    draft = Planned(own, own_machine, draft_at(chosen.context))
    return Planned(settings, machine, chosen, draft, extra)


def _require_room_alone(file: GgufFile, planned: Planned) -> None:
    """No model should leave for one that is refused even then."""
    machine, bare = planned.machine, planned.attachments._replace(tower=None)
    model = bare.attach(open_checkpoint(file))
    settings = replace(planned.settings, speculation="none")
    with machine.pool.as_if_empty():
        if (alone := fit(model, settings, machine)).shortages:
            raise OutOfMemory(refusal(alone, settings, lambda own: fit(model, own, machine)))


def _better_without_speculation(
    file: GgufFile, planned: Planned, trained_context: int, was_asked_for: bool
) -> Planned | None:
    """A head and spare recurrent slots must not cost a model its device or a useful context."""
    step, machine = planned.fit.step, planned.machine
    if not (step.settings.draft_slots and (step.slots or step.others)):
        return None
    cause = cannot_go_back(step, machine)
    if not cause and (was_asked_for or not _hardships(planned, trained_context)):
        return None
    off = replace(planned.settings, speculation="none")
    extra = planned.attachments
    plain = _fitted(extra.attach(open_checkpoint(file)), None, off, machine, extra)
    if not cause and _hardships(plain, trained_context) >= _hardships(planned, trained_context):
        # A refusal should name what the model itself needs.
        return plain if plain.fit.shortages else None
    log.warning("speculation is off: %s", cause or "the model fits better without its memory")
    return plain


def _hardships(planned: Planned, trained_context: int) -> tuple[int, ...]:
    """What the fit had to give up, the worst first, so that a larger tuple is a worse fit."""
    chosen, spill = planned.fit, planned.fit.layout.spill
    useful = planned.settings.context or min(USEFUL_CONTEXT, trained_context)
    lost = (
        len(chosen.shortages),
        max(useful - chosen.context, 0),
        bool(spill.layers or spill.experts),
    )
    return lost if any(lost) else ()


def _warn(planned: Planned, model: Checkpoint) -> None:
    settings, machine, chosen = planned.settings, planned.machine, planned.fit
    if caveat := find_architecture(model.architecture).caveat(model):
        log.warning("%s", caveat)
    if chosen.context > model.context:
        log.warning("the model was trained on %d positions, not %d", model.context, chosen.context)
    spill = chosen.layout.spill
    if settings.gpu_layers == "auto" and (
        spill.layers or (spill.experts and not settings.moves_experts)
    ):
        flags = layout_flags(chosen.layout)
        log.warning("to fit, part of the model is on %s, as with %s", machine.host, flags)
    if settings.load_mode == "auto" and (paged := max(load.paged for load in chosen.loads)):
        log.warning("to fit, %s bytes of weights are paged in from the disk", f"{paged:,}")
    for line in _idle_settings(settings, chosen, machine.host):
        log.warning("%s", line)
    if (settings.draft or settings.draft_hf) and not (planned.draft or chosen.step.others):
        log.warning("-md and -hfd have no effect, since speculation with them is off")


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
    nodes = chain(plan.placed, *(branch.placed for branch in plan.branches.values()))
    refused = [placed for placed in nodes if placed.refusal not in (None, LESS_TRAFFIC)]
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
