"""Reads the text files that users name."""

import io
import sys
from pathlib import Path

from ggplug.errors import InputError


def read_exact(path: str) -> str:
    """The text of a file in UTF-8, or in UTF-16 with a byte-order mark. `-` is stdin."""
    import webencodings

    data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
    try:
        return webencodings.decode(data, "utf-8", errors="strict")[0]
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not valid {error.encoding.upper()} ({error.reason} near byte "
            f"{error.start:,}); save it as UTF-8"
        ) from None


def read_text(path: str) -> str:
    """The text with plain newlines, and as in llama.cpp without the one that ends the file."""
    text = read_exact(path)
    if not text.strip():
        raise InputError(f"{path} is empty")
    if "\0" in text:
        raise InputError(f"{path} is not plain text: it holds NUL characters; save it as UTF-8")
    return io.StringIO(text, newline=None).read().removesuffix("\n")
