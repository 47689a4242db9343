"""Shows text, so that nothing in it can steer the terminal or fail to encode."""

import errno
import io
import logging
import os
import re
import sys
from collections.abc import Iterable, Sequence

# Control characters other than tab and newline, and the marks that reorder text.
_CONTROLS = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def tolerate_any_text() -> None:
    for output in (sys.stdout, sys.stderr):
        if isinstance(output, io.TextIOWrapper):
            if sys.platform == "win32" and not output.isatty():
                # A pipe or a file would get a code page that lacks most scripts, and CR LF.
                chosen = os.environ.get("PYTHONIOENCODING")
                output.reconfigure(encoding=None if chosen else "utf-8", newline="\n")
            output.reconfigure(errors="backslashreplace")


def is_closed_pipe(error: OSError) -> bool:
    """Windows gives a write to a pipe that no one reads as an invalid argument."""
    is_invalid = error.errno == errno.EINVAL and not error.filename
    return isinstance(error, BrokenPipeError) or (is_invalid and sys.platform == "win32")


def printable(text: str) -> str:
    return _CONTROLS.sub(lambda control: ascii(control[0])[1:-1], text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def note(message: str) -> None:
    """Says something that is not a result."""
    print(printable(message), file=sys.stderr, flush=True)


def stream(pieces: Iterable[str]) -> None:
    """Shows a reply as it comes. A pipe or a file gets its exact text."""
    on_screen = sys.stdout.isatty()
    for piece in pieces:
        print(printable(piece.replace("\r", "")) if on_screen else piece, end="", flush=True)


def size(nbytes: int) -> str:
    units = (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10))
    return next(
        (f"{nbytes / each:.1f} {unit}" for unit, each in units if nbytes >= each), f"{nbytes} B"
    )


def aligned(rows: Sequence[Sequence[str]]) -> list[list[str]]:
    """The cells, each on one line and padded to its column's width."""
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [[cell.ljust(width) for cell, width in zip(row, widths, strict=True)] for row in cells]


def print_columns(rows: Sequence[Sequence[str]]) -> None:
    for row in aligned(rows):
        print("  ".join(row).rstrip())


class Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(f"note: {record.getMessage()}")
