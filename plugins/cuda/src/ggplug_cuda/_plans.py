"""A card's tuning plan on disk: the path that was fastest for each product."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path

from ggplug.backend import DeviceError
from ggplug_cuda import _settings
from ggplug_cuda._cards import Card
from ggplug_cuda._kernels import cache_folder, short_hash, sources_hash, write_whole

VERSION = 1

log = logging.getLogger("ggplug")


def plan_path(card: Card) -> Path:
    return cache_folder() / "plans" / f"{short_hash(_gpu(card))}.json"


def read_plan(card: Card) -> dict[str, str]:
    """The stored choices, or none if the plan is missing or cannot be read."""
    path, remedy = plan_path(card), "run `ggplug tune` again"
    try:
        plan = json.loads(path.read_bytes())
        if plan["version"] == VERSION:
            choices = {name: _settings.Path(path).value for name, path in plan["choices"].items()}
            if plan["kernels"] != sources_hash():  # Its paths still work, but may be slower.
                log.warning("the tuning plan %s was timed on other kernels; %s", path, remedy)
            return choices
        problem = "has an unknown version"
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        problem = "is damaged"
    log.warning("the tuning plan %s %s, and is ignored; %s", path, problem, remedy)
    return {}


def write_plan(card: Card, choices: Mapping[str, str]) -> Path:
    path = plan_path(card)
    try:
        write_whole(path, json.dumps(_header(card) | {"choices": choices}, indent=1).encode())
    except OSError as error:
        raise DeviceError(f"cannot write {path}: {error.strerror}; make it writable") from error
    return path


def _gpu(card: Card) -> str:
    return f"{card.name}, sm_{card.architecture}, {card.multiprocessors} multiprocessors"


def _header(card: Card) -> dict[str, object]:
    return {"version": VERSION, "gpu": _gpu(card), "kernels": sources_hash()}
