"""What the engine needs of a vision tower."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple, Protocol

from ggplug.graph import Array, Counts, Graph, Tensor

if TYPE_CHECKING:
    from PIL.Image import Image


class Grid(NamedTuple):
    """A run of rows × columns embeddings, in row-major order."""

    rows: int
    columns: int


class Run(Protocol):
    """Runs the main graph or a branch, and waits for its outputs."""

    def __call__(
        self, inputs: Mapping[Tensor, Array], branch: str | None = None
    ) -> Mapping[Tensor, Array]: ...


class Projector(ABC):
    """A tower's graphs, and the host's work around them.

    The extent TOKENS counts patches, and OUTPUTS the embeddings that they are merged into.
    """

    graph: Graph
    branches: Mapping[str, Graph] = MappingProxyType({})
    limits: Counts

    text_width: int
    levels: int = 1
    """The embedding, and one more for each of the first text layers that adds a feature."""
    most_tokens: int
    """The size of the largest single `Grid`."""

    placeholder: str
    """The control token that the chat template writes for a picture."""
    opening: str = ""
    """What the template itself writes before the placeholder."""
    closing: str = ""

    @abstractmethod
    def layout(self, size: tuple[int, int]) -> list[str | Grid]:
        """What takes the placeholder's place, for a picture of this (width, height)."""

    @abstractmethod
    def encode(self, picture: "Image", run: Run) -> Array:
        """The layout's embeddings of an RGB picture, as (rows, levels × text_width).

        They take the place of the text model's own after any scaling by sqrt(width).
        """
