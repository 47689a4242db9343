"""A step's share of each sequence, and the arrays that a graph reads for it."""

from collections import abc
from math import inf
from typing import NamedTuple

import numpy as np

from ggplug.engine.kv_cache import Sequence
from ggplug.graph import Array, Extent, Tensor
from ggplug.models.kit.step import (
    AXIAL_POSITIONS,
    IS_TOKEN,
    LAST_POSITIONS,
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
    inputs: dict[Tensor, Array] = {
        pool.table: np.zeros((len(batch), pool.table.width), np.int32) for pool in step.pools
    }
    for index, chunk in enumerate(batch):
        tokens += chunk.sequence.tokens[chunk.start : chunk.stop]
        tokens += chunk.draft
        positions += range(chunk.start, chunk.end)
        owners += [index] * (chunk.end - chunk.start)
        rows += range(len(positions) - chunk.outputs, len(positions))
        for table, run in zip(inputs.values(), chunk.sequence.runs, strict=True):
            table[index, run.first : run.end] = run.pages
    if step.embeddings:
        inputs |= _image_inputs(step.embeddings, batch)
        tokens = [max(token, 0) for token in tokens]
    columns = {TOKENS: tokens, POSITIONS: positions, SEQUENCES: owners, OUTPUT_ROWS: rows}
    columns[OUTPUT_POSITIONS] = [positions[row] for row in rows]
    columns[OUTPUT_SEQUENCES] = [owners[row] for row in rows]
    inputs |= {tensor: np.array(column, np.int32) for tensor, column in columns.items()}
    if step.short_length < inf:
        are_long = np.array([chunk.sequence.key.is_long for chunk in batch])
        inputs[LONG_POSITIONS] = inputs[POSITIONS] * are_long[owners]
    if step.strengths:
        scales = np.array(
            [chunk.sequence.key.adapter or step.scales for chunk in batch], np.float32
        )
        for strength in step.strengths:
            own = inputs[SEQUENCES if strength.rows is Extent.TOKENS else OUTPUT_SEQUENCES]
            inputs[strength.tensor] = scales[own, strength.adapter, None] * strength.factor
    return inputs


def slot_inputs(batch: abc.Sequence[Chunk]) -> dict[Tensor, Array]:
    """The slots that each chunk's recurrent state comes from and goes to, once it has reserved."""
    pairs, kept = [], []
    for chunk in batch:
        reserved = chunk.sequence.reserved
        source, target = reserved.get(chunk.start, chunk.sequence.slot), reserved[chunk.end]
        pairs.append((target if source is None else source, target))
        kept += [*(reserved.get(end, -1) for end in range(chunk.start + 1, chunk.end)), -1]
    return {SLOT_TABLE: np.array(pairs, np.int32), TOKEN_SLOTS: np.array(kept, np.int32)}


def _image_inputs(tensor: Tensor, batch: abc.Sequence[Chunk]) -> dict[Tensor, Array]:
    """For RoPE, an image takes one place in time, and what follows goes on from its longer side."""
    chunks = []
    for chunk in batch:
        positions = np.arange(chunk.start, chunk.end, dtype=np.int32)
        embeddings = np.zeros((len(positions), tensor.width), np.float32)
        is_token = np.ones((len(positions), 1), np.float32)
        lasts, axial = positions.copy(), positions[:, None].repeat(3, axis=1)
        for image in chunk.sequence.images:
            size, after = len(image.embeddings), max(image.stop - chunk.start, 0)
            if image.start < chunk.end and after:
                rows = slice(max(image.start - chunk.start, 0), after)
                own = positions[rows] - image.start
                embeddings[rows], is_token[rows] = image.embeddings[own], 0
                lasts[rows] = min(image.stop, chunk.end) - 1
                axial[rows] += np.stack([0 * own, *np.divmod(own, image.columns)], 1) - own[:, None]
            axial[after:] -= size - max(size // image.columns, image.columns)
        chunks.append((embeddings, is_token, lasts, axial))
    arrays = map(np.concatenate, zip(*chunks, strict=True))
    return dict(zip((tensor, IS_TOKEN, LAST_POSITIONS, AXIAL_POSITIONS), arrays, strict=True))
