"""Short ways to write the operands of hand-made graphs."""

import zlib

import numpy as np

from ggplug.graph import DType, Extent, KVCache, Tensor, Weight

CACHE = KVCache("cache", 6, 4, 2, 8, 6, DType.F32, DType.F32)


def floats(width, name="x", rows=Extent.TOKENS):
    return Tensor(name, DType.F32, rows, (width,))


def indices(name="ids", rows=Extent.TOKENS):
    return Tensor(name, DType.I32, rows)


def weight(*shape, name="w"):
    """Random values, the same for the same name and shape."""
    rng = np.random.default_rng([zlib.crc32(name.encode()), *shape])
    return Weight.from_floats(name, rng.normal(0, shape[-1] ** -0.5 if shape[-1] else 1, shape))


ADDRESSES = (
    indices("positions"),
    indices("sequences"),
    Tensor("page_table", DType.I32, Extent.SEQUENCES, (3,)),
)
