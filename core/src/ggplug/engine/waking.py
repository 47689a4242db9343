"""Wakes the tasks that wait for replies, from any thread."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Future


def wake(waiters: Iterable[Future[None] | None]) -> None:
    """Calls each event loop once, since every call may hand it the interpreter."""
    by_loop: dict[AbstractEventLoop, list[Future[None]]] = {}
    for it in waiters:
        if it and not it.done():
            by_loop.setdefault(it.get_loop(), []).append(it)
    for loop, own in by_loop.items():
        with suppress(RuntimeError):  # The loop is closed.
            loop.call_soon_threadsafe(_resolve, own)


def _resolve(waiters: list[Future[None]]) -> None:
    for it in waiters:
        if not it.done():
            it.set_result(None)
