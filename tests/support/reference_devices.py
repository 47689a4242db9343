"""Variants of the reference device, with which the scheduler is tested."""

import numpy as np

from ggplug.backend import Executable, Finished, Scratch, Support
from ggplug.backend._reference import ReferenceDevice
from ggplug.graph import Fused, Tensor, Weight, ops

OPS = {op.name: op for op in (getattr(ops, name) for name in ops.__all__)}
FUSED = sorted(name for name, op in OPS.items() if issubclass(op, Fused))
PRIMITIVES = sorted(OPS.keys() - FUSED)


class ArenaDevice(ReferenceDevice):
    """Keeps every tensor in its planned slot and scribbles on workspaces, as a real device does.

    A wrong memory plan therefore gives wrong results. `runs` has the part of each run.
    """

    def __init__(
        self,
        *,
        fused=(),
        without=(),
        refuses=lambda node: False,
        capacities=(),
        workspace=lambda node, capacity: 0,
        alignment=64,
        max_arena_bytes=None,
        memory_limit=None,
        weight_types=ReferenceDevice.weight_types,
    ):
        """`without` names ops, or arguments as `op.argument`, that the device does not know."""
        super().__init__(memory_limit)
        known = self.ops | {name: OPS[name].__dataclass_fields__ for name in fused}
        self.ops = {
            op: [it for it in arguments if f"{op}.{it}" not in without]
            for op, arguments in known.items()
            if op not in without
        }
        self.capacities = lambda limit: capacities
        self.workspace = workspace
        self.alignment = alignment
        self.max_arena_bytes = max_arena_bytes
        self.weight_types = weight_types
        self.runs = []
        self._refuses = refuses

    def supports(self, node):
        return Support.no("it was told not to") if self._refuses(node) else super().supports(node)

    def footprint(self, thing):
        return sum(thing.arenas) if isinstance(thing, Scratch) else super().footprint(thing)

    def allocate(self, spec):
        if not isinstance(spec, Scratch):
            return super().allocate(spec)
        with self._ledger.taking(self.footprint(spec)) as held:
            held.value = [np.full(size, 0xFF, np.uint8) for size in spec.arenas]
        return held

    def compile(self, part, bindings):
        return _InArenas(self, part, bindings)


class _InArenas(Executable):
    def __init__(self, device, part, bindings):
        self.device, self.part, self.bindings = device, part, bindings

    def run(self, inputs, live, wanted):
        part = self.part
        self.device.runs.append(part)
        for tensor in part.inputs:
            self._view(tensor, live)[...] = np.asarray(inputs[tensor])
        for node, workspace in zip(part.nodes, part.workspaces, strict=True):
            for slot in (workspace, *(part.slots[it] for it in node.outputs)):
                self._bytes(slot)[...] = 0xFF
            made = self._evaluate(node, live)
            for tensor in node.outputs:
                self._view(tensor, live)[...] = made[tensor]
        return Finished({tensor: self._view(tensor, live).copy() for tensor in wanted})

    def _evaluate(self, node, live):
        made = {}

        def value(operand):
            if isinstance(operand, Tensor):
                return made[operand] if operand in made else self._view(operand, live)
            if isinstance(operand, Weight):
                return self.bindings.weights.value[operand]
            return self.bindings.caches[operand].value

        for piece in node.primitives():
            result = piece.op.reference(**piece.op.arguments(value))
            results = result if isinstance(result, tuple) else (result,)
            made.update(zip(piece.outputs, results, strict=False))
        return made

    def _bytes(self, slot):
        return self.bindings.scratch.value[slot.arena][slot.offset : slot.offset + slot.nbytes]

    def _view(self, tensor, live):
        rows = self._bytes(self.part.slots[tensor])[: tensor.nbytes(live)]
        return rows.view(tensor.numpy_dtype).reshape(tensor.shape(live))
