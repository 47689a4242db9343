"""Bad indices, failures and the measuring members."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from ggplug.backend import (
    Bindings,
    DeviceError,
    DeviceLost,
    InputError,
    OutOfMemory,
    Pending,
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
from ggplug_cuda import _ceilings, _shelf, _upload
from ggplug_cuda._kernels import cache_folder
from ggplug_cuda._tickets import MAX_QUEUED
from plugins.cuda.cuda_shim import open_shim
from support.reference_devices import ReferenceDevice

CACHE = KVCache("cache", pages=3, page_size=32, heads=1, key_size=8, value_size=8)
X = Tensor("x", DType.F32, Extent.TOKENS, (8,))
IDS, POSITIONS, SEQUENCES = (Tensor(it, DType.I32, Extent.TOKENS) for it in "ips")
TABLE = Tensor("table", DType.I32, Extent.SEQUENCES, (2,))
CHOICES = Tensor("choices", DType.I32, Extent.TOKENS, (1,))
GOOD = {X: [[1] * 8], IDS: [0], POSITIONS: [40], SEQUENCES: [0], TABLE: [[1, 2]], CHOICES: [[1]]}
LASTS, SPANS = replace(POSITIONS, name="lasts"), Tensor("spans", DType.I32, Extent.TOKENS, (2,))
GOOD |= {LASTS: [41], SPANS: [[0, 1]]}
BAD_SPANS = [{SPANS: [it]} for it in ((-1, 1), (0, 0), (0, 2), (1, 0), (0, -(2**31)))]
ROWS = Weight.from_floats("rows", np.arange(40).reshape(5, 8))
ADDRESSES = (POSITIONS, SEQUENCES, TABLE)
BAD_SEQUENCES = [{SEQUENCES: [-1]}, {SEQUENCES: [1]}, {TABLE: [[1, -1]]}, {TABLE: [[1, 3]]}]
BAD_ADDRESSES = [*BAD_SEQUENCES, *({POSITIONS: [it]} for it in (-1, 64, 2**31 - 1))]
TAPS = Weight.from_floats("taps", np.ones(16))
ONE = dict.fromkeys(Extent, 1)


def plan_for(op, device):
    g = Builder()
    return make_plan(g.finish(*g.add(op)), {"cuda": device}, dict.fromkeys(Extent, 4))


def program(op, device):
    return Program(plan_for(op, device), {"cuda": device})


def arrays(changes=None):
    values = GOOD | (changes or {})
    return {tensor: np.array(value, tensor.numpy_dtype) for tensor, value in values.items()}


def compiled(op, device):
    plan = plan_for(op, device)
    share, part = plan.shares["cuda"], plan.stages[0].parts[0]
    bindings = Bindings(device.load(share.weights), {}, device.allocate(share.scratch))
    return device.compile(part, bindings), bindings, part.outputs


def count_waits(device, monkeypatch):
    """CUDA's releases wait for the whole card."""
    waits = []
    for name in ("wait", "synchronize", "release", "unpin"):
        call = getattr(device.gpu, name)
        monkeypatch.setattr(device.gpu, name, lambda it, call=call: waits.append(it) or call(it))
    return waits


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
        (
            ops.Attention(CACHE, X, *ADDRESSES, 1.0, last_positions=LASTS),
            [{LASTS: [it]} for it in (39, 64, -(2**31))],
        ),
        (ops.SpanAttention(X, X, X, SPANS, 8, 1.0), BAD_SPANS),
        (ops.SpanMean(X, SPANS), BAD_SPANS),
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


def test_texts_are_scaled_into_f16_and_keep_their_nans_apart(open_device):
    q, k, v = (replace(X, name=name) for name in "qkv")
    rows = np.random.default_rng(0).normal(size=(3, 4, 8)) * np.reshape([1e-3, 1e6, 1e6], (3, 1, 1))
    rows[1:, 3] = [np.nan, np.inf] * 4
    spans = np.array([[0, 3]] * 3 + [[3, 4]])
    with program(ops.SpanAttention(q, k, v, SPANS, 8, 1e-4), open_device()) as it:
        (y,) = it.run(arrays({q: rows[0], k: rows[1], v: rows[2], SPANS: spans})).result().values()
    expected = ops.SpanAttention.reference(*rows[:, :3], spans[:3], 8, 1e-4)
    np.testing.assert_allclose(y[:3], expected, atol=3e3)


def test_an_output_on_its_way_feeds_a_run_without_a_wait(open_device, monkeypatch):
    device = open_device()
    (lookup, _, (rows,)), (add, _, (y,)) = (
        compiled(it, device) for it in (ops.Lookup(ROWS, IDS), ops.Add(X, X))
    )
    waits = count_waits(device, monkeypatch)
    first = lookup.run(arrays({IDS: [3]}), ONE, [rows])
    lookup.run(arrays({IDS: [1]}), ONE, [rows])
    second = add.run({X: Pending(first, rows)}, ONE, [y])
    ticket = add.run({X: Pending(second, y)}, ONE, [y])
    assert not waits
    # The next run takes the second's buffer, which must have been relayed from by then.
    second.result()
    add.run({X: np.full((1, 8), 9, np.float32)}, ONE, [y])
    for _ in range(5):
        ticket = add.run({X: Pending(ticket, y)}, ONE, [y])
    np.testing.assert_array_equal(ticket.result()[y], 128 * ROWS.floats()[3:4])
    late = add.run({X: Pending(first, rows)}, ONE, [y])
    np.testing.assert_array_equal(late.result()[y], 2 * ROWS.floats()[3:4])

    failing = lookup.run(arrays({IDS: [5]}), ONE, [rows])
    with pytest.raises(InputError, match="out of range"):
        add.run({X: Pending(failing, rows)}, ONE, [y]).result()


@pytest.mark.parametrize("blocks", [0, 1, 8])
def test_a_kept_output_stays_on_the_card_while_there_is_room(open_device, monkeypatch, blocks):
    monkeypatch.setattr(_shelf, "SHELF_BYTES", blocks * _shelf.MIN_BLOCK_BYTES)
    device = open_device()
    (lookup, _, (rows,)), (add, _, (y,)) = (
        compiled(it, device) for it in (ops.Lookup(ROWS, IDS), ops.Add(X, X))
    )

    def keep(row, reads):
        return Pending(lookup.run_keeping(arrays({IDS: [row]}), ONE, [], {rows: reads}), rows)

    for _ in range(3):  # The blocks come back, also from an output that is never read.
        twice, once = keep(3, 2), keep(1, 1)
        assert (not twice.ticket.result(), not once.ticket.result()) == (blocks > 0, blocks > 1)
        for value, row in ((twice, 3), (once, 1), (twice, 3)):
            found = add.run({X: value}, ONE, [y]).result()[y]
            np.testing.assert_array_equal(found[0], 2 * ROWS.floats()[row])
        with pytest.raises(InputError, match="out of range"):
            add.run({X: keep(5, 1)}, ONE, [y]).result()
        keep(0, 1)
        for _ in range(MAX_QUEUED):
            add.run(arrays(), ONE, [])


def test_only_what_another_device_reads_reaches_the_host(open_device, monkeypatch):
    g, devices = Builder(), {"cuda": (device := open_device()), "cpu": ReferenceDevice()}
    residual = g(ops.Add(X, X))
    sent = g(ops.Mul(residual, residual))
    y = g(ops.Add(g(ops.Add(g(ops.Scale(sent, 10)), residual)), sent))
    fetched, take = set(), device.tickets._take
    monkeypatch.setattr(device, "ops", {name: device.ops[name] for name in ("add", "mul")})
    monkeypatch.setattr(device.tickets, "_take", lambda it: fetched.update(it.outputs) or take(it))
    with Program(make_plan(g.finish(y), devices, ONE), devices) as it:
        np.testing.assert_array_equal(it.run(arrays()).result()[y], [[46] * 8])
    assert fetched == {sent, y}


def test_streamed_weights_are_replaced_while_another_run_goes_on(open_device, monkeypatch):
    device = open_device()
    tables = [Weight.from_floats("rows", np.full((n, 8), n)) for n in (9, 5, 7, 99)]
    old, bindings, outputs = compiled(ops.Lookup(tables[0], IDS), device)
    lookup, _, (rows,) = compiled(ops.Lookup(tables[1], IDS), device)
    before = old.run(arrays(), ONE, outputs)
    going_on, allocated = lookup.run(arrays(), ONE, [rows]), device.allocated()
    waits = count_waits(device, monkeypatch)
    device.free(old)
    device.free(bindings.weights)
    reusing = device.load(loaded := WeightSet({tables[2]: ()}))
    assert not {device.queue.stream, going_on.buffer.event, *reusing.blocks} & set(waits)
    assert device.allocated() == allocated - bindings.weights.nbytes + device.footprint(loaded)

    device.free(reusing)
    device.load(WeightSet({tables[3]: ()}))
    assert reusing.blocks[0] in waits
    found = [next(iter(it.result().values()))[0, 0] for it in (before, going_on)]
    assert found == [9, 5]


def test_a_cache_is_addressed_past_four_gibibytes(shim):
    """The last page starts at 4 GiB, where 32 bits would wrap round to the first."""
    cache = KVCache("cache", 2**17 + 1, 32, heads=1, key_size=512, value_size=8)
    keys, last = Tensor("keys", DType.F32, Extent.TOKENS, (512,)), cache.pages - 1
    g = Builder()
    g.add(ops.KVWrite(cache, keys, X, *ADDRESSES))
    graph = g.finish(*g.add(ops.Attention(cache, keys, *ADDRESSES, 1.0)))
    with closing(open_shim(free_bytes=8 << 30)) as device:
        plan = make_plan(graph, {"cuda": device}, dict.fromkeys(Extent, 4))
        with Program(plan, {"cuda": device}) as it:
            for page, position, value in ((last, 0, 1), (0, 0, -1), (last, 1, 0.5)):
                step = {keys: [[value] * 512], X: [[value] * 8], TABLE: [[page, 1]]}
                (y,) = it.run(arrays(step | {POSITIONS: [position]})).result().values()
    np.testing.assert_array_equal(y, np.ones((1, 8)))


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
    executable, bindings, _ = compiled(ops.Add(X, X), device)
    (seconds,) = executable.time_nodes(arrays(), ONE)
    rates = [device.peak_rate(it) for it in Precision if it is not Precision.BF16]
    assert min(seconds, device.read_bandwidth(), *filter(None, rates)) > 0
    assert rates.count(None) == (device.gpu.card.architecture < 80)
    device.free(bindings.scratch)
    with pytest.raises(DeviceError, match="freed"):
        executable.run(arrays(), ONE, ())
