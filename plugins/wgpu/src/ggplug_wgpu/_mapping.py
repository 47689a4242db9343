"""Weights that the GPU reads in their file's own pages, where it shares the host's memory."""

import mmap
from collections.abc import Callable, Iterable
from itertools import groupby
from typing import NamedTuple

from ggplug.backend import MappedFile
from ggplug.graph import FileRange, Weight
from ggplug_wgpu._layout import FIELDS, VECTOR_BYTES, Shard, round_up, row_bytes, shard_starts
from ggplug_wgpu._native import View

# A buffer starts and ends on a page, so a shard must leave room for this much around it.
MARGIN = 2 * mmap.PAGESIZE
# Weights this close share a buffer, which lets them share a dispatch. The GPU pins all of a
# buffer, so the gap has room for a norm, but not for a matrix that was copied.
GAP_BYTES = 2**16


class _Piece(NamedTuple):
    """A shard, and the bytes of its file from `start` to `stop`."""

    start: int
    stop: int
    weight: Weight
    first: int


def can_map(weight: Weight, binding_bytes: int) -> bool:
    """Whether the file has the weight as the kernels read it: in whole blocks, and not padded."""
    return (
        isinstance(weight.source, FileRange)
        and len(weight.shape) > 1
        and len(FIELDS.get(weight.dtype, ())) == 1
        and row_bytes(weight) == weight.row_bytes <= binding_bytes - MARGIN
        and weight.source.offset % VECTOR_BYTES == 0
    )


def map_weights(
    weights: Iterable[Weight], binding_bytes: int, wrap: Callable[[MappedFile, int, int], View]
) -> dict[Weight, list[Shard]]:
    """`wrap` makes a buffer of a file's bytes, from an offset and a size."""
    shards: dict[Weight, list[Shard]] = {}
    ordered = sorted(weights, key=lambda weight: (_source(weight).path, _source(weight).offset))
    for _, together in groupby(ordered, lambda weight: _source(weight).path):
        own = list(together)
        file = MappedFile(_source(own[0]))
        for pieces in _fill_buffers(own, binding_bytes - MARGIN):
            low = pieces[0].start // mmap.PAGESIZE * mmap.PAGESIZE
            file.require_bytes(high := max(piece.stop for piece in pieces))
            whole = wrap(file, low, round_up(high - low, mmap.PAGESIZE))
            for start, stop, weight, first in pieces:
                view = whole.part(start - low, stop - start)
                shard = Shard(first, view.nbytes // weight.row_bytes, view)
                shards.setdefault(weight, []).append(shard)
    return shards


def _source(weight: Weight) -> FileRange:
    assert isinstance(weight.source, FileRange)
    return weight.source


def _fill_buffers(weights: Iterable[Weight], room: int) -> list[list[_Piece]]:
    buffers: list[list[_Piece]] = []
    for weight in weights:
        starts = shard_starts(weight, room)
        for first in starts:
            start = _source(weight).offset + first * weight.row_bytes
            stop = start + min(weight.row_count - first, starts.step) * weight.row_bytes
            last = buffers[-1] if buffers else []
            # A weight may overlap an earlier one, whose shards then start after it.
            if (
                not last
                or not last[0].start <= start <= last[-1].stop + GAP_BYTES
                or (stop - last[0].start > room)
            ):
                buffers.append([])
            buffers[-1].append(_Piece(start, stop, weight, first))
    return buffers
