"""A model's steps build nothing twice, are encoded ahead, and can be timed."""

from random import Random

import numpy as np
import pytest

import ggplug
from ggplug.backend import DeviceLost
from ggplug.backend.discovery import Catalog, discover
from ggplug.engine.scoring import score
from ggplug.engine.startup import Settings, start_runner
from ggplug.formats.gguf_reader import read_gguf
from ggplug.graph import ops
from ggplug_conformance.rig import Rig
from ggplug_conformance.scenario import Run, graph_of
from ggplug_wgpu import Tuning
from plugins.wgpu.fixtures import both_runtimes, results
from support.operands import floats, weight
from support.speculating import Guesser, eager, outcomes, small, texts_of
from support.tiny_model import SHAPE

X = {floats(64): np.ones((3, 64), np.float32)}


def start(model, device):
    settings = Settings(device=device, context=512, micro_batch=32, sequences=8)
    return start_runner(read_gguf(model), settings, Catalog(discover(), {}))


@pytest.fixture
def runner(adapter, tiny_model):
    with start(tiny_model, "vulkan:0") as runner:
        assert list(runner.devices) == ["vulkan:0"]
        yield runner


def logits(runner, *sequences):
    return score(runner, dict.fromkeys(sequences, 1), [runner.step.logits])[runner.step.logits]


def built(runner):
    device = runner.devices["vulkan:0"]
    return device.counters()["pipelines"], device.counters()["bind_groups"], device.allocated()


def test_nothing_is_rebuilt_as_the_context_grows(runner, tiny_model):
    tokens = Random(0).choices(range(SHAPE.vocabulary), k=260)
    logits(runner, sequence := runner.start(tokens[:1]))
    before, counted = built(runner), runner.devices["vulkan:0"].counters()
    for token in tokens[1:]:
        sequence.tokens.append(token)
        last = logits(runner, sequence)
    assert built(runner) == before
    now = runner.devices["vulkan:0"].counters()
    gained = {name: now[name] - counted[name] for name in now}
    # A step is planned anew at position 256, and at each power of two after it.
    assert (gained["runs"], gained["runs_encoded_ahead"], gained["submissions"]) == (259, 258, 259)
    with start(tiny_model, "reference") as reference:
        np.testing.assert_allclose(last, logits(reference, reference.start(tokens)), atol=0.02)


def test_varied_requests_level_off(runner):
    random = Random(0)

    def serve(*lengths):
        batch = [runner.start(random.choices(range(SHAPE.vocabulary), k=it)) for it in lengths]
        logits(runner, *batch)
        for sequence in batch:
            sequence.release()

    for lengths in ([100], [1], [1] * 3, [1] * 8, [9], [2, 2], [20, 5]):
        serve(*lengths)
    before = built(runner)
    for _ in range(20):
        serve(*random.choices((1, 2, 3, 9, 20), k=random.randint(1, 4)))
    assert built(runner) == before


@both_runtimes
def test_nodes_are_timed(gpu):
    run = Run(graph_of(ops.Scale(floats(64), 2.0), ops.Matmul(floats(64), weight(4096, 64))), X)
    with Rig(gpu(), [run]) as rig:
        _, (executable,) = rig._compiled[run.graph]
        seconds = executable.time_nodes(X, run.live)
    assert len(seconds) == 2
    assert all(0 < it < 60 for it in seconds)


def test_a_long_step_keeps_one_submission_encoded(gpu, monkeypatch):
    """Metal loses the device if thousands wait."""
    from ggplug_wgpu._native import Gpu

    changes = []

    def counted(method, change):
        return lambda *arguments: changes.append(change) or method(*arguments)

    monkeypatch.setattr(Gpu, "encode", counted(Gpu.encode, 1))
    monkeypatch.setattr(Gpu, "submit", counted(Gpu.submit, -1))
    x = np.random.default_rng(0).normal(size=(200, 64)).astype(np.float32)
    run = Run(graph_of(ops.Scale(floats(64), 2.0)), {floats(64): x})
    with Rig(gpu(tuning=Tuning(submission_work=1)), [run, run]) as rig:
        for outputs in rig.play():
            np.testing.assert_array_equal(*outputs.values(), 2 * x)
    assert changes.count(-1) == 100
    assert np.cumsum(changes).max() == 1


def test_timing_stays_within_metals_command_buffers(gpu, monkeypatch):
    from ggplug_wgpu._native import Gpu

    passes, time = [], Gpu.time
    monkeypatch.setattr(Gpu, "time", lambda gpu, it: passes.append(len(it)) or time(gpu, it))
    run = Run(graph_of(*(ops.Scale(floats(64), it + 2.0) for it in range(1400))), X)
    with Rig(gpu(), [run]) as rig:
        _, (executable,) = rig._compiled[run.graph]
        assert len(executable.time_nodes(X, run.live)) == sum(passes) == 1400
    assert 3 * max(passes) < 4096


def test_measuring_the_bandwidth_keeps_nothing(gpu):
    device = gpu(memory=2**21)
    assert device.read_bandwidth() > 0
    assert device.allocated() == 0


@both_runtimes
def test_a_lost_device_raises_and_still_closes(gpu):
    device, run = gpu(), Run(graph_of(ops.Scale(floats(64), 2.0)), X)
    with Rig(device, [run]) as rig:
        rig.play()
        device._queue.gpu.lib.wgpuDeviceDestroy(device._queue.gpu._device)
        with pytest.raises(DeviceLost, match="stopped working"):
            rig.play()
    device.close()
    assert device.allocated() == 0
    assert results(gpu(), ops.Scale(floats(64), 2.0), X)[0].sum() == 2 * 3 * 64


def test_drafts_leave_a_recurrent_models_text_as_it_was(adapter, tmp_path):
    path, options = (
        small(tmp_path, "qwen35", head=True),
        {"max_tokens": 12, "temperature": 0, "logprobs": None},
    )
    with ggplug.load(path, device="cpu", speculation="none") as plain:
        expected = outcomes(plain, **options)[0]
    with ggplug.load(path, device="vulkan:0", speculation="mtp", draft_max=4) as model:
        eager(model).drafters.append(Guesser(texts_of(expected)))
        found, drafted, accepted = outcomes(model, **options)
        assert (found, model.devices) == (expected, ("vulkan:0",))
        assert 0 < accepted < drafted


@both_runtimes
def test_a_step_is_submitted_before_the_last_token_is_read(adapter, tiny_model, monkeypatch):
    with ggplug.load(tiny_model, device="vulkan:0", vulkan_runtime=adapter.runtime.value) as model:
        gpu, submitted, behind = model._runner.devices["vulkan:0"]._queue.gpu, [], []
        submit, wait = gpu.submit, gpu.wait

        def waiting(number=None):
            behind.append(number is not None and number < submitted[-1])
            wait(number)

        monkeypatch.setattr(
            gpu, "submit", lambda own: submitted.append(submit(own)) or submitted[-1]
        )
        monkeypatch.setattr(gpu, "wait", waiting)
        ahead = model.complete("012", max_tokens=5, seed=0).read()
        # The last step draws nothing for another, so it is read in the usual way.
        assert behind == [True] * 4 + [False]
        assert model.complete("012", max_tokens=5, seed=0, logit_bias={0: 0}).read() == ahead
        options = {"max_tokens": 20, "temperature": 2, "logprobs": None}
        assert outcomes(model, **options)[0] == outcomes(model, **options, logit_bias={0: 0})[0]
