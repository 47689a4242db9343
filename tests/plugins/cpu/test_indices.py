"""Indices are data, so the kernels themselves must refuse those that would leave their memory."""

from contextlib import closing

import numpy as np
import pytest

from ggplug import DeviceError, InputError
from ggplug.backend import Bindings
from ggplug.graph import Builder, DType, Extent, KVCache, Tensor, Weight, ops
from ggplug.scheduler import Program, make_plan
from ggplug_cpu import ggplug_backend

CACHE = KVCache("cache", pages=3, page_size=32, heads=1, key_size=8, value_size=8)
X = Tensor("x", DType.F32, Extent.TOKENS, (8,))
IDS, POSITIONS, SEQUENCES = (Tensor(it, DType.I32, Extent.TOKENS) for it in "ips")
TABLE = Tensor("table", DType.I32, Extent.SEQUENCES, (2,))
GOOD = {X: [[1] * 8], IDS: [0], POSITIONS: [40], SEQUENCES: [0], TABLE: [[1, 2]]}

LOOKUP = ops.Lookup(Weight.from_floats("rows", np.ones((5, 8))), IDS)
WRITE = ops.KVWrite(CACHE, X, X, POSITIONS, SEQUENCES, TABLE)
ATTENTION = ops.Attention(CACHE, X, POSITIONS, SEQUENCES, TABLE, 1.0)
BAD_ADDRESSES = [
    *({POSITIONS: [it]} for it in (-1, 64, 2**31 - 1)),
    *({SEQUENCES: [it]} for it in (-1, 1)),
    *({TABLE: [[1, it]]} for it in (-1, 3)),
]


@pytest.fixture
def devices():
    with closing(ggplug_backend().open(0, {})) as device:
        yield {"cpu": device}


def plan_for(op, devices):
    g = Builder()
    return make_plan(g.finish(*g.add(op)), devices, dict.fromkeys(Extent, 4))


def arrays(values):
    return {tensor: np.array(value, tensor.numpy_dtype) for tensor, value in values.items()}


@pytest.mark.parametrize(
    ("op", "bad"),
    [
        *((LOOKUP, {IDS: [it]}) for it in (-1, 5)),
        *((ops.Gather(X, IDS), {IDS: [it]}) for it in (-1, 1)),
        *((ops.CopyPages(CACHE, IDS, SEQUENCES), {it: [3]}) for it in (IDS, SEQUENCES)),
        *((op, bad) for op in (WRITE, ATTENTION) for bad in BAD_ADDRESSES),
        (ATTENTION, {TABLE: [[3, 2]]}),
    ],
)
def test_an_index_out_of_range_is_refused(devices, op, bad):
    with Program(plan_for(op, devices), devices) as program:
        with pytest.raises(InputError, match=f"{op.name}.* out of range"):
            program.run(arrays(GOOD | bad)).result()
        program.run(arrays(GOOD)).result()


def test_an_executable_refuses_too_many_rows_and_freed_memory(devices):
    plan, device = plan_for(LOOKUP, devices), devices["cpu"]
    share, part = plan.shares["cpu"], plan.stages[0].parts[0]
    bindings = Bindings(device.load(share.weights), {}, device.allocate(share.scratch))
    executable = device.compile(part, bindings)
    with pytest.raises(InputError, match="5 tokens do not fit a capacity of 4"):
        executable.run(arrays({IDS: [0] * 5}), dict.fromkeys(Extent, 5), part.outputs)
    device.free(bindings.weights)
    with pytest.raises(DeviceError, match="freed"):
        executable.run(arrays({IDS: [0]}), dict.fromkeys(Extent, 1), part.outputs)
