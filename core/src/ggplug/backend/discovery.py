"""Finds the installed plugins and turns a user's device names into devices. Not for plugins."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import EntryPoint, PackageNotFoundError, entry_points, metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pluggy

from ggplug.backend import _hooks
from ggplug.backend._interface import (
    INTERFACE_VERSION,
    Backend,
    Device,
    DeviceInfo,
    DeviceKind,
    Option,
)
from ggplug.backend._reference import ReferenceBackend
from ggplug.errors import Error, InputError, Unavailable

LIBRARY_GROUP = "ggplug.libraries"
NAME_RULE = "a letter a-z, then a-z, 0-9 and single inner - or _, and not 'auto' or 'none'"
_NAME = re.compile("[a-z]([-_]?[a-z0-9])*")


@dataclass(frozen=True, eq=False)
class Plugin:
    """An entry point and what came of loading it: a backend, or the problem."""

    name: str
    distribution: str
    backend: Backend | None = None
    problem: Unavailable | None = None


@dataclass(frozen=True)
class Choice:
    """A device that can be opened."""

    name: str
    info: DeviceInfo
    backend: Backend
    index: int
    options: Mapping[str, Any]

    def open(self) -> Device:
        try:
            return self.backend.open(self.index, self.options)
        except Error:
            raise
        except Exception as error:
            raise _broken(self.name, "failed to open", error) from error


def discover(points: Iterable[EntryPoint] | None = None) -> list[Plugin]:
    """Loads each entry point on its own, so that a broken one costs only itself."""
    plugins: list[Plugin] = []
    if points is None:
        installed = entry_points()
        points = (*installed.select(group=_hooks.PROJECT), *installed.select(group=LIBRARY_GROUP))
    for point in points:
        plugin = _load(point)
        twin = next(
            (other for other in plugins if other.backend and other.name == plugin.name), None
        )
        if twin and plugin.backend:
            problem = Unavailable(
                f"{twin.distribution} and {plugin.distribution} both provide {plugin.name!r}",
                f"Uninstall one of them; until then {twin.distribution} is used.",
            )
            plugin = replace(plugin, backend=None, problem=problem)
        plugins.append(plugin)
    return plugins


def is_backend_name(name: object) -> bool:
    """Whether a name keeps to `NAME_RULE`, so that a device list can hold it."""
    return isinstance(name, str) and bool(_NAME.fullmatch(name)) and name not in ("auto", "none")


def _load(point: EntryPoint) -> Plugin:
    plugin = Plugin(point.name, f"{point.dist.name} {point.dist.version}" if point.dist else "?")
    try:
        backend = _library(point) if point.group == LIBRARY_GROUP else _hooked(point)
        if not is_backend_name(backend.name):
            raise TypeError(f"a backend's name must be {NAME_RULE}, but is {backend.name!r}")
        plugin = replace(plugin, name=backend.name)
        if INTERFACE_VERSION not in backend.interface_versions:
            raise Unavailable(
                f"the plugin {plugin.name} speaks interface versions "
                f"{list(backend.interface_versions)} and this ggplug speaks {INTERFACE_VERSION}",
                f"Upgrade ggplug or {plugin.distribution}.",
            )
        if not all(isinstance(option, Option) for option in backend.options):
            raise TypeError("a backend's options must be Option objects")
    except Unavailable as problem:
        return replace(plugin, problem=problem)
    except (Exception, SystemExit) as error:
        return replace(plugin, problem=_broken(plugin.name, "failed to load", error))
    return replace(plugin, backend=backend)


def _hooked(point: EntryPoint) -> Backend:
    manager = pluggy.PluginManager(_hooks.PROJECT)
    manager.add_hookspecs(_hooks)
    manager.register(point.load())
    backends = manager.hook.ggplug_backend()
    if not backends or not isinstance(backends[0], Backend):
        raise TypeError("it has no ggplug_backend hook that returns a Backend")
    return backends[0]


def _library(point: EntryPoint) -> Backend:
    """The entry point is `package:stem`, for a shared library in that package's folder."""
    from ggplug.backend._c_device import LibraryBackend

    spec = find_spec(point.module)
    for folder in (spec and spec.submodule_search_locations) or ():
        for path in sorted(Path(folder).glob(f"{point.attr}.*")):
            if path.suffix in (".so", ".dylib", ".dll", ".pyd"):
                return LibraryBackend(point.name, path)
    raise FileNotFoundError(f"the package {point.module} has no library named {point.attr}")


def _broken(name: str, failure: str, error: BaseException) -> Unavailable:
    return Unavailable(
        f"{name} {failure}: {type(error).__name__}: {error}",
        "Reinstall its plugin, or report this to the plugin's authors.",
    )


class Catalog:
    """The plugins, with the options that the user gave them."""

    def __init__(self, plugins: Sequence[Plugin], options: Mapping[str, Any]) -> None:
        known = [option.name for option in declared_options(plugins)]
        if unknown := [name for name in options if name not in known]:
            raise InputError(
                f"unknown option {unknown[0]!r}; the installed plugins' options are: "
                + (", ".join(known) or "none")
            )
        self.plugins = plugins
        self._options = {name: value for name, value in options.items() if value is not None}
        self._listed: dict[Plugin, list[Choice] | Unavailable] = {}

    def devices(self, plugin: Plugin) -> list[Choice]:
        """A plugin's devices, or `Unavailable` with the reason that it has none."""
        listed = self._ask_once(plugin)
        if isinstance(listed, Unavailable):
            raise listed
        return listed

    def _ask_once(self, plugin: Plugin) -> list[Choice] | Unavailable:
        if plugin not in self._listed:
            try:
                self._listed[plugin] = self._ask(plugin)
            except Unavailable as problem:
                self._listed[plugin] = problem
        return self._listed[plugin]

    def _ask(self, plugin: Plugin) -> list[Choice]:
        backend = plugin.backend
        if backend is None:
            assert plugin.problem
            raise plugin.problem
        own = {
            option.name: self._options[option.name]
            for option in backend.options
            if option.name in self._options
        }
        try:
            infos = list(backend.devices(own))
            kinds = [info.kind for info in infos]
        except (Unavailable, InputError):
            raise
        except Exception as error:
            raise _broken(plugin.name, "failed to list its devices", error) from error
        if not infos:
            raise Unavailable(f"{plugin.name} found no device", "Check its driver.")
        # A machine has one host, so its devices need no number.
        lone_host = kinds == [DeviceKind.CPU] or isinstance(backend, ReferenceBackend)
        return [
            Choice(plugin.name if lone_host else f"{plugin.name}:{i}", info, backend, i, own)
            for i, info in enumerate(infos)
        ]

    def select(self, names: str) -> list[Choice]:
        """The devices of a comma list such as `cuda:0,cpu`, or the best one for `auto`."""
        if names == "auto":
            return [*self.of_kind(DeviceKind.GPU), *self.fallbacks()][:1]
        if names == "none":  # llama.cpp's word for "no GPU"
            return self.fallbacks()[:1]
        choices = [self._named(name.strip()) for name in names.split(",")]
        return list({choice.name: choice for choice in choices}.values())

    def offered(self, names: str) -> list[Choice]:
        """Where layers may go. `auto` keeps to one plugin, since another lists the same cards."""
        named = self.select(names)
        if names != "auto":
            return named
        return [
            choice for choice in self.of_kind(DeviceKind.GPU) if choice.backend is named[0].backend
        ] or named

    def choice(self, name: str) -> Choice:
        """One device. The reference is there even where it is not registered."""
        reference = self.fallbacks()[-1]
        first, *others = [reference] if name == reference.name else self.select(name)
        if others:
            raise InputError(f"one device is needed here, not {name!r}")
        return first

    def fallbacks(self) -> list[Choice]:
        """Where a node goes that the selected devices refuse: a CPU, then the reference."""
        reference = self._ask(Plugin("reference", "", ReferenceBackend()))
        return [*self.of_kind(DeviceKind.CPU)[:1], *reference]

    def of_kind(self, kind: DeviceKind) -> list[Choice]:
        """The usable devices of one kind. A plugin that cannot have any is not asked."""
        able = (
            plugin for plugin in self.plugins if plugin.backend and kind in plugin.backend.kinds
        )
        lists = (listed for listed in map(self._ask_once, able) if isinstance(listed, list))
        return [choice for choices in lists for choice in choices if choice.info.kind is kind]

    def candidates(self, names: str) -> dict[str, Choice]:
        """The selected devices and then the fallbacks, by name."""
        return {choice.name: choice for choice in (*self.select(names), *self.fallbacks())}

    def problems(self) -> list[Unavailable]:
        """Why the plugins that have no device have none."""
        return [
            listed
            for listed in map(self._ask_once, self.plugins)
            if isinstance(listed, Unavailable)
        ]

    def _named(self, name: str) -> Choice:
        backend, _, index = name.partition(":")
        known = [plugin.name.lower() for plugin in self.plugins]
        # llama.cpp writes `cuda:0` as CUDA0.
        if (joined := re.fullmatch(r"(.*\D)(\d+)", name)) and backend.lower() not in known:
            backend, index = joined.groups()
        plugins = [plugin for plugin in self.plugins if plugin.name.lower() == backend.lower()]
        if not plugins:
            installed = ", ".join(plugin.name for plugin in self.plugins)
            raise Unavailable(
                f"no installed plugin provides the device {name!r} (installed: {installed})",
                f"Install {_provider(backend.lower())}; `ggplug devices` lists this machine's.",
            )
        choices = self.devices(next((plugin for plugin in plugins if plugin.backend), plugins[0]))
        for choice in choices:
            if str(choice.index) == (index or "0"):
                return choice
        names = ", ".join(choice.name for choice in choices)
        raise Unavailable(f"there is no device {name!r}", f"Choose one of: {names}.")


def _provider(backend: str) -> str:
    """The package `ggplug` declares an extra for each of its own plugins."""
    try:
        extras = metadata("ggplug").get_all("Provides-Extra") or ()
    except PackageNotFoundError:
        return f"the plugin for it, as with ggplug[{backend:.40}] if it is one of ggplug's own"
    return f"the {backend} extra, ggplug[{backend}]" if backend in extras else "the plugin for it"


def declared_options(plugins: Iterable[Plugin]) -> list[Option]:
    """Every plugin's options. Plugins that declare the same name share its value."""
    options = (option for plugin in plugins if plugin.backend for option in plugin.backend.options)
    return list({option.name: option for option in options}.values())
