"""The models that a server offers: which are loaded, who waits for one, and which makes room.

One thread does all loading and unloading, in the order in which models were asked for.
"""

import gc
import logging
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from ggplug.api.reply import Reply
from ggplug.errors import Crowded, Error
from ggplug.server.errors import Refusal
from ggplug.server.protocols.llama_server import props
from ggplug.server.served import Served
from ggplug.server.store import Store

# Nothing announces the end of a reply that nobody reads, or of a model's idle time.
_LOOK_SECONDS = 0.2
# A load cannot be stopped, and one that converts its model takes minutes.
_CLOSING_SECONDS = 5

log = logging.getLogger("ggplug")


@dataclass(frozen=True)
class Offer:
    """A model that a request may name."""

    name: str
    open: Callable[[], AbstractContextManager[Served]] = field(compare=False)
    """Loads it, or raises `Crowded`."""
    check: Callable[[], object] = field(default=lambda: None, compare=False)
    """Raises if its files are of no use, before any other model has made room for it."""
    sees: bool = False
    encodes: bool = False
    version: Hashable = None
    """Changes when its files do."""


@dataclass(eq=False)
class Hold:
    """Keeps a model loaded for one request: until it is released, or its replies are generated."""

    served: Served
    entry: "Entry"
    replies: Sequence[Reply] | None = None

    @property
    def is_busy(self) -> bool:
        return self.replies is None or not all(reply.is_generated for reply in self.replies)


@dataclass(eq=False)
class Entry:
    """What is known of an offer, loaded or not. Only `Models` changes it."""

    offer: Offer
    served: Served | None = None
    is_asleep: bool = False
    has_failed: bool = False
    loads: int = 0
    used_at: float = 0
    holds: set[Hold] = field(default_factory=set)
    waiters: list[Future[Hold]] = field(default_factory=list)
    unloaded: list[Future[None]] = field(default_factory=list)
    """While there are any, it takes no more requests, and is unloaded once it is idle."""
    scales: dict[str, dict[int, float]] = field(default_factory=dict)
    props: dict[str, Any] = field(default_factory=dict)
    """From its last load, to show while it sleeps."""
    owned: ExitStack = field(default_factory=ExitStack)

    @property
    def status(self) -> Literal["loaded", "loading", "sleeping", "unloaded"]:
        if self.served:
            return "loaded"
        return "loading" if self.waiters else "sleeping" if self.is_asleep else "unloaded"

    @property
    def is_idle(self) -> bool:
        return not any(hold.is_busy for hold in self.holds)


class Models:
    """Loads and unloads inside a `with` block. Threads may share it.

    Args:
        offers: Lists the models anew. A single offer is loaded at once, and answers to any name.
        most: How many may be loaded at a time, or 0 for any number.
        sleep_seconds: A model that has been idle for so long is unloaded.
        autoload: Whether a request that does not say loads its model.
    """

    def __init__(
        self,
        offers: Offer | Callable[[], Iterable[Offer]],
        *,
        most: int = 0,
        sleep_seconds: float | None = None,
        autoload: bool = True,
    ) -> None:
        self.only = Entry(offers) if isinstance(offers, Offer) else None
        self.most, self.autoload = most, autoload
        self._offers, self._sleep_seconds = offers, sleep_seconds
        self.listed = {self.only.offer.name: self.only} if self.only else {}
        """By name. It is replaced and never changed, so any thread may read it."""
        self._store = Store()  # A conversation may go on with another model.
        self._loaded: list[Entry] = []
        self._queue: list[Entry] = []
        self._making_room: Entry | None = None
        self._is_closing = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._keep, name="ggplug models", daemon=True)

    def __enter__(self) -> Self:
        self.refresh()
        if self.only:
            self._load(self.only)
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        with self._changed:
            self._is_closing = True
            self._changed.notify()
        self._thread.join(_CLOSING_SECONDS)
        if not self._thread.is_alive():  # Otherwise it has the devices until the process ends.
            for entry in self._loaded:
                entry.owned.close()

    def refresh(self) -> None:
        """Lists them again, one caller at a time. A model that has changed or gone is unloaded."""
        if isinstance(self._offers, Offer):
            return
        offers = {offer.name: offer for offer in self._offers()}
        with self._changed:
            for name, entry in self.listed.items():
                if entry.offer != offers.get(name):
                    self.unload(entry)
                    entry.offer, entry.has_failed = offers.get(name, entry.offer), False
            self.listed = {name: self.listed.get(name) or Entry(offers[name]) for name in offers}

    def find(self, name: str) -> Entry | None:
        """As in Ollama, a name may leave out the tag `latest`."""
        return self.only or self.listed.get(name) or self.listed.get(f"{name}:latest")

    def hold_now(self, entry: Entry) -> Hold | None:
        """None unless the model is loaded, and not on its way out."""
        with self._changed:
            served = None if self.is_leaving(entry) else entry.served
            return self._new_hold(entry, served) if served else None

    def is_leaving(self, entry: Entry) -> bool:
        return bool(entry.unloaded) or entry is self._making_room

    def hold(self, entry: Entry) -> Future[Hold]:
        """Joins the queue. Cancelling leaves it."""
        with self._changed:
            entry.waiters.append(waiter := Future[Hold]())
            self._queue += [entry] * (entry not in self._queue)
            self._changed.notify()
        return waiter

    def release(self, hold: Hold) -> None:
        with self._changed:
            hold.entry.holds.discard(hold)
            hold.entry.used_at = time.monotonic()
            self._changed.notify()

    def unload(self, entry: Entry) -> Future[None]:
        """Its replies in progress are finished first."""
        unloaded = Future[None]()
        unloaded.set_running_or_notify_cancel()
        with self._changed:
            entry.is_asleep = False
            if entry in self._loaded:
                entry.unloaded.append(unloaded)
                self._changed.notify()
            else:
                unloaded.set_result(None)
        return unloaded

    def _keep(self) -> None:
        while not self._is_closing:
            with self._changed:
                due = next(filter(self._is_due, self._loaded), None)
                wanted = next((entry for entry in self._queue if not entry.unloaded), None)
                if due:
                    due.is_asleep = not due.unloaded
                    self._withdraw(due)
                elif not (wanted or self._is_closing):
                    is_timed = self._sleep_seconds or any(own.unloaded for own in self._loaded)
                    self._changed.wait(_LOOK_SECONDS if is_timed and self._loaded else None)
            if due:
                self._close(due)
            elif wanted:
                self._admit(wanted)

    def _is_due(self, entry: Entry) -> bool:
        idle_seconds = time.monotonic() - entry.used_at
        is_sleepy = self._sleep_seconds and idle_seconds >= self._sleep_seconds
        return bool(entry.unloaded or (is_sleepy and not entry.waiters)) and entry.is_idle

    def _admit(self, entry: Entry) -> None:
        """Loads it if need be, and answers all who wait for it."""
        failure = None
        try:
            if not entry.served and self._is_wanted(entry):
                entry.offer.check()
                self._load_in_room(entry)
        except BaseException as error:  # A panic in a Rust library is no `Exception`.
            name, is_ours = entry.offer.name, isinstance(error, Error)
            log.error("%s failed to load: %s", name, error, exc_info=not is_ours)
            is_told = is_ours and not self.only  # Flags may name files in any folder.
            failure = f"{name} failed to load: {error if is_told else 'the log has the cause'}"
        with self._changed:
            waiters, entry.waiters, entry.has_failed = entry.waiters, [], bool(failure)
            self._making_room = None
            self._queue.remove(entry)
            for waiter in waiters:
                if entry.served and waiter.set_running_or_notify_cancel():
                    waiter.set_result(self._new_hold(entry, entry.served))
                elif failure and waiter.set_running_or_notify_cancel():
                    waiter.set_exception(Refusal(failure, 500, "model_load_failed", "model"))
                elif not waiter.cancelled():  # It came just after all the others had left.
                    entry.waiters.append(waiter)
            self._queue += [entry] * bool(entry.waiters)

    def _is_wanted(self, entry: Entry) -> bool:
        return not (self._is_closing or all(waiter.cancelled() for waiter in entry.waiters))

    def _load_in_room(self, entry: Entry) -> None:
        while self._is_wanted(entry):
            if not 0 < self.most <= len(self._loaded):
                try:
                    self._load(entry)
                    return
                except Crowded:
                    if not self._loaded:
                        raise
            if leaving := self._next_to_leave(entry):
                self._close(leaving)

    def _next_to_leave(self, wanted: Entry) -> Entry | None:
        """The least recently used idle model, once there is one.

        Meanwhile one model takes no more requests, since under load none might ever be idle.
        """
        with self._changed:
            while self._is_wanted(wanted):
                by_age = sorted(self._loaded, key=lambda own: (not own.unloaded, own.used_at))
                if idle := next((entry for entry in by_age if entry.is_idle), None):
                    self._withdraw(idle)
                    return idle
                self._making_room = self._making_room or by_age[0]
                self._changed.wait(_LOOK_SECONDS)
        return None

    def _load(self, entry: Entry) -> None:
        with ExitStack() as owned:
            served = owned.enter_context((offer := entry.offer).open())
            entry.props = props(served) if self._sleep_seconds else {}
            entry.owned = owned.pop_all()
        with self._changed:
            entry.served = replace(served, store=self._store, scales=entry.scales)
            entry.is_asleep, entry.used_at = False, time.monotonic()
            entry.loads += 1
            self._loaded.append(entry)
            if entry.offer != offer or entry is not self.listed.get(offer.name):
                self.unload(entry)  # The list changed while it loaded.

    def _new_hold(self, entry: Entry, served: Served) -> Hold:
        entry.holds.add(hold := Hold(served, entry))
        entry.used_at = time.monotonic()
        return hold

    def _withdraw(self, entry: Entry) -> None:
        """From here on no request can get it, so it may be closed outside the lock."""
        self._loaded.remove(entry)
        entry.served = None
        entry.holds.clear()
        if entry is self._making_room:
            self._making_room = None

    def _close(self, entry: Entry) -> None:
        try:
            entry.owned.close()
        except Exception:
            log.exception("%s failed to unload", entry.offer.name)
        gc.collect()  # A tokenizer is large, and in a cycle.
        with self._changed:
            while entry.unloaded:
                entry.unloaded.pop().set_result(None)
