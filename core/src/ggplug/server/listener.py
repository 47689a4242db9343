"""The socket, and uvicorn on it."""

import socket

import uvicorn
from fastapi import FastAPI

from ggplug.errors import InputError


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


def url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def make_server(app: FastAPI) -> uvicorn.Server:
    """On SIGTERM or SIGINT it takes no more requests, and finishes those that it has."""
    config = uvicorn.Config(app, log_level="warning", access_log=False, lifespan="off", ws="none")
    return uvicorn.Server(config)
