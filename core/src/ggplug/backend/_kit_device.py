"""What the base classes for devices share: ops from methods, lists of types, and accounting."""

import inspect
from collections.abc import Collection
from typing import Any, ClassVar

from ggplug.backend._interface import Device, Precision, Support
from ggplug.backend._ledger import Ledger
from ggplug.backend._memory import host_memory
from ggplug.graph import DType, KVCache, Node, Weight

OP_PREFIX = "op_"


class KitDevice(Device):
    precision: ClassVar[Precision] = Precision.F32
    weight_types: ClassVar[Collection[DType]]
    cache_types: ClassVar[Collection[DType]] = (DType.F32, DType.F16)

    def __init__(self, memory_limit: int | None = None) -> None:
        """`memory_limit` is the most bytes to hold; by default, the host's total."""
        self.ops = {
            name.removeprefix(OP_PREFIX): tuple(inspect.signature(getattr(self, name)).parameters)
            for name in dir(self)
            if name.startswith(OP_PREFIX)
        }
        self._ledger = Ledger(host_memory().total if memory_limit is None else memory_limit)

    def supports(self, node: Node) -> Support:
        for weight in node.op.operands(Weight):
            if not self._takes(weight):
                return Support.no(f"it has no {weight.dtype.name} weights")
        for cache in node.op.operands(KVCache):
            for dtype in (cache.key_type, cache.value_type):
                if dtype not in self.cache_types:
                    return Support.no(f"it has no {dtype.name} cache")
        return Support.yes(self.precision)

    def allocated(self) -> int:
        return self._ledger.total

    def free(self, handle: Any) -> None:
        self._ledger.free(handle)

    def close(self) -> None:
        for held in self._ledger:
            self.free(held)  # A subclass's may wait for its queue.

    def _takes(self, weight: Weight) -> bool:
        return weight.dtype in self.weight_types
