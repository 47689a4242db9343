"""uvicorn's HTTP, with a time limit on a client that stops sending or reading."""

import asyncio
import sys
from time import monotonic

from httptools import HttpParserUpgrade, HttpRequestParser
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

TIMEOUT_SECONDS = 30
# Once the server is closing, a stalled client gets no more than this.
CLOSING_SECONDS = 5
_LOOKS = 10


class Connection(HttpToolsProtocol):
    """A request must arrive whole in `timeout` seconds, and a response may stall no longer."""

    timeout: float = TIMEOUT_SECONDS

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._awaited_since: float | None = monotonic()
        self._unsent, self._moved_at = 0, monotonic()
        self._look()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        # Any bytes stop uvicorn's timer for an idle connection, even those that start no request.
        if self.cycle is None or self.cycle.response_complete:
            self._awaited_since = self._awaited_since or monotonic()
        self._received = data
        super().data_received(data)
        self._received = b""

    def _should_upgrade(self) -> bool:
        return any(name == b"upgrade" for name, _ in self.headers)

    def handle_websocket_upgrade(self) -> None:
        """Declines any upgrade, by reading the request again without it.

        Java's client offers HTTP/2 in this way, and the parser would skip the request's body.
        """
        stopped = sys.exception()
        assert isinstance(stopped, HttpParserUpgrade)
        lines = [b"%s %s HTTP/1.1" % (self.parser.get_method(), self.url)]
        lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = HttpRequestParser(self)
        self.data_received(b"\r\n".join([*lines, b"", self._received[stopped.args[0] :]]))

    def on_message_begin(self) -> None:
        self._awaited_since = self._awaited_since or monotonic()
        super().on_message_begin()

    def on_message_complete(self) -> None:
        self._awaited_since = None
        super().on_message_complete()

    def resume_writing(self) -> None:
        self._moved_at = monotonic()
        super().resume_writing()

    def shutdown(self) -> None:
        self.timeout = min(self.timeout, CLOSING_SECONDS)
        super().shutdown()

    def _look(self) -> None:
        now, unsent = monotonic(), self.transport.get_write_buffer_size()
        if not unsent or unsent < self._unsent:
            self._moved_at = now
        self._unsent = unsent
        self._timer = self.loop.call_later(min(self.timeout / _LOOKS, 1), self._look)
        if now - min(self._moved_at, self._awaited_since or now) > self.timeout:
            self.transport.abort()
