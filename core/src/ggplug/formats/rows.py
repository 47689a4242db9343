"""Presents a stored weight with its rows, or the codes in its blocks, in another order."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ggplug.graph import Weight


def alternate_rows(whole: Weight, first: int, name: str) -> Weight:
    """The even rows of each matrix, or with `first` at 1 the odd ones."""
    *stack, rows, width = whole.shape
    return Weight(name, whole.dtype, (*stack, rows // 2, width), _Alternate(whole, first))


def from_paired_codes(stored: Weight) -> Weight:
    """MXFP4 whose bytes hold values 2i and 2i + 1, as in checkpoints. GGUF's hold i and i + 16."""
    return replace(stored, source=_PairedCodes(stored))


@dataclass(frozen=True)
class _Alternate:
    whole: Weight
    first: int

    def read(self, rows: range) -> NDArray[np.uint8]:
        return np.ascontiguousarray(self.whole.read(2 * rows.start, 2 * rows.stop)[self.first :: 2])

    def cut(self, name: str, rows: range) -> "_Alternate":
        return replace(self, whole=self.whole.cut(name, 2 * rows.start, 2 * rows.stop))


@dataclass(frozen=True)
class _PairedCodes:
    stored: Weight

    def read(self, rows: range) -> NDArray[np.uint8]:
        data = self.stored.read(rows.start, rows.stop)
        blocks = data.reshape(-1, self.stored.dtype.block_bytes).copy()
        low, high = blocks[:, 1:9], blocks[:, 9:]
        blocks[:, 1::2], blocks[:, 2::2] = low & 15 | high << 4, low >> 4 | high & 0xF0
        return blocks.reshape(data.shape)

    def cut(self, name: str, rows: range) -> "_PairedCodes":
        return replace(self, stored=self.stored.cut(name, rows.start, rows.stop))
