"""Tiny seeded models of every architecture, read from a file: a ragged prefill, then decoding."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from ggplug.formats.gguf_reader import read_gguf
from ggplug.formats.metadata import Metadata
from ggplug.graph import DType, Graph
from ggplug.models import (
    StepGraph,
    StepSettings,
    architectures,
    build_step,
    built_in_architectures,
    open_checkpoint,
)
from ggplug.models.kit.pooling import Text, encoder_inputs
from ggplug.models.kit.step import (
    MAX_OUTPUT_ROWS,
    MICRO_BATCH,
    OUTPUT_POSITIONS,
    OUTPUT_ROWS,
    OUTPUT_SEQUENCES,
    PAGE_SIZE,
    POSITIONS,
    SEQUENCES,
    TOKENS,
)
from ggplug.tools.synth import TINY_ENCODERS, TINY_SHAPES, TYPES, synth
from ggplug_conformance.cases import recurrent
from ggplug_conformance.cases.pages import PageTable, Types, interleaved, pages_held
from ggplug_conformance.draw import Draw
from ggplug_conformance.routing import with_choices
from ggplug_conformance.scenario import Run, Scenario
from ggplug_conformance.trial import Case, Finding, Trial

Steps = Sequence[tuple[tuple[int, ...], int]]

VOCABULARY = 331
WINDOW = 9
# The tokens that each step adds to two sequences, and the rows whose logits it wants. The first
# sequence crosses a page's edge while it decodes.
STEPS = (((19, 0), 0), ((12, 7), 5), ((1, 1), 2), ((1, 0), 1), ((1, 3), 1))
# For a device that takes one sequence, and few rows.
SINGLE_STEPS = (*[((8,), 0)] * 3, ((7,), 1), ((1,), 1), ((1,), 1), ((3,), 1))
# A cache below eight bits is read only by tokens past the first page.
LONGER_STEPS = (((0, PAGE_SIZE - 3), 0), *STEPS)
# As in a server: a full micro-batch of prompts, a long one that ends inside the next, and decoding.
CROWD = 20
LARGE_STEPS = (
    ((MICRO_BATCH - 2 * CROWD, *[2] * CROWD), MAX_OUTPUT_ROWS),
    ((*[0] * CROWD, 312), 1),
    ((1,) * (CROWD + 1), CROWD + 1),
)
LARGE_PAGES = 64
# Enough that each sliding window, and the F16 `recent` cache, has its own pool and page table.
PAGES = 12
# The lengths of the texts in each of an encoder's steps.
TEXTS = ((21, 1, 9), (2,), (5, 27))
MISTRAL_LIKE = {"llama.attention.sliding_window": WINDOW, "llama.rope.dimension_count": 32}

# These take every weight type. The others differ from them in their graphs alone.
IN_EVERY_TYPE = ("llama", "qwen2", "qwen3", "qwen3moe")
USUAL_WEIGHTS = ("F32", "Q8_0", "Q4_K_M", "MXFP4")
QUICK_QUANTIZED = ("llama", "qwen35moe")
# Between them, these use every op and argument that any built-in architecture does.
QUICK = ("llama", "gemma4", "gpt-oss", "deepseek2", "qwen3next", "lfm2", "nemotron_h_moe", "bert")


def model(
    trial: Trial,
    architecture: str,
    weights: str,
    cache: Types,
    extra: Mapping[str, Any],
    large: bool,
    single: bool,
) -> Finding:
    draw, shape = Draw(trial.rng), TINY_SHAPES[architecture]
    shape = replace(
        shape,
        vocabulary=VOCABULARY,
        window=shape.window and WINDOW,
        tied_output=shape.tied_output or architecture in ("qwen2", "qwen3"),
    )
    if weights == "F32":  # F32 needs no whole blocks, and smaller weights speed up the oracle.
        experts = shape.experts and replace(shape.experts, feed_forward=64)
        shape = replace(shape, width=128, feed_forward=64, experts=experts)
    with TemporaryDirectory() as folder:
        synth(shape, Path(folder, "tiny.gguf"), weights, seed=int(draw.rng.integers(2**31)))
        file = read_gguf(Path(folder, "tiny.gguf"))
        checkpoint = open_checkpoint(replace(file, metadata=Metadata({**file.metadata, **extra})))
        pages, sizes = (LARGE_PAGES, (CROWD + 1, MICRO_BATCH)) if large else (PAGES, (2, PAGE_SIZE))
        step = build_step(checkpoint, StepSettings(pages, *cache, *sizes))
        # Rounding may reorder the top logits, so the reductions are judged in their own cases.
        graph = with_choices(replace(step.graph, outputs=(step.logits,)))
        is_coarse = any(dtype.block_size > 1 for dtype in cache)
        steps: Steps = LARGE_STEPS if large else LONGER_STEPS if is_coarse else STEPS
        steps = SINGLE_STEPS if single else steps
        return trial.check_placed(Scenario(graph, tuple(_runs(draw, step, graph, steps))))


def encoder(trial: Trial, architecture: str, weights: str) -> Finding:
    shape, rng = TINY_ENCODERS[architecture], trial.rng
    shape = replace(shape, vocabulary=VOCABULARY, window=shape.window and WINDOW)
    with TemporaryDirectory() as folder:
        synth(shape, Path(folder, "tiny.gguf"), weights, seed=int(rng.integers(2**31)))
        checkpoint = open_checkpoint(read_gguf(Path(folder, "tiny.gguf")))
        step = build_step(checkpoint, StepSettings(1, DType.F32, DType.F32, 1, PAGE_SIZE))
        runs = []
        for lengths in TEXTS:
            texts = [Text(rng.integers(VOCABULARY, size=n).tolist(), n // 2) for n in lengths]
            inputs = encoder_inputs(step, texts)
            runs.append(Run(step.graph, {tensor: inputs[tensor] for tensor in step.graph.inputs}))
        return trial.check_placed(Scenario(step.graph, tuple(runs)))


def _runs(draw: Draw, step: StepGraph, graph: Graph, steps: Steps) -> Iterator[Run]:
    held = pages_held(np.sum([counts for counts, _ in steps], axis=0))
    tables = {pool: PageTable(draw, pool.table, held, pool.pages) for pool in step.pools}
    cached, slots = np.zeros(len(held), int), 2 * np.arange(len(held))[::-1]
    for counts, outputs in steps:
        if step.slots:  # Each step leaves a snapshot behind.
            sources, slots = slots, slots ^ (np.array(counts) > 0)
            spans = list(map(recurrent.Span, cached, counts, sources, slots))
            inputs = recurrent.addressed(draw, spans)
        else:
            sequences, positions = interleaved(draw, cached.tolist(), counts).T.copy()
            inputs = {SEQUENCES: sequences, POSITIONS: positions}
        tokens = np.stack([inputs[SEQUENCES], inputs[POSITIONS]], axis=1)
        inputs |= {pool.table: table.needed(tokens, pool.reach) for pool, table in tables.items()}
        inputs[TOKENS] = draw.rng.integers(VOCABULARY, size=len(tokens), dtype=np.int32)
        inputs[OUTPUT_ROWS] = np.arange(len(tokens) - outputs, len(tokens), dtype=np.int32)
        inputs[OUTPUT_SEQUENCES], inputs[OUTPUT_POSITIONS] = tokens[inputs[OUTPUT_ROWS]].T.copy()
        yield Run(graph, {tensor: inputs[tensor] for tensor in graph.inputs})
        cached += counts


def _case(
    quick: bool,
    architecture: str,
    weights: str,
    cache: Types | None = None,
    window: bool = False,
    large: bool = False,
    single: bool = False,
) -> Case:
    id = f"model/{architecture}/{weights}" + ",window" * window + ",large" * large
    id += ",single" * single
    id += f",cache={cache[0].name}+{cache[1].name}" if cache else ""
    # With F32 throughout, the tolerance is at its tightest.
    plain = DType.F32 if weights == "F32" else DType.F16
    types, extra = cache or (plain, plain), MISTRAL_LIKE if window else {}
    run = partial(model, architecture=architecture, weights=weights, cache=types, extra=extra)
    return Case(id.lower(), quick, partial(run, large=large, single=single))


def _is_quick(architecture: str, weights: str) -> bool:
    if weights == "F32":
        return architecture in QUICK or architecture not in built_in_architectures()
    return weights == "Q4_K_M" and architecture in QUICK_QUANTIZED


def cases() -> Iterator[Case]:
    coarse = (DType.Q4_0, DType.Q4_0)
    for architecture in architectures():
        for weights in TYPES if architecture in IN_EVERY_TYPE else USUAL_WEIGHTS:
            yield _case(_is_quick(architecture, weights), architecture, weights)
        yield _case(architecture == "llama", architecture, "F32", coarse)
        yield _case(architecture == "llama", architecture, "F32", large=True)
        yield _case(architecture == "llama", architecture, "F32", single=True)
    for architecture in TINY_ENCODERS:
        for weights in USUAL_WEIGHTS[:3]:
            run = partial(encoder, architecture=architecture, weights=weights)
            id = f"model/{architecture}/{weights}".lower()
            yield Case(id, _is_quick(architecture, weights), run)
    yield _case(False, "llama", "Q4_K_M", large=True)
    for weights in ("F32", "Q4_K_M"):
        yield _case(weights == "F32", "llama", weights, window=True)
        for dtype in (DType.BF16, DType.Q8_0, DType.Q5_0, DType.Q4_K, DType.Q5_K):
            yield _case(False, "qwen3", weights, (dtype, dtype))
        yield _case(False, "qwen3", weights, (DType.Q8_0, DType.Q4_0))
