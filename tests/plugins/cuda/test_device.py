"""Bad indices, failures and the measuring members."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import numpy as np
import pytest

from ggplug.backend import (
    Bindings,
    DeviceError,
    DeviceLost,
    InputError,
    OutOfMemory,
    Precision,
    Scratch,
    WeightSet,
)
from ggplug.errors import ModelError
from ggplug.graph import (
    Builder,
    DType,
    Extent,
    FileRange,
    KVCache,
    RecurrentState,
    Tensor,
    Weight,
    ops,
)
from ggplug.scheduler import Program, make_plan
from ggplug_cuda import _ceilings, _upload
from ggplug_cuda._kernels import cache_folder

CACHE = KVCache("cache", pages=3, page_size=32, heads=1, key_size=8, value_size=8)
X = Tensor("x", DType.F32, Extent.TOKENS, (8,))
IDS, POSITIONS, SEQUENCES = (Tensor(it, DType.I32, Extent.TOKENS) for it in "ips")
TABLE = Tensor("table", DType.I32, Extent.SEQUENCES, (2,))
CHOICES = Tensor("choices", DType.I32, Extent.TOKENS, (1,))
GOOD = {X: [[1] * 8], IDS: [0], POSITIONS: [40], SEQUENCES: [0], TABLE: [[1, 2]], CHOICES: [[1]]}
ROWS = Weight.from_floats("rows", np.arange(40).reshape(5, 8))
ADDRESSES = (POSITIONS, SEQUENCES, TABLE)
BAD_SEQUENCES = [{SEQUENCES: [-1]}, {SEQUENCES: [1]}, {TABLE: [[1, -1]]}, {TABLE: [[1, 3]]}]
BAD_ADDRESSES = [*BAD_SEQUENCES, *({POSITIONS: [it]} for it in (-1, 64, 2**31 - 1))]
TAPS = Weight.from_floats("taps", np.ones(16))


def plan_for(op, device):
    g = Builder()
    return make_plan(g.finish(*g.add(op)), {"cuda": device}, dict.fromkeys(Extent, 4))


def program(op, device):
    return Program(plan_for(op, device), {"cuda": device})


def arrays(changes=None):
    values = GOOD | (changes or {})
    return {tensor: np.array(value, tensor.numpy_dtype) for tensor, value in values.items()}


def check_usable(device):
    with program(ops.Lookup(ROWS, IDS), device) as it:
        (rows,) = it.run(arrays({IDS: [4]})).result().values()
    np.testing.assert_array_equal(rows, ROWS.floats()[4:])


@pytest.mark.parametrize(
    ("op", "bad"),
    [
        (ops.Lookup(ROWS, IDS), [{IDS: [-1]}, {IDS: [5]}]),
        (ops.Gather(X, IDS), [{IDS: [-1]}, {IDS: [1]}]),
        (ops.CopyPages(CACHE, IDS, SEQUENCES), [{IDS: [3]}, {SEQUENCES: [-1]}]),
        (ops.KVWrite(CACHE, X, X, *ADDRESSES), BAD_ADDRESSES),
        (ops.Attention(CACHE, X, *ADDRESSES, 1.0), BAD_ADDRESSES),
        (ops.CausalConv(RecurrentState("state", 3, 8), X, TAPS, *ADDRESSES), BAD_SEQUENCES),
        (
            ops.ExpertMatmul(X, Weight.from_floats("experts", np.ones((2, 4, 8))), CHOICES),
            [{CHOICES: [[-1]]}, {CHOICES: [[2]]}],
        ),
    ],
    ids=lambda it: getattr(it, "name", ""),
)
def test_an_index_out_of_range_fails_its_own_run(open_device, op, bad):
    with program(op, open_device()) as it:
        for changes in bad:
            before, failing, after = (it.run(arrays(each)) for each in (None, changes, None))
            after.result()
            before.result()
            with pytest.raises(InputError, match="out of range"):
                failing.result()


def test_out_of_memory_leaves_the_device_usable(open_device):
    device = open_device()
    with pytest.raises(OutOfMemory):
        device.allocate(Scratch((4096, 2**45)))
    assert device.allocated() == 0
    check_usable(device)


def test_weights_arrive_in_many_pieces_and_a_short_file_costs_nothing(
    open_device, monkeypatch, tmp_path
):
    monkeypatch.setattr(_upload, "PIECE_BYTES", 256)
    device, values = open_device(), np.arange(1600, dtype=np.float32).reshape(200, 8)
    values.tofile(tmp_path / "file")
    source = FileRange(str(tmp_path / "file"), 0)
    with pytest.raises(ModelError, match="cut short"):
        device.load(WeightSet({Weight("long", DType.F32, (400, 8), source): ()}))
    assert device.allocated() == 0
    with program(ops.Lookup(Weight("table", DType.F32, (200, 8), source), IDS), device) as it:
        found = [it.run(arrays({IDS: range(at, at + 4)})) for at in range(0, 200, 4)]
        with ThreadPoolExecutor(2) as pool:
            rows = list(pool.map(lambda ticket: next(iter(ticket.result().values())), found))
    np.testing.assert_array_equal(np.concatenate(rows), values)


def test_a_lost_device_fails_its_tickets_and_still_closes(shim, monkeypatch):
    def lost(call, handle):
        call(handle)
        raise DeviceLost("lost")

    with closing(shim.open(0, {})) as device, program(ops.Add(X, X), device) as it:
        ticket = it.run(arrays())
        for name in ("wait", "synchronize", "release", "destroy_graph"):
            monkeypatch.setattr(device.gpu, name, partial(lost, getattr(device.gpu, name)))
    assert device.allocated() == 0
    with pytest.raises(DeviceLost):
        ticket.result()


def test_a_damaged_kernel_on_disk_is_compiled_again(shim, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def compiles():
        with closing(shim.open(0, {})) as device:
            calls, compile = [], device.gpu.compile
            device.gpu.compile = lambda *it: calls.append(it) or compile(*it)
            program(ops.Add(X, X), device).close()
        return len(calls)

    assert (compiles(), compiles()) == (1, 0)
    (path,) = (cache_folder() / "kernels").iterdir()
    path.write_bytes(path.read_bytes()[:-100])
    assert compiles() == 1


def test_nodes_and_ceilings_are_timed(open_device, monkeypatch):
    for name, size in (("SWEEP_BYTES", 1 << 16), ("GEMM_SIZE", 64), ("SPIN_ROUNDS", 2)):
        monkeypatch.setattr(_ceilings, name, size)
    device = open_device()
    plan = plan_for(ops.Add(X, X), device)
    scratch = device.allocate(plan.shares["cuda"].scratch)
    bindings = Bindings(device.load(WeightSet({})), {}, scratch)
    executable = device.compile(plan.stages[0].parts[0], bindings)
    (seconds,) = executable.time_nodes(arrays(), dict.fromkeys(Extent, 1))
    rates = [device.peak_rate(it) for it in Precision if it is not Precision.BF16]
    assert min(seconds, device.read_bandwidth(), *filter(None, rates)) > 0
    assert rates.count(None) == (device.gpu.card.architecture < 80)
    device.free(scratch)
    with pytest.raises(DeviceError, match="freed"):
        executable.run(arrays(), dict.fromkeys(Extent, 1), ())
