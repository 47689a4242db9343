"""A file whose weights a device reads in place."""

import errno
import mmap
import os
import weakref
from pathlib import Path

from ggplug.errors import ModelError, OutOfMemory
from ggplug.graph import FileRange


class MappedFile:
    """It follows the open file, not the path. `pages` is unmapped when its last reference goes."""

    def __init__(self, source: FileRange) -> None:
        self.path = source.path
        try:
            with Path(source.path).open("rb") as file:
                source.require_unchanged(status := os.fstat(file.fileno()))
                self.pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                self._descriptor = os.dup(file.fileno())
        except (OSError, ValueError) as error:
            if getattr(error, "errno", None) == errno.ENOMEM:
                raise OutOfMemory(f"there is no room to map {self.path}; see ulimit -v") from error
            cause = getattr(error, "strerror", error)
            raise ModelError(f"cannot map {self.path}: {cause}") from error
        # At exit a daemon thread may still be reading it.
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._stamp, self._is_spoiled = FileRange.stamp_of(status), False

    def require_bytes(self, count: int) -> None:
        if count > len(self.pages):
            raise ModelError(f"{self.path} was cut short")

    def require_unchanged(self) -> None:
        """Call it after reading. A write changes the file's time before it changes its bytes."""
        self._is_spoiled |= FileRange.stamp_of(os.fstat(self._descriptor)) != self._stamp
        if self._is_spoiled:
            raise ModelError(f"{self.path} has changed while it was mapped; load it again")
