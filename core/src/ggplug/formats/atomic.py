"""Writes a file whole or not at all."""

import errno
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

# Seconds between tries at a rename on Windows.
_PAUSES = (0.05, 0.2, 0.5, 1, 0)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A private file beside `path`, which takes its place if the block finishes.

    Such files that a killed process left in that folder are deleted.
    """
    for other in path.parent.glob(f"ggplug-{'[0-9a-f]' * 32}.partial"):
        with suppress(OSError):
            with other.open("r+b") as file:
                _claim(file)
            other.unlink()
    partial = path.with_name(f"ggplug-{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            with suppress(OSError):  # Where locking fails, no file is deleted as a leftover.
                _claim(file)
            yield partial
            if sys.platform == "win32":
                file.close()
            put_in_place(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def put_in_place(partial: Path, path: Path) -> None:
    """Renames a file that was just written and closed."""
    if sys.platform != "win32":
        partial.replace(path)
        return
    # Windows cannot rename an open file, and a virus scanner opens each new one for a moment.
    for pause in _PAUSES:
        with suppress(PermissionError):
            partial.replace(path)
            return
        time.sleep(pause)
    raise PermissionError(errno.EACCES, "access is denied; another program may have it open", path)


def _claim(file: BinaryIO) -> None:
    """Locks the file, or fails if it is locked. Windows cannot delete an open file anyway."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
