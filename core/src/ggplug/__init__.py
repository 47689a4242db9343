"""Runs quantized GGUF language models on any hardware that has a plugin."""

from importlib import import_module
from typing import TYPE_CHECKING

from ggplug.errors import (
    DeviceError,
    DeviceLost,
    Error,
    HubError,
    InputError,
    ModelError,
    NumericError,
    OutOfMemory,
    TemplateError,
    Unavailable,
)

# These bring NumPy with them, so the command line gets to run before it is imported.
_LATE = {"load": "_load", "hookimpl": "backend", "Model": "engine.model", "Reply": "engine.reply"}

if TYPE_CHECKING:
    from ggplug._load import load
    from ggplug.backend import hookimpl
    from ggplug.engine.model import Model
    from ggplug.engine.reply import Reply
else:

    def __getattr__(name: str) -> object:
        if name not in _LATE:
            raise AttributeError(f"module 'ggplug' has no attribute {name!r}")
        return getattr(import_module(f"ggplug.{_LATE[name]}"), name)

    def __dir__() -> list[str]:
        return [*globals(), *_LATE]


__all__ = [
    "DeviceError",
    "DeviceLost",
    "Error",
    "HubError",
    "InputError",
    "Model",
    "ModelError",
    "NumericError",
    "OutOfMemory",
    "Reply",
    "TemplateError",
    "Unavailable",
    "hookimpl",
    "load",
]
