"""Prints the rows of gpu.py as they become known, and keeps count of what failed."""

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
    def __init__(self, log: Path) -> None:
        self._log, self._started = log, time.perf_counter()
        self._widths: list[int] = []
        self._failures: list[str] = []

    def table(self, widths: Mapping[str, int]) -> None:
        """Starts a table with these headings."""
        self._widths = list(widths.values())
        print()
        self.row(*widths)
        self.row(*("-" * it for it in self._widths))

    def row(self, *cells: str) -> None:
        padded = (f"{it:{width}}" for it, width in zip_longest(cells, self._widths, fillvalue=""))
        print("|", " | ".join(padded), "|", flush=True)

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
            print(f"FAILED {name}\n{indent(cause.strip(), '    ')}", flush=True)
            self.log(f"FAILED {name}", f"{cause}\n{getattr(error, 'output', '')}")

    def verdict(self) -> int:
        failed = f"FAILED: {'; '.join(self._failures)}. {self._log} has the whole output"
        seconds = time.perf_counter() - self._started
        print(f"\n{failed if self._failures else 'Nothing failed'} ({seconds:.0f} s)")
        return int(bool(self._failures))
