"""The DRY penalty: on tokens that would go on repeating a stretch of the text."""

from collections.abc import Callable, Sequence
from math import log

import numpy as np

from ggplug.graph import Array

_LARGEST_EXPONENT = 80  # Of e, within a float32
# Repeats are measured no further than this past the allowed length, so a step's cost is bounded.
_LONGEST_EXCESS = 256


class Dry:
    """A token that would extend a repeat of n tokens loses multiplier × base ** (n − allowed)."""

    def __init__(
        self,
        multiplier: float,
        base: float,
        allowed: int,
        breakers: Sequence[str],
        piece: Callable[[int], bytes],
    ) -> None:
        self._multiplier, self._base, self._allowed, self._piece = multiplier, base, allowed, piece
        self._breakers = [breaker.encode(errors="replace") for breaker in breakers if breaker]
        room = max(_LARGEST_EXPONENT - log(max(multiplier, 1)), 0)
        self._longest = allowed + min(int(room / max(log(base), 1e-9)), _LONGEST_EXCESS)

    def penalize(self, logits: Array, recent: list[int]) -> None:
        history, limit = np.array(recent), self._unbroken(recent)
        if limit < self._allowed or len(recent) <= self._allowed:
            return
        # The positions whose last `length` tokens before them are the text's last too.
        followers, lengths = np.arange(1, len(history)), np.zeros(len(history), np.intp)
        for length in range(1, limit + 1):
            followers = followers[followers >= length]
            followers = followers[history[followers - length] == history[-length]]
            if not len(followers):
                break
            lengths[followers] = length
        longest: dict[int, int] = {}
        for at in np.flatnonzero(lengths[1:] >= self._allowed).tolist():
            longest[recent[at + 1]] = max(longest.get(recent[at + 1], 0), int(lengths[at + 1]))
        for token, length in longest.items():
            if token >= 0 and not any(breaker in self._piece(token) for breaker in self._breakers):
                logits[token] -= self._multiplier * self._base ** (length - self._allowed)

    def _unbroken(self, recent: list[int]) -> int:
        """How many tokens follow the last breaker."""
        widest = max(map(len, self._breakers), default=0)
        pieces = [self._piece(max(token, 0)) for token in recent[-self._longest - widest :]]
        text = b"".join(pieces)
        end = max((text.rfind(b) + len(b) for b in self._breakers if b in text), default=0)
        starts = np.cumsum([0, *map(len, pieces[:-1])])
        return min(int((starts >= end).sum()), self._longest)
