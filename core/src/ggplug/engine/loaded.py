"""A model on its devices, whose users take turns."""

import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Self

from ggplug.backend import Device
from ggplug.engine.checks import require_integer
from ggplug.errors import InputError
from ggplug.models import StepGraph
from ggplug.scheduler import Program
from ggplug.scheduler.pool import DevicePool

if TYPE_CHECKING:
    from ggplug.engine.startup import Planned


class Loaded:
    """Threads, and the other models of its pool, take turns. Closing it closes `owned`."""

    vocabulary: int
    planned: "Planned"

    def __init__(
        self,
        program: Program,
        step: StepGraph,
        context: int,
        devices: Mapping[str, Device],
        pool: DevicePool,
        owned: ExitStack,
    ) -> None:
        self.program = program
        self.step = step
        self.context = context
        self.devices = devices
        self._lock, self._line = pool.lock, pool.line
        self._user: int | None = None
        self._closing = False
        self._close = weakref.finalize(self, owned.close)
        # At exit a daemon thread may still be inside a kernel, and the system frees it all anyway.
        self._close.atexit = False

    def checked(self, tokens: Iterable[int]) -> list[int]:
        ids = list(tokens)
        for token in ids:
            if type(token) is not int or not 0 <= token < self.vocabulary:
                require_integer("a token id", token, 0, self.vocabulary - 1)
        return list(map(int, ids))

    def close(self) -> None:
        self._closing = True
        with self._lock:
            if self._user is None:
                self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def in_turn(self, work: Callable[[], None]) -> None:
        """Does work that uses the devices or the model's state.

        A signal handler can call in on the thread whose turn it is. Its `close` has to wait.
        Context managers written in Python are avoided, since Ctrl-C can skip their exits.
        """
        if self._user == (me := threading.get_ident()):
            raise InputError("the model was called from inside one of its own steps")
        try:
            # Locks are not fair. This way, a thread that runs step after step lets a waiter in.
            with self._line:
                self._lock.acquire()
            self._user = me
            if not self._close.alive:
                raise InputError("the model is closed")
            work()
        except BaseException:
            if self._user == me:
                self._forget()  # No one knows how far the step got.
            raise
        finally:
            if self._user == me:
                self._user = None
            try:  # noqa: SIM105
                self._lock.release()
            except RuntimeError:  # Ctrl-C came while it waited.
                pass
            if self._closing:
                self.close()

    def _forget(self) -> None:
        """Drops what a step that failed may have spoiled."""
