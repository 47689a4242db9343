"""Where a cache's encoder may round either way.

A device's input to the encoder differs from the oracle's in its last bits, and it may multiply by a
reciprocal instead of dividing. Near a tie, that moves a value by a whole step, or changes a block's
scale. Anywhere else the stored value is exact. The oracle allows for the ties alone, and the cases
avoid them.
"""

import numpy as np

from ggplug.graph import Array, DType, rounded

# The floats need none of this: their rounding is within a precision's nudge.
PLAIN_TYPES = (DType.F32, DType.F16)

SETTLED_MARGIN = 2.0**-14
MAX_SHAKES = 12
SHAKE = 0.03


def doubt(dtype: DType, x: Array, margin: float) -> Array:
    """How far apart each value of (positions, heads, size) can read back, if its head is off by
    `margin` of its size. Moving all values one way also moves each scale and offset."""
    shift = margin * _sizes(x)
    gap: Array = np.abs(rounded(dtype, x + shift) - rounded(dtype, x - shift))
    return gap


def settled(dtype: DType, x: Array, rng: np.random.Generator) -> Array:
    """`x`, with nearly every value that is near a tie moved a little way off."""
    x, rows = x.copy(), np.arange(len(x))
    for _ in range(0 if dtype in PLAIN_TYPES else MAX_SHAKES):
        if not rows.size:
            break
        part = x[rows]
        sizes = _sizes(part)
        near = doubt(dtype, part, SETTLED_MARGIN) > 4 * SETTLED_MARGIN * sizes
        part[near] += SHAKE * sizes[near] * rng.uniform(-1, 1, near.sum())
        x[rows], rows = part, rows[near.any(axis=(1, 2))]
    return x


def _sizes(x: Array) -> Array:
    """Magnitudes, raised to the head's RMS: a rotation spreads rounding error over the head."""
    sizes: Array = np.maximum(np.abs(x), np.sqrt(np.mean(x * x, axis=2, keepdims=True)))
    return sizes
