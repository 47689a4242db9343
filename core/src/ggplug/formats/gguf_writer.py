"""Writes a GGUF file a few rows at a time, so that it appears whole or not at all."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggplug._progress import Report, progress_bar
from ggplug.errors import InputError, ModelError
from ggplug.formats.atomic import replacing
from ggplug.graph import DType

_ALIGNMENT = 32
_KEY_COUNT_AT = 16


@dataclass(frozen=True)
class PendingWeight:
    """A weight that is made while it is written: `chunks` gives its stored bytes, in order."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    chunks: Iterable[NDArray[Any]]

    @property
    def nbytes(self) -> int:
        return self.dtype.nbytes(prod(self.shape))


def write_gguf(
    out: str | os.PathLike[str],
    metadata: Mapping[str, Any],
    weights: Sequence[PendingWeight],
    *,
    inputs: Iterable[Path] = (),
    progress: bool = False,
) -> None:
    """Writes or replaces `out`, which may not be one of `inputs`.

    A metadata value is a str, bool, int (stored as u32), float (f32), list of str or NumPy array,
    or the bytes of an entry from `stored_entries`.
    """
    try:
        _check_output(Path(out), inputs)
        with (
            replacing(Path(out).resolve()) as partial,
            progress_bar(f"Writing {Path(out).name}", progress, in_bytes=True) as report,
        ):
            _write_header(partial, metadata, weights)
            _append_data(partial, weights, report)
    except OSError as error:
        raise ModelError(f"cannot write {out}: {error.strerror or error}") from error


def _check_output(out: Path, inputs: Iterable[Path]) -> None:
    if not out.exists():
        return
    if not out.is_file():
        raise InputError(f"the output {out} is a folder or a device; give a file's name")
    if any(path.exists() and path.samefile(out) for path in inputs):
        raise InputError(f"the output {out} is one of the input files; give another name")


def _write_header(
    path: Path, metadata: Mapping[str, Any], weights: Sequence[PendingWeight]
) -> None:
    import gguf

    kinds = gguf.GGUFValueType
    scalars = {str: kinds.STRING, bool: kinds.BOOL, int: kinds.UINT32, float: kinds.FLOAT32}
    with closing(gguf.GGUFWriter(path, metadata["general.architecture"])) as writer:
        for key, value in metadata.items():
            if isinstance(value, np.ndarray):
                if value.size:
                    item_kind = kinds[value.dtype.name.upper()]
                    writer.add_key_value(key, value.tolist(), kinds.ARRAY, item_kind)
            elif isinstance(value, list):
                writer.add_array(key, value)
            elif key != "general.architecture" and not isinstance(value, bytes):
                writer.add_key_value(key, value, scalars[type(value)])
        for weight in weights:
            # With any NumPy type but bytes, the writer takes the shape as a count of values.
            stored_type: Any = weight.dtype.value  # The package has no name for the newest.
            writer.add_tensor_info(
                weight.name, weight.shape, np.dtype(np.float32), weight.nbytes, stored_type
            )
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        # The gguf package has no way to take an entry as it is stored.
        assert writer.fout
        (file,), copied = (
            writer.fout,
            [each for each in metadata.values() if isinstance(each, bytes)],
        )
        file.writelines(copied)
        writer.write_ti_data_to_file()
        file.seek(_KEY_COUNT_AT)
        file.write((len(writer.kv_data[0]) + len(copied)).to_bytes(8, "little"))


def _append_data(path: Path, weights: Sequence[PendingWeight], report: Report) -> None:
    done, total = 0, sum(weight.nbytes for weight in weights)
    # The gguf package would want each tensor whole, and reports a full disk without its cause.
    with path.open("ab") as file:
        file.write(bytes(-file.tell() % _ALIGNMENT))
        for weight in weights:
            start = file.tell()
            for chunk in weight.chunks:
                done += file.write(np.ascontiguousarray(chunk).data)
                report(done, total)
            if (written := file.tell() - start) != weight.nbytes:
                raise ModelError(f"{weight.name} needs {weight.nbytes} bytes, but gave {written}")
            file.write(bytes(-file.tell() % _ALIGNMENT))
        file.flush()
        os.fsync(file.fileno())
