"""Reads llama.cpp's importance matrices: the mean square of what each column of a weight met.

The GGUF form has `NAME.in_sum2` and `NAME.counts` for each weight. The older one has a count of
entries, then each one's name, count of calls and values, and then perhaps the chunks and the text.
"""

import io
import os
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from ggplug.errors import ModelError
from ggplug.formats.gguf_reader import MAX_NAME_BYTES, read_gguf
from ggplug.graph import Array, DType, FileRange, Weight

# As a share of the mean. A column that the sample text never used may matter for another text.
_LEAST_IMPORTANCE = 1e-4


@dataclass(frozen=True)
class Importance:
    """`sums` are read as they are needed: for a large mixture they come to a gigabyte."""

    path: Path
    sums: Mapping[str, Weight]
    dataset: str = ""
    chunks: int = 0

    def covers(self, tensor: str, shape: tuple[int, ...]) -> bool:
        """Raises if its entry is for another shape."""
        if tensor not in self.sums:
            return False
        found, needed = prod(self.sums[tensor].shape), prod(shape[:-2]) * shape[-1]
        # A tied embedding's entry, or a look-up's, need not be for its columns.
        if found != needed and "token_embd" not in tensor:
            raise ModelError(
                f"{self.path} has {found:,} values for {tensor}, which needs {needed:,}; "
                "it was made for another model"
            )
        return found == needed

    def of(self, tensor: str, columns: int) -> Array:
        """A row for each expert, with a mean near 1. One that no token reached has equal values."""
        sums = self.sums[tensor].floats().reshape(-1, columns).astype(np.float64)
        if not (np.isfinite(sums).all() and sums.min() >= 0):
            raise ModelError(f"{self.path} is damaged: {tensor} has a negative or infinite value")
        means = sums.mean(axis=1, keepdims=True)
        shares = np.divide(sums, means, out=np.ones_like(sums), where=means > 0)
        return np.asarray(np.maximum(shares, _LEAST_IMPORTANCE), np.float32)

    def metadata(self) -> dict[str, Any]:
        keys = {
            "file": os.fsencode(self.path.name).decode(errors="replace"),
            "dataset": self.dataset,
            "entries_count": len(self.sums),
            "chunks_count": self.chunks if 0 < self.chunks < 1 << 32 else 0,
        }
        return {f"quantize.imatrix.{key}": value for key, value in keys.items() if value}


def read_importance(path: str | os.PathLike[str]) -> Importance:
    """Either form. Counts are not read, as only the ratios within one matrix matter."""
    path = Path(path).absolute()
    if not path.is_file():
        raise ModelError(f"{path}: no such file; llama-imatrix makes an importance matrix")
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                return _read_older(path, file)
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror}") from error
    gguf = read_gguf(path)
    sums = {
        name.removesuffix(".in_sum2"): weight
        for name, weight in gguf.weights.items()
        if name.endswith(".in_sum2")
    }
    if not sums:
        raise ModelError(f"{path} is a GGUF file, but not an importance matrix")
    dataset = next(iter(gguf.metadata.strings("imatrix.datasets", [])), "")
    return Importance(path, sums, dataset, gguf.metadata.integer("imatrix.chunk_count", 0))


def _read_older(path: Path, file: io.BufferedReader) -> Importance:
    status = os.fstat(file.fileno())

    def count(least: int, most: int) -> int:
        data = file.read(4)
        if len(data) < 4 or not least <= (number := struct.unpack("<i", data)[0]) <= most:
            raise ModelError(f"{path} is not an importance matrix, or is cut short")
        return int(number)

    def text(least: int, most: int) -> str:
        return file.read(count(least, most)).decode(errors="replace")

    file.seek(0)
    sums = {}
    for _ in range(count(1, status.st_size)):
        name = text(1, MAX_NAME_BYTES)
        count(0, 1 << 31)  # The calls.
        size = count(1, (status.st_size - file.tell() - 4) // 4)
        source = FileRange(str(path), file.tell(), FileRange.stamp_of(status))
        sums[name] = Weight(name, DType.F32, (size,), source)
        file.seek(4 * size, os.SEEK_CUR)
    chunks = count(0, 1 << 31) if file.peek(1) else 0
    return Importance(path, sums, text(0, status.st_size) if file.peek(1) else "", chunks)
