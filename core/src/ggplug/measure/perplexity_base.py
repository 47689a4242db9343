"""The file in which a run keeps its predictions, for another to be compared with.

Little-endian: the header, the chunks' tokens as i32, then a record for each scored position.
"""

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ggplug.errors import InputError
from ggplug.formats.atomic import replacing
from ggplug.graph import Array

VERSION = 1
_MAGIC = b"ggplugKL"
_HEADER = struct.Struct("<8s4I")  # magic, version, chunks, context, vocabulary
_AGAIN = "make it again with --kl-divergence-base and without --kl-divergence"


def scored_positions(context: int) -> range:
    """Where a chunk's predictions count. The last position has no next token."""
    return range(context // 2, context - 1)


@dataclass(frozen=True)
class Base:
    path: Path
    chunks: Array
    vocabulary: int
    records_start: int

    def read(self, first: int, count: int) -> tuple[Array, Array]:
        """For `count` scored positions: ln p of every token, and −ln p of the right one."""
        record = _record(self.vocabulary)
        offset = self.records_start + first * record.itemsize
        records = np.fromfile(self.path, record, count, offset=offset)
        log_probs = records["log_probs"].astype(np.float32)
        with np.errstate(all="ignore"):
            # Making each row sum to one again takes out the first-order effect of its rounding.
            log_probs -= np.log(np.exp(log_probs).sum(axis=1, keepdims=True))
        surprise = records["surprise"].copy()
        if len(records) < count or not (
            np.isfinite(log_probs).all() and np.isfinite(surprise).all()
        ):
            raise InputError(f"{self.path} is damaged; {_AGAIN}")
        return log_probs, surprise


def read_base(path: Path, most_chunks: int | None = None) -> Base:
    with path.open("rb") as file:
        header = file.read(_HEADER.size)
        if len(header) < _HEADER.size or not header.startswith(_MAGIC):
            raise InputError(f"{path} is not a base file that ggplug wrote; {_AGAIN}")
        _, version, count, context, vocabulary = _HEADER.unpack(header)
        if version != VERSION:
            raise InputError(f"{path} has the format version {version}, not {VERSION}; {_AGAIN}")
        start = _HEADER.size + 4 * count * context
        size = start + count * len(scored_positions(context)) * (4 + 2 * vocabulary)
        if size == start or size != path.stat().st_size:
            raise InputError(f"{path} is cut short or damaged; {_AGAIN}")
        chunks = np.fromfile(file, "<i4", count * context).reshape(count, context)
    if not 0 <= chunks.min() <= chunks.max() < vocabulary:
        raise InputError(f"{path} is damaged; {_AGAIN}")
    return Base(path, chunks[:most_chunks], vocabulary, start)


@contextmanager
def writing_base(
    path: Path, chunks: Array, vocabulary: int
) -> Iterator[Callable[[Array, Array], None]]:
    """Yields a writer of what `Base.read` gives. The file appears whole or not at all."""
    if path.exists() and not _is_replaceable(path):
        raise InputError(f"{path} exists and is not a base file; give another name")

    def write(log_probs: Array, surprise: Array) -> None:
        records = np.empty(len(surprise), _record(vocabulary))
        records["log_probs"] = np.maximum(log_probs, np.finfo(np.float16).min)
        records["surprise"] = surprise
        file.write(records.tobytes())

    try:
        with replacing(path.resolve()) as partial, partial.open("wb") as file:
            file.write(_HEADER.pack(_MAGIC, VERSION, *chunks.shape, vocabulary))
            file.write(chunks.astype("<i4").tobytes())
            yield write
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error


def _is_replaceable(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) in (_MAGIC, b"")


def _record(vocabulary: int) -> np.dtype[Any]:
    return np.dtype([("surprise", "<f4"), ("log_probs", "<f2", (vocabulary,))])
