"""Compares a seeded model's logits on some devices, which share its layers, with the CPU's.

Each side must be within the conformance suite's tolerance of the exact logits, at the precisions
that its devices declare. F32 has the tightest tolerance, and Q4_K_M the kernels of a real model.
"""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from ggplug.backend.discovery import Catalog, discover
from ggplug.engine.startup import Settings, start_runner
from ggplug.errors import Error
from ggplug.formats.gguf_reader import read_gguf
from ggplug.graph import Array, Graph, ops
from ggplug.scheduler import Plan
from ggplug.scheduler.traffic import LESS_TRAFFIC
from ggplug.tools.synth import TINY_SHAPES, synth
from ggplug_conformance.divergence import steps_of
from ggplug_conformance.rig import copied
from ggplug_conformance.routing import judge_alone
from ggplug_conformance.scenario import require

SHAPE = replace(TINY_SHAPES["qwen3"], layers=4, head_size=128)
CACHES = {"F32": "f32", "Q4_K_M": "f16"}
# Two micro-batches, and then decoding across a page's edge.
TOKENS, DECODED, MICRO_BATCH, CONTEXT = 67, 5, 48, 128


def judged(model: Path, cache: str, devices: Sequence[str]) -> tuple[Array, float]:
    """The logits, and the share of the tolerance that they use."""
    rng, catalog = np.random.default_rng(0), Catalog(discover(), {"threads": 1})
    names = [catalog.select(device)[0].name for device in devices]
    settings = Settings(
        device=",".join(names),
        context=CONTEXT,
        micro_batch=MICRO_BATCH,
        cache_type_k=cache,
        cache_type_v=cache,
        stream_from=0,
    )
    if names[1:]:
        settings = replace(settings, tensor_split=(1,) * len(names))
    with start_runner(read_gguf(model), settings, catalog) as runner:
        plan, logits = runner.program.plan, runner.step.logits
        require_placed(plan, names)
        tokens = rng.integers(SHAPE.vocabulary, size=TOKENS).tolist()
        steps = [
            {**run.inputs, **runner.program.run(copied(run.inputs), [logits]).result()}
            for run in steps_of(runner.step, tokens, DECODED, MICRO_BATCH)
        ]
        precisions = {
            placed.node: runner.devices[placed.device].offer(placed.node).precision
            for placed in plan.placed
        }
        share = judge_alone(Graph(tuple(precisions), (logits,)), steps, precisions.__getitem__, rng)
        return np.concatenate([step[logits] for step in steps]), share


def require_placed(plan: Plan, names: Sequence[str]) -> None:
    homes = [placed.device for placed in plan.placed if isinstance(placed.node.op, ops.Attention)]
    require(sorted(set(homes)) == sorted(names), f"the layers are on {', '.join(homes)}")
    refusals = {placed.refusal for placed in plan.placed} - {None, LESS_TRAFFIC}
    require(not refusals, f"some nodes were refused: {'; '.join(plan.fallbacks())}")


def compared(weights: str, devices: Sequence[str]) -> str:
    with TemporaryDirectory() as folder:
        synth(SHAPE, model := Path(folder, "seeded.gguf"), weights)
        found, share = judged(model, CACHES[weights], devices)
        expected, _ = judged(model, CACHES[weights], ["cpu"])
    gap = np.abs(found - expected).max()
    return f"{weights}: {share:.0%} of the tolerance, within {gap:.1e} of the CPU"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("devices", nargs="+")
    try:
        print("; ".join(compared(cache, parser.parse_args().devices) for cache in CACHES))
    except Error as error:
        sys.exit(f"error: {error}")
