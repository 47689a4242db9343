"""Ends a reply's reasoning once it has taken so many tokens."""

import codecs
from collections import deque

from ggplug.chat.markup import Markup
from ggplug.tokenizer.tokenizer import Tokenizer


class ReasoningBudget:
    """It follows each token as that is chosen, since the reply's parser may be a step behind."""

    def __init__(self, tokenizer: Tokenizer, markup: Markup, tokens: int, message: str) -> None:
        assert markup.thinking
        self._tokenizer, self._thinking, self._left = tokenizer, markup.thinking, tokens
        self._is_inside, self._is_over = markup.is_thinking, False
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._text = ""
        # Without tools, only an answer can follow. With them, the grammar rules out more reasoning.
        answer = markup.text_starts[0] if markup.text_starts and not markup.tools else ""
        self._closing = deque(
            tokenizer.encode(message, add_bos=False)
            + tokenizer.encode(markup.thinking.end + answer, add_bos=False, special=True)
        )
        self._is_closing = False

    def forced(self) -> int | None:
        """The next token, if there is no choice."""
        is_spent = self._is_inside and self._left <= 0 and not self._decoder.getstate()[0]
        end = self._thinking.end
        # A closing mark that the model has begun by itself gets a few tokens more.
        has_begun = any(self._text.endswith(end[:length]) for length in range(1, len(end)))
        self._is_closing |= is_spent and not (
            self._is_over or (has_begun and self._left > -len(end))
        )
        return self._closing[0] if self._is_closing and self._closing else None

    def accept(self, token: int) -> None:
        if self._is_closing and self._closing:
            self._closing.popleft()
        if self._is_over or self._is_closing:
            return
        start, end = self._thinking
        self._text += self._decoder.decode(self._tokenizer.piece(token, special=True))
        if self._is_inside:
            self._left -= 1
        elif self._text.lstrip().startswith(start):
            self._is_inside, self._text = True, self._text.lstrip().removeprefix(start)
        else:
            self._is_over = not start.startswith(self._text.lstrip())
        if self._is_inside:
            self._is_over, self._text = end in self._text, self._text[-len(end) :]
