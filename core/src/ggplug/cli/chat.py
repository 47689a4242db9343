"""Shows replies, and holds a conversation on the terminal."""

import io
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import Any

from ggplug.api.reply import Reply
from ggplug.errors import InputError, PromptTooLong
from ggplug.terminal import note, printable, stream

Messages = list[dict[str, Any]]
Answer = Callable[[Messages], Reply]


def image_part(path: str) -> dict[str, Any]:
    """Reads it now, so that a wrong name costs no load, and a chat keeps what it has seen."""
    try:
        return {"type": "image", "image": Path(path).expanduser().read_bytes()}
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', error)}") from None


def question(text: str, images: Sequence[dict[str, Any]]) -> dict[str, Any]:
    return {
        "role": "user",
        "content": [*images, {"type": "text", "text": text}] if images else text,
    }


def show(reply: Reply, max_tokens: int | None) -> None:
    """Streams the reply to stdout, then its timings to stderr."""
    with reply:
        try:
            stream(_answer(reply))
        finally:
            print(flush=True)
    if reply.finish_reason == "length" and reply.completion_tokens != max_tokens:
        note("note: the reply ends here because the context (-c) is full")
    computed, drafted = reply.prompt_tokens - reply.cached_tokens, reply.drafted_tokens
    note(
        f"prompt: {reply.prompt_tokens:,} tokens ({reply.cached_tokens:,} cached)"
        f"{_rate(computed, reply.prompt_seconds)}; reply: {reply.completion_tokens:,} tokens"
        f"{_rate(reply.completion_tokens - 1, reply.generation_seconds)}"
        + (f"; drafts: {reply.accepted_tokens:,} of {drafted:,} right" if drafted else "")
    )


def chat(
    answer: Answer,
    opening: Messages,
    context: int,
    max_tokens: int | None,
    first: str | None = None,
    images: Sequence[dict[str, Any]] = (),
) -> int:
    """Answers `first`, then each line of stdin. `opening` starts every prompt, and always stays.
    `images` go with the next question.

    Gives the exit status, which tells a script if one of its lines was refused.
    """
    longest_prompt = context - min(context // 4, max_tokens or context)
    history: Messages = []
    status = 0
    for line in chain([first] if first else [], _lines()):
        if line == "/exit":
            break
        if line == "/clear":
            history, images = [], ()
            continue
        try:
            if line.startswith("/image "):
                images = [*images, image_part(line.removeprefix("/image").strip(" '\""))]
                continue
            turns, images = [*history, question(line, images)], ()
            reply, kept = _fitting_reply(answer, opening, turns, longest_prompt)
        except InputError as error:
            note(f"error: {error}")
            status = 0 if sys.stdin.isatty() else 1
            continue
        if dropped := (len(history) + 1 - len(kept)) // 2:
            note(f"note: the context (-c) is full, so the model forgets {dropped} earlier turn(s)")
        _show_until_interrupted(reply, max_tokens)
        history = [*kept, {"role": "assistant", "content": reply.text}]
    return status


def _answer(reply: Reply) -> Iterator[str]:
    """The reply's text. Its reasoning is no result, so it goes to stderr."""
    is_thinking = False
    try:
        for delta in reply.deltas():
            aside = printable(delta.reasoning) or "\n\n" * is_thinking
            if aside:
                print(aside, end="", file=sys.stderr, flush=True)
            is_thinking = bool(delta.reasoning)
            yield delta.text
    finally:
        if is_thinking:
            note("")


def _show_until_interrupted(reply: Reply, max_tokens: int | None) -> None:
    """Ctrl-C closes the reply. An exception inside a step would cost the conversation's cache."""
    usual = signal.signal(signal.SIGINT, lambda *_: reply.close())
    try:
        show(reply, max_tokens)
    finally:
        signal.signal(signal.SIGINT, usual)


def _fitting_reply(
    answer: Answer, opening: Messages, turns: Messages, longest_prompt: int
) -> tuple[Reply, Messages]:
    """The reply to as many of the latest turns as leave it room, and those turns."""
    while len(turns) > 1:
        with suppress(PromptTooLong):
            reply = answer([*opening, *turns])
            if reply.prompt_tokens <= longest_prompt:
                return reply, turns
            reply.close()
        turns = turns[2:]
    return answer([*opening, *turns]), turns


def _lines() -> Iterator[str]:
    typed = sys.stdin.isatty()
    if isinstance(sys.stdin, io.TextIOWrapper):
        # The tokenizer then names undecodable bytes, and the chat goes on.
        encoding = None if typed else "utf-8-sig"
        sys.stdin.reconfigure(encoding=encoding, errors="surrogateescape", newline=None)
    edited = typed and sys.stdout.isatty()
    if edited:
        with suppress(ImportError):
            readline = import_module("readline")
            if "GNU" in (readline.__doc__ or ""):
                readline.parse_and_bind("set enable-bracketed-paste on")
    if typed:
        note("Ctrl-C stops a reply, /image FILE adds one, /clear starts afresh, and /exit leaves.")
    with suppress(EOFError):
        while True:
            if typed and not edited:
                print("> ", end="", file=sys.stderr, flush=True)
            line = input("> " if edited else "")
            while typed and line.endswith("\\"):
                line = f"{line[:-1]}\n{input()}"
            if line.strip():
                yield line


def _rate(tokens: int, seconds: float) -> str:
    return f", {tokens / seconds:,.1f} tokens/s" if seconds else ""
