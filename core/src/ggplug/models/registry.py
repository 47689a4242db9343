"""Finds the architectures. Built-in ones and plugins arrive through the same hook."""

import logging
from collections.abc import Iterable, Mapping
from functools import cache, lru_cache, partial
from importlib import import_module
from importlib.metadata import entry_points
from pkgutil import iter_modules

import pluggy

from ggplug.errors import ModelError
from ggplug.models import families
from ggplug.models.kit import Architecture

ENTRY_POINTS = "ggplug.architectures"


class _Hooks:
    @pluggy.HookspecMarker("ggplug")
    def ggplug_architectures(self) -> Iterable[Architecture]:  # type: ignore[empty-body]
        """Returns the module's architectures."""


def find_architecture(name: str) -> Architecture:
    """Imports the files that are named like it, then the other families, and only then plugins."""
    for known in (partial(named_like, name), built_in_architectures, all_architectures):
        if found := known().get(name):
            return found
    runs = ", ".join([*architectures(), *encoders()])
    raise ModelError(f"unknown architecture {name!r}; ggplug runs {runs}")


def architectures() -> Mapping[str, Architecture]:
    """Those of models that write text, by name. A prediction head's is not among them."""
    known = all_architectures().items()
    return {name: found for name, found in known if found.graph and not found.is_encoder}


def encoders() -> Mapping[str, Architecture]:
    return {name: found for name, found in all_architectures().items() if found.is_encoder}


def built_in_architectures() -> Mapping[str, Architecture]:
    return named_like("")


@lru_cache(32)
def named_like(name: str) -> Mapping[str, Architecture]:
    """Those of the families whose file's name starts as this one does, or the other way round."""
    stem, files = (
        name.replace("-", "_"),
        (module.name for module in iter_modules(families.__path__)),
    )
    alike = (file for file in files if stem.startswith(file) or file.startswith(stem))
    return _offered_by(*(import_module(f"{families.__name__}.{file}") for file in alike))


@cache
def all_architectures() -> Mapping[str, Architecture]:
    """A plugin that is broken, or that repeats a name, costs only itself."""
    known = dict(built_in_architectures())
    for point in entry_points(group=ENTRY_POINTS):
        try:
            offered = _offered_by(point.load())
            if not offered:
                raise TypeError("it has no ggplug_architectures hook that returns any")
            if taken := offered.keys() & known.keys():
                raise ValueError(f"there is already an architecture named {min(taken)}")
        except (Exception, SystemExit) as error:
            message = "the architecture plugin %s is not used: %s: %s"
            logging.getLogger("ggplug").warning(message, point.name, type(error).__name__, error)
        else:
            known |= offered
    return known


def _offered_by(*modules: object) -> dict[str, Architecture]:
    manager = pluggy.PluginManager("ggplug")
    manager.add_hookspecs(_Hooks)
    for module in reversed(modules):  # pluggy calls the last one first.
        manager.register(module)
    offered = [each for result in manager.hook.ggplug_architectures() for each in result]
    if not all(isinstance(each, Architecture) for each in offered):
        raise TypeError("ggplug_architectures must return Architecture records")
    return {architecture.name: architecture for architecture in offered}
