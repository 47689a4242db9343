"""Reads text that arrives in pieces. A reader is a generator that yields when it needs more."""

import re
from collections.abc import Callable, Collection, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Add = Callable[[str], None]

# What is left of a character that the end of a reply cut in two.
_HALF_CHARACTER = "\ufffd"


class Cursor:
    def __init__(self, text: str = "", is_last: bool = False) -> None:
        self.text = text
        """What has arrived and is yet to be read."""
        self.is_last = is_last

    def cut(self, length: int) -> str:
        first, self.text = self.text[:length], self.text[length:]
        return first

    def peek(self, options: Collection[str], after_space: bool = False) -> Reading[str | None]:
        """The longest option that comes next, if one does."""
        while True:
            text = self.text.lstrip() if after_space else self.text
            if self.is_last or not any(len(o) > len(text) and o.startswith(text) for o in options):
                return max(filter(text.startswith, options), key=len, default=None)
            yield

    def skip(self, marker: str) -> None:
        """Drops a marker that `peek` has found, and any space before it."""
        self.text = self.text.partition(marker)[2]

    def skip_space(self) -> Reading[None]:
        while not self.text.strip() and not self.is_last:
            yield
        self.text = self.text.lstrip()

    def expect(self, pattern: re.Pattern[str]) -> Reading[re.Match[str] | None]:
        """Takes what the grammar lets come next. None, if the reply is cut short before that."""
        while not (found := pattern.match(self._certain())):
            if self.is_last:
                self.text = ""
                return None
            yield
        self.cut(found.end())
        return found

    def until(
        self, markers: Collection[str], add: Add, trim: bool = False, is_due: bool = False
    ) -> Reading[str | None]:
        """Passes on the text before the first marker, and returns that marker without taking it.

        `trim` holds back the space that leads up to it. Where a marker `is_due`, a reply that ends
        without one was cut short, and only what is certain is passed on.
        """
        longest = max(map(len, markers), default=0)
        while not (found := [(at, each) for each in markers if (at := self.text.find(each)) >= 0]):
            if self.is_last and not is_due:
                add(self.cut(len(self.text)))
                return None
            text = self._certain()
            starts = range(max(len(text) - longest, 0), len(text))
            begun = (at for at in starts if any(each.startswith(text[at:]) for each in markers))
            safe = text[: next(begun, len(text))]
            add(self.cut(len(safe.rstrip() if trim else safe)))
            if self.is_last:
                self.text = ""
                return None
            yield
        at, marker = min(found)
        add(self.cut(len(self.text[:at].rstrip()) if trim else at))
        return marker

    def _certain(self) -> str:
        return self.text.rstrip(_HALF_CHARACTER) if self.is_last else self.text
