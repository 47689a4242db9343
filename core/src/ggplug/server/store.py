"""The conversations that a later request may go on from, by the id of their last response."""

import json
import threading
from collections import Counter
from typing import Any

MAX_BYTES = 64 << 20
_OVERHEAD_BYTES = 512


class Store:
    """In memory. The client that holds the most loses its oldest first. Threads may share it."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._room, self._lock = max_bytes, threading.Lock()
        self._clients: dict[str, dict[str, str]] = {}
        self._sizes = Counter[str]()

    def get(self, client: str, id_: str) -> Any:
        with self._lock:
            return json.loads(self._clients.get(client, {}).get(id_, "null"))

    def put(self, client: str, id_: str, value: Any) -> None:
        text = json.dumps(value)
        with self._lock:
            self._clients.setdefault(client, {})[id_] = text
            self._count(client, len(text) + _OVERHEAD_BYTES)
            while self._room < 0:
                ((largest, _),) = self._sizes.most_common(1)
                own = self._clients[largest]
                self._count(largest, -len(own.pop(next(iter(own)))) - _OVERHEAD_BYTES)
                if not own:
                    del self._clients[largest], self._sizes[largest]

    def _count(self, client: str, size: int) -> None:
        self._sizes[client] += size
        self._room -= size
