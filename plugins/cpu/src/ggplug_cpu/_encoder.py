"""Writes floats as a file's blocks, with native/encode.c."""

import numpy as np

from ggplug.backend import BlockEncoder, InputError
from ggplug.graph import Array, DType
from ggplug_cpu._native import choose_kernels, ffi


def block_encoder(dtype: DType, isa: str | None = None) -> BlockEncoder | None:
    _, kernels = choose_kernels(isa)

    def encode(rows: Array, importance: Array | None) -> Array:
        count, columns = rows.shape
        if columns % dtype.block_size or (importance is not None and importance.size != columns):
            raise InputError(f"rows of {columns} do not fit {dtype.name}, or their importance")
        blocks = np.empty((count, dtype.nbytes(columns)), np.uint8)
        weights = ffi.NULL if importance is None else _floats(importance)
        out = ffi.from_buffer("uint8_t[]", blocks)
        kernels.encode(dtype.value, _floats(rows), weights, count, columns, out)
        return blocks

    return encode if kernels.encode(dtype.value, ffi.NULL, ffi.NULL, 0, 0, ffi.NULL) else None


def _floats(values: Array) -> object:
    return ffi.from_buffer("float[]", np.require(values, np.float32, ["C", "A"]))
