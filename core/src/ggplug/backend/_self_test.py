"""Lets a plugin try its kernels on the user's own hardware before it trusts them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import Any

import numpy as np

from ggplug.backend._interface import Device, Executable
from ggplug.backend._work import Bindings, Part, Scratch, Slot, WeightSet
from ggplug.errors import DeviceError
from ggplug.graph import Array, Counts, Graph, KVArrays, KVCache, Operand, Primitive, Tensor, Weight

# As a share of a row's largest value. Rounding to bytes stays under half of this.
TOLERANCE = 0.03

Inputs = Mapping[Tensor, Array]


def find_fault(device: Device, graph: Graph, runs: Sequence[Inputs]) -> str | None:
    """What the device gets wrong in these runs of one executable, against NumPy, if anything.

    The first run sets the capacity. A plain `DeviceError` counts as a fault, since a driver may
    refuse to compile a kernel. Its subclasses are raised.
    """
    try:
        results = _run(device, graph, runs)
    except DeviceError as error:
        if type(error) is not DeviceError:
            raise
        return str(error)
    values: dict[Operand, Any] = {weight: weight.floats() for weight in graph.operands(Weight)}
    values.update((cache, KVArrays.zeros(cache)) for cache in graph.operands(KVCache))
    for inputs, found in zip(runs, results, strict=True):
        values.update(inputs.items())
        for node in (piece for whole in graph.nodes for piece in whole.primitives()):
            assert isinstance(node.op, Primitive)
            result = type(node.op).reference(**node.op.arguments(values.__getitem__))
            values.update(dict.fromkeys(node.outputs, result))
        for tensor in graph.outputs:
            allowed = TOLERANCE * np.abs(values[tensor]).max(axis=1, keepdims=True)
            if not (np.abs(found[tensor] - values[tensor]) <= allowed).all():
                return f"{tensor.name.partition('.')[0]} is wrong"
    return None


def _run(device: Device, graph: Graph, runs: Sequence[Inputs]) -> list[Inputs]:
    with standalone(device, graph, _live(runs[0])) as compile:
        executable = compile()
        tickets = [executable.run(inputs, _live(inputs), graph.outputs) for inputs in runs]
        return [dict(ticket.result()) for ticket in tickets]


@contextmanager
def standalone(
    device: Device, graph: Graph, capacity: Counts
) -> Iterator[Callable[[], Executable]]:
    """Loads a graph outside any model, and gives a function that compiles it. All is then freed."""
    arenas = count()
    tensors = (*graph.inputs, *(output for node in graph.nodes for output in node.outputs))
    slots = {tensor: Slot(next(arenas), 0, tensor.nbytes(capacity)) for tensor in tensors}
    workspaces = [Slot(next(arenas), 0, device.workspace(node, capacity)) for node in graph.nodes]
    part = Part(graph.nodes, graph.inputs, graph.outputs, capacity, slots, tuple(workspaces))
    scratch = Scratch(tuple(slot.nbytes for slot in (*slots.values(), *workspaces)))
    with ExitStack() as owned:

        def kept(handle: Any) -> Any:
            owned.callback(device.free, handle)
            return handle

        bindings = Bindings(
            kept(device.load(WeightSet(dict.fromkeys(graph.operands(Weight), graph.nodes)))),
            {state: kept(device.allocate(state)) for state in graph.states},
            kept(device.allocate(scratch)),
        )
        yield lambda: kept(device.compile(part, bindings))


def _live(inputs: Inputs) -> Counts:
    return {tensor.rows: len(array) for tensor, array in inputs.items()}
