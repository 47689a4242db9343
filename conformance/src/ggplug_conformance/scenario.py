"""The runs that a case makes on a device, and the errors for unsupported and wrong results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ggplug.errors import DeviceError
from ggplug.graph import Array, Builder, Counts, Extent, Graph, Node, Op, Tensor

Arrays = Mapping[Tensor, Array]


class Unsupported(DeviceError):
    """The device does not claim what the case needs."""


class Wrong(DeviceError):
    """The device did not do what it claims."""


def require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise Wrong(otherwise)


@dataclass(frozen=True, eq=False)
class Run:
    """One call of a compiled graph.

    A `poison` run only leaves NaN behind, in slots, workspaces and caches. Nothing reads its
    results, and what follows must not depend on it.
    """

    graph: Graph
    inputs: Arrays
    poison: bool = False

    @property
    def live(self) -> Counts:
        return dict.fromkeys(Extent, 0) | {
            tensor.rows: len(self.inputs[tensor]) for tensor in self.inputs
        }


@dataclass(frozen=True)
class Scenario:
    """Runs that share their caches. `subject` is under test; other graphs fill or read them."""

    subject: Graph
    runs: tuple[Run, ...]

    @property
    def nodes(self) -> tuple[Node, ...]:
        """Every node, the subject's first."""
        graphs = (self.subject, *(run.graph for run in self.runs))
        return tuple(dict.fromkeys(node for graph in graphs for node in graph.nodes))

    @property
    def checked(self) -> tuple[Run, ...]:
        return tuple(run for run in self.runs if not run.poison)


def graph_of(*ops: Op) -> Graph:
    """Independent ops, with all their results as outputs."""
    g = Builder()
    return g.finish(*[output for op in ops for output in g.add(op)])


def limits_of(runs: Sequence[Run]) -> Counts:
    """The smallest capacity that holds each of the runs."""
    return {extent: max(1, *(run.live[extent] for run in runs)) for extent in Extent}
