"""What a node's launches are made from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ggplug.graph import Counts, State, Tensor, Weight
from ggplug_wgpu._kernels import Kernel, Launch, kernel
from ggplug_wgpu._layout import Shard
from ggplug_wgpu._native import View
from ggplug_wgpu._settings import Settings

# Moving a value to or from memory takes about as long as this many multiply-adds.
MOVE = 8


@dataclass(frozen=True)
class Site:
    """`depth` is more than any position in the step, and no token reads more than `ahead` past its
    own."""

    settings: Settings
    live: Counts
    depth: int
    ahead: int
    tensors: Mapping[Tensor, View]
    shards: Mapping[Weight | State, Sequence[Shard]]
    workspace: Sequence[View]

    def view(self, operand: Tensor | Weight) -> View:
        """The buffer view of a tensor, or of a weight that is a vector."""
        if isinstance(operand, Tensor):
            return self.tensors[operand]
        return self.shards[operand][0].view

    def rows(self, tensor: Tensor) -> int:
        return self.live[tensor.rows]

    def kernel(self, files: str, **constants: int | str) -> Kernel:
        return kernel(files, self.settings, **constants)

    def launch(self, kernel: Kernel, groups: int, work: int, /, **arguments: Any) -> Launch:
        """Tensors and vectors among the arguments become their views."""
        for name, value in arguments.items():
            if isinstance(value, Tensor | Weight):
                arguments[name] = self.view(value)
        return Launch(kernel, groups, work, arguments)
