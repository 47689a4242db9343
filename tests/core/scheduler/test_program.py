"""Whole models through the scheduler, on devices that each lack something."""

import logging
import pickle
from unittest.mock import Mock

import numpy as np
import pytest

from ggplug import DeviceLost, InputError, OutOfMemory
from ggplug.backend import Ticket
from ggplug.backend._reference import ReferenceBackend, ReferenceDevice
from ggplug.backend.discovery import Catalog, Plugin
from ggplug.engine.startup import Settings, start_runner
from ggplug.formats.gguf_reader import read_gguf
from ggplug.graph import DType, Extent, KVCache
from ggplug.models import StepSettings, build_step, open_checkpoint
from ggplug.models.kit.step import OUTPUT_ROWS, POSITIONS, SEQUENCES, TOKENS
from ggplug.scheduler import Program, make_plan
from ggplug.tools.synth import Shape, synth
from support.reference_devices import FUSED, ArenaDevice

LIMITS = {Extent.TOKENS: 40, Extent.OUTPUTS: 4, Extent.SEQUENCES: 2}
IDS = np.random.default_rng(0).integers(0, 96, 64, np.int32)
DENSE_OPS = [
    "add",
    "attention",
    "gather",
    "glu",
    "kv_write",
    "log_sum_exp",
    "lookup",
    "matmul",
    "rms_norm",
    "rope",
    "top_k",
]
# A prefill across a page edge that wants no logits, then batches of 3, 1 and 9.
STEPS = [(0, 35, 0), (35, 38, 3), (38, 39, 1), (39, 48, 2)]


@pytest.fixture(scope="module", params=["qwen2", "qwen3"])
def file(request, tmp_path_factory):
    """Qwen 2 has biases and Qwen 3 has head norms, so between them they set most arguments."""
    path = tmp_path_factory.mktemp("model") / "tiny.gguf"
    synth(Shape(request.param, 2, 32, 64, 4, 2, 8, 96, True, 64), path, "Q8_0")
    return read_gguf(path)


@pytest.fixture(scope="module")
def step(file):
    return build_step(open_checkpoint(file), StepSettings(2, DType.F32, DType.F32))


@pytest.fixture(scope="module")
def expected(step):
    return outputs_on(step, reference=ReferenceDevice())[0]


def inputs_for(step, start, stop, outputs):
    rows = stop - start
    return {
        TOKENS: IDS[start:stop],
        POSITIONS: np.arange(start, stop, dtype=np.int32),
        SEQUENCES: np.zeros(rows, np.int32),
        OUTPUT_ROWS: np.arange(rows - outputs, rows, dtype=np.int32),
        step.page_table: np.array([[1, 0]], np.int32),
    }


def outputs_on(step, **devices):
    """Every output of every step, side by side, and the plan that gave them."""
    plan = make_plan(step.graph, devices, LIMITS)
    assert not any(device.allocated() for device in devices.values())
    with Program(plan, devices) as program:
        for name, share in plan.shares.items():
            assert devices[name].allocated() == share.nbytes
        tickets = [program.run(inputs_for(step, *it)) for it in STEPS]
        rows = [np.hstack([it.result()[out] for out in step.graph.outputs]) for it in tickets]
    assert not any(device.allocated() for device in devices.values())
    return np.vstack(rows), plan


def assert_same(got, expected):
    assert got.shape == (6, 96 + 64 + 64 + 1)
    np.testing.assert_allclose(got, expected, atol=1e-5, equal_nan=False)


def ops_on(plan, device):
    return {it.node.op.name for it in plan.placed if it.device == device}


@pytest.mark.parametrize("op", DENSE_OPS)
def test_a_device_that_refuses_any_one_op_gives_the_same_logits(step, expected, op):
    got, plan = outputs_on(step, a=ArenaDevice(without=[op]), b=ArenaDevice())
    assert_same(got, expected)
    on_cache = {"kv_write", "attention"}
    assert ops_on(plan, "b") == (on_cache if op in on_cache else {op})
    assert any(f"× {op} on b: it has no {op} op" in line for line in plan.fallbacks())
    for placed in plan.placed:
        for cache in placed.node.op.operands(KVCache):
            assert [it for it in plan.shares if cache in plan.shares[it].caches] == [placed.device]


def test_a_device_with_the_fused_ops_gets_the_graph_as_it_was_written(step, expected):
    got, plan = outputs_on(step, a=ArenaDevice(fused=FUSED), b=ArenaDevice())
    assert_same(got, expected)
    assert tuple(it.node for it in plan.placed) == step.graph.nodes
    assert (len(plan.stages), list(plan.shares), plan.fallbacks()) == (1, ["a"], [])


def test_a_device_that_predates_an_argument_gets_the_pieces_of_those_nodes(file, step, expected):
    old = ArenaDevice(fused=FUSED, without=["norm_project.biases", "rope_kv_write.k_norm"])
    got, plan = outputs_on(step, a=old)
    assert_same(got, expected)
    has_head_norms = "blk.0.attn_k_norm.weight" in file.weights
    assert ("rope_kv_write" in ops_on(plan, "a")) != has_head_norms
    projections = sum(it.node.op.name == "norm_project" for it in plan.placed)
    assert projections == (3 if has_head_norms else 1)


def test_each_device_runs_the_smallest_of_its_own_capacities_that_holds_a_step(step, expected):
    a = ArenaDevice(without=["top_k"], capacities=[16, 1, 3, 0, 512])
    b = ArenaDevice(capacities=[8])
    assert_same(outputs_on(step, a=a, b=b)[0], expected)
    assert [it.capacity[Extent.TOKENS] for it in a.runs[::2]] == [40, 3, 1, 16]
    assert [it.capacity[Extent.TOKENS] for it in b.runs] == [40, 8, 8, 40]
    assert [it.capacity[Extent.OUTPUTS] for it in a.runs[::2]] == [4, 3, 1, 4]


def test_a_model_runs_in_arenas_no_larger_than_its_largest_tensor(step, expected):
    got, plan = outputs_on(step, a=ArenaDevice(max_arena_bytes=40 * 64 * 4, alignment=256))
    assert_same(got, expected)
    assert len(plan.shares["a"].scratch.arenas) > 2


def test_a_tied_weight_is_loaded_once_with_both_of_its_uses(file, step):
    plan = make_plan(step.graph, {"a": ArenaDevice(fused=FUSED)}, LIMITS)
    uses = plan.shares["a"].weights.uses[file.weights["token_embd.weight"]]
    assert [node.op.name for node in uses] == ["lookup", "norm_project"]


def test_what_a_device_is_handed_can_be_pickled(step):
    plan = make_plan(step.graph, {"a": ArenaDevice()}, LIMITS)
    assert pickle.loads(pickle.dumps(plan)) == plan


@pytest.mark.parametrize("failing", ["weights", "cache", "scratch", "compile"])
def test_a_failed_load_frees_what_it_took(step, failing):
    a = ArenaDevice(without=["attention", "matmul"])
    share = make_plan(step.graph, {"a": a, "b": ArenaDevice()}, LIMITS).shares["b"]
    needs = np.cumsum([share.weight_bytes, share.cache_bytes, share.scratch_bytes])
    limits = dict(zip(["weights", "cache", "scratch"], needs - 1, strict=True))
    b = ArenaDevice(memory_limit=limits.get(failing))

    def no_room_for_code(part, bindings):
        raise OutOfMemory("no room for code")

    b.compile = no_room_for_code
    devices = {"a": a, "b": b}
    with pytest.raises(OutOfMemory, match="code" if failing == "compile" else "bytes are needed"):
        Program(make_plan(step.graph, devices, LIMITS), devices)
    assert (a.allocated(), b.allocated()) == (0, 0)


def test_a_failure_in_a_stage_that_gives_no_wanted_output_is_raised(step):
    class Lost(Ticket):
        def result(self):
            raise DeviceLost("b is gone")

    devices = {"a": ArenaDevice(without=["top_k"]), "b": ArenaDevice()}
    devices["b"].compile = lambda part, bindings: Mock(run=lambda *arguments: Lost())
    plan = make_plan(step.graph, devices, LIMITS)
    with Program(plan, devices) as program, pytest.raises(DeviceLost):
        program.run(inputs_for(step, 0, 2, 1), [step.logits]).result()


def test_bad_inputs_are_refused_before_any_device_sees_them(step):
    devices = {"a": ArenaDevice()}
    good = inputs_for(step, 0, 2, 1)
    with Program(make_plan(step.graph, devices, LIMITS), devices) as program:
        for bad, message in [
            (good | {TOKENS: np.zeros(2, np.int64)}, "tokens must be int32"),
            (good | {POSITIONS: np.zeros(3, np.int32)}, r"positions must be.*\(2,\)"),
            (good | {step.page_table: np.zeros((1, 1), np.int32)}, r"page_table must.*\(1, 2\)"),
            (inputs_for(step, 0, 41, 1), "over the limits"),
            (inputs_for(step, 0, 5, 5), "over the limits"),
        ]:
            with pytest.raises(InputError, match=message):
                program.run(bad)
        assert devices["a"].runs == []
        assert list(program.run(good, [step.top_ids]).result()) == [step.top_ids]
    with pytest.raises(InputError, match="closed"):
        program.run(good)


def test_the_user_is_told_what_fell_back(file, caplog):
    class Partial(ReferenceBackend):
        name = "partial"

        def open(self, index, options):
            return ArenaDevice(without=["glu"])

    catalog = Catalog([Plugin("partial", "", Partial())], {})
    with caplog.at_level(logging.WARNING), start_runner(file, Settings(device="partial"), catalog):
        (message,) = caplog.messages
    assert message.startswith("partial")
    assert "2 × glu on reference: it has no glu op" in message
