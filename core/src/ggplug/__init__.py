"""Runs quantized GGUF language models on any hardware that has a plugin."""

from ggplug._load import load
from ggplug.backend import hookimpl
from ggplug.engine.model import Model
from ggplug.engine.reply import Reply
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
