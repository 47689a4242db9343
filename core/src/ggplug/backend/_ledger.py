"""What a device holds: each handle with its size, and the way to release it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ggplug.errors import OutOfMemory


class Held(ExitStack):
    """A handle. Freeing it runs its callbacks, and `value` is the device's own."""

    def __init__(self, nbytes: int) -> None:
        super().__init__()
        self.nbytes = nbytes
        self.value: Any = None


class Ledger:
    """Gives a device its `allocated`, `free` and `close`."""

    def __init__(self, limit: int | None = None) -> None:
        self._limit = limit
        self._held: dict[Held, None] = {}
        self.total = 0

    @contextmanager
    def taking(self, nbytes: int) -> Iterator[Held]:
        """A new handle to fill. If that fails, what it has so far is released."""
        if self._limit is not None and nbytes > (free := self._limit - self.total):
            raise OutOfMemory(f"{nbytes:,} bytes are needed and {free:,} are free")
        held = Held(nbytes)
        try:
            yield held
        except BaseException:
            held.close()
            raise
        self._held[held] = None
        self.total += nbytes

    def free(self, handle: object) -> None:
        if isinstance(handle, Held) and handle in self._held:
            del self._held[handle]
            self.total -= handle.nbytes
            handle.close()
            handle.value = None

    def close(self) -> None:
        for held in self:
            self.free(held)

    def __iter__(self) -> Iterator[Held]:
        """In the order to free them: the newest first, since it may use older ones."""
        return reversed([*self._held])

    def __contains__(self, handle: object) -> bool:
        return handle in self._held
