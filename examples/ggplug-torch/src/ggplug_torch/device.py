"""Memory, and the loop that runs a part."""

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import torch

from ggplug.backend import (
    Device,
    Executable,
    Finished,
    OutOfMemory,
    Precision,
    Scratch,
    Support,
    WeightSet,
)
from ggplug.graph import DType, KVCache, Tensor, Weight
from ggplug_torch import kernels

WEIGHT_TYPES = (
    *("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"),
    *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS"),
)
CACHE_TYPES = {DType.F32: torch.float32, DType.F16: torch.float16}
TENSOR_TYPES = {DType.F32: torch.float32, DType.I32: torch.int32}


@dataclass(eq=False)
class Handle:
    """Tensors by key: a weight, "keys" or "values", or an arena's number."""

    tensors: dict[Any, torch.Tensor]


class TorchDevice(Device):
    ops = {
        "add": ("x", "addend"),
        "attention": ("cache", "q", "positions", "sequences", "page_table", "scale", "window"),
        "copy_pages": ("cache", "sources", "targets"),
        "gather": ("x", "rows"),
        "glu": ("gate", "up"),
        "kv_write": ("cache", "k", "v", "positions", "sequences", "page_table"),
        "log_sum_exp": ("x",),
        "lookup": ("table", "ids"),
        "matmul": ("x", "weight"),
        "matmul_add": ("x", "weight", "addend"),
        "rms_norm": ("x", "weight", "eps"),
        "rope": ("x", "positions", "frequencies", "head_size", "interleaved"),
        "top_k": ("x", "k"),
    }
    alignment = 64

    def __init__(self, memory_limit):
        self._memory_limit = memory_limit
        self._handles = set()

    def supports(self, node):
        for weight in node.op.operands(Weight):
            if weight.dtype.name not in WEIGHT_TYPES:
                return Support.no(f"it has no {weight.dtype.name} weights")
        for cache in node.op.operands(KVCache):
            if cache.key_type not in CACHE_TYPES or cache.value_type not in CACHE_TYPES:
                return Support.no("its caches are F32 or F16")
        return Support.yes(Precision.F32)

    def footprint(self, thing):
        if isinstance(thing, WeightSet):
            return sum(4 * prod(weight.shape) for weight in thing.uses)
        if isinstance(thing, KVCache):
            head = thing.key_type.nbytes(thing.key_size) + thing.value_type.nbytes(thing.value_size)
            return thing.pages * thing.page_size * thing.heads * head
        if isinstance(thing, Scratch):
            return sum(thing.arenas)
        return 0

    def load(self, weights):
        self._require_room(weights)
        return self._hold({weight: torch.tensor(weight.floats()) for weight in weights.uses})

    def allocate(self, spec):
        self._require_room(spec)
        if isinstance(spec, Scratch):
            arenas = (torch.empty(size, dtype=torch.uint8) for size in spec.arenas)
            return self._hold(dict(enumerate(arenas)))
        slots = (spec.pages, spec.page_size, spec.heads)
        keys = torch.empty((*slots, spec.key_size), dtype=CACHE_TYPES[spec.key_type])
        values = torch.empty((*slots, spec.value_size), dtype=CACHE_TYPES[spec.value_type])
        return self._hold({"keys": keys, "values": values})

    def compile(self, part, bindings):
        return TorchExecutable(part, bindings)

    def allocated(self):
        return sum(it.nbytes for handle in self._handles for it in handle.tensors.values())

    def free(self, handle):
        if handle in self._handles:
            self._handles.remove(handle)
            handle.tensors.clear()

    def close(self):
        for handle in list(self._handles):
            self.free(handle)

    def _require_room(self, thing):
        needed, free = self.footprint(thing), self._memory_limit - self.allocated()
        if needed > free:
            raise OutOfMemory(f"torch needs {needed:,} bytes, and {free:,} are free")

    def _hold(self, tensors):
        handle = Handle(tensors)
        self._handles.add(handle)
        return handle


class TorchExecutable(Executable):
    def __init__(self, part, bindings):
        self._part = part
        self._bindings = bindings

    def run(self, inputs, live, wanted):
        part, bindings = self._part, self._bindings

        def value(operand):
            if isinstance(operand, Tensor):
                slot = part.slots[operand]
                arena = bindings.scratch.tensors[slot.arena]
                rows = arena[slot.offset : slot.offset + operand.nbytes(live)]
                return rows.view(TENSOR_TYPES[operand.dtype]).view(operand.shape(live))
            if isinstance(operand, Weight):
                return bindings.weights.tensors[operand]
            return bindings.caches[operand].tensors

        for tensor in part.inputs:
            value(tensor).numpy()[...] = np.asarray(inputs[tensor])
        for node in part.nodes:
            results = getattr(kernels, node.op.name)(**node.op.arguments(value))
            for tensor, result in zip(node.outputs, results, strict=True):
                value(tensor).copy_(result)
        return Finished({tensor: value(tensor).numpy().copy() for tensor in wanted})
