"""What an op can read: tensors, weights, and the two kinds of state."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from math import prod
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ggplug.errors import ModelError
from ggplug.graph._dtypes import DType
from ggplug.graph._rounding import stored_values
from ggplug.graph._unpacking import unpacked

Array = NDArray[Any]


class Extent(StrEnum):
    """A row count that varies between steps: compiled for a capacity, run with a live count."""

    TOKENS = "tokens"
    OUTPUTS = "outputs"
    SEQUENCES = "sequences"
    COPIES = "copies"


Counts = Mapping[Extent, int]


@dataclass(frozen=True)
class Tensor:
    """An F32 or I32 value that lives for one step: `rows` rows, each of shape `row_shape`."""

    name: str
    dtype: DType
    rows: Extent
    row_shape: tuple[int, ...] = ()

    def __hash__(self) -> int:
        return hash(self.name)  # Planning looks operands up all the time.

    @property
    def width(self) -> int:
        """The values in one row."""
        return prod(self.row_shape)

    @property
    def numpy_dtype(self) -> np.dtype[Any]:
        """The type of the arrays that carry this tensor in and out of a device."""
        return np.dtype(np.int32 if self.dtype is DType.I32 else np.float32)

    def shape(self, counts: Counts) -> tuple[int, ...]:
        """The shape at a capacity or a live count."""
        return (counts[self.rows], *self.row_shape)

    def nbytes(self, counts: Counts) -> int:
        """The size at a capacity or a live count."""
        return self.dtype.nbytes(counts[self.rows] * self.width)


@dataclass(frozen=True)
class FileRange:
    """Where a weight's bytes start. With a `stamp`, no other file will do under that path."""

    path: str
    offset: int
    stamp: tuple[int, ...] | None = field(default=None, compare=False)

    @staticmethod
    def stamp_of(status: os.stat_result) -> tuple[int, ...]:
        """What changes when a file is replaced or written to."""
        return status.st_ino, status.st_size, status.st_mtime_ns

    def require_unchanged(self, status: os.stat_result) -> None:
        if self.stamp not in (None, self.stamp_of(status)):
            raise ModelError(f"{self.path} has changed since it was opened; load it again")


class ComputedRows(Protocol):
    """Makes a weight's bytes when they are read. It compares by value, and can be pickled."""

    def read(self, rows: range) -> NDArray[np.uint8]: ...

    def cut(self, name: str, rows: range) -> "ComputedRows": ...


@dataclass(frozen=True)
class Weight:
    """A constant, described by its source so that each device reads only what it needs.

    The shape is in NumPy's order: a matrix is (outputs, inputs), and blocks run along its rows.
    """

    name: str
    dtype: DType
    shape: tuple[int, ...]
    source: FileRange | bytes | ComputedRows = field(repr=False)

    def __hash__(self) -> int:
        return hash((self.name, self.shape))

    @classmethod
    def from_floats(cls, name: str, values: ArrayLike) -> "Weight":
        """An F32 weight that is held in memory."""
        array = np.asarray(values, np.float32)
        return cls(name, DType.F32, array.shape, array.tobytes())

    @property
    def row_count(self) -> int:
        """The rows that `read` can give. A vector is one row."""
        return prod(self.shape[:-1])

    @property
    def row_bytes(self) -> int:
        """The stored size of one row."""
        return self.dtype.nbytes(self.shape[-1])

    @property
    def nbytes(self) -> int:
        """The stored size of the whole weight."""
        return self.row_count * self.row_bytes

    def read(
        self, start: int = 0, stop: int | None = None, into: NDArray[np.uint8] | None = None
    ) -> NDArray[np.uint8]:
        """The stored bytes of rows `start` to `stop`, as (rows, row_bytes). Safe on any thread.

        With `into`, a flat array, they are put at its start. It fails if the file has changed since
        its header was read, so a read of no rows checks one that was read in another way.

        This maps nothing: what a device repacks is then never in memory twice, and a file that
        shrinks gives an error, not a bus fault.
        """
        rows = range(self.row_count)[start:stop]
        offset, count = rows.start * self.row_bytes, len(rows) * self.row_bytes
        shape = len(rows), self.row_bytes
        if isinstance(self.source, FileRange):
            path = self.source.path
            data = (np.empty(count, np.uint8) if into is None else into[:count]).reshape(shape)
            try:
                with Path(path).open("rb") as file:
                    file.seek(self.source.offset + offset)
                    found = file.readinto(data.data)
                    status = os.fstat(file.fileno())
            except OSError as error:
                raise ModelError(f"cannot read {self.name} in {path}: {error.strerror}") from error
            if found < count:
                raise ModelError(f"{path} was cut short while {self.name} was read")
            self.source.require_unchanged(status)
            return data
        if isinstance(self.source, bytes):
            data = np.frombuffer(self.source, np.uint8, count, offset)
        else:
            data = self.source.read(rows)
        if into is not None:
            into[:count], data = data.reshape(-1), into[:count]
        return data.reshape(shape)

    def cut(self, name: str, start: int, stop: int) -> "Weight":
        """Rows `start` to `stop` of a matrix, as a weight of their own."""
        rows = range(self.row_count)[start:stop]
        source, first = self.source, rows.start * self.row_bytes
        if isinstance(source, bytes):
            source = source[first : first + len(rows) * self.row_bytes]
        elif isinstance(source, FileRange):
            source = FileRange(source.path, source.offset + first, source.stamp)
        else:
            source = source.cut(name, rows)
        return Weight(name, self.dtype, (len(rows), self.shape[-1]), source)

    def floats(self) -> NDArray[np.float32]:
        """The whole weight as float32, in its own shape."""
        if self.dtype is DType.F32:
            return self.read().view(np.float32).reshape(self.shape)
        try:
            values = unpacked(self.read(), self.dtype)
        except NotImplementedError:
            raise ModelError(
                f"{self.name} has the type {self.dtype.name}, which ggplug cannot read; "
                "get the model in another type"
            ) from None
        return values.reshape(self.shape)


@dataclass(frozen=True)
class KVCache:
    """Keys and values that outlive a step, in `pages` pages of `page_size` positions each.

    The layout inside a page is the device's own. A position holds anything until it is written.
    """

    name: str
    pages: int
    page_size: int
    heads: int
    key_size: int
    value_size: int
    key_type: DType = DType.F16
    value_type: DType = DType.F16

    @property
    def position_bytes(self) -> int:
        """The keys and values of one position, in whole blocks, without a device's own padding."""
        halves = ((self.key_type, self.key_size), (self.value_type, self.value_size))
        return sum(dtype.nbytes(stored_values(dtype, self.heads, size)) for dtype, size in halves)


@dataclass(frozen=True)
class KVArrays:
    """A cache as the NumPy references see it: each array is (pages, page_size, heads, size).

    F16 is held as float16, and any other type as the float32 values that it reads back.
    """

    keys: Array
    values: Array
    key_type: DType = DType.F32
    value_type: DType = DType.F32

    @classmethod
    def zeros(cls, cache: KVCache) -> "KVArrays":
        """The arrays of a cache that nothing has written."""

        def zeros(dtype: DType, size: int) -> Array:
            shape = (cache.pages, cache.page_size, cache.heads, size)
            return np.zeros(shape, np.float16 if dtype is DType.F16 else np.float32)

        keys = zeros(cache.key_type, cache.key_size)
        values = zeros(cache.value_type, cache.value_size)
        return cls(keys, values, cache.key_type, cache.value_type)


@dataclass(frozen=True)
class RecurrentState:
    """`slots` slots of `size` float32 values that outlive a step. One holds a sequence's past.

    The layout inside a slot is the device's own. A slot holds anything until it is written.
    """

    name: str
    slots: int
    size: int


State = KVCache | RecurrentState
Operand = Tensor | Weight | State
