"""Times every path of each distinct product at each capacity, and keeps the fastest."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any, Protocol

import numpy as np

from ggplug.backend import Support, WeightSet
from ggplug.graph import Array, Counts, DType, Extent, Node, Operand, Tensor, Weight
from ggplug_cuda import _settings
from ggplug_cuda._ceilings import FILLING, sweep
from ggplug_cuda._linear import FEW_ROWS, LINEAR_OPS, Linear, linears
from ggplug_cuda._paths import linear_steps
from ggplug_cuda._plans import plan_for
from ggplug_cuda._queue import Queue, nowhere
from ggplug_cuda._scope import Scope
from ggplug_cuda._steps import Area
from ggplug_cuda._tickets import Tickets

MAX_TOKENS = 2048
ROUNDS = 5
# Beyond this many tokens, a mat-vec would only waste the user's time.
MAX_MATVEC_TOKENS = 32


class Tunable(Protocol):
    """What tuning needs of a device."""

    queue: Queue
    tickets: Tickets
    settings: _settings.Settings
    choices: Mapping[str, str]

    def offer(self, node: Node) -> Support: ...
    def capacities(self, limit: int) -> Sequence[int]: ...
    def scope(self, capacity: Counts) -> Scope: ...
    def load(self, weights: WeightSet) -> Any: ...
    def free(self, handle: Any) -> None: ...


def tune(device: Tunable, nodes: Sequence[Node], report: Callable[[str], None]) -> Path | None:
    """Choices for other models stay in the plan."""
    found: dict[str, str] = {}
    for node in nodes:
        if not isinstance(node.op, LINEAR_OPS) or not device.offer(node):
            continue
        # Few of a prompt's rows need logits, so timing large row counts would mislead.
        most = FEW_ROWS if node.outputs[0].rows is Extent.OUTPUTS else MAX_TOKENS
        scopes = (
            device.scope(dict.fromkeys(Extent, capacity)) for capacity in device.capacities(most)
        )
        products = [product for scope in scopes for product in linears(node, scope)[0]]
        if new := [product for product in products if product.name not in found]:
            weights = device.load(WeightSet(dict.fromkeys(node.op.operands(Weight), (node,))))
            try:
                for product in new:
                    times = dict(_time_paths(device, node, product, weights.weights))
                    found[product.name] = best = min(times, key=times.__getitem__)
                    each = ", ".join(
                        f"{path} {1e6 * seconds:,.1f} µs" for path, seconds in times.items()
                    )
                    report(f"{product.name}: {best} ({each})")
            finally:
                device.free(weights)
    return plan_for(device.queue.gpu.card).write({**device.choices, **found}) if found else None


def _time_paths(
    device: Tunable, node: Node, product: Linear, weights: dict[Weight, int]
) -> Iterator[tuple[str, float]]:
    paths = product.paths()
    if product.tokens > MAX_MATVEC_TOKENS and len(paths) > 1:
        paths = [path for path in paths if path is not _settings.Path.MATVEC]
    for path in paths:
        scope = replace(product.scope, settings=replace(device.settings, path=path))
        yield path.value, _time(device, node, replace(product, scope=scope), weights)


def _time(device: Tunable, node: Node, product: Linear, weights: dict[Weight, int]) -> float:
    queue, scope, steps = device.queue, product.scope, list(linear_steps(product))
    inputs = {
        tensor: _values(tensor, scope.capacity, product.experts)
        for tensor in node.op.operands(Tensor)
    }
    sizes: dict[Operand | Area, int] = {Area.WORKSPACE: max(scope.workspace_bytes, 1)}
    sizes.update((tensor, tensor.nbytes(scope.capacity)) for tensor in (*inputs, *node.outputs))
    with ExitStack() as owned:
        places = {
            operand: owned.enter_context(queue.borrow(n, 0)).base for operand, n in sizes.items()
        }

        def locate(base: Operand | Area) -> int:
            address = weights[base] if isinstance(base, Weight) else places[base]
            assert isinstance(address, int)
            return address

        # In a model, the other layers have pushed these weights out of the cache.
        nbytes = 2 * queue.gpu.card.l2_bytes
        flush = sweep(queue, owned.enter_context(queue.borrow(nbytes, FILLING)), nbytes)
        groups = [queue.bind([(flush, nowhere)]), queue.bind([(step, locate) for step in steps])]
        seconds: list[float] = []

        def work() -> None:
            seconds.extend(queue.time(groups * ROUNDS)[1::2])

        device.tickets.issue(scope.capacity, inputs, work, [], locate).result()
    return median(seconds)


def _values(tensor: Tensor, capacity: Counts, experts: int) -> Array:
    rng, shape = np.random.default_rng(0), tensor.shape(capacity)
    if tensor.dtype is DType.I32:
        return rng.random((shape[0], experts)).argsort()[:, : tensor.width].astype(np.int32)
    return rng.standard_normal(shape, np.float32)
