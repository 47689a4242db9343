"""The terms that shape rules are written in."""

from ggplug.graph._dtypes import DType
from ggplug.graph._operands import Extent, Tensor, Weight


def floats(rows: Extent, width: int) -> Tensor:
    return Tensor("", DType.F32, rows, (width,))


def is_floats(x: Tensor, rows: Extent | None = None, width: int | None = None) -> bool:
    """Whether `x` is an F32 matrix, of these rows and this width where they are given."""
    is_matrix = x.dtype is DType.F32 and len(x.row_shape) == 1 and x.width > 0
    return is_matrix and rows in (None, x.rows) and width in (None, x.width)


def is_indices(x: Tensor, rows: Extent | None = None) -> bool:
    return x.dtype is DType.I32 and not x.row_shape and rows in (None, x.rows)


def is_table(x: Tensor, rows: Extent | None = None) -> bool:
    is_matrix = x.dtype is DType.I32 and len(x.row_shape) == 1 and x.width > 0
    return is_matrix and rows in (None, x.rows)


def is_vector(weight: Weight, length: int) -> bool:
    return has_rank(weight, 1) and weight.shape == (length,)


def has_rank(weight: Weight, rank: int) -> bool:
    """Whether `weight` has this rank, some values, and whole blocks in each row."""
    shape = weight.shape
    return len(shape) == rank and min(shape) > 0 and shape[-1] % weight.dtype.block_size == 0
