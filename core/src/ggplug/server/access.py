"""Who may use the server: checks of the Host header, the Origin header and the API key."""

import secrets
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from ipaddress import IPv4Address, IPv6Address, ip_address
from urllib.parse import urlsplit

from fastapi import Request
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from ggplug.server.errors import Refusal, error_response

_LOCAL_NAMES = ("localhost", "*.localhost", "host.docker.internal", "host.containers.internal")
PAGE_FILES = "/page"


@dataclass(frozen=True)
class Access:
    """Local hosts and origins are always allowed. `hosts` and `origins` are patterns with `*`."""

    api_keys: Sequence[str] = ()
    hosts: Sequence[str] = ()
    origins: Sequence[str] = ()

    def client(self, request: Request) -> str:
        """Tells one client from another: by its key, or else by its address."""
        if not self.api_keys:
            # X-Forwarded-For only subdivides an address's clients, so forging it gains nothing.
            address = request.client.host if request.client else None
            return repr((address, request.headers.getlist("x-forwarded-for")))
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        given = [request.headers.get("x-api-key", ""), bearer if scheme.lower() == "bearer" else ""]
        for number, key in enumerate(self.api_keys):
            if any(secrets.compare_digest(own.encode("latin-1"), key.encode()) for own in given):
                return f"key {number}"
        message = "give the API key, as Authorization: Bearer KEY or as x-api-key: KEY"
        raise Refusal(message, 401, "invalid_api_key")

    def guarded(self, app: ASGIApp) -> ASGIApp:
        """Refuses foreign origins and hosts. Any web page can send a request to this machine, and
        can point its own name here (DNS rebinding).

        Starlette's CORS middleware only hides the response from such a page, and its host check
        lacks IPv6. So requests are refused here, and the middleware serves the origins that pass.
        """
        everything = ["*"]
        with_cors = CORSMiddleware(
            app, allow_origin_regex=".*", allow_methods=everything, allow_headers=everything
        )

        async def guard(scope: Scope, receive: Receive, send: Send) -> None:
            headers, path = Headers(scope=scope), scope["path"]
            if path.startswith(f"{PAGE_FILES}/"):
                # Without its scripts, the page could not show that its origin is refused.
                refusal, answer = self._host_refusal(headers), app
            else:
                refusal = self._host_refusal(headers) or self._origin_refusal(headers, path)
                answer = with_cors
            await (error_response(refusal, path) if refusal else answer)(scope, receive, send)

        return guard

    def _host_refusal(self, headers: Headers) -> Refusal | None:
        for host in headers.getlist("host"):
            name = _name_in(f"//{host}")
            if not (_is_local(name) or _matches(name, self.hosts)):
                message = f"the host {host!r:.100} is not this machine's; see --allowed-hosts"
                return Refusal(message, 403, "host_not_allowed")
        return None

    def _origin_refusal(self, headers: Headers, path: str) -> Refusal | None:
        if _is_embedded_elsewhere(headers) and path not in ("/health", "/v1/health"):
            message = "another site may not embed the server; use fetch, and see --cors-origins"
            return Refusal(message, 403, "origin_not_allowed")
        for origin in headers.getlist("origin"):
            is_listed = _is_local(_name_in(origin)) or _matches(origin, self.origins)
            if not (is_listed or self._is_own_page(origin, headers)):
                message = f"pages from {origin!r:.100} may not use the server; see --cors-origins"
                return Refusal(message, 403, "origin_not_allowed")
        return None

    def _is_own_page(self, origin: str, headers: Headers) -> bool:
        """After DNS rebinding, a foreign page has the request's host too. So that must be an
        address, which cannot be rebound, or a name that the user gave in full: a pattern may cover
        names that others own. Behind a proxy, only the browser knows if the scheme is the same.
        """
        name, host = _name_in(origin), headers.get("host", "").lower()
        return (
            origin.lower() in (f"http://{host}", f"https://{host}")
            and headers.get("sec-fetch-site", "same-origin") == "same-origin"
            and bool(_address(name) or name in map(str.lower, self.hosts))
        )


def _is_embedded_elsewhere(headers: Headers) -> bool:
    """Another site's image or frame sends no Origin, and its GET could load a model."""
    return (
        "origin" not in headers
        and headers.get("sec-fetch-site") == "cross-site"
        and headers.get("sec-fetch-mode") != "cors"
        and headers.get("sec-fetch-dest") != "document"
    )


def _name_in(url: str) -> str:
    try:
        return (urlsplit(url).hostname or "").removesuffix(".")
    except ValueError:
        return ""


def _address(name: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(name)
    except ValueError:
        return None


def _is_local(name: str) -> bool:
    if address := _address(name):
        return address.is_loopback or address.is_unspecified
    return _matches(name, (*_LOCAL_NAMES, socket.gethostname()))


def _matches(text: str, patterns: Sequence[str]) -> bool:
    # The brackets of an IPv6 address must not be read as a character class.
    return any(fnmatchcase(text.lower(), each.lower().replace("[", "[[]")) for each in patterns)
