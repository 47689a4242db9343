"""What Dawn has compiled, on disk: a file for each key. Its keys name the GPU and the driver."""

from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from ggplug.backend import compiled_once

DIGEST_BYTES = sha256().digest_size


class BlobCache:
    """Any number of processes may share it. Without a writable folder, it only stays empty.

    A file starts with a digest of its key and its value, since a driver trusts what it is given.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def load(self, key: bytes) -> bytes:
        """Empty if there is no sound value."""
        path = self._path(key)
        with suppress(OSError):
            stored = path.read_bytes()
            if stored[:DIGEST_BYTES] == _digest(key, stored[DIGEST_BYTES:]):
                return stored[DIGEST_BYTES:]
            path.unlink()
        return b""

    def store(self, key: bytes, value: bytes) -> None:
        with suppress(OSError):
            compiled_once(self._path(key), lambda new: new.write_bytes(_digest(key, value) + value))

    def _path(self, key: bytes) -> Path:
        return self._folder / sha256(key).hexdigest()[:32]


def _digest(key: bytes, value: bytes) -> bytes:
    return sha256(key + value).digest()
