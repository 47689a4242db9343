"""Presents a matrix whose rows go head by head as stacks, with a matrix for each head."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ggplug.graph import DType, Weight


def head_stack(weight: Weight, heads: int, rows: range, *, transposed: bool = False) -> Weight:
    """These rows of each head. They stay as stored, unless they are transposed across blocks."""
    dtype, shape = weight.dtype, (len(rows), weight.shape[-1])
    if transposed:
        dtype, shape = DType.F32 if dtype is DType.F32 else DType.F16, shape[::-1]
    source = _HeadRows(weight, weight.row_count // heads, rows, dtype if transposed else None)
    name = f"{weight.name}[head, {rows.start}:{rows.stop}]"
    return Weight(name, dtype, (heads, *shape), source)


@dataclass(frozen=True)
class _HeadRows:
    whole: Weight
    head_rows: int
    own: range
    transposed_to: DType | None
    first: int = 0

    def read(self, rows: range) -> NDArray[np.uint8]:
        height = self.whole.shape[-1] if self.transposed_to else len(self.own)
        head, skipped = divmod(self.first + rows.start, height)
        count = max(-(-(skipped + len(rows)) // height), 1)
        data = np.concatenate([*map(self._matrix, range(head, head + count))])
        return data[skipped : skipped + len(rows)]

    def cut(self, name: str, rows: range) -> "_HeadRows":
        return replace(self, first=self.first + rows.start)

    def _matrix(self, head: int) -> NDArray[np.uint8]:
        start = head * self.head_rows
        part = self.whole.cut(self.whole.name, start + self.own.start, start + self.own.stop)
        if not self.transposed_to:
            return part.read()
        kind = np.float32 if self.transposed_to is DType.F32 else np.float16
        return np.ascontiguousarray(part.floats().T, kind).view(np.uint8)
