"""Times every mat-vec on each distinct product of one token, and keeps the fastest in a plan."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median

import numpy as np

from ggplug.backend import Device, TuningPlan, find_fault, standalone
from ggplug.graph import Array, DType, Extent, Graph, Node, Tensor, Weight
from ggplug_wgpu._cache import digest, folder
from ggplug_wgpu._kernels import read_file
from ggplug_wgpu._probes import matvec_probe
from ggplug_wgpu._queue import Queue
from ggplug_wgpu._settings import MATVECS, USUAL_MATVEC, Adapter
from ggplug_wgpu.lowering.linear import Linear, matvec_name

ROUNDS = 7
# Variants only add in another order. This is a share of the largest result.
TOLERANCE = 1e-3
ONE_TOKEN = dict.fromkeys(Extent, 1)


def plan_for(adapter: Adapter) -> TuningPlan:
    gpu = f"{adapter.name}, {adapter.api}, {adapter.runtime}"
    kernels = digest(read_file("matvec"), read_file("matvec_rows"), MATVECS)
    path = folder() / "plans" / f"{digest(gpu)}.json"
    return TuningPlan(path, gpu, kernels, [USUAL_MATVEC, *MATVECS])


@dataclass(frozen=True)
class Tuner:
    """`flush` pushes the weights out of the GPU's caches, as a model's other layers would."""

    device: Device
    queue: Queue
    flush: Callable[[], object]
    report: Callable[[str], None]

    def fastest(self, nodes: Sequence[Node]) -> dict[str, str]:
        """By each product's name, the fastest mat-vec that gives right results."""
        settings = self.queue.settings
        try:
            variants, found = [USUAL_MATVEC, *filter(self._is_sound, MATVECS)], {}
            for name, node in {self._name(node): node for node in nodes}.items():
                times = dict(self._time(node, variants))
                found[name] = best = min(times, key=times.__getitem__)
                each = (f"{variant} {1e6 * seconds:,.1f} µs" for variant, seconds in times.items())
                self.report(f"{name}: {best} ({', '.join(each)})")
        finally:
            self.queue.settings = settings
        return found

    def _name(self, node: Node) -> str:
        assert isinstance(node.op, Linear)
        return matvec_name(node.op, node.outputs, self.queue.settings)

    def _choose(self, node: Node, variant: str) -> None:
        self.queue.settings = replace(self.queue.settings, matvecs={self._name(node): variant})

    def _is_sound(self, variant: str) -> bool:
        """Against NumPy, since the weights that are timed may be all zeros."""
        graph, inputs = matvec_probe()
        self._choose(graph.nodes[0], variant)
        if fault := find_fault(self.device, graph, [inputs]):
            self.report(f"{variant} is left out: {fault}")
        return not fault

    def _time(self, node: Node, variants: Sequence[str]) -> Iterator[tuple[str, float]]:
        graph, usual = Graph((node,), node.outputs), None
        inputs = {tensor: _values(tensor, node) for tensor in graph.inputs}
        with standalone(self.device, graph, ONE_TOKEN) as compile:
            for variant in variants:
                self._choose(node, variant)
                executable = compile()
                results = executable.run(inputs, ONE_TOKEN, graph.outputs).result()
                found = np.concatenate([results[y].ravel() for y in graph.outputs])
                usual = found if usual is None else usual
                allowed = TOLERANCE * np.abs(np.nan_to_num(usual)).max()
                if not np.allclose(found, usual, rtol=0, atol=allowed, equal_nan=True):
                    self.report(f"{variant} is left out: it gets {self._name(node)} wrong")
                    continue
                seconds: list[float] = []
                for _ in range(ROUNDS):
                    self.flush()
                    seconds += executable.time_nodes(inputs, ONE_TOKEN) or ()
                yield variant, median(seconds)


def _values(tensor: Tensor, node: Node) -> Array:
    rng = np.random.default_rng(0)
    if tensor.dtype is DType.I32:
        experts = node.op.operands(Weight)[0].shape[0]
        return rng.permutation(experts)[None, : tensor.width].astype(np.int32)
    return rng.standard_normal(tensor.shape(ONE_TOKEN), np.float32)
