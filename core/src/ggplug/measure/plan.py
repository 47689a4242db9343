"""Describes what a model's plan puts on each device, before or after loading it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ggplug.backend.discovery import Catalog
from ggplug.engine.drafting import Drafters
from ggplug.engine.fitting import ModelFit
from ggplug.engine.settings import Settings
from ggplug.engine.startup import Planned, plan_model, reencoded
from ggplug.formats.gguf_reader import GgufFile
from ggplug.graph import Extent, Fused, KVCache, RecurrentState, ops
from ggplug.scheduler import Plan
from ggplug.scheduler.fit import Fit
from ggplug.scheduler.machine import Machine
from ggplug.scheduler.pipeline import Pipeline
from ggplug.scheduler.place import is_experts, matrices
from ggplug.scheduler.plan import Stage, crossings
from ggplug.scheduler.pool import DevicePool

VERSION = 1
SAMPLE_PROMPT = 2048
Record = dict[str, Any]


def describe(
    file: GgufFile,
    settings: Settings,
    catalog: Catalog,
    drafters: Drafters | None = None,
    projector: GgufFile | None = None,
) -> Record:
    """The plan that loading would make now, as docs/placement.md lists it."""
    with DevicePool(catalog) as pool:
        planned = plan_model(file, settings, pool, drafters, projector)
        machine, fit, plan = planned.machine, planned.fit, planned.fit.plan
        fused = Counter(
            (placed.device, placed.node.op.name)
            for placed in plan.placed
            if isinstance(placed.node.op, Fused)
        )
        fallbacks = Counter(
            (placed.node.op.name, placed.preferred, placed.device, placed.refusal)
            for placed in plan.placed
            if placed.refusal
        )
        return _placement(planned) | {
            "crossings": _crossings(plan.stages),
            "pipeline": _pipeline(fit, planned.pipeline),
            "streaming": _streaming(plan, machine),
            "cache": _cache(fit, machine),
            "fusions": [{"device": name, "op": op, "count": n} for (name, op), n in fused.items()],
            "fallbacks": [
                {"op": op, "count": n, "from": preferred, "device": name, "reason": why}
                for (op, preferred, name, why), n in fallbacks.items()
            ],
            "reencoded": reencoded(plan),
        }


def describe_loaded(planned: Planned) -> Record:
    """Where a loaded model is, and how full those devices are. It calls no device."""
    found = _placement(planned)
    devices = [*found["devices"], *(found["draft"] or ()), *(found["projector"] or ())]
    found["memory"] = []
    for name, description in {own["name"]: own["description"] for own in devices}.items():
        memory = planned.machine.pool.memory(name)
        sizes = {"total_bytes": memory.total, "free_bytes": memory.free}
        found["memory"].append({"name": name, "description": description, **sizes})
    return found


def _placement(planned: Planned) -> Record:
    machine, fit, plan = planned.machine, planned.fit, planned.fit.plan
    draft, tower = planned.draft, planned.attachments.tower
    return {
        "version": VERSION,
        "context": fit.context,
        "micro_batch": plan.limits[Extent.TOKENS],
        "layers": len(fit.layout.layers) - 1,
        "devices": [_device(name, fit, machine) for name in plan.shares],
        "head": "head" in plan.branches,
        "draft": draft
        and [_device(name, draft.fit, draft.machine) for name in draft.fit.plan.shares],
        "projector": tower and [_device(name, tower, machine) for name in tower.plan.shares],
    }


def _device(name: str, fit: Fit[Any], machine: Machine) -> Record:
    share, info = fit.plan.shares[name], machine.choices[name].info
    nodes = [placed.node for placed in fit.plan.placed if placed.device == name]
    *layers, output = fit.layout.layers
    experts = {node.layer for node in nodes if any(map(is_experts, matrices(node)))}
    return {
        "name": name,
        "description": info.description,
        "embedding": any(isinstance(node.op, ops.Lookup) for node in nodes),
        "layers": [index for index, device in enumerate(layers) if device == name],
        "experts": sorted(expert for expert in experts if expert is not None),
        "output": output == name,
        "weight_bytes": share.weight_bytes,
        "paged_bytes": share.paged_bytes,
        "state_bytes": share.cache_bytes,
        "scratch_bytes": share.scratch_bytes,
        "stream_bytes": share.stream_bytes,
        "total_bytes": share.nbytes,
        "free_bytes": info.memory.free,
    }


def _crossings(stages: Sequence[Stage]) -> list[Record]:
    return [
        {
            "from": stages[crossing.source].device,
            "to": stages[crossing.target].device,
            "layer": stages[crossing.target].parts[0].nodes[0].layer,
            "tensors": [tensor.name for tensor in crossing.tensors],
            "bytes_per_token": sum(
                tensor.dtype.nbytes(tensor.width) for tensor in crossing.tensors
            ),
        }
        for crossing in crossings(stages)
    ]


def _pipeline(fit: ModelFit, pipeline: Pipeline | None) -> Record | None:
    if not pipeline:
        return None
    prompt, most = min(SAMPLE_PROMPT, fit.context), fit.plan.limits[Extent.TOKENS]
    return {"prompt_tokens": prompt, "step_tokens": min(pipeline.step_tokens(prompt), most)}


def _streaming(plan: Plan, machine: Machine) -> Record | None:
    streamed = [(stage.device, stage.streamed) for stage in plan.streaming if stage.streamed]
    if not streamed:
        return None
    speed = machine.speeds.get(streamed[0][0])
    return {
        "from": machine.host,
        "to": streamed[0][0],
        "tokens": plan.stream_from,
        "bytes": sum(weight.nbytes for _, weights in streamed for weight in weights.uses),
        "link_gb_s": speed and speed.link / 1e9,
        "crossings": _crossings(plan.streaming),
    }


def _cache(fit: ModelFit, machine: Machine) -> Record:
    """Sizes are the devices' own, so padding is all that they take beyond the values' bits."""
    plan = fit.plan
    devices = machine.devices(plan.shares)
    recent = {node.op.recent for node in plan.graph.nodes if isinstance(node.op, ops.Attention)}
    totals: Counter[str] = Counter()
    for name, share in plan.shares.items():
        for state in share.caches:
            nbytes = devices[name].footprint(state)
            if isinstance(state, RecurrentState):
                totals["recurrent_bytes"] += nbytes
            elif state in recent:
                totals["recent_bytes"] += nbytes
            elif state.pages < fit.step.pools[0].pages:
                totals["window_bytes"] += nbytes
            else:
                # The cost of more pages leaves out whatever a device takes once for each cache.
                more = devices[name].footprint(replace(state, pages=2 * state.pages)) - nbytes
                totals["bytes_per_token"] += round(more / state.pages / state.page_size)
                totals["value_bytes"] += _value_bytes(state)
    totals["padding_bytes_per_token"] = totals["bytes_per_token"] - totals["value_bytes"]
    kinds = ("bytes_per_token", "padding_bytes_per_token", "window_bytes", "recent_bytes")
    return {kind: totals[kind] for kind in (*kinds, "recurrent_bytes")}


def _value_bytes(cache: KVCache) -> int:
    halves = ((cache.key_type, cache.key_size), (cache.value_type, cache.value_size))
    return sum(cache.heads * size * dtype.block_bytes // dtype.block_size for dtype, size in halves)
