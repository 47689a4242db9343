"""argparse, made to read a command line as llama.cpp does."""

import argparse
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from ggplug.terminal import note, printable

# No real argument can hold a NUL, so one in front keeps a value from being taken for a flag.
_VALUE = "\0"


class Once(argparse.Action):
    """For a flag whose first value would be missed if a second took its place."""

    def __call__(self, parser: argparse.ArgumentParser, args: Any, value: Any, *flag: Any) -> None:
        if getattr(args, self.dest) not in (None, value):
            parser.error(f"{flag[0]} was given twice, and takes one value")
        setattr(args, self.dest, value)


class Parser(argparse.ArgumentParser):
    """A flag is spelled in full, and whatever follows one that needs a value is its value.

    argparse alone would read `-mg 0` as `-m g`, and refuse `-p -x`.
    """

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        return super().parse_known_args(list(self._marked(iter(args or ()))), namespace)

    def error(self, message: str) -> NoReturn:
        message = printable(message.replace(_VALUE, ""))
        self.exit(2, f"error: {message}; see `{self.prog} --help`\n")

    def _marked(self, words: Iterator[str]) -> Iterator[str]:
        values: dict[argparse.Action, str] = {}
        for word in words:
            flag, equals, value = word.partition("=")
            action = self._option_string_actions.get(flag)
            if word == "--":
                yield from (word, *words)
            elif action is None and word.startswith("-") and word != "-":
                self.error(f"unknown flag {flag}")
            elif action is None or action.nargs is not None:
                yield word
            elif (given := value if equals else next(words, None)) is None:
                self.error(f"{flag} needs a value")
            else:
                if (
                    type(action) is argparse._StoreAction
                    and values.setdefault(action, given) != given
                ):
                    note(f"note: {flag} was given more than once, and its last value counts")
                yield from (flag, _VALUE + given)

    def _get_value(self, action: argparse.Action, arg_string: str) -> Any:
        return super()._get_value(action, arg_string.removeprefix(_VALUE))
