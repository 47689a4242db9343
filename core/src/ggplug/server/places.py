"""The limit on the replies that run or wait, over all models."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from weakref import WeakSet

from ggplug.api.reply import Reply
from ggplug.server.errors import Refusal


class Places:
    """For the event loop alone. A reply that is generated holds no place, read or not."""

    def __init__(self, most: int) -> None:
        self.most, self._reserved = most, 0
        self._replies = WeakSet[Reply]()  # A reply would keep an unloaded model's tokenizer.

    @contextmanager
    def reserved(self, count: int) -> Iterator[None]:
        """For a request that has no replies yet."""
        unfinished = sum(not reply.is_generated for reply in self._replies)
        if count and self._reserved + unfinished + count > self.most:
            raise Refusal(
                f"the server is full, at {self.most} replies; try again soon", 429, "queue_full"
            )
        self._reserved += count
        try:
            yield
        finally:
            self._reserved -= count

    def give_to(self, replies: Iterable[Reply]) -> None:
        self._replies.update(replies)
