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
_LATE = {
    "load": "api.load",
    "hookimpl": "backend",
    "Model": "api.model",
    "Reply": "api.reply",
    "Delta": "chat.deltas",
    "Logprob": "chat.deltas",
    "Status": "engine.driver",
}

if TYPE_CHECKING:
    from ggplug.api.load import load
    from ggplug.api.model import Model
    from ggplug.api.reply import Reply
    from ggplug.backend import hookimpl
    from ggplug.chat.deltas import Delta, Logprob
    from ggplug.engine.driver import Status
else:

    def __getattr__(name: str) -> object:
        if name not in _LATE:
            raise AttributeError(f"module 'ggplug' has no attribute {name!r}")
        return getattr(import_module(f"ggplug.{_LATE[name]}"), name)

    def __dir__() -> list[str]:
        return [*globals(), *_LATE]


__all__ = [
    "Delta",
    "DeviceError",
    "DeviceLost",
    "Error",
    "HubError",
    "InputError",
    "Logprob",
    "Model",
    "ModelError",
    "NumericError",
    "OutOfMemory",
    "Reply",
    "Status",
    "TemplateError",
    "Unavailable",
    "hookimpl",
    "load",
]
