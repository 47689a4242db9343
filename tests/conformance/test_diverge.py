"""`ggplug diverge` names the first node that a device gets wrong."""

from dataclasses import replace

import numpy as np
import pytest

from ggplug.cli import main
from ggplug.formats.gguf_reader import read_gguf
from ggplug.graph import DType, ops
from ggplug.models import StepSettings, build_step, open_checkpoint
from ggplug.models.kit.step import SAMPLE_RULES
from ggplug.tools.synth import TINY_SHAPES, Shape, synth
from ggplug_conformance.divergence import first_divergence, steps_of
from support import unruly_plugin
from support.broken_state_devices import DoesNotQuantize, KeepsStateInF16, TakesTheRunnerUp
from support.sound_devices import Arena, Encoding, Int8


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("diverge") / "model.gguf"
    synth(Shape("qwen3", 3, 64, 96, 2, 1, 32, 50), path, "Q4_0")
    return path


def verdict(model, device):
    step = build_step(open_checkpoint(read_gguf(model)), StepSettings(1, DType.F16, DType.F16))
    runs = steps_of(step, range(11), decode=2, micro_batch=5)
    assert [len(run.inputs[step.graph.inputs[0]]) for run in runs] == [5, 4, 1, 1]
    return first_divergence(runs, {"test": device}, np.random.default_rng(0))


class DamagesOneRow(Int8):
    def load(self, weights):
        handle = super().load(weights)
        for weight in weights.uses:
            if weight.name == "blk.1.ffn_down.weight":
                handle.value[weight][9] *= -1
        return handle


class LosesDecodedValues(Arena):
    def op_kv_write(self, cache, k, v, positions, sequences, page_table):
        ops.KVWrite.reference(cache, k, v * (len(v) > 1), positions, sequences, page_table)


class NeedsClearedSlots(Arena):
    def submit(self, executable, inputs, live, wanted):
        for arena in executable.bindings.scratch.value:
            arena[:] = 0
        return super().submit(executable, inputs, live, wanted)

    def store(self, node, slot, result):
        slot[:] = result + slot * isinstance(node.op, ops.MatmulAdd)


def test_rounding_within_the_declared_precision_is_no_divergence(model):
    assert not verdict(model, Int8()).diverged


@pytest.mark.parametrize(
    ("device", "phrases"),
    [
        (DamagesOneRow, ["(layer 1, blk.1.ffn_down.weight Q4_0 (64, 96))", "columns 9 to 9"]),
        (LosesDecodedValues, ["attention.3 (layer 0)", "may be in rope_kv_write.2"]),
        (NeedsClearedSlots, ["suspect reused slots"]),
    ],
)
def test_the_fault_is_located(model, device, phrases):
    found = verdict(model, device())
    assert found.diverged
    assert [it for it in phrases if it not in found.text] == [], found.text


@pytest.mark.parametrize(
    ("architecture", "cache", "device", "phrase"),
    [
        ("qwen35moe", DType.F16, Int8, "no node diverges"),
        ("qwen35", DType.F16, KeepsStateInF16, "causal_conv"),
        ("qwen3moe", DType.F16, TakesTheRunnerUp, "route"),
        ("gemma3", DType.Q4_K, Encoding, "no node diverges"),
        ("gemma4", DType.F16, Int8, "no node diverges"),
        ("llama", DType.Q8_0, DoesNotQuantize, "attention"),
    ],
)
def test_experts_and_every_kind_of_state(tmp_path, architecture, cache, device, phrase):
    narrow = {"width": 64, "feed_forward": 64, "vocabulary": 50}
    synth(replace(TINY_SHAPES[architecture], **narrow), tmp_path / "model.gguf", "F32")
    model = open_checkpoint(read_gguf(tmp_path / "model.gguf"))
    step = build_step(model, StepSettings(5, cache, cache, 1, 32))
    # The longest goes round the ring of a coarse cache's twin.
    tokens = np.arange(130 if cache is DType.Q4_K else 9) % 50
    runs = steps_of(step, tokens, decode=1, micro_batch=32)
    assert first_divergence(runs, {"test": device()}, np.random.default_rng(0)).text.startswith(
        phrase
    )


def test_the_command(model, tmp_path, monkeypatch, capsys):
    unruly_plugin.install(tmp_path, monkeypatch)
    assert main(["diverge", "-m", str(model), "-dev", "cpu"]) == 0
    assert capsys.readouterr().out.startswith("no node diverges; 24 of 24 ran on cpu")
    assert main(["diverge", "-m", str(model), "-dev", "unruly", "--fault", "swap"]) == 1
    assert "/glu.1 (layer 0) diverges on unruly:0" in capsys.readouterr().out


def test_a_step_that_samples_is_given_all_its_inputs(model):
    settings = StepSettings(1, DType.F16, DType.F16, samples=True)
    step = build_step(open_checkpoint(read_gguf(model)), settings)
    runs = steps_of(step, range(3), decode=1, micro_batch=2)
    assert [run.inputs[SAMPLE_RULES].shape for run in runs] == [(2, 5), (1, 5)]
