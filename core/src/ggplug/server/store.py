"""The conversations that a later request may go on from, by the id of their last response."""

import json
import threading
from collections import Counter
from collections.abc import Sequence
from typing import Any

MAX_BYTES = 64 << 20
_CONVERSATION_BYTES, _ITEM_BYTES = 512, 128


class _Conversations:
    """One client's. Each turn repeats the earlier items, photos and all, so each is kept once."""

    def __init__(self) -> None:
        self.by_id: dict[str, list[str]] = {}
        self.nbytes = 0
        self._items: dict[str, str] = {}
        self._uses = Counter[str]()

    def add(self, id_: str, items: list[str]) -> None:
        self.nbytes += _overhead(items) + sum(len(own) for own in {*items} if not self._uses[own])
        self.by_id[id_] = [self._items.setdefault(item, item) for item in items]
        self._uses.update(self.by_id[id_])

    def drop_oldest(self) -> None:
        items = self.by_id.pop(next(iter(self.by_id)))
        self.nbytes -= _overhead(items)
        self._uses.subtract(items)
        for item in (item for item in {*items} if not self._uses[item]):
            self.nbytes -= len(item)
            del self._items[item], self._uses[item]


def _overhead(items: list[str]) -> int:
    return _CONVERSATION_BYTES + _ITEM_BYTES * len(items)


class Store:
    """In memory. The client that holds the most loses its oldest first. Threads may share it."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._max_bytes, self._lock = max_bytes, threading.Lock()
        self._clients: dict[str, _Conversations] = {}

    def get(self, client: str, id_: str) -> list[Any] | None:
        with self._lock:
            items = own.by_id.get(id_) if (own := self._clients.get(client)) else None
        return None if items is None else [*map(json.loads, items)]

    def put(self, client: str, id_: str, items: Sequence[Any]) -> None:
        texts, clients = [*map(json.dumps, items)], self._clients
        with self._lock:
            clients.setdefault(client, _Conversations()).add(id_, texts)
            while sum(own.nbytes for own in clients.values()) > self._max_bytes:
                largest = max(clients, key=lambda name: clients[name].nbytes)
                clients[largest].drop_oldest()
                if not clients[largest].by_id:
                    del clients[largest]
