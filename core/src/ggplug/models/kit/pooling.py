"""An encoder's two ends: texts as its inputs, and a vector or a score for each from its states."""

from collections.abc import Sequence
from itertools import chain
from math import prod
from typing import NamedTuple

import numpy as np

from ggplug.errors import ModelError
from ggplug.graph import Array, Extent, Tensor, ops
from ggplug.models.kit.checkpoint import Checkpoint
from ggplug.models.kit.step import (
    LONG_POSITIONS,
    OUTPUT_ROWS,
    POSITIONS,
    SEGMENTS,
    TEXT_SPANS,
    TOKENS,
    Step,
    StepGraph,
)

POOLINGS = ("none", "mean", "cls", "last", "rank")
"""In the order of their numbers in GGUF. `rank` is a classifier on the first or the last token."""
CLASSIFIER = ("cls", "cls.output")
PROJECTIONS = ("dense_2", "dense_3")


class Text(NamedTuple):
    """An encoder's input. In a pair, `second` is where the second text starts."""

    ids: Sequence[int]
    second: int | None = None


def pool(model: Checkpoint, g: Step, x: Tensor) -> Tensor:
    if x.rows is Extent.TOKENS:
        x = g(ops.SpanMean(x, TEXT_SPANS) if g.pooling == "mean" else ops.Gather(x, OUTPUT_ROWS))
    if g.pooling != "rank":
        for module in PROJECTIONS:
            x = _linear(model, g, x, module)
        return x  # (O, size of a vector)
    hidden, output = CLASSIFIER
    if not model.has(f"{output}.weight"):
        raise ModelError(f"the model cannot rerank, since it lacks the tensor {output}.weight")
    if model.has(f"{hidden}.weight"):
        x = g(ops.Scale(_linear(model, g, x, hidden), 1.0, cap=1.0))  # tanh
    return _linear(model, g, x, output)  # (O, labels)


def _linear(model: Checkpoint, g: Step, x: Tensor, module: str) -> Tensor:
    """x itself, if the file has no such module."""
    if not model.has(name := f"{module}.weight"):
        return x
    weight = model.weight(name, prod(model.shape(name)[:-1]), x.width)
    bias = model.optional(f"{module}.bias", weight.shape[0])
    return g(ops.MatmulAdd(x, weight, bias) if bias else ops.Matmul(x, weight))


def encoder_inputs(step: StepGraph, texts: Sequence[Text]) -> dict[Tensor, Array]:
    """For texts that lie one after another, with no padding."""
    lengths = np.array([len(text.ids) for text in texts], np.int32)
    stops = lengths.cumsum(dtype=np.int32)
    starts, rows = stops - lengths, np.arange(stops[-1], dtype=np.int32)
    positions = rows - starts.repeat(lengths)
    left = stops.repeat(lengths) - 1 - rows
    seconds = np.repeat([text.second or len(text.ids) for text in texts], lengths)
    is_causal = not any(reach.ahead for reach in step.reaches)
    is_last = step.pooling == "last" or (step.pooling == "rank" and is_causal)
    inputs = {
        TOKENS: np.fromiter(chain.from_iterable(text.ids for text in texts), np.int32),
        POSITIONS: positions,
        LONG_POSITIONS: positions * (lengths > step.short_length).repeat(lengths),
        SEGMENTS: (positions >= seconds).astype(np.int32),
        TEXT_SPANS: np.stack([starts, stops], axis=1),
        OUTPUT_ROWS: stops - 1 if is_last else starts,
    }
    for reach in step.reaches:
        ends = rows - positions.clip(max=reach.back), rows + 1 + left.clip(max=reach.ahead)
        inputs[reach.spans] = np.stack(ends, axis=1)
    return inputs
