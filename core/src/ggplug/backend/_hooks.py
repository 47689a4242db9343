"""The one pluggy hook. A plugin is a module, named in the entry point group `ggplug`, with it."""

import pluggy

from ggplug.backend._interface import Backend

PROJECT = "ggplug"
hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


@hookspec
def ggplug_backend() -> Backend:  # type: ignore[empty-body]
    """Returns the plugin's backend. Every command calls this, so it must not load a driver."""
