"""Gives a request the model that it names, and answers the routes that are about the models."""

import asyncio
import time
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import asynccontextmanager
from typing import Any

from fastapi import Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import ClientDisconnect

from ggplug.server.access import Access
from ggplug.server.body import Bodies, disconnected, json_response
from ggplug.server.errors import Refusal, error_response
from ggplug.server.metrics import Metrics
from ggplug.server.models import Entry, Hold, Models
from ggplug.server.places import Places
from ggplug.server.protocols import llama_server
from ggplug.server.protocols.exchange import Json
from ggplug.server.protocols.request import Body

_NAME_BODY_BYTES = 32 << 10


class Chooser:
    def __init__(self, models: Models, access: Access, places: Places, metrics: Metrics) -> None:
        self._models, self._access, self._places, self._metrics = models, access, places, metrics
        self._bodies, self._started = Bodies(_NAME_BODY_BYTES), int(time.time())
        self._listing, self._listings = asyncio.Lock(), 0

    async def entry(self, request: Request, name: Any = "") -> Entry:
        """That of the name, or else of `?model=`. It loads nothing."""
        if self._models.only:
            return self._models.only
        if not (isinstance(name := name or request.query_params.get("model"), str) and name):
            raise Refusal("give model, as one of the names in /v1/models", param="model")
        known = self._models.find(name)
        if not known or known.status in ("unloaded", "sleeping"):
            await self._refresh()  # It may have just been pulled, to another path.
        if not (entry := self._models.find(name)):
            message = f"there is no model {name!r:.200} here; /v1/models lists those that are"
            raise Refusal(message, 404, "model_not_found", "model")
        return entry

    @asynccontextmanager
    async def held(self, request: Request, name: Any = "") -> AsyncIterator[Hold]:
        """The model, loaded. Read the body first. A hold that gets replies is yours to release."""
        entry = await self.entry(request, name)
        self._require_loadable(request, entry)
        hold = await self._hold(request, entry)
        try:
            yield hold
        finally:
            if hold.replies is None:
                self._models.release(hold)

    async def cards(self, request: Request) -> Response:
        self._access.client(request)
        await self._refresh()
        cards = [*map(self._card, self._models.listed.values())]
        return json_response({"object": "list", "data": cards})

    async def card(self, request: Request, name: str) -> Response:
        self._access.client(request)
        if (only := self._models.only) and name != only.offer.name:
            raise Refusal(f"the model here is {only.offer.name}", 404, "model_not_found")
        return json_response(self._card(await self.entry(request, name)))

    async def load(self, request: Request) -> Response:
        self._models.release(await self._hold(request, await self._entry_in_body(request)))
        return json_response({"success": True})

    async def unload(self, request: Request) -> Response:
        await asyncio.wrap_future(self._models.unload(await self._entry_in_body(request)))
        return json_response({"success": True})

    async def props(self, request: Request) -> Response:
        """It loads a model that is not loaded, but neither wakes one nor keeps one awake."""
        self._access.client(request)
        models = self._models
        if not (models.only or request.query_params.get("model")):
            return json_response(llama_server.router_props(models.most, models.autoload))
        entry = await self.entry(request)
        if served := entry.served:
            return json_response(llama_server.props(served))
        if entry.is_asleep:
            return json_response(entry.props | {"is_sleeping": True})
        async with self.held(request) as hold:
            return json_response(llama_server.props(hold.served))

    async def plan(self, request: Request) -> Response:
        """It neither loads a model nor keeps one loaded."""
        self._access.client(request)
        entry = await self.entry(request)
        if not (served := entry.served):
            raise Refusal(f"{entry.offer.name} is not loaded", 400, "model_not_loaded", "model")
        return json_response(await asyncio.to_thread(served.model.placement))

    async def health(self) -> Response:
        for entry in self._models.listed.values():
            if (served := entry.served) and (lost := served.model.status().lost):
                return error_response(lost)
        return json_response({"status": "ok"})

    async def metrics(self, request: Request) -> Response:
        self._access.client(request)
        is_of_one = self._models.only or request.query_params.get("model")
        name = (await self.entry(request)).offer.name if is_of_one else None
        return Response(self._metrics.text(name), media_type=CONTENT_TYPE_LATEST)

    async def _refresh(self) -> None:
        """All who come during one listing share the next, since each reads many folders."""
        begun = self._listings
        async with self._listing:
            if self._listings == begun:
                self._listings += 1
                await asyncio.to_thread(self._models.refresh)

    async def _entry_in_body(self, request: Request) -> Entry:
        self._access.client(request)
        if self._models.only:
            raise Refusal("this server has one model; for several, start it without -m and -hf")
        async with self._bodies.read(request) as data:
            return await self.entry(request, Body.parse(data).model)

    def _require_loadable(self, request: Request, entry: Entry) -> None:
        given = request.query_params.get("autoload")
        loads = given in ("true", "1") if given else self._models.autoload
        is_absent = entry.status == "unloaded" or self._models.is_leaving(entry)
        if is_absent and not (loads or self._models.only):
            message = f"{entry.offer.name} is not loaded; POST /models/load loads it"
            raise Refusal(message, 400, "model_not_loaded", "model")

    async def _hold(self, request: Request, entry: Entry) -> Hold:
        """A request that waits for its model takes a place, until its client leaves."""
        if hold := self._models.hold_now(entry):
            return hold
        with self._places.reserved(1):
            waiter = self._models.hold(entry)
            ready, gone = asyncio.wrap_future(waiter), asyncio.create_task(disconnected(request))
            try:
                await asyncio.wait((ready, gone), return_when=asyncio.FIRST_COMPLETED)
                if not ready.done():
                    raise ClientDisconnect
                return ready.result()
            except BaseException:
                waiter.add_done_callback(self._release_unused)
                raise
            finally:
                ready.cancel()
                gone.cancel()

    def _release_unused(self, waiter: Future[Hold]) -> None:
        if not (waiter.cancelled() or waiter.exception()):
            self._models.release(waiter.result())

    def _card(self, entry: Entry) -> Json:
        served = entry.served
        sees = served.sees if served else entry.offer.sees
        encodes = "chat" not in served.model.abilities if served else entry.offer.encodes
        return {
            "id": entry.offer.name,
            "object": "model",
            "created": self._started,
            "owned_by": "ggplug",
            "status": {"value": entry.status} | ({"failed": True} if entry.has_failed else {}),
            "architecture": {
                "input_modalities": ["text", "image"] if sees else ["text"],
                "output_modalities": ["embeddings" if encodes else "text"],
            },
        } | ({"meta": {"n_ctx": served.model.context}} if served else {})
