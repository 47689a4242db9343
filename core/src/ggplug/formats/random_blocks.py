"""Random weights in any stored type, made as blocks rather than by quantizing floats.

Every bit of a block is random, apart from its scale and minimum, which set the values' size.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from ggplug.errors import InputError
from ggplug.graph import DType, Weight
from ggplug.graph._codebooks import CODEBOOK_TYPES


@dataclass(frozen=True)
class _Scales:
    """The byte offsets of a block's scale and minimum, and the minimum that gives a mean of zero
    when the scale is one."""

    scale_at: int = 0
    minimum_at: int | None = None
    centring_minimum: float = 0.0


_SCALES = {
    DType.Q8_0: _Scales(),
    DType.Q4_0: _Scales(),
    DType.Q4_1: _Scales(minimum_at=2, centring_minimum=-7.5),
    DType.Q5_0: _Scales(),
    DType.Q5_1: _Scales(minimum_at=2, centring_minimum=-15.5),
    DType.Q2_K: _Scales(scale_at=80, minimum_at=82, centring_minimum=1.5),
    DType.Q3_K: _Scales(scale_at=108),
    DType.Q4_K: _Scales(minimum_at=2, centring_minimum=7.5),
    DType.Q5_K: _Scales(minimum_at=2, centring_minimum=15.5),
    DType.Q6_K: _Scales(scale_at=208),
    DType.IQ4_NL: _Scales(),
    DType.IQ4_XS: _Scales(),
    DType.MXFP4: _Scales(),
    **dict.fromkeys(CODEBOOK_TYPES, _Scales()),
}
RANDOM_TYPES = (DType.F32, DType.F16, DType.BF16, *_SCALES)


def random_rows(
    dtype: DType,
    shape: tuple[int, int],
    rng: np.random.Generator,
    std: float,
    *,
    centred: bool = False,
) -> NDArray[np.uint8]:
    """The bytes, as (rows, row_bytes), of a matrix with mean zero and standard deviation `std`.

    Random minimums shift whole blocks, so the product of two such matrices comes out large.
    `centred` makes each minimum follow its scale, as in real weights.
    """
    rows, width = shape
    if dtype not in RANDOM_TYPES:
        known = ", ".join(known.name for known in RANDOM_TYPES)
        raise InputError(f"cannot make random {dtype.name} weights; the known types are {known}")
    if width % dtype.block_size:
        raise InputError(f"{dtype.name} needs rows in multiples of {dtype.block_size}, not {width}")
    if dtype in _SCALES:
        count, scale = rows * width // dtype.block_size, std / _unit_std(dtype, centred)
        blocks = _blocks(dtype, count, rng, scale, centred)
        return blocks.reshape(rows, dtype.nbytes(width))
    values = rng.standard_normal(shape, np.float32) * np.float32(std)
    if dtype is DType.BF16:
        return ((values.view(np.uint32) + 0x8000) >> 16).astype(np.uint16).view(np.uint8)
    return values.astype(np.float16 if dtype is DType.F16 else np.float32).view(np.uint8)


def _blocks(
    dtype: DType, count: int, rng: np.random.Generator, scale: float, centred: bool
) -> NDArray[np.uint8]:
    size = count * dtype.block_bytes
    words = rng.integers(0, 1 << 64, size // 8 + 1, np.uint64)
    blocks = words.view(np.uint8)[:size].reshape(count, dtype.block_bytes)
    scales, layout = rng.uniform(0.5, 1.5, count) * scale, _SCALES[dtype]
    if dtype is DType.MXFP4:
        blocks[:, layout.scale_at] = _exponents(scales, rng)
        return blocks
    halves = blocks.view(np.float16)
    if layout.minimum_at is None:
        # Quantizers give these types scales of either sign, which also evens out lopsided codes.
        scales *= rng.choice((-1, 1), count)
    else:
        shifts = 1.0 if centred else rng.uniform(0.8, 1.2, count)
        halves[:, layout.minimum_at // 2] = scales * layout.centring_minimum * shifts
    if centred and dtype in (DType.Q4_K, DType.Q5_K):
        # Sub-blocks' scales are in bytes 4-7 and the low nibbles of 12-15; minimums, in the rest.
        blocks[:, 8:12] = blocks[:, 4:8]
        blocks[:, 12:16] = (blocks[:, 12:16] & 0x0F) * 0x11
    if centred and dtype is DType.Q2_K:
        # Each sub-block has a byte, with its scale in the low nibble and its minimum in the high.
        blocks[:, :16] = (blocks[:, :16] & 0x0F) * 0x11
    if dtype is DType.IQ1_M:
        # Its scale is cut into the top nibbles of the last four 16-bit numbers.
        bits = scales.astype(np.float16).view(np.uint16)[:, None]
        blocks[:, 49::2] = (blocks[:, 49::2] & 0x0F) | (bits >> np.arange(0, 16, 4) & 0x0F) << 4
        return blocks
    halves[:, layout.scale_at // 2] = scales
    return blocks


def _exponents(scales: NDArray[np.float64], rng: np.random.Generator) -> NDArray[np.uint8]:
    """Biased powers of two, each rounded up or down by a chance that keeps the mean square."""
    below = np.floor(np.log2(scales))
    chance = ((scales / 2**below) ** 2 - 1) / 3
    exponents = below + (rng.random(len(scales)) < chance) + 128
    return np.asarray(exponents.clip(0, 254), np.uint8)


@cache
def _unit_std(dtype: DType, centred: bool) -> float:
    """The standard deviation of blocks whose scale is near one."""
    count = 2048
    sample = _blocks(dtype, count, np.random.default_rng(0), 1.0, centred)
    values = Weight("sample", dtype, (count, dtype.block_size), sample.tobytes()).floats()
    return float(values.std(dtype=np.float64))
