"""Declares an option once, as a field that has its check, its flags and its help."""

from collections.abc import Callable, Iterator
from dataclasses import Field, field, fields
from typing import Any, NamedTuple, TypeVar

from ggplug.engine.checks import require_integer, require_number

T = TypeVar("T")


class Declaration(NamedTuple):
    flags: tuple[str, ...]
    help: str
    kind: type
    """What a flag's or a request's value is: int, float, str or bool."""
    span: tuple[float, float] | None
    check: Callable[[Any], object] | None
    called: str | None
    """Its name in errors, if that is not the field's."""
    aliases: tuple[str, ...]
    """Other names for it in a request."""
    file_key: str | None
    """The key under which a model's file gives a default for it."""
    for_replies: bool
    """Whether only commands that generate replies have its flags."""


def option(
    default: T,
    *flags: str,
    help: str = "",
    kind: type | None = None,
    span: tuple[float, float] | None = None,
    check: Callable[[Any], object] | None = None,
    called: str | None = None,
    aliases: tuple[str, ...] = (),
    file_key: str | None = None,
    for_replies: bool = False,
) -> T:
    """A field of a dataclass whose `__post_init__` calls `check_options`."""
    kind = kind or type(default)
    declared = Declaration(flags, help, kind, span, check, called, aliases, file_key, for_replies)
    return field(default=default, metadata={Declaration: declared})


def declarations(options: Any) -> Iterator[tuple[Field[Any], Declaration]]:
    return ((each, each.metadata[Declaration]) for each in fields(options))


def check_options(options: Any) -> None:
    for each, declared in declarations(options):
        if (value := getattr(options, each.name)) is None and each.default is None:
            continue
        if declared.span:
            require = require_integer if declared.kind is int else require_number
            require(declared.called or each.name, value, *declared.span)
        if declared.check:
            declared.check(value)
