"""Reads a GGUF file's header: its metadata, and where each weight lies.

Nothing that the file declares is trusted. A weight that comes out of here has a known type, whole
blocks in each row, and bytes of its own inside its file.
"""

import mmap
import os
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ggplug.errors import ModelError
from ggplug.formats.metadata import Metadata
from ggplug.formats.rows import from_paired_codes
from ggplug.formats.shards import shard_names
from ggplug.graph import DType, FileRange, Weight

# Each is several times what the largest published model needs.
MAX_HEADER_BYTES = 256 << 20
MAX_STRING_BYTES = 64 << 20
MAX_NAME_BYTES = 1024
MAX_ENTRIES = 1 << 16  # keys, tensors and nested arrays in one file
MAX_STRINGS = 1 << 21  # in all the arrays of one file
MAX_NESTING = 4
MAX_RANK = 4
MAX_ALIGNMENT = 1 << 20

_DEFAULT_ALIGNMENT = 32
_WINDOW_BYTES, _SHORTEST_RUN = 1 << 16, 256
_STRING, _ARRAY = 8, 9
# Value type -> its code in both `struct` and NumPy.
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
# ggml gave this number up before GGUF. Ollama's first gpt-oss files use it for MXFP4.
_OLLAMA_MXFP4 = 4
_LEGACY_MAGICS = {b"lmgg": "ggml", b"fmgg": "ggmf", b"tjgg": "ggjt", b"algg": "ggla"}


class CutShort(ModelError):
    """A file that lacks its end."""


@dataclass(frozen=True)
class GgufFile:
    """A model's header. The metadata is the first shard's, and the weights are all the shards'."""

    paths: tuple[Path, ...]
    version: int
    metadata: Metadata
    weights: Mapping[str, Weight]
    entries: Mapping[str, tuple[FileRange, int]] = field(default_factory=dict, repr=False)
    """Where each key starts, and its bytes together with its value's."""


def read_gguf(path: str | os.PathLike[str]) -> GgufFile:
    """Reads a file, or a split model given any of its shards. Raises `ModelError` if it is bad."""
    # Links stay unresolved: in the hub's cache only the link has the shard's name.
    named = _read_file(Path(path).absolute())
    return _join_shards(named) if named.metadata.integer("split.count", 1) > 1 else named


def stored_entries(file: GgufFile) -> dict[str, bytes]:
    """Each key and its value as the file has them. `metadata` drops exact types and stray bytes."""
    return {
        key: Weight(key, DType.I8, (size,), start).read().tobytes()
        for key, (start, size) in file.entries.items()
    }


def _join_shards(named: GgufFile) -> GgufFile:
    (path,) = named.paths
    count = named.metadata.integer("split.count")
    paths = tuple(path.with_name(name) for name in shard_names(path.name))
    if len(paths) != count:
        raise ModelError(
            f"{path} is one of {count} shards, but its name does not lead to the others; "
            f"name them NAME-00001-of-{count:05}.gguf and so on"
        )
    if missing := [shard.name for shard in paths if not shard.exists()]:
        listed = ", ".join(missing[:5]) + (", …" if len(missing) > 5 else "")
        raise ModelError(f"{path.parent} lacks {len(missing)} of the {count} shards: {listed}")

    shards = [named if shard == path else _read_file(shard) for shard in paths]
    weights: dict[str, Weight] = {}
    for index, shard in enumerate(shards):
        place = shard.metadata.integer("split.no", -1), shard.metadata.integer("split.count", 1)
        if place != (index, count):
            raise ModelError(f"{paths[index]} is not shard {index + 1} of {count}, as it is named")
        if repeated := weights.keys() & shard.weights.keys():
            raise ModelError(f"{paths[index]} repeats an earlier shard's tensor {min(repeated)!r}")
        weights.update(shard.weights)
    declared = shards[0].metadata.integer("split.tensors.count", len(weights))
    if declared != len(weights):
        raise ModelError(
            f"{paths[0]} declares {declared} tensors, but its shards hold {len(weights)}; "
            "are they from different models?"
        )
    return GgufFile(paths, shards[0].version, shards[0].metadata, weights, shards[0].entries)


def _read_file(path: Path) -> GgufFile:
    try:
        if path.is_dir():
            raise ModelError("this is a folder, not a GGUF file")
        if not path.is_file():
            raise ModelError("this is not a regular file" if path.exists() else "no such file")
        with path.open("rb") as file:
            stamp = FileRange.stamp_of(os.fstat(file.fileno()))
            _check_magic(file.read(64))
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _parse(path, stamp, _Cursor(data))
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror}") from error
    except ModelError as error:
        raise type(error)(f"{path}: {error}") from None


def _check_magic(head: bytes) -> None:
    """Names the things that people mistake for a GGUF file."""
    if not head:
        raise CutShort("the file is empty; download it again")
    if b"GGUF".startswith(head[:4]):
        return
    if head.startswith(b"version https://git-lfs"):
        raise ModelError("this is a Git LFS pointer, not the model; run `git lfs pull`")
    if legacy := _LEGACY_MAGICS.get(head[:4]):
        raise ModelError(f"this is the old {legacy} format; get a GGUF file of the model")
    if head[8:10] == b'{"':
        raise ModelError("this is a safetensors file; give the folder that holds it")
    if head.lstrip().startswith(b"<"):
        raise ModelError("this is an HTML page, not a model; download the file that it links to")
    raise ModelError(f"this is not a GGUF file: it starts with {head[:8]!r}")


def _parse(path: Path, stamp: tuple[int, ...], cursor: "_Cursor") -> GgufFile:
    cursor.skip(len(b"GGUF"))
    version = cursor.integer("I")
    if version and not version & 0xFFFF:
        raise ModelError("this GGUF file is big-endian; convert it with `gguf-convert-endian`")
    if version not in (2, 3):
        raise ModelError(f"this is GGUF version {version}; ggplug reads versions 2 and 3")
    tensor_count, key_count = cursor.integer("Q"), cursor.integer("Q")
    cursor.count_entries(tensor_count, "tensors")
    cursor.count_entries(key_count, "metadata keys")

    values: dict[str, Any] = {}
    places = {}
    for _ in range(key_count):
        start, key = cursor.position, cursor.string(MAX_NAME_BYTES)
        if key in values:
            raise ModelError(f"the metadata key {key!r} appears twice")
        values[key] = cursor.value(cursor.integer("I"))
        places[key] = FileRange(str(path), start, stamp), cursor.position - start
    metadata = Metadata(values)
    alignment = metadata.integer("general.alignment", _DEFAULT_ALIGNMENT)
    if not 0 < alignment <= MAX_ALIGNMENT or alignment.bit_count() != 1:
        raise ModelError(f"the alignment {alignment} is not a power of two up to {MAX_ALIGNMENT}")

    entries = [_tensor_entry(cursor) for _ in range(tensor_count)]
    data_start = cursor.position + -cursor.position % alignment
    weights: dict[str, Weight] = {}
    end, previous = 0, ""
    for offset, name, dtype, shape, is_paired in sorted(entries, key=lambda entry: entry[0]):
        if name in weights:
            raise ModelError(f"the tensor {name!r} appears twice")
        if offset < end:
            raise ModelError(f"the tensors {previous!r} and {name!r} overlap")
        if offset % alignment:
            raise ModelError(f"the tensor {name!r} is not aligned to {alignment} bytes")
        weights[name] = Weight(name, dtype, shape, FileRange(str(path), data_start + offset, stamp))
        if is_paired:
            weights[name] = from_paired_codes(weights[name])
        end, previous = offset + weights[name].nbytes, name
        if data_start + end > cursor.size:
            raise cursor.cut_short(f"the tensor {name!r} of shape {shape}", data_start + end)
    return GgufFile((path,), version, metadata, weights, places)


def _tensor_entry(cursor: "_Cursor") -> tuple[int, str, DType, tuple[int, ...], bool]:
    """A tensor's offset among the data, its name, its type, its shape in NumPy's order, and
    whether its codes are in Ollama's order."""
    name = cursor.string(MAX_NAME_BYTES)
    rank = cursor.integer("I")
    if rank > MAX_RANK:
        raise ModelError(f"the tensor {name!r} has rank {rank}; the limit is {MAX_RANK}")
    shape = tuple(reversed([cursor.integer("Q") for _ in range(rank)])) or (1,)
    if 0 in shape:
        raise ModelError(f"the tensor {name!r} has the empty shape {shape}")
    type_id = cursor.integer("I")
    try:
        dtype = DType.MXFP4 if type_id == _OLLAMA_MXFP4 else DType(type_id)
    except ValueError:
        known = ", ".join(DType.__members__)
        raise ModelError(
            f"the tensor {name!r} has the unknown type {type_id}; the known types are {known}"
        ) from None
    if shape[-1] % dtype.block_size:
        raise ModelError(
            f"the tensor {name!r} has rows of {shape[-1]} values, "
            f"not a multiple of {dtype.name}'s block of {dtype.block_size}"
        )
    return cursor.integer("Q"), name, dtype, shape, type_id == _OLLAMA_MXFP4


class _Cursor:
    """Reads little-endian values in order, within the file and within the limits."""

    def __init__(self, data: mmap.mmap) -> None:
        self._data = data
        self._entries = 0
        self._strings = 0
        self.size = len(data)
        self.position = 0

    def cut_short(self, what: str, end: int) -> ModelError:
        return CutShort(
            f"the file is cut short or damaged: {what} needs {end:,} bytes, "
            f"and there are {self.size:,}; download it again"
        )

    def count_entries(self, count: int, what: str) -> None:
        self._entries += count
        if self._entries > MAX_ENTRIES:
            raise ModelError(
                f"the file declares {count:,} {what}; "
                f"the limit is {MAX_ENTRIES:,} keys, tensors and nested arrays in all"
            )

    def skip(self, count: int) -> int:
        """Moves past `count` bytes, and gives their start."""
        start, self.position = self.position, self.position + count
        if self.position > MAX_HEADER_BYTES:
            raise ModelError(f"the header is longer than the limit of {MAX_HEADER_BYTES:,} bytes")
        if self.position > self.size:
            raise self.cut_short("the header", self.position)
        return start

    def integer(self, code: str) -> int:
        return int(self._number(code))

    def string(self, limit: int) -> str:
        length = self.integer("Q")
        if length > limit:
            raise ModelError(f"a string declares {length:,} bytes; the limit is {limit:,}")
        return self._bytes(length).decode("utf-8", "replace")

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind == _STRING:
            return self.string(MAX_STRING_BYTES)
        if kind != _ARRAY:
            return self._number(_number_code(kind))
        if depth == MAX_NESTING:
            raise ModelError(f"arrays are nested deeper than the limit of {MAX_NESTING}")
        kind, count = self.integer("I"), self.integer("Q")
        if kind == _STRING:
            return self._string_array(count)
        if kind == _ARRAY:
            self.count_entries(count, "nested arrays")
            return [self.value(_ARRAY, depth + 1) for _ in range(count)]
        dtype = np.dtype("<" + _number_code(kind))
        return np.frombuffer(self._bytes(count * dtype.itemsize), dtype)

    def _bytes(self, count: int) -> bytes:
        return self._data[self.skip(count) : self.position]

    def _number(self, code: str) -> Any:
        return struct.unpack("<" + code, self._bytes(struct.calcsize("<" + code)))[0]

    def _string_array(self, count: int) -> list[str]:
        """The vocabulary takes most of the time, so strings are read in bulk where possible."""
        self._strings += count
        if self._strings > MAX_STRINGS:
            raise ModelError(
                f"an array declares {count:,} strings; the limit is {MAX_STRINGS:,} in all"
            )
        strings: list[str] = []
        while left := count - len(strings):
            window = self._data[self.position : self.position + _WINDOW_BYTES]
            run, size = _plain_strings(window, left) if left > _SHORTEST_RUN else ([], 0)
            self.skip(size)
            strings += run
            if len(run) < _SHORTEST_RUN:
                strings += self._any_strings(min(left - len(run), _SHORTEST_RUN))
        return strings

    def _any_strings(self, count: int) -> list[str]:
        """`string` in a loop, with its checks inlined."""
        data, position, length_at = self._data, self.position, struct.Struct("<Q").unpack_from
        safe_end = min(self.size - 8, MAX_HEADER_BYTES, position + MAX_STRING_BYTES)
        strings = []
        if position <= safe_end:
            for _ in range(count):
                start = position + 8
                end = start + length_at(data, position)[0]
                if end > safe_end:
                    break
                strings.append(data[start:end].decode("utf-8", "replace"))
                position = end
        self.position = position
        strings.extend(self.string(MAX_STRING_BYTES) for _ in range(count - len(strings)))
        return strings


def _plain_strings(window: bytes, limit: int) -> tuple[list[str], int]:
    """The first strings in `window` that have 1 to 255 bytes and no NUL, and the bytes they fill.

    Among those, each run of NULs follows the first byte of a length, so all are found at once.
    """
    fields = np.ndarray(max(len(window) - 7, 0), "<u8", window, strides=(1,))
    data = np.frombuffer(window, np.uint8)
    filled = data != 0
    starts = np.flatnonzero(filled[: len(fields)] > filled[1 : len(fields) + 1])[: limit + 1]
    ends = starts + 8 + fields[starts].astype(int)
    count = int(np.logical_and.accumulate(starts == np.append(0, ends[:-1])).sum()) - 1
    if count < 1:
        return [], 0
    size = int(starts[count])
    text = data[:size].copy()
    text[starts[:count]] = 0
    text = text[filled[:size]]
    if size - len(text) != 7 * count:
        return [], 0
    return text.tobytes().decode("utf-8", "replace").split("\0")[1:], size


def _number_code(kind: int) -> str:
    if kind not in _NUMBERS:
        raise ModelError(f"a metadata value has the unknown type {kind}")
    return _NUMBERS[kind]
