"""Presents some columns of a stored matrix as a weight of their own."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ggplug.formats.reencode import reencodings
from ggplug.graph import DType, Weight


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
