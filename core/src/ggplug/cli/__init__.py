"""The `ggplug` command.

A command is a module with a docstring, `add_arguments(parser)` and `main(args) -> int | None`.
Other distributions add theirs to the entry point group `ggplug.commands`.
"""

import gc
import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import entry_points, version
from types import ModuleType

from ggplug.cli.parser import Parser
from ggplug.errors import Error, InputError
from ggplug.terminal import Notices, is_closed_pipe, note, tolerate_any_text

_SECTIONS = {
    "use a model": ("run", "serve", "embed", "tokenize"),
    "manage models": ("models", "pull", "rm", "inspect", "convert", "quantize", "synth"),
    "fit and measure": ("devices", "plan", "bench", "perplexity", "profile", "tune"),
    "write a backend": ("new-backend",),
}
BUILT_IN = tuple(name for names in _SECTIONS.values() for name in names)
COMMAND_GROUP = "ggplug.commands"

# What a shell reports for a program that SIGINT or SIGPIPE ended.
_INTERRUPTED, _PIPE_CLOSED = 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command line, and gives its exit status."""
    # Starting up makes many objects and little garbage, so frequent collections only cost time.
    gc.set_threshold(100_000)
    # NumPy's idle threads would spin for a tenth of a second, on the cores that load the model.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
    tolerate_any_text()
    log, notices = logging.getLogger("ggplug"), Notices()
    log.addHandler(notices)
    try:
        try:
            return _dispatch(sys.argv[1:] if argv is None else argv)
        finally:
            _flush_results()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except OSError as error:
        if is_closed_pipe(error):
            return _PIPE_CLOSED
        path = f"{error.filename}: " if error.filename else ""
        note(f"error: {path}{error.strerror or error}")
    except MemoryError:
        note("error: out of memory; try a smaller model, context (-c) or micro-batch (-ub)")
    except Error as error:
        note(f"error: {error}")
    finally:
        log.removeHandler(notices)
    return 1


def _dispatch(argv: Sequence[str]) -> int:
    name = argv[0] if argv else "--help"
    if name in ("-h", "--help"):
        print(_help())
        return 0
    if name == "--version":
        print("ggplug", version("ggplug-core"))
        return 0
    command = _load(name)
    parser = Parser(f"ggplug {name}", description=command.__doc__)
    command.add_arguments(parser)
    return command.main(parser.parse_args(argv[1:])) or 0


def _names() -> list[str]:
    return list(dict.fromkeys([*BUILT_IN, *sorted(entry_points(group=COMMAND_GROUP).names)]))


def _load(name: str) -> ModuleType:
    if name in BUILT_IN:
        return import_module(f"ggplug.cli.{name.replace('-', '_')}")
    point = next(iter(entry_points(group=COMMAND_GROUP, name=name)), None)
    if point is None:
        raise InputError(f"unknown command {name!r}; the commands are {', '.join(_names())}")
    try:
        module: ModuleType = point.load()
        if not (hasattr(module, "add_arguments") and hasattr(module, "main")):
            raise TypeError("it lacks add_arguments or main")
    except (Exception, SystemExit) as error:
        raise Error(
            f"the command {name} failed to load ({type(error).__name__}: {error}); "
            f"reinstall {point.dist.name if point.dist else point.value}"
        ) from error
    return module


def _help() -> str:
    names = _names()
    width = max(map(len, names))
    lines = ["usage: ggplug COMMAND [FLAGS]", "", "Runs GGUF language models."]
    for title, own in (*_SECTIONS.items(), ("from other packages", names[len(BUILT_IN) :])):
        if own:
            lines += ["", f"{title}:", *(f"  {name:<{width}}  {_summary(name)}" for name in own)]
    return "\n".join([*lines, "", "See `ggplug COMMAND --help`, and `ggplug --version`."])


def _summary(name: str) -> str:
    try:
        return (_load(name).__doc__ or "").strip().partition("\n")[0]
    except Error as error:
        return str(error)


def _flush_results() -> None:
    try:
        sys.stdout.flush()
    except OSError:
        # Python would try again as it exits, and print a traceback.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise
