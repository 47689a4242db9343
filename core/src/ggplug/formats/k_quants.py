"""Packs values that were quantized before into Q2_K, Q4_K or Q6_K blocks.

A block's 256 values fall into groups, each with evenly spaced levels of its own. Such values
already lie on a few levels, so a fit only has to find those: there is no search.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]
# Values as (place in the group, block, group) -> each group's step, and minus its lowest level.
Fit = Callable[[Floats], tuple[Floats, Floats]]

# IQ2 and IQ3 scales are odd numbers up to this, so codes up to a multiple of it hold them all.
_TOP_IQ_SCALE = 31


def symmetric(levels: int) -> Fit:
    """`levels` evenly spaced levels, from minus a group's peak to its peak."""

    def fit(values: Floats) -> tuple[Floats, Floats]:
        peak = np.abs(values).max(axis=0)
        return peak * (2 / (levels - 1)), peak

    return fit


def shifted_ternary(values: Floats) -> tuple[Floats, Floats]:
    """IQ1's levels: -1, 0 and 1, moved by an eighth, times a scale."""
    lowest = np.minimum(values.min(axis=0), 0)
    return (values.max(axis=0) - lowest) / 2, -lowest


def whole_multiples(values: Floats) -> tuple[Floats, Floats]:
    """Q1_0's and Q2_0's levels: up to four multiples in a row of the smallest magnitude."""
    sizes = np.abs(values)
    unit = np.where(sizes > 0, sizes, sizes.max(axis=0)).min(axis=0)
    return unit, np.maximum(-values.min(axis=0), 0)


def odd_multiples(values: Floats) -> tuple[Floats, Floats]:
    """IQ3's levels: odd multiples, up to 15, of a unit that is mostly the smallest magnitude."""
    sizes = np.abs(values)
    peak = sizes.max(axis=0)
    multiple = np.fmin(peak / sizes.min(axis=0) // 2 * 2 + 1, 15)
    # A third or a fifth of the unit keeps those levels, and serves if the unit itself is absent.
    multiple *= (15 / multiple - 1) // 2 * 2 + 1
    return peak / multiple * 2, peak / multiple * 15


def q2_k(values: Floats, fit: Fit, top: int) -> Bytes:
    """`top` is the code of a block's largest scale, 15 at most."""
    codes, scales, minimums, halves = _affine(_groups(values, 16), fit, 3, top)
    return np.hstack([scales | minimums << 4, _pack(codes, 2, 32), halves])


def q4_k(values: Floats, fit: Fit) -> Bytes:
    codes, scales, minimums, halves = _affine(_groups(values, 32), fit, 15, 2 * _TOP_IQ_SCALE)
    first = [six_bits[:, :4] | six_bits[:, 4:] >> 4 << 6 for six_bits in (scales, minimums)]
    last = scales[:, 4:] & 15 | minimums[:, 4:] << 4
    return np.hstack([halves, *first, last, _pack(codes, 4, 32)])


def q6_k(values: Floats, peak: int) -> Bytes:
    """`peak` is the level of a group's largest magnitude, 31 at most."""
    groups = _groups(values, 16)
    half, scales, steps = _two_levels(np.abs(groups).max(axis=0) / peak, 4 * _TOP_IQ_SCALE)
    codes = _in_order(_levels(groups, steps, 32 * steps, 63))
    low, high = np.bitwise_and(codes, 15), np.right_shift(codes, 4)
    return np.hstack([_pack(low, 4, 64), _pack(high, 2, 32), scales, half])


def _groups(values: Floats, size: int) -> Floats:
    """NumPy is slow along a short last axis, so the place in the group comes first."""
    return np.ascontiguousarray(values.reshape(-1, size).T).reshape(size, -1, 256 // size)


def _affine(groups: Floats, fit: Fit, last: int, top: int) -> tuple[Bytes, Bytes, Bytes, Bytes]:
    """The codes of the values, of the scales and of the minimums, and the blocks' f16 pairs."""
    steps, depths = _least_squares(groups, *fit(groups), last)
    scale_half, scales, steps = _two_levels(steps, top)
    minimum_half, minimums, depths = _two_levels(depths, top)
    halves = np.hstack([scale_half, minimum_half])
    return _in_order(_levels(groups, steps, depths, last)), scales, minimums, halves


def _least_squares(
    groups: Floats, steps: Floats, depths: Floats, last: int
) -> tuple[Floats, Floats]:
    """The best line through the levels that a fit chose. Levels set by the peak are biased."""
    levels = _levels(groups, steps, depths, last)
    mean_level = levels.mean(axis=0)
    levels -= mean_level
    spread, slope = (np.einsum("ibg,ibg->bg", levels, other) for other in (levels, groups))
    steps = np.where(spread > 0, slope / spread, steps)
    return steps, np.maximum(steps * mean_level - groups.mean(axis=0), 0)


def _two_levels(sizes: Floats, top: int) -> tuple[Bytes, Bytes, Floats]:
    """Each block's f16 unit, each group's multiple of it, and the sizes that these come to."""
    wanted = sizes.max(axis=1, keepdims=True) / top
    half = wanted.astype(np.float16)
    # Tiny f16 numbers are coarse, and one that is much too small would clip the largest groups.
    half = np.where(half < wanted * 0.999, np.nextafter(half, np.inf), half)
    unit = half.astype(np.float32)
    multiples = np.rint(np.where(unit > 0, sizes / unit, 0))
    return half.view(np.uint8), multiples.astype(np.uint8), multiples * unit


def _levels(groups: Floats, steps: Floats, depths: Floats, last: int) -> Floats:
    """The number, from 0 to `last`, of the level nearest to each value."""
    levels = groups + depths
    levels *= np.where(steps > 0, 1 / steps, 0)
    np.rint(levels.clip(0, last, out=levels), out=levels)
    return levels


def _in_order(levels: Floats) -> Bytes:
    """Undoes `_groups`, giving (block, 256)."""
    return levels.astype(np.uint8).reshape(len(levels), -1).T.reshape(-1, 256)


def _pack(codes: Bytes, bits: int, run: int) -> Bytes:
    """Successive runs of `run` codes share their bytes, from the low bits up."""
    runs = codes.view(np.uint64).reshape(-1, 8 // bits, run // 8)
    packed = runs[:, 0].copy()
    for index in range(1, 8 // bits):
        packed |= runs[:, index] << (index * bits)
    return packed.view(np.uint8).reshape(len(codes), -1)
