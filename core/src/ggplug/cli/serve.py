"""Serves a model behind OpenAI's API."""

import gc
import signal
from argparse import ArgumentParser, Namespace
from importlib.util import find_spec
from ipaddress import ip_address
from pathlib import Path

from ggplug.cli import options
from ggplug.cli.files import read_text
from ggplug.cli.run import add_template_arguments
from ggplug.cli.terminal import note
from ggplug.engine.checks import require_integer
from ggplug.errors import InputError

_LIBRARIES = ("fastapi", "uvicorn", "prometheus_client", "llguidance")
_YOUNG_OBJECTS = 2000  # Python's own default


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (%(default)s)")
    add("--port", type=int, default=8080, metavar="N", help="0 takes a free one (%(default)s)")
    add("-np", "--parallel", type=int, default=8, metavar="N", help="replies at once (%(default)s)")
    add("--max-queue", type=int, default=128, metavar="N", help="more that may wait (%(default)s)")
    add("--api-key", metavar="KEY", help="what clients must give, for all but /health")
    add("-a", "--alias", metavar="NAME", help="the model's name in the API")
    add("--metrics", action="store_true", help="accepted for llama.cpp's sake; it is always on")
    add_template_arguments(parser)
    options.add_model_arguments(parser)


def main(args: Namespace) -> None:
    if missing := [name for name in _LIBRARIES if not find_spec(name)]:
        raise InputError(f"serving needs {missing[0]}; install the server extra, ggplug[server]")
    from ggplug.server.app import make_app
    from ggplug.server.listener import listen, make_server, url
    from ggplug.server.requests import Served
    from ggplug.text.sandbox import compile_template

    require_integer("-np", args.parallel, 1)
    require_integer("--max-queue", args.max_queue, 0)
    key = args.api_key
    if key is not None and not (key.isascii() and key.isprintable() and key == key.strip() != ""):
        raise InputError("--api-key must be ASCII text that is not empty, with no space around it")
    template = None if args.chat_template_file is None else read_text(args.chat_template_file)
    name = args.alias or args.hf_repo or Path(args.model).absolute().name.removesuffix(".gguf")

    with (
        listen(args.host, args.port) as listener,  # A port in use should not cost a download.
        options.start_model(args, sequences=args.parallel) as model,
    ):
        # A vocabulary or a template that cannot be read fails now, and not in each request.
        model.tokenize("")
        if template is not None:
            compile_template(template)
        served = Served(name, model, template, args.chat_template_kwargs or {})
        server = make_server(make_app(served, key, args.parallel + args.max_queue))
        if key is None and not ip_address(listener.getsockname()[0]).is_loopback:
            note("note: anyone who reaches this address can use the model; see --api-key")
        # Once it has finished, uvicorn passes the signal on, and by default that would kill.
        signal.signal(signal.SIGTERM, server.handle_exit)
        # Requests leave garbage, unlike starting up. Collections skip what is here to stay.
        gc.freeze()
        gc.set_threshold(_YOUNG_OBJECTS)
        note(f"listening on {url(listener)}")
        server.run([listener])
