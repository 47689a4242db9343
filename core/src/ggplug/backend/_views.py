"""Where an operand lies in a device's buffers, and how it is laid out there."""

from math import prod
from typing import Any, NamedTuple

from ggplug.graph import DType, Extent, KVCache, RecurrentState, State, Weight
from ggplug.graph._rounding import stored_values

BLOCK_TYPES = (
    *(DType.F32, DType.F16, DType.BF16, DType.Q8_0, DType.Q4_0, DType.Q4_1, DType.Q5_0, DType.Q5_1),
    *(DType.Q2_K, DType.Q3_K, DType.Q4_K, DType.Q5_K, DType.Q6_K),
    *(DType.IQ4_NL, DType.IQ4_XS, DType.MXFP4),
)
"""The types of weight that ggplug_blocks.h decodes. Core re-encodes the others as one of these."""


class View(NamedTuple):
    """Rows of `dtype` that start `offset` bytes into a buffer, with no gaps between them."""

    buffer: Any
    offset: int
    dtype: DType
    shape: tuple[int, ...]
    """A tensor's has its capacity first."""
    extent: Extent | None = None
    """For a tensor, the live count that says how many of its rows are in use."""

    @property
    def width(self) -> int:
        """The values in one row. A tensor of ids has one."""
        return prod(self.shape[1:]) if self.extent else self.shape[-1]

    @property
    def row_bytes(self) -> int:
        return self.dtype.nbytes(self.width)

    @property
    def nbytes(self) -> int:
        return self.dtype.nbytes(prod(self.shape))


class CacheView(NamedTuple):
    """Slot s of page p is row p × page_size + s of both, with its heads side by side."""

    keys: View
    values: View
    page_size: int
    heads: int
    key_size: int
    value_size: int


def weight_layout(weight: Weight) -> View:
    """A matrix is as it is stored. A vector is small, and is always F32."""
    return View(None, 0, weight.dtype if len(weight.shape) > 1 else DType.F32, weight.shape)


def state_layout(state: State) -> list[View]:
    if isinstance(state, RecurrentState):
        return [View(None, 0, DType.F32, (state.slots, state.size))]
    rows = state.pages * state.page_size
    halves = ((state.key_type, state.key_size), (state.value_type, state.value_size))
    return [
        View(None, 0, dtype, (rows, stored_values(dtype, state.heads, size)))
        for dtype, size in halves
    ]


def cache_view(cache: KVCache, keys: View, values: View) -> CacheView:
    return CacheView(keys, values, cache.page_size, cache.heads, cache.key_size, cache.value_size)
