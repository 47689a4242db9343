"""Keeps compiled parts on disk, for devices whose compiler is slow."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from functools import partial
from hashlib import sha256
from pathlib import Path

from ggplug.backend._work import Part
from ggplug.errors import InputError
from ggplug.graph import FileRange

FORMAT_VERSION = 1


def cache_folder(backend: str) -> Path:
    """A folder of the backend's own in ggplug's cache. Users may delete it at any time."""
    import platformdirs

    if not re.fullmatch(r"[\w-]+", backend):
        raise InputError(f"{backend!r:.60} is no backend's name")
    return (
        platformdirs.user_cache_path("ggplug", appauthor=False)
        / f"parts-{FORMAT_VERSION}"
        / backend
    )


def part_key(part: Part, *versions: str) -> str:
    """A name that changes with the part, with its weights' files, and with the `versions`."""
    digest = sha256()
    for word in _words((part, versions)):
        digest.update(len(word).to_bytes(8) + word)
    return digest.hexdigest()


def compiled_once(path: Path, compile: Callable[[Path], object]) -> Path:
    """Has `compile` write the file or the folder, unless it is there. No one sees half of it."""
    import tempfile

    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as staging:
            compile(draft := Path(staging, path.name))
            try:
                draft.replace(path)
            except OSError:
                if not path.exists():  # Otherwise another process was quicker.
                    raise
    return path


def write_whole(path: Path, data: bytes) -> None:
    """Writes atomically: another process sees the old file or the new one."""
    import tempfile

    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        Path(folder, path.name).write_bytes(data)
        Path(folder, path.name).replace(path)


def _words(value: object) -> Iterator[bytes]:
    if isinstance(value, FileRange):
        stamp = value.stamp or FileRange.stamp_of(Path(value.path).stat())
        yield repr((os.path.realpath(value.path), value.offset, stamp)).encode()
    elif is_dataclass(value):
        yield type(value).__qualname__.encode()
        yield from _words([getattr(value, field.name) for field in fields(value)])
    elif isinstance(value, Mapping | list | tuple):
        yield b"%d" % len(value)
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _words(item)
    elif isinstance(value, partial):
        yield from _words((value.func, value.args, value.keywords))
    elif callable(value) and hasattr(value, "__qualname__"):  # Its repr would have its address.
        yield value.__qualname__.encode()
    else:
        yield value if isinstance(value, bytes) else repr(value).encode()
