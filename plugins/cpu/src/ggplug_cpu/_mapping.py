"""A file that is mapped so that a change to it is an error, never a crash or a wrong answer."""

import errno
import mmap
import os
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ggplug.backend import ModelError, OutOfMemory
from ggplug.graph import FileRange, Weight
from ggplug_cpu._native import ffi, lib


class MappedFile:
    """It follows the open file, not the path. It is unmapped when the last reference goes."""

    def __init__(self, source: FileRange) -> None:
        self._path = source.path
        try:
            with Path(source.path).open("rb") as file:
                source.require_unchanged(status := os.fstat(file.fileno()))
                pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                self._descriptor = os.dup(file.fileno())
        except (OSError, ValueError) as error:
            if getattr(error, "errno", None) == errno.ENOMEM:
                raise OutOfMemory(f"there is no room to map {self._path}; see ulimit -v") from error
            cause = getattr(error, "strerror", error)
            raise ModelError(f"cannot map {self._path}: {cause}") from error
        self._stamp, self._is_spoiled = FileRange.stamp_of(status), False
        self._bytes = ffi.from_buffer("uint8_t[]", pages)
        self._guard = lib.ggplug_guard(self._bytes, len(pages))
        # At exit a daemon thread may still be reading it.
        weakref.finalize(self, _release, self._guard, self._descriptor, self._bytes).atexit = False
        if not self._guard:
            raise OutOfMemory(f"there is no room to map {self._path}")

    def address(self, offset: int, nbytes: int) -> Any:
        if offset + nbytes > len(self._bytes):
            raise ModelError(f"{self._path} was cut short")
        return self._bytes + offset

    def require_unchanged(self) -> None:
        """Call it after reading. A write changes the file's time before it changes its bytes."""
        self._is_spoiled |= FileRange.stamp_of(os.fstat(self._descriptor)) != self._stamp
        if self._is_spoiled:
            raise ModelError(f"{self._path} has changed while it was mapped; load it again")
        if lib.ggplug_has_faulted(self._guard):
            raise ModelError(f"the system could not read a part of {self._path}; load it again")


class MappedFiles:
    """Each is mapped when the first of its weights is asked for."""

    def __init__(self) -> None:
        self._files: dict[str, MappedFile] = {}

    def __iter__(self) -> Iterator[MappedFile]:
        return iter(self._files.values())

    def address(self, weight: Weight) -> Any:
        source = weight.source
        assert isinstance(source, FileRange)
        if source.path not in self._files:
            self._files[source.path] = MappedFile(source)
        return self._files[source.path].address(source.offset, weight.nbytes)


def _release(guard: Any, descriptor: int, mapping: Any) -> None:
    """It holds the mapping, so that no other can take its addresses while they are guarded."""
    if guard:
        lib.ggplug_unguard(guard)
    os.close(descriptor)
