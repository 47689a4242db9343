"""The socket, and uvicorn on it."""

import logging
import os
import signal
import socket
import ssl
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from ggplug.errors import InputError
from ggplug.server.connection import TIMEOUT_SECONDS, Connection

# Longer than clients keep an idle connection, so that none sends a request just as it is closed.
_KEEP_ALIVE_SECONDS = 120


def listen(host: str, port: int) -> socket.socket:
    """Clients may connect at once. They are answered when a server runs on the socket."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError, TypeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot listen there: {cause}; choose another --host or --port") from None
    # Connections inherit this. Without it, a token waits for the client to acknowledge the last.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url(listener: socket.socket, scheme: str = "http") -> str:
    host, port = listener.getsockname()[:2]
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def check_certificate(certificate: str, key: str | None) -> None:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise InputError(
            f"--ssl-cert-file and --ssl-key-file must be a certificate and its key, in PEM and "
            f"without a password: {error.strerror or error}"
        ) from None


def make_server(
    app: ASGIApp,
    timeout: float = TIMEOUT_SECONDS,
    certificate: str | None = None,
    key: str | None = None,
) -> uvicorn.Server:
    """On SIGTERM or SIGINT it takes no more requests, and finishes those that it has."""
    config = uvicorn.Config(
        app,
        http=type("Connection", (Connection,), {"timeout": timeout}),
        log_level="warning",
        access_log=False,
        lifespan="off",
        ws="none",
        ssl_certfile=certificate,
        ssl_keyfile=key,
        proxy_headers=False,  # With them, a client could pass for another and share its cache.
    )
    config.timeout_keep_alive = _KEEP_ALIVE_SECONDS
    return _Server(config)


class _Server(uvicorn.Server):
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        super().handle_exit(sig, frame)
        if self.force_exit:
            # There is nothing to save, and uvicorn would print a traceback for each request.
            os._exit(128 + sig)
        if sig == signal.SIGINT and self.server_state.tasks:
            logging.getLogger("ggplug").warning("finishing the open requests; Ctrl-C ends them")
