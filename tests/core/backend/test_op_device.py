import pickle

import numpy as np
import pytest

from ggplug import OutOfMemory, Unavailable
from ggplug.backend import Finished, OpDevice, Pending, Precision, Support, WeightSet
from ggplug.backend._reference import ReferenceDevice
from ggplug.graph import Builder, DType, Extent, KVCache, Weight, ops
from ggplug.scheduler import Program, make_plan
from support.operands import ADDRESSES, CACHE, floats, weight
from support.reference_devices import PRIMITIVES

X = floats(32)


class OnLists(OpDevice):
    """Its arrays are not NumPy's, and its attention predates windows."""

    precision = Precision.F16
    weight_types = (DType.F32,)
    cache_types = (DType.F32,)

    def upload(self, array):
        return array.tolist()

    def op_add(self, x, addend):
        return [[a + b for a, b in zip(row, addend, strict=True)] for row in x]

    def op_attention(self, cache, q, positions, sequences, page_table, scale):
        raise NotImplementedError


def node(op):
    g = Builder()
    g.add(op)
    return g.nodes[0]


def test_the_reference_has_every_primitive():
    assert sorted(ReferenceDevice().ops) == PRIMITIVES


@pytest.mark.parametrize(
    ("op", "refusal"),
    [
        (ops.Glu(X, X), "it has no glu op"),
        (ops.Add(X, Weight("w", DType.Q8_0, (32,), bytes(34))), "it has no Q8_0 weights"),
        (ops.Attention(KVCache("c", 1, 4, 1, 8, 8), X, *ADDRESSES, 1.0), "it has no F16 cache"),
        (
            ops.Attention(CACHE, X, *ADDRESSES, 1.0, window=4),
            "its attention op lacks the argument window",
        ),
    ],
)
def test_a_refusal_gives_its_reason(op, refusal):
    support = OnLists().offer(node(op))
    assert (bool(support), support.refusal) == (False, refusal)


def test_a_claim_carries_the_devices_precision():
    support = OnLists().offer(node(ops.Attention(CACHE, X, *ADDRESSES, 1.0)))
    assert support
    assert support == Support.yes(Precision.F16)


def test_ops_get_uploaded_arrays_and_results_come_back_as_numpy():
    g, bias, devices = Builder(), weight(32), {"lists": OnLists()}
    y = g(ops.Add(X, bias))
    x = np.arange(64, dtype=np.float32).reshape(2, 32)
    with Program(make_plan(g.finish(y), devices, {Extent.TOKENS: 4}), devices) as program:
        result = program.run({X: x}).result()[y]
    assert result.dtype == np.float32
    assert np.array_equal(result, x + bias.floats())


def test_out_of_memory_gives_the_bytes_and_leaves_the_device_usable():
    device, weights = ReferenceDevice(memory_limit=3000), WeightSet({weight(10, 32): ()})
    handle = device.load(weights)
    with pytest.raises(OutOfMemory, match="2,688 bytes are needed and 1,720 are free"):
        device.allocate(CACHE)
    device.free(handle)
    device.allocate(CACHE)
    assert device.allocated() == device.footprint(CACHE) == 2688
    device.close()
    device.close()
    assert device.allocated() == 0


def test_a_pending_input_reads_as_an_array():
    array = np.ones((2, 32), np.float32)
    pending = Pending(Finished({X: array}), X)
    assert np.array_equal(np.asarray(pending), array)
    assert not np.shares_memory(np.array(pending), array)


def test_answers_and_errors_can_cross_a_process_boundary():
    support, error = pickle.loads(pickle.dumps((Support.no("why"), Unavailable("why", "Do."))))
    assert (support.refusal, error.reason, error.remedy) == ("why", "why", "Do.")
