"""Compares two machines' copies of a file, and points weights at the bytes that a worker reads."""

import hashlib
import io
import pickle
import socket
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ggplug.graph import Array, FileRange, Weight

CHUNK_BYTES = 4 << 20
HASHING_THREADS = 4

Span = tuple[int, int]
"""An offset and a length."""


@dataclass(frozen=True)
class Stamp:
    """Equal stamps mean the same file on the same machine, so no hashing is needed."""

    size: int
    identity: tuple[str, int]
    version: tuple[int, ...]


def stamp(path: str) -> Stamp | None:
    try:
        status = Path(path).stat()
    except OSError:
        return None
    return Stamp(status.st_size, (socket.gethostname(), status.st_dev), FileRange.stamp_of(status))


def digests(path: str, spans: Sequence[Span]) -> list[bytes] | None:
    """The SHA-256 of each span, or None if the file cannot be read."""

    def digest(span: Span) -> bytes:
        (offset, left), total = span, hashlib.sha256()
        with Path(path).open("rb", buffering=0) as file:
            file.seek(offset)
            while chunk := file.read(min(left, CHUNK_BYTES)):
                total.update(chunk)
                left -= len(chunk)
        return total.digest()

    try:
        with ThreadPoolExecutor(HASHING_THREADS) as pool:
            return list(pool.map(digest, spans))
    except OSError:
        return None


@dataclass(frozen=True)
class Sent:
    """The rows of a weight on another machine, where `fetch` is `Weight.read`.

    `stored` is that weight's fields, since `pack` would swap the weight itself.
    """

    stored: tuple[Any, ...]
    fetch: Callable[[Weight, int, int], Array] = field(compare=False)

    @classmethod
    def of(cls, weight: Weight, fetch: Callable[[Weight, int, int], Array]) -> "Sent":
        return cls((weight.name, weight.dtype, weight.shape, weight.source), fetch)

    def read(self, rows: range) -> Array:
        weight = Weight(*self.stored)
        data = np.empty((len(rows), weight.row_bytes), np.uint8)
        step = max(CHUNK_BYTES // weight.row_bytes, 1)
        for first in range(0, len(rows), step):
            chunk = rows[first : first + step]
            data[first : first + step] = self.fetch(weight, chunk.start, chunk.stop)
        return data

    def cut(self, name: str, rows: range) -> "Sent":
        return Sent.of(Weight(*self.stored).cut(name, rows.start, rows.stop), self.fetch)


def pack(value: Any, sources: Mapping[Weight, FileRange | Sent]) -> bytes:
    """A pickle in which these weights have these sources."""

    def reduced(weight: Weight) -> Any:
        return Weight, (weight.name, weight.dtype, weight.shape, sources.get(weight, weight.source))

    return _pickle(value, reduced)


def by_file(weights: Iterable[Weight]) -> dict[str, dict[Weight, Span]]:
    """The file-backed weights by path, including those that computed weights are made from."""
    found: dict[str, dict[Weight, Span]] = {}

    def note(weight: Weight) -> Any:
        if isinstance(source := weight.source, FileRange):
            found.setdefault(source.path, {})[weight] = source.offset, weight.nbytes
        return NotImplemented

    _pickle([weight for weight in weights if not isinstance(weight.source, bytes)], note)
    return found


def _pickle(value: Any, reduced: Callable[[Weight], Any]) -> bytes:
    """Pickles with a hook on each `Weight`, which also finds those inside computed weights."""

    class Pickler(pickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            return reduced(value) if isinstance(value, Weight) else NotImplemented

    Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()
