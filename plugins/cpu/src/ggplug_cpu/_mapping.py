"""A file that is mapped so that a change to it is an error, never a crash or a wrong answer."""

import weakref
from collections.abc import Iterator
from typing import Any

from ggplug.backend import MappedFile, ModelError, OutOfMemory
from ggplug.graph import FileRange, Weight
from ggplug_cpu._native import ffi, lib


class GuardedFile(MappedFile):
    """A read past its end gives zeros, and is reported afterwards."""

    def __init__(self, source: FileRange) -> None:
        super().__init__(source)
        self._bytes = ffi.from_buffer("uint8_t[]", self.pages)
        self._guard = lib.ggplug_guard(self._bytes, len(self.pages))
        if not self._guard:
            raise OutOfMemory(f"there is no room to map {self.path}")
        # At exit a daemon thread may still be reading it.
        weakref.finalize(self, _release, self._guard, self._bytes).atexit = False

    def address(self, offset: int, nbytes: int) -> Any:
        self.require_bytes(offset + nbytes)
        return self._bytes + offset

    def require_unchanged(self) -> None:
        super().require_unchanged()
        if lib.ggplug_has_faulted(self._guard):
            raise ModelError(f"the system could not read a part of {self.path}; load it again")


class MappedFiles:
    """Each is mapped when the first of its weights is asked for."""

    def __init__(self) -> None:
        self._files: dict[str, GuardedFile] = {}

    def __iter__(self) -> Iterator[GuardedFile]:
        return iter(self._files.values())

    def address(self, weight: Weight) -> Any:
        source = weight.source
        assert isinstance(source, FileRange)
        if source.path not in self._files:
            self._files[source.path] = GuardedFile(source)
        return self._files[source.path].address(source.offset, weight.nbytes)


def _release(guard: Any, mapping: Any) -> None:
    """It holds the mapping, so that no other can take its addresses while they are guarded."""
    lib.ggplug_unguard(guard)
