"""Converts any exception to the error formats that OpenAI's and Anthropic's clients read."""

import json
from typing import Any

from fastapi import Response

from ggplug.errors import DeviceLost, Error, InputError, PromptTooLong, TemplateError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {404: "not_found_error", 413: "request_too_large"}


class Refusal(InputError):
    """A request that is turned away with a status of its own, or for one parameter."""

    def __init__(
        self, message: str, status: int = 400, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and the body."""
    message, status, code, param = str(error), 500, None, None
    if isinstance(error, Refusal):
        status, code, param = error.status, error.code, error.param
    elif isinstance(error, PromptTooLong):
        status, code = 400, "context_length_exceeded"
    elif isinstance(error, InputError | TemplateError):
        status = 400
    elif isinstance(error, DeviceLost):
        status, code = 503, "device_lost"
    elif not isinstance(error, Error):
        message = "the server failed; its log has the cause"
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def describe_for_anthropic(error: Exception) -> tuple[int, dict[str, Any]]:
    status, body = describe(error)
    kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    # Claude Code compacts its conversation at these words.
    message = "prompt is too long: " * isinstance(error, PromptTooLong) + body["error"]["message"]
    return status, {"type": "error", "error": {"type": kind, "message": message}}


def error_response(error: Exception, path: str = "") -> Response:
    is_anthropics = path.removeprefix("/v1").startswith("/messages")
    status, body = (describe_for_anthropic if is_anthropics else describe)(error)
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(status)
    # A message may quote a lone surrogate, which only ASCII JSON can carry.
    return Response(json.dumps(body), status, headers, "application/json")
