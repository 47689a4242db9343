"""Where the planes of a weight or a cache lie. kernels/planes.cuh says what they hold."""

from itertools import accumulate

from ggplug.graph import DType, KVCache, Weight
from ggplug_cuda._steps import ALIGNMENT, Address, ceil_div, round_up

RUN = 32
PAGE_SIZE = 32
# The bytes for a run of 32 values in the planes `low`, `high` and `scales`, and for eight runs in
# `supers`.
PLANE_BYTES = {
    DType.F32: (128, 0, 0, 0),
    DType.F16: (64, 0, 0, 0),
    DType.BF16: (64, 0, 0, 0),
    DType.Q8_0: (32, 0, 2, 0),
    DType.Q4_0: (16, 0, 2, 0),
    DType.Q4_1: (16, 0, 4, 0),
    DType.Q5_0: (16, 4, 2, 0),
    DType.Q5_1: (16, 4, 4, 0),
    DType.Q2_K: (8, 0, 2, 4),
    DType.Q3_K: (8, 4, 2, 2),
    DType.Q4_K: (16, 0, 2, 4),
    DType.Q5_K: (16, 4, 2, 4),
    DType.Q6_K: (16, 8, 2, 2),
    DType.IQ4_NL: (16, 0, 2, 0),
    DType.IQ4_XS: (16, 0, 1, 2),
    DType.MXFP4: (16, 0, 1, 0),
    DType.IQ1_S: (4, 0, 2, 2),
    DType.IQ1_M: (4, 1, 2, 2),
    DType.IQ2_XXS: (8, 0, 0, 2),
    DType.IQ2_XS: (8, 0, 1, 2),
    DType.IQ2_S: (8, 0, 2, 2),
    DType.IQ3_XXS: (8, 4, 0, 2),
    DType.IQ3_S: (8, 4, 2, 2),
}
CACHE_TYPES = frozenset(
    DType[name] for name in ("F32", "F16", "BF16", "Q8_0", "Q5_0", "Q4_0", "Q5_K", "Q4_K")
)


def runs(width: int) -> int:
    return ceil_div(width, RUN)


def weight_bytes(weight: Weight) -> int:
    """A vector is held as float32."""
    if len(weight.shape) == 1:
        return round_up(4 * weight.shape[0], ALIGNMENT)
    return sum(_weight_sizes(weight))


def weight_planes(weight: Weight) -> tuple[Address, ...]:
    return _planes(Address(weight), _weight_sizes(weight))


def cache_bytes(cache: KVCache) -> int:
    return sum(_cache_sizes(cache))


def cache_halves(cache: KVCache, start: Address | None = None) -> tuple[tuple[object, ...], ...]:
    """The `Half` structs of the keys and the values. `start` places a cache that is not state."""
    planes = _planes(start or Address(cache), _cache_sizes(cache))
    halves = zip((planes[:4], planes[4:]), _types_and_sizes(cache), strict=True)
    return tuple(
        (own, dtype.value, cache.heads, size, PLANE_BYTES[dtype]) for own, (dtype, size) in halves
    )


def _weight_sizes(weight: Weight) -> list[int]:
    return _sizes(weight.dtype, weight.row_count, runs(weight.shape[-1]))


def _cache_sizes(cache: KVCache) -> list[int]:
    positions = cache.pages * cache.page_size
    halves = (
        _sizes(dtype, positions, cache.heads * runs(n)) for dtype, n in _types_and_sizes(cache)
    )
    return [size for half in halves for size in half]


def _types_and_sizes(cache: KVCache) -> tuple[tuple[DType, int], ...]:
    return (cache.key_type, cache.key_size), (cache.value_type, cache.value_size)


def _sizes(dtype: DType, rows: int, row_runs: int) -> list[int]:
    counts = (row_runs, row_runs, row_runs, ceil_div(row_runs, 8))
    each = zip(counts, PLANE_BYTES[dtype], strict=True)
    return [round_up(rows * count * nbytes, ALIGNMENT) for count, nbytes in each]


def _planes(start: Address, sizes: list[int]) -> tuple[Address, ...]:
    return tuple(start + offset for offset in accumulate(sizes[:-1], initial=0))
