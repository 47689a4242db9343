"""Puts weights on the GPU piece by piece, and checks there that they arrived."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np

from ggplug.backend import DeviceError
from ggplug.graph import Array, Weight
from ggplug_wgpu._kernels import Launch, kernel
from ggplug_wgpu._layout import (
    VECTOR_BYTES,
    Shard,
    ceil_div,
    repack,
    row_bytes,
    shard_bytes,
    shard_starts,
)
from ggplug_wgpu._native import READBACK, SHARED_WEIGHTS, STORAGE, View
from ggplug_wgpu._queue import BindGroups, Queue, release_all

CHECKSUM_VECTORS = 4096
# Some drivers round a larger buffer up, or fail to find room for it in one piece.
BUFFER_BYTES = 2**28

# A weight, a shard's first row, and its number of rows.
_Piece = tuple[Weight, int, int]


def upload(
    queue: Queue, weights: Iterable[Weight], new_buffer: Callable[[int, int], View]
) -> dict[Weight, list[Shard]]:
    """Weights share buffers in their order of use, so siblings mostly fit one binding."""
    unified, shards = queue.settings.unified_memory, dict[Weight, list[Shard]]()
    for pieces in _fill_buffers(weights, queue.settings.binding_bytes):
        sizes = [shard_bytes(weight, count) for weight, _, count in pieces]
        whole = new_buffer(sum(sizes), SHARED_WEIGHTS if unified else STORAGE)
        offset = checksum = 0
        with ExitStack() as mapped:
            memory = mapped.enter_context(queue.gpu.filling(whole)) if unified else None
            for (weight, first, count), nbytes in zip(pieces, sizes, strict=True):
                shard = Shard(first, count, whole.part(offset, nbytes))
                shards.setdefault(weight, []).append(shard)
                checksum += _fill(queue, weight, shard, memory)
                offset += nbytes
        with summing(queue, [whole]) as total:
            if total() != checksum % 2**32:
                raise DeviceError(
                    f"the weights from {pieces[0][0].name} on did not reach {queue.gpu.name} "
                    "intact, which is how some drivers run out of memory; close other programs, "
                    "or lower -ngl"
                )
    return shards


def _fill_buffers(weights: Iterable[Weight], binding_bytes: int) -> list[list[_Piece]]:
    buffers: list[list[_Piece]] = []
    room = 0
    for weight in weights:
        starts = shard_starts(weight, binding_bytes)
        for first in starts:
            count = min(weight.row_count - first, starts.step)
            if shard_bytes(weight, count) > room:
                buffers.append([])
                room = min(binding_bytes, BUFFER_BYTES)
            buffers[-1].append((weight, first, count))
            room -= shard_bytes(weight, count)
    return buffers


def _fill(queue: Queue, weight: Weight, shard: Shard, memory: Array | None) -> int:
    """Writes a shard, straight into `memory` if there is any. Gives the sum of its words."""
    size, checksum = row_bytes(weight), 0
    step = max(queue.settings.upload_bytes // size, 1)
    for row in range(0, shard.count, step):
        target = shard.view.part(row * size, min(shard.count - row, step) * size)
        data = np.zeros(target.nbytes, np.uint8)
        repack(weight, shard.first + row, data.reshape(-1, size))
        checksum += int(data.view(np.uint32).sum(dtype=np.uint32))
        if memory is None:
            # The last piece travelled while this one was read, and its staging buffer is now freed.
            queue.gpu.wait()
            queue.gpu.write(target, data)
            queue.submit(queue.gpu.encode([]))
        else:
            # Mapped memory is write-combined: fast to fill in order, and very slow to read.
            memory[target.offset : target.offset + target.nbytes] = data
    return checksum


@contextmanager
def summing(queue: Queue, views: Sequence[View]) -> Iterator[Callable[[], int]]:
    """A function that adds the words of the views to a total on the GPU, and reads that."""
    gpu, bind_groups = queue.gpu, BindGroups()
    with ExitStack() as owned:
        owned.callback(release_all, bind_groups)
        total, readable = (gpu.buffer(4, usage) for usage in (STORAGE, READBACK))
        for view in (total, readable):
            owned.callback(view.buffer.release)
        adder = kernel("checksum", queue.settings, THREADS=256, CHUNK=CHECKSUM_VECTORS)
        launches = []
        for view in views:
            vectors = view.nbytes // VECTOR_BYTES
            arguments = {"data": view, "total": total, "vectors": vectors}
            groups = ceil_div(vectors, CHECKSUM_VECTORS)
            launches.append(Launch(adder, groups, view.nbytes, arguments))
        submissions = queue.prepare(launches, bind_groups)

        def add() -> int:
            for submission in submissions:
                queue.submit(
                    gpu.encode(submission.dispatches, [(total, readable)]), submission.dispatches
                )
            return int(gpu.read([readable])[0].view(np.uint32)[0])

        yield add
