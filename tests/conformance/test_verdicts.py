"""The suite fails broken devices and passes sound ones."""

from contextlib import closing

import numpy as np
import pytest

from ggplug.backend import OpDevice, Precision
from ggplug.graph import DType, ops
from ggplug.tools.synth import TINY_SHAPES
from ggplug_conformance.cases import select
from ggplug_conformance.draw import Draw, floats
from ggplug_conformance.oracle import judge
from ggplug_conformance.scenario import Run, Wrong, graph_of
from support import broken_size_devices, broken_state_devices  # noqa: F401
from support.broken_devices import BROKEN
from support.sound_devices import SOUND, BrainFloat, Encoding, Half, Int8, Queued, session_on


@pytest.mark.parametrize(("device", "pattern", "outcome"), BROKEN)
def test_a_broken_device_is_caught(device, pattern, outcome):
    with closing(session_on(device)) as session:
        results = map(session.run, select("quick", [pattern]))
        failure = next((it for it in results if it.outcome.failed), None)
    assert failure, "every case passed"
    assert failure.outcome == outcome, failure.detail
    assert outcome == "wrong" or "broken_devices.py" in failure.detail


def failures(device, seed, ids):
    with closing(session_on(device, seed=seed)) as session:
        return [it for it in map(session.run, ids) if it.outcome != "passed"]


@pytest.mark.parametrize("device", SOUND)
def test_a_sound_device_passes(device):
    """Each takes its own seed and its own share of the cases, to keep the test short."""
    index = SOUND.index(device)
    assert failures(device, 1 + index, select("quick")[index :: 3 * len(SOUND)]) == []


@pytest.mark.parametrize("device", [Half, BrainFloat])
def test_attention_may_round_a_finer_cache_as_it_reads(device):
    assert failures(device, 0, select("full", ["attention/f32+f32/*values"])) == []


def test_equal_values_in_a_quantized_cache_may_all_round_one_way():
    ids = select("full", ["attention/q5_k+q5_k/*twenties"])
    assert [it for seed in range(3) for it in failures(Half, seed, ids)] == []


def test_a_tie_in_an_encoder_may_go_either_way():
    ids = select("quick", ["rope_kv_write/q8_0", "rope_kv_write/q4_k", "rope_kv_write/q5_0"])
    assert [it for seed in range(2) for it in failures(Encoding, seed, ids)] == []


def test_the_encoder_that_the_broken_devices_spoil_is_right():
    class Unspoiled(Encoding):
        def encoded(self, dtype, x):
            return broken_state_devices.q8_0(x)

    assert failures(Unspoiled, 0, select("quick", ["attention/q8_0+q8_0/size=64"])) == []


def test_a_model_may_choose_other_experts_within_its_precision():
    class Swapping(Int8):
        """Swaps a token's second and third experts where their scores nearly tie."""

        swapped = 0

        def op_matmul(self, x, weight):
            y = super().op_matmul(x, weight)
            if len(weight) == TINY_SHAPES["qwen3moe"].experts.count:
                for row in y:
                    pair = np.argsort(row)[[-3, -2]]
                    if np.ptp(row[pair]) < 0.03:
                        row[pair] = row[pair[::-1]]
                        Swapping.swapped += 1
            return y

    assert failures(Swapping, 0, ["model/qwen3moe/f32"]) == []
    assert Swapping.swapped


def test_a_device_that_queues_keeps_the_contracts():
    assert failures(Queued, 0, select("quick", ["tickets", "pending", "close"])) == []


def test_the_noisiest_sound_device_passes_over_many_seeds():
    ids = select("quick", ["matmul/q4_k/n=1,", "norm_glu/q8_0/*outliers", "matmul/q4_0/*even"])
    assert [it for seed in range(40) for it in failures(Int8, seed, ids)] == []


class OnlyMatmul(OpDevice):
    weight_types = (DType.F32,)
    op_matmul = staticmethod(ops.Matmul.reference)


def test_a_device_with_one_op_meets_the_contracts_and_gets_no_credit_for_the_fallback():
    with closing(session_on(OnlyMatmul)) as session:
        results = {it: session.run(it) for it in select("quick", ["contract/", "model/qwen2/f32"])}
    passed = {it.removeprefix("contract/") for it in results if results[it].outcome == "passed"}
    assert passed >= {"claims", "footprint", "replay", "tickets", "out_of_memory", "close"}
    assert not any(it.outcome.failed for it in results.values())
    assert results["contract/tied/f32"].detail == "it has no lookup op"
    assert results["model/qwen2/f32"].outcome == "unsupported"
    assert "right, but with 1 × lookup on the reference" in results["model/qwen2/f32"].detail


@pytest.mark.parametrize(
    ("precision", "allowed", "refused"),
    [
        (Precision.F32, 1e-5, 1e-4),
        (Precision.F16, 1e-3, 1e-2),
        (Precision.BF16, 1e-2, 1e-1),
        (Precision.INT8, 3e-2, 3e-1),
    ],
)
def test_the_tolerance_of_a_product_is_as_documented(precision, allowed, refused):
    draw, x = Draw(np.random.default_rng(0)), floats("x", 2048)
    weight = draw.matrix(DType.Q4_K, 64, 2048)
    graph, inputs = graph_of(ops.Matmul(x, weight)), draw.rows(1, 2048)

    def off_by(share):
        y = inputs @ weight.floats().T
        y[0, 7] += share * y.std()
        observed = [dict.fromkeys(graph.outputs, y)]
        return judge([Run(graph, {x: inputs})], observed, lambda node: precision, draw.rng)

    assert 0.1 < off_by(allowed) < 1
    with pytest.raises(Wrong, match=r"row 0, column 7 is .* 1 of 64 values are off"):
        off_by(refused)
