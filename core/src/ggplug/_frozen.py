"""Frozen dataclasses that are quicker to define.

`dataclass` compiles each method of each class, which takes an eighth of a small model's time to its
first token. Three of the six methods need no compiling.
"""

from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def frozen(cls: type[T]) -> type[T]:
    """Acts as `dataclass(frozen=True)`."""
    made: Any = dataclass(frozen=True, eq=False, repr=False)(cls)
    values = attrgetter("__class__", *(it.name for it in fields(made) if it.compare))

    def __eq__(self: T, other: T) -> Any:
        return values(self) == values(other) if type(other) is type(self) else NotImplemented

    def __hash__(self: T) -> int:
        return hash(values(self))

    def __repr__(self: T) -> str:
        shown = (f"{it.name}={getattr(self, it.name)!r}" for it in fields(made) if it.repr)
        return f"{type(self).__qualname__}({', '.join(shown)})"

    for method in (__eq__, __hash__, __repr__):
        if method.__name__ not in vars(cls):
            setattr(cls, method.__name__, method)
    return cls
