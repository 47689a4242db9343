"""A GGUF file's key-value pairs, with typed access that names what is missing or wrong."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ggplug.errors import ModelError

T = TypeVar("T")


class Metadata(Mapping[str, Any]):
    """Scalars are Python values, arrays of numbers are NumPy arrays, other arrays are lists.

    A getter that is given no default raises `ModelError` for a missing key.
    """

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def integer(self, key: str, default: int | None = None) -> int:
        return self._typed(key, default, (int,), "an integer")

    def number(self, key: str, default: float | None = None) -> float:
        return float(self._typed(key, default, (float, int), "a number"))

    def flag(self, key: str, default: bool | None = None) -> bool:
        return self._typed(key, default, (bool,), "true or false")

    def text(self, key: str, default: str | None = None) -> str:
        return self._typed(key, default, (str,), "a string")

    def strings(self, key: str, default: list[str] | None = None) -> list[str]:
        values = self._typed(key, default, (list,), "an array of strings")
        if values and not isinstance(values[0], str):
            raise ModelError(f"the metadata key {key} must be an array of strings")
        return values

    def numbers(self, key: str, default: NDArray[Any] | None = None) -> NDArray[Any]:
        return self._typed(key, default, (np.ndarray,), "an array of numbers")

    def _typed(self, key: str, default: T | None, types: tuple[type[T], ...], kind: str) -> T:
        if key not in self:
            if default is None:
                raise ModelError(f"the model lacks the required metadata key {key}")
            return default
        value: T = self[key]
        if type(value) not in types:
            raise ModelError(f"the metadata key {key} must be {kind}, not {value!r:.60}")
        return value
