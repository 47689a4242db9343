"""Serves the chat page's files."""

import os
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.staticfiles import StaticFiles

from ggplug.server.access import PAGE_FILES

# Python's table follows the registry on Windows, where a script is often text/plain.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_TYPES[".mjs"] = _TYPES[".js"]
# Markup that got past the sanitizer could load nothing, not even from this server.
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",
    "trusted-types dompurify",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "Cache-Control": "no-cache",  # After an upgrade, old modules must not meet new ones.
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # The policy does not cover looking up a link's host.
}


class _Files(StaticFiles):
    def file_response(self, full_path: str | os.PathLike[str], *rest: Any, **own: Any) -> Response:
        response = super().file_response(full_path, *rest, **own)
        kind = _TYPES.get(Path(full_path).suffix, "text/plain")
        response.headers.update(_HEADERS | {"Content-Type": f"{kind}; charset=utf-8"})
        return response


def add_page(app: FastAPI) -> None:
    """The files need no key, since the page has to load before it can ask for one."""
    # Some installers link each file from their cache.
    files = _Files(directory=Path(__file__).with_name("page"), follow_symlink=True)
    app.mount(PAGE_FILES, files)

    @app.api_route("/", methods=["GET", "HEAD"])
    async def index(request: Request) -> Response:
        return await files.get_response("index.html", request.scope)
