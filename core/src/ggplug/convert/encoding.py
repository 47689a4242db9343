"""Encodes the tensors of a file on all cores, a few rows at a time and in order."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from operator import itemgetter

import numpy as np

from ggplug.backend import BlockEncoder
from ggplug.backend.discovery import discover
from ggplug.errors import InputError, ModelError, Unavailable
from ggplug.formats.gguf_writer import PendingWeight
from ggplug.formats.importance import Importance
from ggplug.graph import Array, DType, Weight

# All that `gguf.quants` can write. The other types need a plugin.
PLAIN_TYPES = (
    *("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "TQ1_0", "TQ2_0", "MXFP4"),
)
# A piece stays in the processor's cache, and takes far longer to encode than to hand over.
_PIECE_VALUES = 1 << 18
_PIECES_FOR_A_THREAD = 4
MAX_THREADS = 1024


@dataclass(frozen=True)
class Job:
    """A tensor to write. Its `rows` are runs of floats, or a weight that the threads read."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    rows: Weight | Iterable[Array]
    source_name: str
    is_stored: bool = False
    """The rows are to be copied: they have the type already."""


@contextmanager
def encoding(
    jobs: Sequence[Job], importance: Importance | None = None, threads: int | None = None
) -> Iterator[list[PendingWeight]]:
    """The weights, whose chunks must be read in order."""
    if threads is not None and not 0 <= threads <= MAX_THREADS:
        raise InputError(f"threads must be from 1 to {MAX_THREADS}, or 0 for all, not {threads}")
    threads = threads or _cores()
    encoders = find_encoders({job.dtype for job in jobs if not job.is_stored})
    covered = {job.name for job in jobs if importance and importance.covers(job.name, job.shape)}
    if importance and not covered:
        raise ModelError(f"{importance.path} names no tensor of this model; it is another's")

    def tasks() -> Iterator[tuple[str, Callable[[], Array]]]:
        for job in jobs:
            is_weighed = importance and job.name in covered
            weights = importance.of(job.name, job.shape[-1]) if importance and is_weighed else None
            for matrix, rows in _pieces(job):
                if job.is_stored:
                    yield job.name, rows.read if isinstance(rows, Weight) else rows.view
                else:
                    own = None if weights is None else weights[matrix]
                    yield job.name, partial(_encode, job, encoders[job.dtype], rows, own)

    pool = ThreadPoolExecutor(threads, "ggplug-encode")

    def results() -> Iterator[tuple[str, Future[Array]]]:
        """The threads work ahead, across the ends of tensors too."""
        ahead: deque[tuple[str, Future[Array]]] = deque()
        for name, task in tasks():
            ahead.append((name, pool.submit(task)))
            if len(ahead) > _PIECES_FOR_A_THREAD * threads:
                yield ahead.popleft()
        yield from ahead

    def next_tensor() -> Iterator[Array]:
        yield from (future.result() for _, future in next(by_tensor)[1])

    by_tensor = groupby(results(), itemgetter(0))
    try:
        yield [PendingWeight(job.name, job.dtype, job.shape, next_tensor()) for job in jobs]
    finally:
        pool.shutdown(cancel_futures=True)


def find_encoders(dtypes: Iterable[DType]) -> dict[DType, BlockEncoder]:
    """A plugin's encoder for each type, or else the `gguf` package's."""
    backends = [plugin.backend for plugin in discover() if plugin.backend]

    def find(dtype: DType) -> BlockEncoder:
        failure = ""
        for backend in backends if dtype.block_size > 1 else ():
            try:
                if encoder := backend.block_encoder(dtype):
                    return encoder
            except Exception as error:
                failure += f" ({backend.name} failed: {type(error).__name__}: {error})"
        if dtype.name in PLAIN_TYPES:
            return partial(_encode_plainly, dtype)
        raise Unavailable(
            f"no installed plugin writes {dtype.name}{failure}",
            "ggplug-cpu writes Q2_K to Q6_K, IQ4_NL and IQ4_XS.",
        )

    return {dtype: find(dtype) for dtype in dtypes}


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _pieces(job: Job) -> Iterator[tuple[int, Weight | Array]]:
    """Runs of rows, each with the number of the one matrix, or expert, that it is from."""
    step, done = max(_PIECE_VALUES // job.shape[-1], 1), 0
    height = job.shape[-2] if len(job.shape) > 1 else 1
    runs: Iterable[Weight | Array] = (
        [job.rows]
        if isinstance(job.rows, Weight)
        else (run.reshape(-1, run.shape[-1]) for run in job.rows)
    )
    for run in runs:
        start, count = 0, run.row_count if isinstance(run, Weight) else len(run)
        while start < count:
            matrix, row = divmod(done + start, height)
            stop = min(start + step, start + height - row, count)
            yield (
                matrix,
                run.cut(run.name, start, stop) if isinstance(run, Weight) else run[start:stop],
            )
            start = stop
        done += count


def _encode(job: Job, encoder: BlockEncoder, rows: Weight | Array, weights: Array | None) -> Array:
    values = rows.floats() if isinstance(rows, Weight) else rows
    # Block scales are f16 too.
    largest = np.finfo(np.float32 if job.dtype in (DType.F32, DType.BF16) else np.float16).max
    if not (peak := np.maximum(values.max(), -values.min())) <= largest:
        remedy = "; convert to BF16 or F32" if np.isfinite(peak) else "; the model is damaged"
        raise ModelError(
            f"{job.source_name} holds {peak}, which {job.dtype.name} cannot store{remedy}"
        )
    return encoder(values.astype(np.float32, copy=False), weights)


def _encode_plainly(dtype: DType, rows: Array, importance: Array | None) -> Array:
    import gguf

    return gguf.quants.quantize(rows, gguf.GGMLQuantizationType(dtype.value))
