import json
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from ggplug.graph import Builder, Extent, Weight, ops
from ggplug_conformance.draw import floats
from ggplug_cuda import _tuning
from ggplug_cuda._lowering import lower
from ggplug_cuda._plans import plan_for
from ggplug_cuda._steps import Gemm
from plugins.cuda.cuda_shim import card


@pytest.fixture(autouse=True)
def own_plans(monkeypatch, tmp_path):
    monkeypatch.setattr("ggplug_cuda._plans.cache_folder", lambda: tmp_path)


def layer(rows):
    g = Builder()
    x = g(ops.Matmul(floats("x", 64), Weight.from_floats("first", np.ones((rows, 64)))))
    g(ops.Add(x, x))
    return g.nodes


def uses_cublas(device, node, tokens):
    return any(isinstance(it, Gemm) for it in lower(node, device.scope({Extent.TOKENS: tokens})))


def test_the_fastest_path_is_stored_and_used(open_device, monkeypatch):
    monkeypatch.setattr(_tuning, "MAX_TOKENS", 4)
    device, lines, measure = open_device(), [], _tuning._time

    def favouring_cublas(device, node, product, weights):
        return measure(device, node, product, weights) + 100 * (product.path() != "blas")

    monkeypatch.setattr(_tuning, "_time", favouring_cublas)
    path = device.tune([*layer(48), *layer(48)], lines.append)
    assert path == plan_for(device.gpu.card).path
    assert [it.split(" (")[0] for it in lines] == [
        f"F32[48x64] f32, {tokens}x1 tokens: blas" for tokens in (1, 4)
    ]
    assert device.allocated() == 0
    assert not uses_cublas(device, layer(48)[0], 1)

    tuned = open_device()
    assert uses_cublas(tuned, layer(48)[0], 1)
    assert not uses_cublas(tuned, layer(40)[0], 1)
    tuned.tune(layer(40), lines.append)
    assert len(plan_for(device.gpu.card).read()) == 4
    assert tuned.tune(layer(40)[1:], lines.append) is None


def test_a_plan_is_for_one_kind_of_card(caplog):
    plan_for(card()).write({"product": "int8_tiles"})
    assert plan_for(card(ordinal=1, free_bytes=5)).read() == {"product": "int8_tiles"}
    assert plan_for(card(89)).read() == plan_for(card(name="other")).read() == {}
    assert not caplog.records


@pytest.mark.parametrize(
    ("change", "notice"),
    [
        ({"version": 0}, "unknown version"),
        ({"choices": {"product": "teleport"}}, "damaged"),
        ({"choices": [1]}, "damaged"),
        *((it, "damaged") for it in (b"", b'{"version": 1', b"[]", b"{}", b"\xff\xfe\x00")),
    ],
)
def test_a_damaged_plan_is_ignored_with_a_notice(caplog, change, notice):
    path = plan_for(card()).write({"product": "int8_tiles"})
    if isinstance(change, dict):
        change = json.dumps(json.loads(path.read_bytes()) | change).encode()
    path.write_bytes(change)
    assert plan_for(card()).read() == {}
    (record,) = caplog.records
    assert notice in record.getMessage()
    assert "ggplug tune" in record.getMessage()


def test_a_plan_from_the_first_release_is_still_used(shim, caplog):
    plan_for(card()).path.parent.mkdir()
    shutil.copy(Path(__file__).with_name("plan_1.json"), plan_for(card()).path)
    with closing(shim.open(0, {})) as device:
        assert len(device.choices) == 2
        assert uses_cublas(device, layer(48)[0], 1)
    assert "timed on other kernels" in caplog.text


def test_a_path_that_cannot_run_a_product_is_passed_over(shim):
    plan_for(card()).write({"F32[48x64] f32, 64x1 tokens": "int8_tiles"})
    with closing(shim.open(0, {})) as device:
        assert uses_cublas(device, layer(48)[0], 64)
