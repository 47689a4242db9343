"""The open devices that models share, and the memory that those models have taken on them."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Self

from ggplug.backend import Device, Memory
from ggplug.backend.discovery import Catalog, Choice
from ggplug.scheduler.dispatch import Dispatcher
from ggplug.scheduler.plan import Plan


class DevicePool:
    """Its models are fitted to one budget, and use one set of each device's threads.

    A device is called by one thread at a time. So a model holds `lock` to load, step or close, and
    stages that run in the background go through `dispatcher`.
    """

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self.dispatcher = Dispatcher()
        self.lock = threading.RLock()
        self.line = threading.RLock()
        """Held while waiting for `lock`, so that a thread that runs step after step lets go."""
        self._opened: dict[str, Device] = {}
        self._closing = ExitStack()
        self._users = 0
        self._claimed: Counter[str] = Counter()

    def __enter__(self) -> Self:
        """For planning and loading a model, while the others wait."""
        with self.line:
            self.lock.acquire()
        self._users += 1
        try:
            self.dispatcher.drain()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._leave()
        finally:
            self.lock.release()

    def join(self, owned: ExitStack) -> None:
        """Keeps the devices open until `owned` closes. The last user closes them."""
        self._users += 1
        owned.callback(self._leave)

    def open(self, choice: Choice) -> Device:
        if choice.name not in self._opened:
            self._opened[choice.name] = device = choice.open()
            self._closing.callback(device.close)
        return self._opened[choice.name]

    def claim(self, plan: Plan, owned: ExitStack) -> None:
        """Counts the plan's memory as taken until `owned` closes."""
        sizes = {name: share.nbytes for name, share in plan.shares.items()}
        self._claimed.update(sizes)
        owned.callback(self._claimed.subtract, sizes)

    @property
    def is_taken(self) -> bool:
        """Whether any model holds some of the memory."""
        return any(self._claimed.values())

    @contextmanager
    def as_if_empty(self) -> Iterator[None]:
        """For planning only, inside `with pool`."""
        claimed, self._claimed = self._claimed, Counter()
        try:
            yield
        finally:
            self._claimed = claimed

    def memory(self, name: str) -> Memory:
        """A device's, less what the pool's models have taken. All host devices share one RAM."""
        listed = self._listed(name)
        taken = sum(
            nbytes
            for other, nbytes in list(self._claimed.items())  # Another model may be loading.
            if other == name or (listed.is_host and self._listed(other).is_host)
        )
        return replace(listed, free=max(listed.free - taken, 0))

    def _listed(self, name: str) -> Memory:
        return self.catalog.choice(name).info.memory

    def _leave(self) -> None:
        self._users -= 1
        if not self._users:
            self._opened.clear()
            self._closing.close()
