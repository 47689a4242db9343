"""Prints and saves the rows of gpu.py as they become known, and keeps count of what failed."""

import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import zip_longest
from pathlib import Path
from textwrap import indent

from ggplug.errors import Error
from harness import Failed


class Board:
    def __init__(self, folder: Path) -> None:
        self._log, self._results = folder / "gpu.log", folder / "results.md"
        self._started = time.perf_counter()
        self._widths: list[int] = []
        self._failures: list[str] = []

    def say(self, text: str = "") -> None:
        print(text, flush=True)
        with self._results.open("a", encoding="utf-8") as file:
            print(text, file=file)

    def table(self, widths: Mapping[str, int]) -> None:
        """Starts a table with these headings."""
        self._widths = list(widths.values())
        self.say()
        self.row(*widths)
        self.row(*("-" * width for width in self._widths))

    def row(self, *cells: str) -> None:
        padded = (
            f"{cell:{width}}" for cell, width in zip_longest(cells, self._widths, fillvalue="")
        )
        self.say(f"| {' | '.join(padded)} |")

    def log(self, name: str, output: str) -> None:
        with self._log.open("a", encoding="utf-8") as file:
            file.write(f"==> {name}\n{output}\n")

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """Reports an exception, and goes on."""
        try:
            yield
        except Exception as error:
            expected = isinstance(error, Failed | Error | OSError)
            cause = str(error) if expected else traceback.format_exc()
            self._failures.append(name)
            self.say(f"FAILED {name}\n{indent(cause.strip(), '    ')}")
            self.log(f"FAILED {name}", f"{cause}\n{getattr(error, 'output', '')}")

    def verdict(self) -> int:
        failed = f"FAILED: {'; '.join(self._failures)}. {self._log} has the whole output"
        seconds = time.perf_counter() - self._started
        self.say(f"\n{failed if self._failures else 'Nothing failed'} ({seconds:.0f} s)")
        return int(bool(self._failures))
