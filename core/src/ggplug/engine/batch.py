"""A step's share of each sequence, and the arrays that a graph reads for it."""

from collections import abc
from math import inf
from typing import NamedTuple

import numpy as np

from ggplug.engine.kv_cache import Sequence
from ggplug.graph import Array, Tensor
from ggplug.models.kit.step import (
    IS_TOKEN,
    LONG_POSITIONS,
    OUTPUT_POSITIONS,
    OUTPUT_ROWS,
    OUTPUT_SEQUENCES,
    POSITIONS,
    SEQUENCES,
    SLOT_TABLE,
    TOKEN_SLOTS,
    TOKENS,
    StepGraph,
)


class Chunk(NamedTuple):
    """Positions `start` to `stop` of a sequence, and then a `draft` of the tokens that may follow.

    The last `outputs` of all those rows give outputs.
    """

    sequence: Sequence
    start: int
    stop: int
    outputs: int
    draft: abc.Sequence[int] = ()

    @property
    def end(self) -> int:
        return self.stop + len(self.draft)

    @property
    def ends(self) -> range:
        """Where the sequence may stand afterwards."""
        return range(max(self.stop, self.start + 1), self.end + 1)


def row_inputs(step: StepGraph, batch: abc.Sequence[Chunk]) -> dict[Tensor, Array]:
    """Each row's token and its address in the pages."""
    tokens: list[int] = []
    positions: list[int] = []
    owners: list[int] = []
    rows: list[int] = []
    inputs = {pool.table: np.zeros((len(batch), pool.table.width), np.int32) for pool in step.pools}
    for index, chunk in enumerate(batch):
        tokens += chunk.sequence.tokens[chunk.start : chunk.stop]
        tokens += chunk.draft
        positions += range(chunk.start, chunk.end)
        owners += [index] * (chunk.end - chunk.start)
        rows += range(len(tokens) - chunk.outputs, len(tokens))
        for table, run in zip(inputs.values(), chunk.sequence.runs, strict=True):
            table[index, run.first : run.end] = run.pages
    given: dict[Tensor, Array] = {}
    if step.settings.embeddings:
        given = _embeddings(step, tokens, [batch[owner].sequence for owner in owners])
        tokens = [max(token, 0) for token in tokens]
    columns = {TOKENS: tokens, POSITIONS: positions, SEQUENCES: owners, OUTPUT_ROWS: rows}
    columns[OUTPUT_POSITIONS] = [positions[row] for row in rows]
    columns[OUTPUT_SEQUENCES] = [owners[row] for row in rows]
    inputs |= {tensor: np.array(column, np.int32) for tensor, column in columns.items()}
    if step.short_length < inf:
        are_long = np.array([chunk.sequence.key.is_long for chunk in batch])
        inputs[LONG_POSITIONS] = inputs[POSITIONS] * are_long[owners]
    return inputs | given


def slot_inputs(batch: abc.Sequence[Chunk]) -> dict[Tensor, Array]:
    """The slots that each chunk's recurrent state comes from and goes to, once it has reserved."""
    pairs, kept = [], []
    for chunk in batch:
        reserved = chunk.sequence.reserved
        source, target = reserved.get(chunk.start, chunk.sequence.slot), reserved[chunk.end]
        pairs.append((target if source is None else source, target))
        kept += [*(reserved.get(end, -1) for end in range(chunk.start + 1, chunk.end)), -1]
    return {SLOT_TABLE: np.array(pairs, np.int32), TOKEN_SLOTS: np.array(kept, np.int32)}


def _embeddings(step: StepGraph, tokens: list[int], owners: list[Sequence]) -> dict[Tensor, Array]:
    tensor = step.main.input("embeddings")
    rows = np.zeros((len(tokens), tensor.width), np.float32)
    for row, token, owner in zip(rows, tokens, owners, strict=True):
        if token < 0:
            row[:] = owner.embeddings[token]
    return {tensor: rows, IS_TOKEN: np.array([[token >= 0] for token in tokens], np.float32)}
