"""Devices that are right in different ways, so that the conformance suite must pass them."""

from dataclasses import dataclass, replace

import numpy as np

from ggplug.backend import (
    Backend,
    DeviceInfo,
    DeviceKind,
    Executable,
    Finished,
    Memory,
    OutOfMemory,
    Precision,
    Scratch,
    Ticket,
)
from ggplug.backend._reference import ReferenceDevice
from ggplug.backend.discovery import Plugin
from ggplug.graph import DType, Fused, Tensor, Weight, ops
from ggplug.graph._rounding import rounded
from ggplug_conformance.session import Request, Session


@dataclass
class OneDevice(Backend):
    make: type
    name: str = "test"
    description: str = "a test device"
    interface_versions = (1,)

    def devices(self, options):
        return [DeviceInfo(self.description, DeviceKind.SOFTWARE, Memory(2**34, 2**34))]

    def open(self, index, options):
        return self.make()


def session_on(device_class, **request):
    return Session(Request("test", **request), [Plugin("test", "tests", OneDevice(device_class))])


class Arena(ReferenceDevice):
    """Keeps tensors in their planned slots as a native device does, and takes fused ops whole."""

    def __init__(self):
        super().__init__()
        for op in Fused.__subclasses__():
            self.ops[op.name] = tuple(op.__dataclass_fields__)

    def capacities(self, limit):
        return (1, 8)

    def footprint(self, thing):
        return sum(thing.arenas) if isinstance(thing, Scratch) else super().footprint(thing)

    def allocate(self, spec):
        if not isinstance(spec, Scratch):
            return super().allocate(spec)
        if sum(spec.arenas) > 2**34:
            raise OutOfMemory("the arenas are too large")
        with self._ledger.taking(sum(spec.arenas)) as held:
            held.value = [np.zeros(size, np.uint8) for size in spec.arenas]
        return held

    def compile(self, part, bindings):
        return InArenas(self, part, bindings)

    def submit(self, executable, inputs, live, wanted):
        for tensor in executable.part.inputs:
            executable.view(tensor, live)[:] = np.asarray(inputs[tensor])
        with np.errstate(all="ignore"):
            for node in executable.part.nodes:
                self.execute(executable, node, live)
        return Finished({it: self.download(executable.view(it, live)) for it in wanted})

    def download(self, array):
        return array.copy()

    def execute(self, executable, node, live):
        values = {it: executable.view(it, live) for it in node.op.operands(Tensor)}

        def value(operand):
            if isinstance(operand, Tensor):
                return values[operand]
            if isinstance(operand, Weight):
                return executable.bindings.weights.value[operand]
            return executable.bindings.caches[operand].value

        for piece in node.primitives():
            result = getattr(self, f"op_{piece.op.name}")(**piece.op.arguments(value))
            results = result if isinstance(result, tuple) else (result,) * len(piece.outputs)
            values.update(zip(piece.outputs, results, strict=True))
        for tensor in node.outputs:
            self.store(node, executable.view(tensor, live), values[tensor])

    def store(self, node, slot, result):
        slot[:] = result


@dataclass(eq=False)
class InArenas(Executable):
    device: Arena
    part: object
    bindings: object

    def run(self, inputs, live, wanted):
        return self.device.submit(self, inputs, live, wanted)

    def view(self, tensor, counts):
        slot = self.part.slots[tensor]
        data = self.bindings.scratch.value[slot.arena][slot.offset : slot.offset + slot.nbytes]
        return data[: tensor.nbytes(counts)].view(tensor.numpy_dtype).reshape(tensor.shape(counts))


class Queued(Arena):
    """Does nothing until a result is asked for."""

    def __init__(self):
        super().__init__()
        self.queue = []

    def submit(self, executable, inputs, live, wanted):
        ticket = Later(self, (executable, self.consume(inputs), live, wanted))
        self.queue.append(ticket)
        return ticket

    def consume(self, inputs):
        return {tensor: np.array(array) for tensor, array in inputs.items()}

    def drain(self):
        while self.queue:
            ticket = self.queue.pop(0)
            ticket.done = super().submit(*ticket.work)

    def free(self, handle):
        self.drain()
        super().free(handle)


@dataclass(eq=False)
class Later(Ticket):
    device: Queued
    work: tuple
    done: Ticket = None

    def result(self):
        self.device.drain()
        return self.done.result()


def quantized(x, block, steps=127):
    """Whole numbers and their scales, both in the shape of `x`."""
    largest = np.maximum.reduceat(np.abs(x), np.arange(0, x.shape[1], block), axis=1)
    scales = np.repeat(largest / steps, block, axis=1)[:, : x.shape[1]]
    return np.round(x / np.where(scales == 0, 1, scales)), scales


PRODUCTS = (ops.Matmul, ops.ExpertMatmul)


class Multiplying(Arena):
    """Experts go through its own matmul."""

    def op_expert_matmul(self, x, weight, ids, bias=None):
        (tokens, k), (experts, outputs, inputs) = ids.shape, weight.shape
        x = np.broadcast_to(x.reshape(tokens, x.shape[1] // inputs, inputs), (tokens, k, inputs))
        y = np.empty((tokens, k, outputs), np.float32)
        for expert in np.unique(ids):
            y[ids == expert] = self.op_matmul(x[ids == expert], weight[expert])
        if bias is not None:
            y += bias.reshape(experts, outputs)[ids]
        return y.reshape(tokens, k * outputs)


class Int8(Multiplying):
    """Rounds activations in blocks of 32, and takes an offset out of the weights in float."""

    block, steps = 32, 127

    def supports(self, node):
        multiplies = any(isinstance(it.op, PRODUCTS) for it in node.primitives())
        precision = Precision.INT8 if multiplies else Precision.F32
        return replace(super().supports(node), precision=precision)

    def op_matmul(self, x, weight):
        whole, scales = quantized(x, self.block, self.steps)
        offsets = np.maximum(quantized(np.minimum(weight, 0), 32, 1)[1], 0)
        return (whole * scales) @ (weight + offsets).T - x @ offsets.T


class Int8By256(Int8):
    """The coarsest that INT8 allows: long blocks, and scales kept in f16."""

    def op_matmul(self, x, weight):
        whole, scales = quantized(x, 256)
        return (whole * scales.astype(np.float16)) @ weight.T


class Half(Multiplying):
    """Rounds what enters a product, as tensor cores do."""

    precision = Precision.F16

    def supports(self, node):
        support = super().supports(node)
        multiplies = any(isinstance(it.op, (*PRODUCTS, ops.Attention)) for it in node.primitives())
        return support if multiplies else replace(support, precision=Precision.F32)

    def rounded(self, x):
        """A row that is too large for f16 is scaled into it."""
        largest = np.abs(np.nan_to_num(x)).max(axis=-1, keepdims=True, initial=1)
        scale = np.exp2(np.maximum(np.ceil(np.log2(largest, dtype=np.float32)) - 15, 0))
        return (x / scale).astype(np.float16) * scale

    def op_matmul(self, x, weight):
        return self.rounded(x) @ self.rounded(weight).T

    def __init__(self):
        super().__init__()
        self.ops["attention"] = tuple(ops.Attention.__dataclass_fields__)

    def op_attention(self, cache, q, **others):
        cache = replace(cache, keys=self.rounded(cache.keys), values=self.rounded(cache.values))
        return ops.Attention.reference(cache, self.rounded(q), **others)


class BrainFloat(Half):
    precision = Precision.BF16

    def rounded(self, x):
        return ((x.astype(np.float32).view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.float32)


class TensorFloat(Half):
    """Cuts the low bits off, without rounding."""

    precision = Precision.TF32

    def rounded(self, x):
        return (x.astype(np.float32).view(np.uint32) & 0xFFFFE000).view(np.float32)


class Sequential(Multiplying):
    """Adds products one at a time in f32, the least accurate order that a kernel would use."""

    def op_matmul(self, x, weight):
        y = np.zeros((len(x), len(weight)), np.float32)
        for column in range(x.shape[1]):
            y += np.outer(x[:, column], weight[:, column])
        return y


class Encoding(Arena):
    """Its encoders' inputs are off in their last bits, so ties go either way."""

    def encoded(self, dtype, x):
        size = np.sqrt(np.mean(x * x, axis=2, keepdims=True))
        return rounded(
            dtype, x + 2.0**-19 * size * np.random.default_rng(0).uniform(-1, 1, x.shape)
        )

    def op_kv_write(self, cache, k, v, positions, sequences, page_table):
        def stored(dtype, x, held):
            heads = x.reshape(len(x), *held.shape[2:])
            is_plain = dtype in (DType.F32, DType.F16)
            return x if is_plain else self.encoded(dtype, heads).reshape(x.shape)

        k, v = stored(cache.key_type, k, cache.keys), stored(cache.value_type, v, cache.values)
        plain = replace(cache, key_type=DType.F32, value_type=DType.F32)
        ops.KVWrite.reference(plain, k, v, positions, sequences, page_table)


SOUND = (Arena, Queued, Int8, Int8By256, Half, BrainFloat, TensorFloat, Sequential, Encoding)
