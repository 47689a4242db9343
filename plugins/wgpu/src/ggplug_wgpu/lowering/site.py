"""What a node's launches are made from."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from ggplug.graph import Counts, State, Tensor, Weight
from ggplug_wgpu._kernels import Joined, Kernel, Launch, kernel
from ggplug_wgpu._layout import ALIGNMENT, VECTOR_BYTES, Shard
from ggplug_wgpu._native import View
from ggplug_wgpu._settings import Settings

# Moving a value to or from memory takes about as long as this many multiply-adds.
MOVE = 8
# As in common.wgsl.
ABSENT = 2**32 - 1


def span(views: Sequence[View]) -> View:
    """The bytes from the first of these to the last, all of which are in one buffer."""
    low = min(view.offset for view in views)
    return View(views[0].buffer, low, max(view.offset + view.nbytes for view in views) - low)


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

    def vectors(self, *weights: Weight | None) -> tuple[View | Joined | None, list[int]]:
        """One binding for several vectors, and the value in it at which each starts.

        A weight that is `None` starts at ABSENT.
        """
        views = {weight: self.view(weight) for weight in weights if weight}
        whole: View | Joined | None = None
        starts: Iterable[int] = ()
        if len({view.buffer for view in views.values()}) > 1:
            whole = Joined(tuple(views.values()))
            starts = accumulate((view.nbytes for view in whole.views), initial=0)
        elif views:
            whole = span(list(views.values()))
            starts = (view.offset - whole.offset for view in views.values())
        places = dict(zip(views, starts, strict=False))
        return whole, [places[weight] // 4 if weight else ABSENT for weight in weights]

    def rows(self, tensor: Tensor) -> int:
        return self.live[tensor.rows]

    def kernel(self, files: str, **constants: int | str) -> Kernel:
        return kernel(files, self.settings, **constants)

    def launch(self, kernel: Kernel, groups: int, work: int, /, **arguments: Any) -> Launch:
        """Tensors and vectors among the arguments become their views."""
        for name, value in arguments.items():
            if isinstance(value, Tensor | Weight):
                arguments[name] = self.view(value)
        # A weight in a mapped file may start where no binding can.
        if (view := arguments.get("weights")) and (skipped := view.offset % ALIGNMENT):
            arguments["weights"] = view.part(-skipped, skipped + view.nbytes)
            arguments["skipped"] = skipped // VECTOR_BYTES
        return Launch(kernel, groups, work, arguments)
