"""Holds a conversation on the terminal."""

import os
import re
import shlex
import signal
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ggplug.api.model import Model
from ggplug.api.reply import Reply
from ggplug.cli.files import read_text
from ggplug.cli.keyboard import END_KEY, Keyboard
from ggplug.cli.show import show
from ggplug.errors import InputError, PromptTooLong, TemplateError
from ggplug.terminal import note, size

Json = dict[str, Any]

# A path such as /etc/hosts, or a comment in C, is no command.
_COMMAND = re.compile(r"(/[\w?-]*)(?:\s+(.*))?", re.DOTALL)
_ALIASES = {"/exit": "/bye", "/?": "/help"}
# Reading a model's file by mistake could take all memory, and the conversation with it.
_LARGEST_FILE_BYTES = 64 << 20


class _Command(NamedTuple):
    act: Callable[..., None]
    help: str
    operand: str = ""


def image_part(path: str) -> Json:
    """Reads it now, so that a wrong name costs no load, and a chat keeps what it has seen."""
    try:
        return {"type": "image", "image": Path(path).expanduser().read_bytes()}
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', error)}") from None


def question(text: str, images: Sequence[Json]) -> Json:
    return {
        "role": "user",
        "content": [*images, {"type": "text", "text": text}] if images else text,
    }


class Chat:
    """`opening` starts every prompt, and always stays. `images` go with the first question."""

    def __init__(
        self, model: Model, options: Mapping[str, Any], opening: list[Json], images: list[Json]
    ) -> None:
        self._model, self._options, self._opening = model, options, opening
        self._max_tokens: int | None = options.get("max_tokens")
        self._history: list[Json] = []
        self._asked: list[Json] = []  # Up to the last question, even if that was refused.
        self._images = images
        self._files: list[str] = []
        self._retries = 0
        self._commands = {
            "/read": _Command(self._read, "adds a text file to the next question", "FILE"),
            "/image": _Command(self._image, "adds an image to the next question", "FILE"),
            "/regen": _Command(self._regenerate, "answers the last question again"),
            "/clear": _Command(self._clear, "starts afresh"),
            "/help": _Command(self._help, "shows this"),
            "/bye": _Command(_leave, f"leaves, as do /exit and {END_KEY}"),
        }

    def run(self, first: str | None) -> int:
        """Answers `first`, then each line of stdin.

        Gives the exit status, which tells a script if one of its lines was refused.
        """
        keyboard, status = Keyboard(), 0
        notice = "Ctrl-C stops a reply, /help lists the commands, and /bye leaves."
        while True:
            try:
                # It is shown in here, where a second Ctrl-C cannot end the chat.
                if notice and keyboard.is_terminal:
                    note(notice)
                notice = ""
                given, first = first, None
                if given:
                    self._ask(given)
                else:
                    self._obey(keyboard.read())
            except EOFError:
                return status
            except KeyboardInterrupt:
                if not keyboard.is_terminal:
                    raise
                notice = f"\n(/bye or {END_KEY} leaves)"
            except (InputError, TemplateError) as error:
                note(f"error: {error}")
                status = 0 if keyboard.is_terminal else 1

    def _obey(self, line: str) -> None:
        if not (found := _COMMAND.fullmatch(line.rstrip())):
            self._ask(line)
            return
        name, operand = found[1].lower(), found[2]
        if not (command := self._commands.get(_ALIASES.get(name, name))):
            raise InputError(
                f"unknown command {found[1]}; see /help, or start with a space to send it as text"
            )
        if bool(operand) != bool(command.operand):
            raise InputError(f"{name} takes {'a file name' if command.operand else 'nothing more'}")
        command.act(*[_typed_file(operand)] if operand else [])

    def _ask(self, text: str) -> None:
        asked = question("\n\n".join([*self._files, text]), self._images)
        # Even if it is refused, since its files might be the cause, and would block every question.
        self._images, self._files = [], []
        self._asked = [*self._history, asked]
        self._answer(self._asked, self._options)

    def _regenerate(self) -> None:
        if not self._asked:
            raise InputError("there is no question to answer again")
        self._retries += 1
        options = dict(self._options)
        if options.get("seed") is not None:  # The same seed would give the same reply.
            options["seed"] = (options["seed"] + self._retries) % 2**64
        self._answer(self._asked, options)

    def _read(self, path: Path) -> None:
        try:
            text = read_text(str(path))
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}") from None
        self._attach(path, [*self._files, f"File {path.name}:\n\n{text}"], self._images)

    def _image(self, path: Path) -> None:
        self._attach(path, self._files, [*self._images, image_part(str(path))])

    def _attach(self, path: Path, files: list[str], images: list[Json]) -> None:
        """What the model cannot take is refused now, before a question about it is typed."""
        try:
            with self._reply([question("\n\n".join(files), images)], self._options) as trial:
                tokens = trial.prompt_tokens
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        self._files, self._images = files, images
        note(f"{path.name} goes with the next question, which has {tokens:,} tokens so far")

    def _clear(self) -> None:
        self._history, self._asked, self._images, self._files = [], [], [], []

    def _help(self) -> None:
        for name, command in self._commands.items():
            note(f"{f'{name} {command.operand}':<13}{command.help}")
        note("Ctrl-C stops a reply, or clears the line. A line that ends in \\ goes on.")

    def _answer(self, turns: list[Json], options: Mapping[str, Any]) -> None:
        reply, kept = self._fitting_reply(turns, options)
        if dropped := (len(turns) - len(kept)) // 2:
            note(f"note: the context (-c) is full, so the model forgets {dropped} earlier turn(s)")
        # Ctrl-C closes the reply. An exception inside a step would cost the conversation's cache.
        usual = signal.signal(signal.SIGINT, lambda *_: reply.close())
        try:
            show(reply, self._max_tokens)
            self._history = [*kept, {"role": "assistant", "content": reply.text}]
        finally:
            signal.signal(signal.SIGINT, usual)

    def _fitting_reply(
        self, turns: list[Json], options: Mapping[str, Any]
    ) -> tuple[Reply, list[Json]]:
        """The reply to as many of the latest turns as leave it room, and those turns."""
        context = self._model.context
        longest_prompt = context - min(context // 4, self._max_tokens or context)
        while len(turns) > 1:
            with suppress(PromptTooLong):
                reply = self._reply(turns, options)
                if reply.prompt_tokens <= longest_prompt:
                    return reply, turns
                reply.close()
            turns = turns[2:]
        return self._reply(turns, options), turns

    def _reply(self, turns: list[Json], options: Mapping[str, Any]) -> Reply:
        return self._model.chat([*self._opening, *turns], **options)


def _leave() -> None:
    raise EOFError


def _typed_file(typed: str) -> Path:
    """A terminal quotes or escapes the name of a file that is dropped on it."""
    if "\0" in typed:
        raise InputError("a file name cannot hold a NUL character")
    spellings = [typed, typed.strip("'\"")]
    with suppress(ValueError):
        spellings.insert(1, " ".join(shlex.split(typed)))
    names = [*map(os.path.expanduser, spellings)]
    # Absolute, since a lone dash must not stand for stdin.
    path = Path(next(filter(os.path.exists, names), names[-1])).absolute()
    try:
        nbytes = path.stat().st_size
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    if not path.is_file():
        raise InputError(f"{path} is a folder, a pipe or a device, and not a file")
    if nbytes > _LARGEST_FILE_BYTES:
        raise InputError(f"{path} is larger than {size(_LARGEST_FILE_BYTES)}")
    return path
