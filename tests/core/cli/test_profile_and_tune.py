import json
import re
from itertools import pairwise

import pytest

from ggplug.backend._op_device import _Interpreter
from ggplug.backend._reference import ReferenceDevice
from ggplug.graph import DType
from ggplug.scheduler.place import matrices


@pytest.fixture
def profile(tiny_model, monkeypatch):
    monkeypatch.setattr(ReferenceDevice, "read_bandwidth", lambda self: 1e9)
    monkeypatch.setattr(ReferenceDevice, "peak_rate", lambda self, precision: 2e9)
    # The real sweep takes a gigabyte.
    monkeypatch.setattr("ggplug_cpu._device.SWEEP_BYTES", 2**20)
    return ("profile", "-m", tiny_model, "-dev", "reference", "-p", 32, "-n", 3)


def test_an_ops_rates_follow_from_its_time_and_its_work(cli, profile, monkeypatch):
    monkeypatch.setattr(_Interpreter, "time_nodes", lambda self, *_: [1e-3] * len(self.part.nodes))
    prompt, reply = (
        next(it for it in test["ops"] if (it["op"], it["shape"]) == ("matmul", "F32 32×64"))
        for test in json.loads(cli.ok(*profile, "--json"))["tests"]
    )
    assert (prompt["calls"], prompt["ms"], prompt["bound"]) == (4, 4, "f32")
    assert prompt["gflop_s"] == pytest.approx(2 * 32 * 32 * 64 / 1e6)
    assert prompt["share_of_peak"] == pytest.approx(prompt["gflop_s"] / 2)
    assert (reply["calls"], reply["bound"]) == (3 * 4, "memory")
    assert reply["gb_s"] == reply["share_of_peak"] == pytest.approx(4 * (32 * 64 + 96) / 1e6)


def test_the_table_has_a_row_for_each_device_op_and_shape(cli, profile):
    out = cli.ok(*profile, "-ngl", 2)
    assert re.findall(r"^(\w+): ", out, re.M) == ["pp32", "tg3"]
    assert re.search(r"^cpu +norm_glu +F32 96×64 \+ F32 96×64 +3 .*% of \w+$", out, re.M)
    assert re.search(r"^reference +attention +F16/F16 2×16 +3 ", out, re.M)


def test_a_device_that_cannot_time_nodes_is_timed_as_a_whole(cli, profile, monkeypatch):
    monkeypatch.delattr(_Interpreter, "time_nodes")
    (row,) = json.loads(cli.ok(*profile, "--json"))["tests"][1]["ops"]
    assert (row["op"], row["calls"]) == ("(all ops)", 3)
    assert row["gb_s"] > 0


def test_a_trace_has_devices_copies_and_streamed_weights_on_one_timeline(cli, profile, tmp_path):
    cli.ok(*profile, "-ngl", 2, "-ub", 16, "--stream-from", 8, "--trace", tmp_path / "t.json")
    events = json.loads((tmp_path / "t.json").read_bytes())["traceEvents"]
    prompt, reply = ([it for it in events if it["pid"] == pid] for pid in (1, 2))
    assert [it["args"]["name"] for it in reply if it["ph"] == "M"] == ["tg3", "cpu", "reference"]
    assert [any(it.get("cat") == "stream" for it in own) for own in (prompt, reply)] == [1, 0]

    def of(kind):
        return [it for it in reply if it.get("cat") == kind]

    stages, copies = of("stage"), of("copy")
    assert [it["tid"] for it in stages] == [1, 2] * 3
    assert {(it["name"], it["args"]["bytes"]) for it in copies} == {("cpu -> reference", 256)}
    edges = [it["ts"] + it["dur"] * (it["tid"] == 1) for it in stages]
    assert [it["ts"] for it in copies] == pytest.approx(edges)
    for one, next_one in pairwise(of("op")):
        assert one["ts"] + one["dur"] <= next_one["ts"] + 1e-6
    assert sum(it["dur"] for it in of("op")) == pytest.approx(sum(it["dur"] for it in stages))


def test_a_trace_never_replaces_the_model(cli, profile, tiny_model):
    assert "overwrite the model" in cli.fails(*profile, "--trace", tiny_model)


@pytest.fixture
def tuned(monkeypatch, tmp_path):
    """The nodes that the reference is asked to tune."""
    seen = []

    def tune(device, nodes, report):
        seen.extend(nodes)
        report("matmul: fast")
        return tmp_path / "choices.json"

    monkeypatch.setattr(ReferenceDevice, "tune", tune)
    return seen


def test_tune_gives_each_device_the_nodes_that_it_would_run(cli, tiny_model, tuned, tmp_path):
    done = cli("tune", "-m", tiny_model, "-dev", "reference,cpu")
    assert done.out == f"reference: saved in {tmp_path}/choices.json\ncpu has nothing to tune\n"
    assert done.err == "matmul: fast\n"
    assert sum(it.op.name == "matmul" for it in tuned) == 2 * 7 + 1


def test_without_a_model_tune_takes_common_shapes(cli, tuned):
    cli.ok("tune", "-dev", "reference")
    weights = {(it.dtype, it.shape): it for node in tuned for it in matrices(node)}
    assert weights[DType.Q6_K, (4096, 12288)].read(0, 2).shape == (2, 48 * 210)
    assert (DType.Q4_K, (8192, 2048)) in weights
