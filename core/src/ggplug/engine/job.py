"""What the loop runs steps for."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping

from ggplug.engine.batch import Chunk
from ggplug.engine.kv_cache import Sequence
from ggplug.graph import Array, SampleRule, Tensor


class Job(ABC):
    """A sequence, and what is to become of its outputs."""

    feeds_back = False
    """Whether its outputs decide its next tokens, so that no step can be queued behind them."""

    def __init__(self, sequence: Sequence, wanted: Collection[Tensor], outputs: int) -> None:
        self.sequence = sequence
        self.wanted = wanted
        self.outputs = outputs
        """How many of the sequence's last tokens are yet to be queued for their outputs."""
        self.computed = 0
        self.needs_steps = True
        self.is_over = False
        self.error: Exception | None = None

    @property
    def is_decoding(self) -> bool:
        return False

    def rule(self, unread: int) -> SampleRule | None:
        """How a device can draw the token after the next `unread`, if a step is to follow that."""
        return None

    def queued(self, chunk: Chunk) -> None:
        self.computed += chunk.stop - chunk.start

    @abstractmethod
    def accept(self, chunk: Chunk, outputs: Mapping[Tensor, Array], row: int) -> int:
        """Takes the chunk's outputs, from `row` on. Returns how many drafted tokens it keeps.

        It does only what the next step waits for.
        """

    @abstractmethod
    def report(self) -> None:
        """Does the rest of its work on what it has accepted, and ends if it is complete."""

    def add_time(self, seconds: float) -> None:  # noqa: B027
        """Told how long each of its steps took."""

    def end(self, error: Exception | None = None) -> None:
        self.needs_steps = False
        self.error = self.error or error
        self.is_over = True
