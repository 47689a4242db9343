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
    for waiter in waiters:
        if waiter and not waiter.done():
            by_loop.setdefault(waiter.get_loop(), []).append(waiter)
    for loop, own in by_loop.items():
        with suppress(RuntimeError):  # The loop is closed.
            loop.call_soon_threadsafe(_resolve, own)


def _resolve(waiters: list[Future[None]]) -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_result(None)
