"""Limits on a chat template's work and memory, and the cost of each allowed operation.

A running C function cannot be interrupted, so an operation whose result can be far larger than its
arguments is charged before it runs.
"""

import re
import string
from collections.abc import Callable, Collection, ItemsView, KeysView, ValuesView
from types import MethodType

from jinja2.utils import Namespace

from ggplug.errors import TemplateError

# A value's size is its characters, plus ITEM for each item in it.
ITEM = 16
# Work is counted in steps of about a microsecond: one call, one item, or this many characters.
CHARACTERS_PER_STEP = 256
BASE_STEPS, MAX_STEPS = 200_000, 30_000_000
BASE_SIZE = 1 << 21
MAX_INTEGER = 1 << 64
MAX_WIDTH = 1024
# Hashing a tuple recurses in C, with no check of its own.
MAX_DEPTH = 128


class Budget:
    """The allowance of one rendering. It grows with the input, so that long chats fit."""

    def __init__(self, characters: int, strings: int, messages: int) -> None:
        # Templates scan the messages once for each message, and grow a string piece by piece.
        reading = strings + characters // CHARACTERS_PER_STEP
        self._steps = min(BASE_STEPS + (200 + 2 * messages) * reading, MAX_STEPS)
        self._max_size = self._output_left = BASE_SIZE + 16 * (characters + ITEM * strings)

    def spend(self, steps: int) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise TemplateError("the chat template does too much work; it may loop without end")

    def reserve(self, size: int) -> None:
        """Charges for making or reading a value of this size."""
        if size > self._max_size:
            raise TemplateError(
                f"the chat template makes a value over the limit of {self._max_size:,} characters"
            )
        self.spend(1 + max(size, 0) // CHARACTERS_PER_STEP)

    def write(self, size: int) -> None:
        self._output_left -= size
        if self._output_left < 0:
            raise TemplateError(
                f"the chat template writes over the limit of {self._max_size:,} characters"
            )

    def weigh(self, value: object) -> int:
        """Charges for reading all of `value`, and gives its size. Shared parts count each time."""
        size, level = 0, [value]
        for _ in range(MAX_DEPTH):
            below: list[object] = []
            for item in level:
                if isinstance(item, str):
                    size += len(item)
                elif isinstance(item, int):
                    if abs(item) > MAX_INTEGER:
                        raise TemplateError("the chat template makes an integer of over 64 bits")
                elif children := _children(item):
                    self.spend(len(children))
                    below += children
            if not below:
                self.reserve(size)
                return size
            size, level = size + ITEM * len(below), below
        raise TemplateError(f"the chat template makes a value nested over {MAX_DEPTH} deep")


def _children(value: object) -> Collection[object]:
    """All that printing or comparing `value` would visit."""
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, list | tuple | range | KeysView | ValuesView | ItemsView):
        return value
    if isinstance(value, Namespace):
        return [value._Namespace__attrs]
    if isinstance(value, MethodType):
        return [value.__self__]
    return ()


def _width(width: object) -> int:
    width = len(width) if isinstance(width, str) else width
    if isinstance(width, int | float) and not abs(width) <= MAX_WIDTH:
        raise TemplateError(f"the chat template asks for a width over the limit of {MAX_WIDTH:,}")
    return width if isinstance(width, int) else 0


def _padded(value: object, *args: object, **kwargs: object) -> int:
    return sum(_width(argument) for argument in (*args, *kwargs.values()))


def _indented(text: object, width: object = 4, *args: object, **kwargs: object) -> int:
    return (len(str(text).splitlines()) + 1) * _width(width)


def _replaced(text: object, old: object, new: object, *args: object, **kwargs: object) -> int:
    return str(text).count(str(old)) * len(str(new))


def _joined(items: Collection[object], d: object = "", *args: object, **kwargs: object) -> int:
    return len(items) * len(str(d))


def _searched(text: object, *args: object, **kwargs: object) -> int:
    """Stripping, and searching from the right, can compare every pair of characters."""
    sought = sum(len(arg) for arg in (*args, *kwargs.values()) if isinstance(arg, str))
    return len(str(text)) * sought // 64


def _formatted(pattern: object, *args: object, **kwargs: object) -> int:
    pattern = str(pattern)
    widths = re.findall(r"%(?:\([^()]*\))?([^a-zA-Z%]*).?", pattern)
    return _filled(widths, args, kwargs)


def _formatted_in_braces(pattern: str, *args: object, **kwargs: object) -> int:
    widths = [spec for _, _, spec, _ in string.Formatter().parse(pattern) if spec is not None]
    return _filled(widths, args, kwargs)


def _filled(widths: list[str], *values: object) -> int:
    for width in widths:
        if not set(width).isdisjoint("*{("):
            raise TemplateError("the chat template uses a computed width in a format string")
        for digits in re.findall(r"\d+", width):
            _width(int(digits))
    return len(widths) * (MAX_WIDTH + len(repr(values)))


def _serialized(
    value: object,
    ensure_ascii: bool = False,
    indent: object = None,
    separators: Collection[object] | None = None,
    sort_keys: bool = False,
) -> int:
    between, indentation = sum(map(_width, separators or ())), _width(indent)
    size, depth, level = 0, 0, [value]
    while (between or indentation) and level:
        size += len(level) * (between + depth * indentation)
        depth, level = depth + 1, [child for item in level for child in _children(item)]
    return size


def _summed(items: Collection[object], attribute: object = None, start: object = 0) -> int:
    """Adding up lists copies the total again for each one."""
    return 0 if isinstance(start, int | float) else len(items) * len(repr((items, start))) // 64


def _repeated(left: object, right: object) -> int:
    value, times = (right, left) if isinstance(left, int) else (left, right)
    if isinstance(times, int) and isinstance(value, str | list | tuple):
        return times * len(value) * (1 if isinstance(value, str) else ITEM)
    return 0


def _raised(base: object, exponent: object) -> int:
    return _width(exponent)


Price = Callable[..., int]
"""Takes an operation's arguments, and bounds how much larger than them its result can be."""


def _free(*args: object, **kwargs: object) -> int:
    return 0


def _priced(names: str, price: Price = _free) -> dict[str, Price]:
    return dict.fromkeys(names.split(), price)


OPERATORS: dict[str, Price] = {
    **_priced("+ - / //"),
    "*": _repeated,
    "**": _raised,
    "%": lambda left, right: _formatted(left, right) if isinstance(left, str) else 0,
}

STRING_METHODS: dict[str, Price] = {
    **_priced("capitalize casefold lower swapcase title upper removeprefix removesuffix"),
    **_priced("count endswith find index partition split splitlines startswith"),
    **_priced("isalnum isalpha isascii isdecimal isdigit isidentifier islower isnumeric"),
    **_priced("isprintable isspace istitle isupper"),
    **_priced("lstrip rstrip strip rfind rindex rpartition rsplit", _searched),
    **_priced("center ljust rjust zfill", _padded),
    **_priced("format format_map", _formatted_in_braces),
    "join": lambda separator, items: _joined(items, separator),
    "replace": _replaced,
}

FILTERS: dict[str, Price] = {
    **_priced("abs capitalize count d default dictsort e escape first float forceescape groupby"),
    **_priced("int items last length list lower map max min reject rejectattr reverse safe select"),
    **_priced("selectattr sort string title truncate unique upper urlencode wordcount"),
    **_priced("batch center round slice", _padded),
    "format": _formatted,
    "indent": _indented,
    "join": _joined,
    "replace": _replaced,
    "sum": _summed,
    "tojson": _serialized,
    "trim": _searched,
}

# These take constant time, however large their first argument is.
CONSTANT_FILTERS = frozenset({"count", "d", "default", "first", "last", "length"})
CONSTANT_TESTS = frozenset(
    _priced("boolean defined false iterable mapping none number sequence string true undefined")
)
# These go through a string at the speed of C. The others take a step for each character.
FAST_FILTERS = frozenset(
    _priced("capitalize e escape format indent lower replace safe string tojson trim upper")
)
