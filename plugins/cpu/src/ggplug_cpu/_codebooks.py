"""Packs a type's codebook as native/kernels/codebooks.c reads it."""

from functools import cache
from typing import Any

import numpy as np

from ggplug.backend import CODEBOOK_TYPES, codebook
from ggplug.graph import DType
from ggplug_cpu._native import ffi, lib

_new_aligned = ffi.new_allocator(lambda size: lib.ggplug_allocate(size, False))


@cache
def packed_codebook(dtype: DType) -> Any:
    """A `Codebook` that lasts as long as the process, or NULL for a type without one."""
    if dtype not in CODEBOOK_TYPES:
        return ffi.NULL
    values = codebook(dtype)
    distinct = np.unique(values)
    places = np.arange(values.shape[1])
    shifts = places % 2 * 8 + places // 2 * (16 // len(places))
    codes = np.searchsorted(distinct, values)
    packed = (codes << shifts).sum(axis=1)
    nibbles = (codes << places % 4 * 8 + places // 4 * 4).sum(axis=1)
    sizes = np.resize(distinct, 8)
    is_ternary = dtype in (DType.IQ1_S, DType.IQ1_M)
    flagged = (8 * sizes + 1, 8 * sizes - 1) if is_ternary else (sizes, -sizes)
    levels = np.concatenate(flagged)
    levels += lib.NARROW_CENTRE if levels.max() <= lib.NARROW_CENTRE else lib.CODED_CENTRE
    fields = {"codes": nibbles.tolist(), "packed": packed.tolist(), "levels": levels.tolist()}
    # A vector that straddles two cache lines takes two loads.
    return _new_aligned("Codebook *", fields)
