"""argparse, made to read a command line as llama.cpp does."""

import argparse
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from ggplug.terminal import note, printable

# No real argument can hold a NUL, so one in front keeps a value from being taken for a flag.
_VALUE = "\0"
# To llama.cpp, -1 leaves these to the program.
_AUTOMATIC = {"-t", "--threads", "-np", "--parallel"}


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
        self._problems: list[str] = []
        self._idle: list[str] = []
        words = list(self._marked(deque(args or ())))
        if self._problems:
            self.error("; ".join(dict.fromkeys(self._problems)))
        parsed = super().parse_known_args(words, namespace)
        if idle := dict.fromkeys(self._idle):
            note(f"note: these cannot change an answer here, and are ignored: {', '.join(idle)}")
        return parsed

    def error(self, message: str) -> NoReturn:
        message = printable(message.replace(_VALUE, ""))
        self.exit(2, f"error: {message}; see `{self.prog} --help`\n")

    def _marked(self, words: deque[str]) -> Iterator[str]:
        values: dict[argparse.Action, str] = {}
        own = self._option_string_actions
        while words:
            flag, equals, value = (word := words.popleft()).partition("=")
            if flag.startswith("--") and flag not in own:
                flag = flag.replace("_", "-")
            action = own.get(flag)
            if word == "--":
                yield from (word, *words)
                return
            if not word.startswith("-") or word == "-":
                yield word
            elif action is None:
                self._foreign(flag, deque([value]) if equals else words)
            elif action.nargs is not None:
                yield flag + equals + value
            elif not (equals or words):
                self._problems.append(f"{flag} needs a value")
            elif (given := value if equals else words.popleft()) != "-1" or flag not in _AUTOMATIC:
                is_plain = type(action) is argparse._StoreAction
                if is_plain and values.setdefault(action, given) != given:
                    note(f"note: {flag} was given more than once, and its last value counts")
                yield from (flag, _VALUE + given)

    def _foreign(self, name: str, words: deque[str]) -> None:
        """Takes a flag of llama.cpp's and its values, in a command that loads a model."""
        from ggplug.cli import llama_flags

        flag = llama_flags.find(name) if "-ngl" in self._option_string_actions else None
        if not flag:
            # A negative number after an unknown flag is its value.
            is_value = self._problems and name[1:].replace(".", "", 1).isdigit()
            self._problems += [] if is_value else [f"unknown flag {name}"]
            return
        count = flag.values + bool(
            flag.is_switch and words and llama_flags.SWITCH.fullmatch(words[0])
        )
        if count > len(words):
            self._problems.append(f"{name} needs a value")
            return
        values, (kind, advice, unless) = [words.popleft() for _ in range(count)], flag.outcome
        if kind == "refused" and not (values and values[0] in unless):
            self._problems.append(f"{name} is not supported ({advice})")
        elif kind != "honoured":
            self._idle.append(name)

    def _get_value(self, action: argparse.Action, arg_string: str) -> Any:
        return super()._get_value(action, arg_string.removeprefix(_VALUE))
