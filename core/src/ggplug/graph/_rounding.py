"""What a cache keeps of a value. All arithmetic is float32, and `rint` rounds halves to even.

A position's heads are each padded with zeros to a multiple of 32 values and laid side by side, and
that row is padded to whole blocks. So a K-quant's block may span heads, but no run of 32 does.

The encoders make no search, so that a device can run them on every token.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggplug.graph._dtypes import DType

Floats = NDArray[np.float32]

RUN = 32
BITS = {DType.Q8_0: 8, DType.Q5_0: 5, DType.Q4_0: 4, DType.Q5_K: 5, DType.Q4_K: 4}
CACHE_TYPES = (DType.F32, DType.F16, DType.BF16, *BITS)
# A K-quant's runs count their scale and their offset in six bits.
MAX_MULTIPLE = 63


def stored_values(dtype: DType, heads: int, size: int) -> int:
    """The length of one position's row, padding included."""
    if dtype.block_size == 1:
        return heads * size
    return _round_up(heads * _round_up(size, RUN), dtype.block_size)


def rounded(dtype: DType, values: NDArray[Any]) -> Floats:
    """What reads back after `values`, of shape (positions, heads, size), are stored as `dtype`."""
    x = values.astype(np.float32)
    if dtype is DType.F32:
        return x
    if dtype is DType.F16:
        return _half(x)
    if dtype is DType.BF16:
        bits = x.view(np.uint32)
        nearest = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000
        return np.where(np.isnan(x), x, nearest.view(np.float32))
    count, heads, size = x.shape
    padded, length = _round_up(size, RUN), stored_values(dtype, heads, size)
    rows = np.pad(x, ((0, 0), (0, 0), (0, padded - size))).reshape(count, heads * padded)
    rows = np.pad(rows, ((0, 0), (0, length - heads * padded)))
    if dtype.block_size == RUN:
        d, q = encode_centred(rows.reshape(-1, RUN), BITS[dtype])
        decoded = d * q
    else:
        d, dmin, s, m, q = encode_offset(
            rows.reshape(-1, dtype.block_size // RUN, RUN), BITS[dtype]
        )
        decoded = d * s * q - dmin * m
    rows = decoded.reshape(count, length)[:, : heads * padded]
    return rows.reshape(count, heads, padded)[..., :size]


def encode_centred(blocks: Floats, bits: int) -> tuple[Floats, Floats]:
    """Q8_0, Q5_0 and Q4_0: x ≈ d × q, for blocks of shape (n, 32)."""
    low, high = blocks.min(axis=1, keepdims=True), blocks.max(axis=1, keepdims=True)
    if bits == 8:
        d = _half(np.maximum(high, -low) / 127)
        return d, _steps(blocks, d, -127, 127)
    # The range has one more step below zero than above, and the largest value takes it.
    half = 2 ** (bits - 1)
    d = _half(np.where(high > -low, high, low) / -half)
    return d, _steps(blocks, d, -half, half - 1)


def encode_offset(blocks: Floats, bits: int) -> tuple[Floats, Floats, Floats, Floats, Floats]:
    """Q5_K and Q4_K: x ≈ d × s × q − dmin × m, for blocks of shape (n, 8, 32)."""
    top = 2**bits - 1
    depth = np.maximum(-blocks.min(axis=2, keepdims=True), 0)
    dmin = _half(depth.max(axis=1, keepdims=True) / MAX_MULTIPLE)
    m = _steps(depth, dmin, 0, MAX_MULTIPLE)
    raised = blocks + dmin * m
    scale = np.maximum(raised.max(axis=2, keepdims=True), 0) / top
    d = _half(scale.max(axis=1, keepdims=True) / MAX_MULTIPLE)
    s = _steps(scale, d, 1, MAX_MULTIPLE)
    return d, dmin, s, m, _steps(raised, d * s, 0, top)


def _steps(x: Floats, step: Floats, least: int, most: int) -> Floats:
    """clamp(rint(x / step)), where a step of zero gives a quotient of zero."""
    quotient = np.divide(x, step, out=np.zeros_like(x), where=step != 0)
    steps: Floats = np.clip(np.rint(quotient), least, most)
    return steps


def _half(x: NDArray[Any]) -> Floats:
    return x.astype(np.float16).astype(np.float32)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
