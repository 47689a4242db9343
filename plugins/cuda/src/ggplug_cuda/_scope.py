"""What the lowering of one node may consult, and the workspace that it takes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ggplug.graph import Counts, Tensor
from ggplug_cuda._cards import Card
from ggplug_cuda._settings import Feature, Settings
from ggplug_cuda._steps import ALIGNMENT, THREADS, Address, Area, Launch, ceil_div, module, round_up


@dataclass
class Scope:
    """`choices` is the tuning plan: a product's name → its path."""

    card: Card
    settings: Settings
    choices: Mapping[str, str]
    capacity: Counts
    workspace_bytes: int = 0

    @property
    def has_wgmma(self) -> bool:
        return self.card.has_wgmma and Feature.WGMMA in self.settings.features

    def take(self, nbytes: int) -> Address:
        start = self.workspace_bytes
        self.workspace_bytes += round_up(nbytes, ALIGNMENT)
        return Address(Area.WORKSPACE, start)

    def each_value(self, kernel: str, y: Tensor, *arguments: Any) -> Launch:
        """A kernel of rows.cu that has a thread for each value of y."""
        blocks = ceil_div(self.capacity[y.rows] * y.width, THREADS)
        return Launch(module("rows"), kernel, blocks, (y.rows, y.width, *arguments, y))
