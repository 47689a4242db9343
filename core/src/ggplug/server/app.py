"""The routes, and the limits on what they take."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from ggplug.api.reply import Reply
from ggplug.errors import Error
from ggplug.server.access import Access
from ggplug.server.body import MAX_BODY_BYTES, MAX_IMAGE_BODY_BYTES, Bodies
from ggplug.server.errors import Refusal, error_response
from ggplug.server.metrics import Metrics
from ggplug.server.protocols import anthropic_messages, llama_server, openai_responses, vectors
from ggplug.server.protocols import request as protocol
from ggplug.server.protocols.exchange import Exchange
from ggplug.server.protocols.openai_chat import ChatCompletion
from ggplug.server.protocols.openai_completions import Completion
from ggplug.server.served import Served

B = TypeVar("B", bound=protocol.Body)
Endpoint = Callable[[Request], Awaitable[Response]]

# Each also answers after /v1.
_GENERATING: dict[str, type[protocol.Request]] = {
    "/chat/completions": ChatCompletion,
    "/responses": openai_responses.Responses,
    "/messages": anthropic_messages.Messages,
    "/completion": llama_server.Completion,
    "/infill": llama_server.Infill,
}
_COMPUTING: dict[str, tuple[type[protocol.Body], Callable[[Any, Served, str], Any]]] = {
    "/chat/completions/input_tokens": (ChatCompletion, openai_responses.input_tokens),
    "/responses/input_tokens": (openai_responses.Responses, openai_responses.input_tokens),
    "/messages/count_tokens": (anthropic_messages.Messages, anthropic_messages.count_tokens),
    "/tokenize": (llama_server.Tokenize, llama_server.tokenize),
    "/detokenize": (llama_server.Detokenize, llama_server.detokenize),
    "/embedding": (vectors.Embeddings, vectors.llama_embeddings),
    **dict.fromkeys(("/rerank", "/reranking"), (vectors.Rerank, vectors.rerank)),
    "/apply-template": (ChatCompletion, llama_server.apply_template),
}
_QUICK_BODY_BYTES = 32 << 10  # Checking a longer one on the event loop would hold up the streams.
# Longer bodies go one at a time, since each busy thread makes the engine wait longer for the GIL.
_HEAVY_BODY_BYTES = 256 << 10

log = logging.getLogger("ggplug")


def make_app(served: Served, access: Access, max_replies: int) -> ASGIApp:
    """`max_replies` counts those that run and those that wait."""
    routes = _Routes(served, access, max_replies)
    app = FastAPI(openapi_url=None)
    app.post("/v1/completions")(routes.generating(Completion))
    app.post("/completions")(routes.generating(llama_server.Completion))
    app.post("/v1/embeddings")(routes.computing(vectors.Embeddings, vectors.openai_embeddings))
    app.post("/embeddings")(routes.computing(vectors.Embeddings, vectors.llama_embeddings))
    for prefix in ("/v1", ""):
        for path, request in _GENERATING.items():
            app.post(prefix + path)(routes.generating(request))
        for path, (body, compute) in _COMPUTING.items():
            app.post(prefix + path)(routes.computing(body, compute))
        app.get(f"{prefix}/models")(routes.models)
        app.get(f"{prefix}/models/{{name:path}}")(routes.model)
        app.api_route(f"{prefix}/lora-adapters", methods=["GET", "POST"])(routes.adapters)
        app.get(f"{prefix}/props")(routes.props)
        app.api_route(f"{prefix}/health", methods=["GET", "HEAD"])(routes.health)
        app.get(f"{prefix}/metrics")(routes.metrics)
    for kind in (Error, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, routes.fail)
    return access.guarded(app)


class _Routes:
    """All of it runs on the event loop, so the counts need no lock."""

    def __init__(self, served: Served, access: Access, max_replies: int) -> None:
        self._served = served
        self._access = access
        self._max_replies = max_replies
        self._starting = 0
        self._unfinished: list[Reply] = []
        self._sees = "images" in served.model.abilities
        self._bodies = Bodies(MAX_IMAGE_BODY_BYTES if self._sees else MAX_BODY_BYTES)
        self._heavy_turn = asyncio.Lock()
        # A grammar's trial, an image or a list of texts may take seconds, and must not
        # fill the default pool.
        self._slow_threads = ThreadPoolExecutor(max_replies)
        self._watchers: set[asyncio.Task[None]] = set()
        self._metrics = Metrics(served.model)
        started = int(time.time())
        self._card = {
            "id": served.name,
            "object": "model",
            "created": started,
            "owned_by": "ggplug",
            "meta": {"n_ctx": served.model.context},
        }

    def generating(self, kind: type[protocol.Request]) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            return await self._answer(request, kind)

        return endpoint

    def computing(self, kind: type[B], compute: Callable[[B, Served, str], Any]) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            client = self._access.client(request)
            if kind in (vectors.Embeddings, vectors.Rerank):
                return await self._encode(
                    request, kind, lambda body: compute(body, self._served, client)
                )
            async with self._body(request, kind) as body:
                return await asyncio.to_thread(lambda: _json(compute(body, self._served, client)))

        return endpoint

    async def adapters(self, request: Request) -> Response:
        """What a client sets holds for its own requests alone."""
        client = self._access.client(request)
        if request.method == "POST":
            async with self._bodies.read(request) as data:
                llama_server.set_adapters(data, self._served, client)
        return _json(llama_server.adapters(self._served, client))

    async def props(self, request: Request) -> Response:
        self._access.client(request)
        return _json(llama_server.props(self._served))

    async def models(self, request: Request) -> Response:
        self._access.client(request)
        return JSONResponse({"object": "list", "data": [self._card]})

    async def model(self, request: Request, name: str) -> Response:
        self._access.client(request)
        if name != self._served.name:
            raise Refusal(f"the model here is {self._served.name}", 404, "model_not_found")
        return JSONResponse(self._card)

    async def health(self) -> Response:
        lost = self._served.model.status().lost
        return error_response(lost) if lost else JSONResponse({"status": "ok"})

    async def metrics(self, request: Request) -> Response:
        self._access.client(request)
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def fail(self, request: Request, error: Exception) -> Response:
        headers = None
        if isinstance(error, HTTPException):
            headers = error.headers
            message = f"{error.detail}: {request.method} {request.url.path}"
            if error.status_code == 404:
                paths = (route.path for route in request.app.routes if route.path.startswith("/v1"))
                message += f"; the routes are {', '.join(paths)}"
            error = Refusal(message.replace(":path}", "}"), error.status_code)
        elif isinstance(error, ClientDisconnect):
            error = Refusal("the body was cut short")
        elif not isinstance(error, Error):
            headers = {"Connection": "close"}  # uvicorn logs the traceback, and then hangs up.
        response = error_response(error, request.url.path)
        response.headers.update(headers or {})
        self._metrics.errors.labels(response.status_code).inc()
        if response.status_code >= 500:
            log.error("a request failed: %s", error)
        return response

    @asynccontextmanager
    async def _body(self, request: Request, kind: type[B]) -> AsyncIterator[B]:
        async with self._bodies.read(request) as data, AsyncExitStack() as turn:
            if len(data) > _HEAVY_BODY_BYTES:
                await turn.enter_async_context(self._heavy_turn)
            is_quick = len(data) <= _QUICK_BODY_BYTES
            body = kind.parse(data) if is_quick else await asyncio.to_thread(kind.parse, data)
            if self._sees and b"base64" in data:
                await turn.aclose()  # Images wait for the device, and hold up no other thread.
            data.clear()
            yield body

    async def _encode(
        self, request: Request, kind: type[B], compute: Callable[[B], Any]
    ) -> Response:
        """Each waits for the encoder on a thread of its own, so that they share its steps."""
        self._require_room(1)
        self._starting += 1
        try:
            async with self._body(request, kind) as body:
                pass
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._slow_threads, lambda: _json(compute(body)))
        finally:
            self._starting -= 1

    def _require_room(self, replies: int) -> None:
        self._unfinished = [reply for reply in self._unfinished if not reply.is_generated]
        if self._starting + len(self._unfinished) + replies > (most := self._max_replies):
            raise Refusal(
                f"the server is full, at {most} replies; try again soon", 429, "queue_full"
            )

    async def _answer(self, request: Request, kind: type[protocol.Request]) -> Response:
        arrived = time.perf_counter()
        client = self._access.client(request)
        async with self._body(request, kind) as body:
            replies = await self._start(body, client)
        watcher = asyncio.create_task(self._close_afterwards(request, replies))
        self._watchers.add(watcher)  # The loop itself keeps no task alive.
        watcher.add_done_callback(self._watchers.discard)

        def on_start() -> None:
            self._metrics.first_token.observe(time.perf_counter() - arrived)

        exchange = Exchange(self._served, client, replies, body.n, on_start)
        if not body.stream:
            return _json(await body.whole(exchange))
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(_events(body, exchange), 200, headers, "text/event-stream")

    async def _start(self, body: protocol.Request, client: str) -> list[Reply]:
        most = self._max_replies
        if body.size > most:
            raise Refusal(
                f"a request may have {most} prompts at most, times n (--max-queue)", param="prompt"
            )
        self._require_room(body.size)
        self._starting += body.size
        try:
            # Templates, tokenizers and grammars can be slow, and must not block other streams.
            threads = self._slow_threads if body.has_grammar or self._sees else None
            loop = asyncio.get_running_loop()
            replies = await loop.run_in_executor(threads, body.start, self._served, client)
        finally:
            self._starting -= body.size
        self._unfinished += replies
        for reply in replies:
            reply.run_ahead()  # A client that stops reading must not stay in the batch.
        return replies

    async def _close_afterwards(self, request: Request, replies: Sequence[Reply]) -> None:
        """Closes the replies on `http.disconnect`, which ASGI also sends after a full response."""
        try:
            while (await request.receive())["type"] != "http.disconnect":
                pass
        finally:
            for reply in replies:
                reply.close()
            self._metrics.count(replies)


def _json(value: Any) -> Response:
    """In ASCII, which can carry a lone surrogate that a request's field brought."""
    return Response(json.dumps(value), media_type="application/json")


async def _events(body: protocol.Request, exchange: Exchange) -> AsyncIterator[str]:
    try:
        async for event in body.events(exchange):
            yield event
    except Exception as error:
        log.error("a request failed: %s", error, exc_info=not isinstance(error, Error))
        yield body.failure(error)
