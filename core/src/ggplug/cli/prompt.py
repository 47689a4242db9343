"""The prompt that `run` is given, from -p and -f."""

import os
import re
import stat
import sys
from collections.abc import Sequence
from contextlib import suppress

from ggplug.cli.files import read_text
from ggplug.terminal import note

_ESCAPE = re.compile(rb"""\\([nrt'"\\]|x[0-9a-fA-F]{2})""")


def read_prompt(text: str | None, files: Sequence[str], chats: bool = False) -> str | None:
    """The text and then the files, with an empty line between them. None if there are neither."""
    if text is None and not files:
        return None
    # Reading it unasked would take the lines of a shell loop that runs ggplug.
    if not (chats or {"-", "/dev/stdin"}.intersection(files)) and _has_piped_input():
        note("note: stdin is not read; add -f - to make it a part of the prompt")
    return "\n\n".join([*([text] if text else []), *map(read_text, files)])


def unescaped(text: str) -> str:
    """With llama.cpp's backslash escapes read. Any other backslash stays."""
    data = _ESCAPE.sub(
        lambda found: found[0].decode("unicode_escape").encode("latin-1"),
        text.encode(errors="surrogateescape"),
    )
    return data.decode(errors="surrogateescape")


def _has_piped_input() -> bool:
    with suppress(OSError, ValueError, AttributeError):
        status = os.fstat(sys.stdin.fileno())
        return stat.S_ISFIFO(status.st_mode) or (
            stat.S_ISREG(status.st_mode) and status.st_size > 0
        )
    return False
