"""Seeded weights and activations: ordinary values and edge cases."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, product
from typing import Literal

import numpy as np

from ggplug.formats.random_blocks import random_rows
from ggplug.graph import Array, DType, Extent, Graph, Tensor, Weight
from ggplug_conformance.scenario import Arrays, Run, Scenario

Pattern = Literal[
    "normal", "even", "wide", "outliers", "large", "tiny", "spikes", "zeros", "extreme", "overflow"
]

SPIKE_SPACING = 256
# Enough to reach an activation's clamps.
_WIDE = 5
_EXTREME_BYTES = (0xFF, 0x00, 0x80, 0x7F)
# The bytes of a block that hold its quants, and those that hold its sub-blocks' scales.
_QUANT_BYTES = {
    DType.Q4_1: slice(4, None),
    DType.Q5_1: slice(4, None),
    DType.Q2_K: slice(16, 80),
    DType.Q3_K: slice(0, 96),
    DType.Q4_K: slice(16, None),
    DType.Q5_K: slice(16, None),
    DType.Q6_K: slice(0, 192),
    DType.IQ4_XS: slice(8, None),
    DType.MXFP4: slice(1, None),
    DType.IQ1_M: slice(0, 48),
}
_SUB_SCALE_BYTES = {
    DType.Q2_K: slice(0, 16),
    DType.Q3_K: slice(96, 108),
    DType.Q4_K: slice(4, 16),
    DType.Q5_K: slice(4, 16),
    DType.Q6_K: slice(192, 208),
    DType.IQ4_XS: slice(2, 8),
    DType.IQ1_M: slice(48, None, 2),
}


def floats(name: str, width: int, rows: Extent = Extent.TOKENS) -> Tensor:
    return Tensor(name, DType.F32, rows, (width,))


def indices(name: str, rows: Extent = Extent.TOKENS) -> Tensor:
    return Tensor(name, DType.I32, rows)


@dataclass(frozen=True)
class Draw:
    rng: np.random.Generator
    _serial: Iterator[int] = field(default_factory=count)

    def rows(self, rows: int, width: int, pattern: Pattern = "normal") -> Array:
        """Activations. Each row has its own magnitude, within f16's range except in `overflow`."""
        rng = self.rng
        x = rng.standard_normal((rows, width)) * rng.uniform(0.5, 2, (rows, 1))
        row, column = np.ogrid[:rows, :width]
        match pattern:
            case "even":
                # All magnitudes are similar, so that a lost column shows even with one token.
                x = np.sign(x) * rng.uniform(0.8, 1, x.shape)
            case "wide":
                x *= _WIDE
            case "outliers":
                x[:, rng.integers(width, size=3)] *= 200
            case "overflow":
                # One huge value in a row, as in real models. Every third row has none, and must
                # keep its precision.
                own = np.flatnonzero(row % 3 != 2)
                sizes = np.geomspace(70_000, 10**6, len(own)) * rng.choice((-1, 1), len(own))
                x[own, rng.integers(width, size=len(own))] = sizes
                x[2::3] /= 1000
            case "large":
                x *= 3000
            case "tiny":
                x *= 0.002
            case "spikes":
                # Zeros round exactly, so each weight is read back alone, from the last column on.
                spike = (width - 1 - column - 37 * row) % SPIKE_SPACING == 0
                x = np.where(spike, x + np.sign(x), 0)
            case "zeros":
                x[((column // 32 + row) % 3 == 0) | (row == 1)] = 0
            case "extreme":
                # All at full scale: in one sign, in the other, and with signs that take turns.
                x = 2000.0 * (-1) ** (row + column // (1 + row // 4) * (row // 2 % 2))
        return x.astype(np.float32)

    def matrix(self, dtype: DType, rows: int, width: int, pattern: Pattern = "normal") -> Weight:
        """A weight whose outputs have about the magnitude of its inputs."""
        gain = _WIDE if pattern == "wide" else 1
        data = random_rows(dtype, (rows, width), self.rng, gain * width**-0.5)
        blocks = data.reshape(rows, -1, dtype.block_bytes)
        if pattern == "zeros":
            blocks[self.rng.random(blocks.shape[:2]) < 0.3] = 0
            blocks[rows // 2] = 0
        if pattern == "extreme" and dtype.block_size > 1:
            for row, (scales, quants) in enumerate(product(_EXTREME_BYTES, repeat=2)):
                blocks[row::16, :, _QUANT_BYTES.get(dtype, slice(2, None))] = quants
                blocks[row::16, :, _SUB_SCALE_BYTES.get(dtype, slice(0))] = scales
        return Weight(f"weight{next(self._serial)}", dtype, (rows, width), data.tobytes())

    def stack(self, dtype: DType, experts: int, rows: int, width: int) -> Weight:
        """A matrix for each expert."""
        return replace(self.matrix(dtype, experts * rows, width), shape=(experts, rows, width))

    def vector(self, width: int, dtype: DType = DType.F32) -> Weight:
        """A norm's weight, or a bias."""
        data = random_rows(dtype, (1, width), self.rng, 1.0)
        return Weight(f"vector{next(self._serial)}", dtype, (width,), data.tobytes())

    def norm(self, width: int, pattern: Pattern) -> Weight:
        """A norm's weight. For `overflow` it is large, so the normed values still overflow f16."""
        weight = self.vector(width)
        if pattern == "overflow":
            return Weight.from_floats(weight.name, 20_000 * weight.floats())
        return weight

    def replays(
        self,
        graph: Graph,
        tokens: Sequence[int],
        pattern: Pattern = "normal",
        *,
        given: Callable[[int], Arrays] = lambda rows: {},
        spare: int = 3,
    ) -> Scenario:
        """A run for each row count, after a poison run that has `spare` rows more than any.

        Inputs that are not `given` are activations.
        """

        def inputs(rows: int) -> Arrays:
            own = given(rows)
            return {
                tensor: own[tensor] if tensor in own else self.rows(rows, tensor.width, pattern)
                for tensor in graph.inputs
            }

        runs = [Run(graph, inputs(rows)) for rows in tokens]
        return Scenario(graph, (poisoned(graph, inputs(max(tokens) + spare)), *runs))


def poisoned(graph: Graph, inputs: Arrays) -> Run:
    """A run at the same indices, with NaN for all activations."""
    nans = {
        tensor: np.full_like(inputs[tensor], np.nan)
        for tensor in inputs
        if tensor.dtype is DType.F32
    }
    return Run(graph, {**inputs, **nans}, poison=True)
