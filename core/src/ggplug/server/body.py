"""Reads a request's JSON, within limits that keep it from holding up the other requests."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import Request, Response

from ggplug.chat.template import MAX_NESTING
from ggplug.server.errors import Refusal

MAX_BODY_BYTES = 8 << 20
# For a model that sees. A chat sends all its photos again at each turn.
MAX_IMAGE_BODY_BYTES = 64 << 20
MAX_HELD_BYTES = 32 * MAX_BODY_BYTES
# No other thread runs while JSON is parsed. These keep that to about a fifth of a second.
MAX_VALUES, MAX_CONTAINERS = 600_000, 1 << 17


class Bodies:
    """Counts the bytes of all the request bodies that are in memory."""

    def __init__(self, most: int = MAX_BODY_BYTES) -> None:
        self._most, self._held = most, 0

    @asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytearray]:
        if int(request.headers.get("content-length", 0)) > self._most:
            raise too_large(self._most)
        data, size = bytearray(), 0
        try:
            async for chunk in request.stream():
                data += chunk
                size, self._held = len(data), self._held + len(chunk)
                if size > self._most:
                    raise too_large(self._most)
                # Small requests get through, however many large ones there are.
                if self._held > MAX_HELD_BYTES and size > MAX_BODY_BYTES // 32:
                    raise Refusal("the server is full of large requests; try again soon", 429)
            yield data
        finally:
            self._held -= size


def too_large(most: int) -> Refusal:
    return Refusal(f"the body may have {most:,} bytes at most", 413)


async def disconnected(request: Request) -> None:
    """Once the body is read, waits for the client to leave, or for the response to be sent."""
    while (await request.receive())["type"] != "http.disconnect":
        pass


def json_response(value: Any) -> Response:
    """In ASCII, which can carry a lone surrogate that a request's field or a file's name has."""
    return Response(json.dumps(value), media_type="application/json")


def json_object(data: bytes | bytearray) -> dict[str, Any]:
    too_deep = Refusal(f"the body may be nested {MAX_NESTING} deep at most")
    try:
        text = data.decode(json.detect_encoding(data), "surrogatepass")
        _require_few_values(text)
        value = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except Refusal:
        raise
    except ValueError as error:
        raise Refusal(f"the body is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise Refusal("the body must be a JSON object")
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        items = (
            item
            for container in level
            for item in (container.values() if isinstance(container, dict) else container)
        )
        level = [item for item in items if isinstance(item, dict | list)]
    if level:
        raise too_deep
    return value


def _require_few_values(text: str) -> None:
    def has_too_many(syntax: str) -> bool:
        containers = syntax.count("[") + syntax.count("{")
        return containers > MAX_CONTAINERS or syntax.count(",") + syntax.count(":") > MAX_VALUES

    if has_too_many(text):  # Then it is worth leaving out what is inside strings.
        pieces = text.replace("\\\\", "").replace('\\"', "").split('"', 2 * MAX_VALUES)
        if has_too_many("".join(pieces[::2])):
            raise Refusal(
                f"the body may have {MAX_VALUES:,} keys and values at most, and of those "
                f"{MAX_CONTAINERS:,} arrays and objects"
            )
