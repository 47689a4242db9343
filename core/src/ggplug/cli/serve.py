"""Serves models behind the APIs of OpenAI, Anthropic and llama-server."""

import gc
import os
import re
import signal
import sys
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from importlib.util import find_spec
from ipaddress import ip_address
from typing import Any

from ggplug.cli import options, reply_flags
from ggplug.cli.embed import EMBD_NORMALIZE
from ggplug.cli.files import read_text
from ggplug.cli.prompt import unescaped
from ggplug.engine.checks import require_integer, require_number
from ggplug.errors import InputError
from ggplug.terminal import note

_LIBRARIES = ("fastapi", "uvicorn", "httptools", "prometheus_client", "llguidance")
_YOUNG_OBJECTS = 2000  # Python's own default
# A step takes the interpreter back dozens of times, and waits this long for each busy thread.
_SWITCH_SECONDS = 0.001


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (%(default)s)")
    add("--port", type=int, default=8080, metavar="N", help="0 takes a free one (%(default)s)")
    add("-np", "--parallel", type=int, default=8, metavar="N", help="replies at once (%(default)s)")
    add("--max-queue", type=int, default=128, metavar="N", help="more that may wait (%(default)s)")
    several: dict[str, Any] = {"action": "append", "default": []}
    add("--api-key", **several, metavar="KEY", help="for all but /health; one for each client")
    add("--api-key-file", **several, metavar="FILE", help="more keys, one a line")
    add("--ssl-cert-file", metavar="FILE", help="a certificate in PEM, to serve HTTPS")
    add("--ssl-key-file", metavar="FILE", help="its private key")
    lists: dict[str, Any] = {"action": "extend", "default": [], "type": _comma_list}
    add("--allowed-hosts", **lists, metavar="NAME,...", help="other names of the server, with *")
    add("--cors-origins", **lists, metavar="URL,...", help="other sites whose pages may use it")
    add("-to", "--timeout", type=float, default=30, metavar="S", help="for a stalled client (30)")
    add("-a", "--alias", metavar="NAME", help="the model's name in the API")
    add("--webui", "--ui", action=BooleanOptionalAction, default=True, help="the chat page at /")
    add("--cache-prompt", action=BooleanOptionalAction, default=True, help="reuse cached pages")
    add("-e", "--escape", action=BooleanOptionalAction, default=True, help=r"read \n in --stop")
    add("--embedding", "--embeddings", action="store_true", help="not needed: the model decides")
    add("--reranking", "--rerank", action="store_true", help="the same as --pooling rank")
    add("--embd-normalize", **EMBD_NORMALIZE)
    add(
        "--sleep-idle-seconds", type=float, default=-1, metavar="S", help="then a model is unloaded"
    )
    add = parser.add_argument_group("several models, without -m and -hf").add_argument
    add("--models-dir", metavar="DIR", help="its models, in place of those of `ggplug models`")
    add("--models-max", type=int, default=4, metavar="N", help="loaded at once; 0 is any (4)")
    add("--models-autoload", action=BooleanOptionalAction, default=True, help="a request loads one")
    reply_flags.add_arguments(parser)
    options.add_model_arguments(parser, required=False, speculates=True)


def main(args: Namespace) -> None:
    if missing := [name for name in _LIBRARIES if not find_spec(name)]:
        raise InputError(f"serving needs {missing[0]}; install the server extra, ggplug[server]")
    from ggplug.cli.served_models import served_models
    from ggplug.server.access import Access
    from ggplug.server.app import make_app
    from ggplug.server.listener import check_certificate, listen, make_server, url

    require_integer("-np", args.parallel, 1)
    require_integer("--max-queue", args.max_queue, 0)
    require_number("--timeout", args.timeout, 0.1, 10**6)
    keys, certificate = _keys(args), args.ssl_cert_file
    if certificate is not None or args.ssl_key_file is not None:
        check_certificate(certificate or "", args.ssl_key_file)
    args.stop = [*map(unescaped, args.stop)] if args.escape else args.stop
    models = served_models(args)

    with listen(args.host, args.port) as listener, models:  # A port in use must cost no download.
        # Behind a proxy or in a container, the server cannot know its own name.
        is_exposed = not ip_address(listener.getsockname()[0]).is_loopback
        hosts = [*args.allowed_hosts, args.host] if args.allowed_hosts or not is_exposed else ["*"]
        access = Access(keys, hosts, args.cors_origins)
        app = make_app(models, access, args.parallel + args.max_queue, page=args.webui)
        server = make_server(app, args.timeout, certificate, args.ssl_key_file)
        if is_exposed and not keys:
            note("note: anyone who reaches this address can use the model; see --api-key")
        # Once it has finished, uvicorn passes the signal on, and by default that would kill.
        signal.signal(signal.SIGTERM, server.handle_exit)
        if sys.platform == "win32":
            signal.signal(signal.SIGBREAK, server.handle_exit)
        # Requests leave garbage, unlike starting up. Collections skip what is here to stay.
        if not (models.only and args.sleep_idle_seconds > 0):
            gc.freeze()
        gc.set_threshold(_YOUNG_OBJECTS)
        sys.setswitchinterval(_SWITCH_SECONDS)
        if not models.only:
            note(f"models: {', '.join(models.listed) or 'none yet; see `ggplug pull`'}")
        note(f"listening on {url(listener, 'https' if certificate else 'http')}")
        server.run([listener])


def _keys(args: Namespace) -> list[str]:
    # llama-server reads its flags from the environment too, and none about access may be lost.
    if others := sorted(name for name in os.environ if name.startswith("LLAMA_ARG_")):
        if guards := [name for name in others if re.search("SSL|KEY|CORS|PREFIX", name)]:
            raise InputError(
                f"ggplug does not read {', '.join(guards)}; give flags, and unset them"
            )
        note(f"note: ggplug does not read {', '.join(others)}; give flags")
    listed = args.api_key or filter(None, [os.environ.get("LLAMA_API_KEY")])
    keys = [key for given in listed for key in given.split(",")]
    for path in args.api_key_file:
        lines = [line.strip() for line in read_text(path).splitlines()]
        if not (own := [line for line in lines if line and not line.startswith("#")]):
            raise InputError(f"{path} holds no key")
        keys += own
    if not all(key.isascii() and key.isprintable() and key == key.strip() != "" for key in keys):
        raise InputError("--api-key must be ASCII text that is not empty, with no space around it")
    return keys


def _comma_list(text: str) -> list[str]:
    """An origin that was copied from a browser ends in a slash."""
    return [item.strip().removesuffix("/") for item in text.split(",") if item.strip()]
