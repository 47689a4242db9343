"""What a source of guesses implements, and the draft that it adds to."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

from ggplug.engine.generation import Generation
from ggplug.graph import Array, Tensor


class Guess(NamedTuple):
    token: int
    confidence: float
    """The chance that it is right, if the draft before it is."""
    kind: Hashable
    """Each reply learns how far to trust the confidence of guesses of one kind."""


class Draft:
    """One reply's draft. `text` has the `known` tokens of its sequence, and then the guesses."""

    def __init__(self, generation: Generation) -> None:
        self.generation = generation
        self.text: list[int] = []
        self.known = 0

    @property
    def tokens(self) -> list[int]:
        return self.text[self.known :]

    def restart(self) -> None:
        self.text[self.known :] = self.generation.sequence.tokens[self.known :]
        self.known = len(self.text)


class Drafter(ABC):
    """It only proposes. Whatever it guesses, the reply has the same tokens."""

    cost = 0.0
    """An estimate of one call of `guess`, as a share of a step of the model."""

    wanted: Collection[Tensor] = ()
    """The model's outputs that `verified` reads."""

    @abstractmethod
    def guess(self, drafts: Sequence[Draft]) -> Sequence[Guess | None]:
        """The next token of each draft, whose earlier tokens may be other drafters' guesses."""

    def verified(self, draft: Draft, outputs: Mapping[Tensor, Array], row: int) -> None:  # noqa: B027
        """Told that the reply has new tokens, the last of which came from that row."""

    def forget(self, draft: Draft) -> None:  # noqa: B027
        """Told that the reply is over."""

    def clear(self) -> None:  # noqa: B027
        """Forgets everything, after a call was interrupted."""
