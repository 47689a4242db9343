"""What one reply has shown of how often each kind of guess is right."""

from collections import deque
from collections.abc import Hashable, Sequence

from ggplug.engine.speculation.drafter import Drafter, Guess

# A drafter's own confidence weighs as much as so many outcomes, and old outcomes fade after more.
PRIOR_OUTCOMES, RECENT_OUTCOMES = 10, 24
# Before a drafter has been asked, it is expected to be of use.
FIRST_CONFIDENCES = (0.3, 0.5, 0.7, 0.8, 0.9, 0.95, 0.95, 0.95)
RECENT_CONFIDENCES = 16


class Trust:
    def __init__(self) -> None:
        self._biases: dict[Hashable, tuple[float, int]] = {}
        self._recent: dict[Drafter, deque[float]] = {}

    def recent(self, drafter: Drafter) -> deque[float]:
        """The confidences of its latest guesses."""
        if drafter not in self._recent:
            self._recent[drafter] = deque(FIRST_CONFIDENCES, RECENT_CONFIDENCES)
        return self._recent[drafter]

    def corrected(self, guess: Guess, *context: Hashable) -> Guess:
        """`context` sets its kind apart from others."""
        kind = guess.kind, *context
        bias, _ = self._biases.get(kind, (0.0, 0))
        return Guess(guess.token, min(max(guess.confidence + bias, 0.01), 0.99), kind)

    def learn(self, guesses: Sequence[Guess], token: int) -> None:
        """From corrected guesses at one position, and the token that came there."""
        for guess in guesses:
            bias, count = self._biases.get(guess.kind, (0.0, PRIOR_OUTCOMES))
            count = min(count + 1, RECENT_OUTCOMES)
            surprise = (guess.token == token) - guess.confidence
            self._biases[guess.kind] = bias + surprise / count, count


def combined(best: Guess, other: Guess) -> Guess:
    """The likelier of two independent guesses at one position, given the other."""
    if other.confidence > best.confidence:
        best, other = other, best
    p, q = best.confidence, other.confidence
    if agree := best.token == other.token:
        confidence = 1 - (1 - p) * (1 - q)
    else:
        confidence = p * (1 - q) / (1 - p * q)
    return Guess(best.token, confidence, (agree, round(confidence * 3)))
