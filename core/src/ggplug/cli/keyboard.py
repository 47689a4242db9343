"""Reads a chat's turns from a terminal or a pipe."""

import io
import sys
from contextlib import suppress
from importlib import import_module

END_KEY = "Ctrl-Z and Enter" if sys.platform == "win32" else "Ctrl-D"


class Keyboard:
    """Lines are edited by readline, or where there is none by the console itself."""

    def __init__(self) -> None:
        self.is_terminal = sys.stdin.isatty()
        self._prompts_on_stdout = self.is_terminal and sys.stdout.isatty()
        if isinstance(sys.stdin, io.TextIOWrapper):
            # The tokenizer then names undecodable bytes, and the chat goes on.
            encoding = None if self.is_terminal else "utf-8-sig"
            sys.stdin.reconfigure(encoding=encoding, errors="surrogateescape", newline=None)
        if self._prompts_on_stdout:
            with suppress(ImportError):
                readline = import_module("readline")
                if "GNU" in (readline.__doc__ or ""):
                    readline.parse_and_bind("set enable-bracketed-paste on")

    def read(self) -> str:
        """The next turn that is not blank. Raises EOFError after the last."""
        while True:
            text = self._line("> ")
            while self.is_terminal and (text.endswith("\\") or _is_pasting()):
                text = text.removesuffix("\\") + "\n" + self._line("  ")
            if text.strip():
                return text

    def _line(self, prompt: str) -> str:
        if self.is_terminal and not self._prompts_on_stdout:
            print(prompt, end="", file=sys.stderr, flush=True)
        return input(prompt if self._prompts_on_stdout else "")


def _is_pasting() -> bool:
    """Windows' console does not mark a pasted block, but its further lines are already waiting."""
    if sys.platform == "win32":
        import msvcrt

        return bool(msvcrt.kbhit())
    else:  # noqa: RET505
        return False
