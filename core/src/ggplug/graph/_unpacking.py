"""Stored blocks to float32. `gguf.quants` does that, for all types but the newest."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ggplug.graph._dtypes import DType

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]


def unpacked(data: Bytes, dtype: DType) -> Floats:
    """Rows of bytes to rows of values. Raises `NotImplementedError` for a type of no weights."""
    if dtype in _UNPACKERS:
        return _UNPACKERS[dtype](data.reshape(-1, dtype.block_bytes)).reshape(len(data), -1)
    import gguf

    return gguf.quants.dequantize(data, gguf.GGMLQuantizationType(dtype.value))


def _scaled_codes(blocks: Bytes, *levels: int) -> Floats:
    """A block is an f16 scale, then the numbers of its levels, from each byte's low bits up."""
    bits = len(levels).bit_length() - 1
    codes = np.arange(256)[:, None] >> np.arange(0, 8, bits) & len(levels) - 1
    values: Floats = np.array(levels, np.float32)[codes][blocks[:, 2:]].reshape(len(blocks), -1)
    values *= blocks[:, :2].copy().view(np.float16)
    return values


def _f8_e4m3(blocks: Bytes) -> Floats:
    """A sign, four bits of exponent with a bias of 7, and three of mantissa. No infinity."""
    exponents, mantissas = np.divmod(np.arange(128), 8)
    sizes = np.ldexp(mantissas + 8.0 * (exponents > 0), np.maximum(exponents, 1) - 10)
    sizes[-1] = np.nan
    return np.append(sizes, -sizes).astype(np.float32)[blocks]


_UNPACKERS: dict[DType, Callable[[Bytes], Floats]] = {
    DType.Q1_0: lambda blocks: _scaled_codes(blocks, -1, 1),
    DType.Q2_0: lambda blocks: _scaled_codes(blocks, -1, 0, 1, 2),
    DType.F8_E4M3: _f8_e4m3,
}
