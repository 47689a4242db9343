"""Presents some columns or rows of a stored matrix as a weight of their own."""

from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from ggplug.formats.reencode import reencodings
from ggplug.graph import Array, DType, Weight


def split_columns(weight: Weight, edge: int) -> tuple[Weight, ...]:
    """The columns before `edge`, and the rest. They stay quantized if no block lies across it."""
    weight = (*reencodings(weight), weight)[0]
    dtype = DType.F32 if edge % weight.dtype.block_size else weight.dtype
    return tuple(
        Weight(
            f"{weight.name}[:, {start}:{stop}]",
            dtype,
            (weight.row_count, stop - start),
            _Columns(weight, dtype, start, stop),
        )
        for start, stop in ((0, edge), (edge, weight.shape[-1]))
    )


def pick_rows(weight: Weight, name: str, rows: Array) -> Weight:
    """Those rows, in that order. Each run of neighbours is one read."""
    runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
    source = _Rows(weight, tuple(range(run[0], run[-1] + 1) for run in runs))
    return Weight(name, weight.dtype, (len(rows), weight.shape[-1]), source)


@dataclass(frozen=True)
class _Rows:
    whole: Weight
    runs: tuple[range, ...]

    def read(self, rows: range) -> NDArray[np.uint8]:
        runs = self.cut("", rows).runs or (range(0),)
        return np.concatenate([self.whole.read(run.start, run.stop) for run in runs])

    def cut(self, name: str, rows: range) -> "_Rows":
        starts = accumulate(map(len, self.runs), initial=0)
        parts = (
            run[max(rows.start - start, 0) : max(rows.stop - start, 0)]
            for run, start in zip(self.runs, starts, strict=False)
        )
        return replace(self, runs=tuple(filter(None, parts)))


@dataclass(frozen=True)
class _Columns:
    whole: Weight
    dtype: DType
    start: int
    stop: int

    def read(self, rows: range) -> NDArray[np.uint8]:
        own = self.whole.cut(self.whole.name, rows.start, rows.stop)
        data = own.read() if self.dtype is own.dtype else own.floats().view(np.uint8)
        start, stop = map(self.dtype.nbytes, (self.start, self.stop))
        return np.ascontiguousarray(data[:, start:stop])

    def cut(self, name: str, rows: range) -> "_Columns":
        return replace(self, whole=self.whole.cut(name, rows.start, rows.stop))
