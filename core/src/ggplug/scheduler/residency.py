"""Which of a device's weights are held in its memory, and which are paged in from their files."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from ggplug.backend import Device, WeightSet
from ggplug.graph import Node, Weight, ops
from ggplug.scheduler.place import is_experts


class Paged(Enum):
    NOTHING = auto()
    SPARSE = auto()
    """Experts and embedding tables, of which a token reads only a small part."""
    ALL = auto()


@dataclass(frozen=True)
class Residency:
    paged: Paged = Paged.NOTHING
    locked: bool = False

    def applied(self, weights: WeightSet, device: Device) -> WeightSet:
        paged = frozenset(
            weight
            for weight, nodes in weights.uses.items()
            if self._pages(weight, nodes) and device.can_page(weight)
        )
        return replace(weights, paged=paged, locked=self.locked)

    def _pages(self, weight: Weight, nodes: Sequence[Node]) -> bool:
        if self.paged is Paged.SPARSE:
            return is_experts(weight) or all(isinstance(node.op, ops.Lookup) for node in nodes)
        return self.paged is Paged.ALL
