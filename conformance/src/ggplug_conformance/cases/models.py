"""Tiny seeded models of every architecture, read from a file: a ragged prefill, then decoding."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from ggplug.formats.gguf_reader import read_gguf
from ggplug.formats.metadata import Metadata
from ggplug.graph import DType
from ggplug.models import ARCHITECTURES, CacheSettings, build_step, open_checkpoint
from ggplug.models.step import OUTPUT_ROWS, TOKENS
from ggplug.tools.synth import TYPES, Shape, synth
from ggplug_conformance.cases.pages import Pages
from ggplug_conformance.draw import Draw
from ggplug_conformance.scenario import Run, Scenario
from ggplug_conformance.trial import Case, Finding, Trial

VOCABULARY = 331
# The tokens that each step adds to two sequences, and the rows whose logits it wants. The first
# sequence crosses a page's edge while it decodes.
STEPS = (((19, 0), 0), ((12, 7), 5), ((1, 1), 2), ((1, 0), 1), ((1, 3), 1))
MISTRAL_LIKE = {"llama.attention.sliding_window": 9, "llama.rope.dimension_count": 32}


def model(
    trial: Trial, architecture: str, weights: str, cache: DType, extra: Mapping[str, Any]
) -> Finding:
    draw, tied = Draw(trial.rng), architecture != "llama"
    lengths = np.sum([counts for counts, _ in STEPS], axis=0)
    pages = Pages(draw, (cache, cache), lengths.tolist(), 1, 1, 1)
    with TemporaryDirectory() as folder:
        shape = Shape(architecture, 2, 256, 256, 4, 2, 64, VOCABULARY, tied)
        synth(shape, Path(folder, "tiny.gguf"), weights, seed=int(draw.rng.integers(2**31)))
        file = read_gguf(Path(folder, "tiny.gguf"))
        checkpoint = open_checkpoint(replace(file, metadata=Metadata({**file.metadata, **extra})))
        step = build_step(checkpoint, CacheSettings(pages.table.tensor.width, cache, cache))
        # Rounding may reorder the top logits, so the reductions are judged in their own cases.
        graph = replace(step.graph, outputs=(step.logits,))

        runs, cached = [], np.zeros(2, int)
        for counts, outputs in STEPS:
            rows = sum(counts)
            inputs = pages._addressed(pages.reader(), pages.tokens(cached.tolist(), counts))
            inputs[TOKENS] = draw.rng.integers(VOCABULARY, size=rows, dtype=np.int32)
            inputs[OUTPUT_ROWS] = np.arange(rows - outputs, rows, dtype=np.int32)
            runs.append(Run(graph, inputs))
            cached += counts
        return trial.check_placed(Scenario(graph, tuple(runs)))


def cases() -> Iterator[Case]:
    for architecture in ARCHITECTURES:
        for weights in TYPES:
            # With F32 throughout, the tolerance is at its tightest.
            cache = DType.F32 if weights == "F32" else DType.F16
            run = partial(model, architecture=architecture, weights=weights, cache=cache)
            name, quick = f"model/{architecture}/{weights.lower()}", weights in ("F32", "Q4_K_M")
            yield Case(name, quick, partial(run, extra={}))
            if architecture == "llama" and quick:
                yield Case(f"{name},window", weights == "F32", partial(run, extra=MISTRAL_LIKE))
