"""The routes, and the work of those that run a model."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, nullcontext
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from ggplug.api.reply import Reply
from ggplug.errors import Error
from ggplug.server.access import Access
from ggplug.server.body import (
    MAX_BODY_BYTES,
    MAX_IMAGE_BODY_BYTES,
    Bodies,
    disconnected,
    json_response,
    too_large,
)
from ggplug.server.chooser import Chooser
from ggplug.server.errors import Refusal, error_response
from ggplug.server.metrics import Metrics
from ggplug.server.models import Hold, Models
from ggplug.server.places import Places
from ggplug.server.protocols import anthropic_messages, llama_server, openai_responses, vectors
from ggplug.server.protocols import request as protocol
from ggplug.server.protocols.exchange import Exchange
from ggplug.server.protocols.openai_chat import ChatCompletion
from ggplug.server.protocols.openai_completions import Completion
from ggplug.server.served import Served
from ggplug.server.webui import add_page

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


def make_app(models: Models, access: Access, max_replies: int, *, page: bool = True) -> ASGIApp:
    """`max_replies` counts those that run and those that wait."""
    routes = _Routes(models, access, max_replies)
    app, chooser = FastAPI(openapi_url=None), routes.chooser
    app.post("/v1/completions")(routes.generating(Completion))
    app.post("/completions")(routes.generating(llama_server.Completion))
    app.post("/v1/embeddings")(routes.computing(vectors.Embeddings, vectors.openai_embeddings))
    app.post("/embeddings")(routes.computing(vectors.Embeddings, vectors.llama_embeddings))
    for prefix in ("/v1", ""):
        for path, request in _GENERATING.items():
            app.post(prefix + path)(routes.generating(request))
        for path, (body, compute) in _COMPUTING.items():
            app.post(prefix + path)(routes.computing(body, compute))
        app.api_route(f"{prefix}/lora-adapters", methods=["GET", "POST"])(routes.adapters)
        app.get(f"{prefix}/models")(chooser.cards)
        app.post(f"{prefix}/models/load")(chooser.load)
        app.post(f"{prefix}/models/unload")(chooser.unload)
        app.get(f"{prefix}/models/{{name:path}}")(chooser.card)
        app.get(f"{prefix}/props")(chooser.props)
        app.get(f"{prefix}/plan")(chooser.plan)
        app.api_route(f"{prefix}/health", methods=["GET", "HEAD"])(chooser.health)
        app.get(f"{prefix}/metrics")(chooser.metrics)
    if page:
        add_page(app)
    for kind in (Error, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, routes.fail)
    return access.guarded(app)


class _Routes:
    """All of it runs on the event loop, so the counts need no lock."""

    def __init__(self, models: Models, access: Access, max_replies: int) -> None:
        self._models = models
        self._access = access
        self._places = Places(max_replies)
        self.metrics = Metrics(models)
        self.chooser = Chooser(models, access, self._places, self.metrics)
        may_see = not models.only or (models.only.served and models.only.served.sees)
        self._bodies = Bodies(MAX_IMAGE_BODY_BYTES if may_see else MAX_BODY_BYTES)
        self._heavy_turn = asyncio.Lock()
        # A grammar's trial, an image or a list of texts may take seconds, and must not
        # fill the default pool.
        self._slow_threads = ThreadPoolExecutor(max_replies)
        self._watchers: set[asyncio.Task[None]] = set()

    def generating(self, kind: type[protocol.Request]) -> Endpoint:
        async def endpoint(request: Request) -> Response:
            return await self._answer(request, kind)

        return endpoint

    def computing(self, kind: type[B], compute: Callable[[B, Served, str], Any]) -> Endpoint:
        # Each waits for the encoder on a thread of its own, so that they share its steps.
        encodes = kind in (vectors.Embeddings, vectors.Rerank)

        async def endpoint(request: Request) -> Response:
            client = self._access.client(request)
            async with self._body(request, kind, is_heavy=not encodes) as (body, hold):
                with self._places.reserved(int(encodes)):
                    return await asyncio.get_running_loop().run_in_executor(
                        self._slow_threads if encodes else None,
                        lambda: json_response(compute(body, hold.served, client)),
                    )

        return endpoint

    async def adapters(self, request: Request) -> Response:
        """What a client sets holds for its own requests alone."""
        client = self._access.client(request)
        async with self._bodies.read(request) as data, self.chooser.held(request) as hold:
            if request.method == "POST":
                llama_server.set_adapters(data, hold.served, client)
            return json_response(llama_server.adapters(hold.served, client))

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
        self.metrics.errors.labels(response.status_code).inc()
        if response.status_code >= 500:
            log.error("a request failed: %s", error)
        return response

    @asynccontextmanager
    async def _body(
        self, request: Request, kind: type[B], is_heavy: bool = True
    ) -> AsyncIterator[tuple[B, Hold]]:
        """The body and its model. `is_heavy` says that a long body makes the block a busy one."""
        async with self._bodies.read(request) as data:
            size, has_images = len(data), b"base64" in data
            is_long = size > _HEAVY_BODY_BYTES
            async with self._heavy_turn if is_long else nullcontext():
                is_quick = size <= _QUICK_BODY_BYTES
                body = kind.parse(data) if is_quick else await asyncio.to_thread(kind.parse, data)
            data.clear()
            async with self.chooser.held(request, body.model) as hold:
                if size > MAX_BODY_BYTES and not hold.served.sees:
                    raise too_large(MAX_BODY_BYTES)
                # Images wait for the device, and hold up no other thread.
                takes_turn = is_long and is_heavy and not (has_images and hold.served.sees)
                async with self._heavy_turn if takes_turn else nullcontext():
                    yield body, hold

    async def _answer(self, request: Request, kind: type[protocol.Request]) -> Response:
        arrived = time.perf_counter()
        client = self._access.client(request)
        async with self._body(request, kind) as (body, hold):
            hold.replies = replies = await self._start(body, hold.served, client)
        watcher = asyncio.create_task(self._close_afterwards(request, hold))
        self._watchers.add(watcher)  # The loop itself keeps no task alive.
        watcher.add_done_callback(self._watchers.discard)

        def on_start() -> None:
            self.metrics.count_start(hold.served.name, time.perf_counter() - arrived)

        exchange = Exchange(hold.served, client, replies, body.n, on_start)
        if not body.stream:
            return json_response(await body.whole(exchange))
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(_events(body, exchange), 200, headers, "text/event-stream")

    async def _start(self, body: protocol.Request, served: Served, client: str) -> list[Reply]:
        if body.size > (most := self._places.most):
            raise Refusal(
                f"a request may have {most} prompts at most, times n (--max-queue)", param="prompt"
            )
        with self._places.reserved(body.size):
            # Templates, tokenizers and grammars can be slow, and must not block other streams.
            threads = self._slow_threads if body.has_grammar or served.sees else None
            loop = asyncio.get_running_loop()
            replies = await loop.run_in_executor(threads, body.start, served, client)
        self._places.give_to(replies)
        for reply in replies:
            reply.run_ahead()  # A client that stops reading must not stay in the batch.
        return replies

    async def _close_afterwards(self, request: Request, hold: Hold) -> None:
        try:
            await disconnected(request)
        finally:
            for reply in (replies := hold.replies or ()):
                reply.close()
            self.metrics.count(hold.served.name, replies)
            self._models.release(hold)


async def _events(body: protocol.Request, exchange: Exchange) -> AsyncIterator[str]:
    try:
        async for event in body.events(exchange):
            yield event
    except Exception as error:
        log.error("a request failed: %s", error, exc_info=not isinstance(error, Error))
        yield body.failure(error)
