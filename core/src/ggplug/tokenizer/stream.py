"""Tokens to text as they arrive, without showing half a character or part of a stop string."""

import codecs
from collections.abc import Collection, Iterable, Sequence

from ggplug.errors import InputError
from ggplug.tokenizer.tokenizer import Tokenizer


class TextStream:
    """What `push` and `finish` return adds up to the text before the first stop string to end.

    `starts_text` is for a chat reply, which drops SentencePiece's leading space; a continuation
    keeps it. The control tokens in `shown` are spelled out.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str] = (),
        *,
        starts_text: bool = False,
        shown: Collection[int] = (),
    ) -> None:
        self._stop = (
            tuple(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else (stop,)
        )
        if not all(isinstance(text, str) and text for text in self._stop):
            raise InputError(f"stop strings must be strings and not empty, but got {stop!r:.100}")
        self._tokenizer = tokenizer
        self._shown = shown
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._drops_space = starts_text and tokenizer.adds_space
        self._held = ""
        self.stopped: str | None = None
        """The stop string that has appeared. Nothing more is returned after that."""

    def push(self, token: int) -> str:
        """The text that is now safe to show."""
        return self._advance(
            self._tokenizer.piece(token, special=token in self._shown), final=False
        )

    def spelling(self, token: int) -> bytes:
        return self._tokenizer.piece(token, special=True)

    def finish(self) -> str:
        """All that was held back."""
        return self._advance(b"", final=True)

    def _advance(self, data: bytes, final: bool) -> str:
        if self.stopped:
            return ""
        if data and self._drops_space:
            data, self._drops_space = data.removeprefix(b" "), False
        text = self._held + self._decoder.decode(data, final)
        if not self._stop:
            return text
        # Taking the stop string that ends first makes the result independent of token boundaries.
        found = [(at + len(stop), at) for stop in self._stop if (at := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.stopped = text[start:end]
            return text[:start]
        safe = len(text) if final else self._start_of_possible_stop(text)
        self._held = text[safe:]
        return text[:safe]

    def _start_of_possible_stop(self, text: str) -> int:
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stop):
                return start
        return len(text)
