"""How weights and state lie in buffers: as rows, cut into shards that each fit one binding.

A row here is a matrix's row, a whole vector, a page of a cache, or a slot of recurrent state.
"""

from dataclasses import dataclass

import numpy as np

from ggplug.graph import Array, DType, KVCache, RecurrentState, State, Weight
from ggplug_wgpu._native import View

RUN = 32
PAGE = 32
BLOCK_RUNS = 8
VECTOR_BYTES = 16
# No adapter requires a larger alignment for a binding's offset.
ALIGNMENT = 256

# The byte ranges of a GGUF block, in the order in which kernels/formats reads them.
FIELDS: dict[DType, tuple[tuple[int, int], ...]] = {
    DType.F32: ((0, 4),),
    DType.F16: ((0, 2),),
    DType.BF16: ((0, 2),),
    DType.Q8_0: ((2, 34), (0, 2)),
    DType.Q4_0: ((2, 18), (0, 2)),
    DType.Q4_1: ((4, 20), (0, 4)),
    DType.Q5_0: ((6, 22), (2, 6), (0, 2)),
    DType.Q5_1: ((8, 24), (0, 8)),
    DType.Q2_K: ((0, 80), (80, 84)),
    DType.Q3_K: ((0, 96), (96, 110)),
    DType.Q4_K: ((0, 144),),
    DType.Q5_K: ((0, 176),),
    DType.Q6_K: ((0, 208), (208, 210)),
    DType.IQ4_NL: ((2, 18), (0, 2)),
    DType.IQ4_XS: ((8, 136), (0, 8)),
    DType.MXFP4: ((1, 17), (0, 1)),
    DType.IQ1_S: ((2, 50), (0, 2)),
    DType.IQ1_M: ((0, 56),),
    DType.IQ2_XXS: ((2, 66), (0, 2)),
    DType.IQ2_XS: ((2, 74), (0, 2)),
    DType.IQ2_S: ((2, 82), (0, 2)),
    DType.IQ3_XXS: ((2, 98), (0, 2)),
    DType.IQ3_S: ((2, 110), (0, 2)),
}
IEEE, BRAIN, CENTRED, OFFSET = range(4)
# Each cache type's coding and bits, as kernels/pages.wgsl describes them.
CODINGS = {
    DType.F32: (IEEE, 32),
    DType.F16: (IEEE, 16),
    DType.BF16: (BRAIN, 16),
    DType.Q8_0: (CENTRED, 8),
    DType.Q5_0: (CENTRED, 5),
    DType.Q4_0: (CENTRED, 4),
    DType.Q5_K: (OFFSET, 5),
    DType.Q4_K: (OFFSET, 4),
}


@dataclass(frozen=True)
class Shard:
    first: int
    count: int
    view: View

    @property
    def span(self) -> tuple[int, int]:
        return self.first, self.count


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def row_count(thing: Weight | State) -> int:
    if isinstance(thing, Weight):
        return thing.row_count
    return thing.pages if isinstance(thing, KVCache) else thing.slots


def row_bytes(thing: Weight | State) -> int:
    if isinstance(thing, RecurrentState):
        return DType.F32.nbytes(thing.size)
    if isinstance(thing, KVCache):
        halves = (thing.key_type, thing.key_size), (thing.value_type, thing.value_size)
        return 4 * sum(side_words(dtype, thing.heads, size) for dtype, size in halves)
    dtype = DType.F32 if len(thing.shape) == 1 else thing.dtype
    return round_up(dtype.nbytes(round_up(thing.shape[-1], RUN)), VECTOR_BYTES)


def side_words(dtype: DType, heads: int, size: int) -> int:
    """The words of a page's keys, or of its values."""
    runs, (coding, bits) = heads * ceil_div(size, RUN), CODINGS[dtype]
    scales = 4 * ceil_div(runs, BLOCK_RUNS) if coding in (CENTRED, OFFSET) else 0
    return PAGE * (runs * bits + scales)


def shard_starts(thing: Weight | State, binding_bytes: int) -> range:
    """The first row of each shard."""
    return range(0, row_count(thing), binding_bytes // row_bytes(thing))


def shard_bytes(thing: Weight | State, rows: int) -> int:
    return round_up(rows * row_bytes(thing), ALIGNMENT)


def stored_bytes(thing: Weight | State, binding_bytes: int) -> int:
    rows = shard_starts(thing, binding_bytes).step
    full, rest = divmod(row_count(thing), rows)
    return full * shard_bytes(thing, rows) + shard_bytes(thing, rest)


def repack(weight: Weight, first: int, rows: Array) -> None:
    """Reads a weight from row `first` into `rows`, which are bytes and hold zeros."""
    if len(weight.shape) == 1:
        rows.view(np.float32)[0, : weight.shape[0]] = weight.floats()
        return
    data, fields = weight.read(first, first + len(rows)), FIELDS[weight.dtype]
    if len(fields) == 1:
        rows[:, : data.shape[1]] = data
        return
    blocks, at = data.reshape(len(rows), -1, weight.dtype.block_bytes), 0
    for start, stop in fields:
        # Viewing each field as one item lets NumPy copy it for all blocks in one loop.
        item, end = f"V{stop - start}", at + blocks.shape[1] * (stop - start)
        rows[:, at:end].view(item)[:] = blocks[..., start:stop].view(item)[..., 0]
        at = end
