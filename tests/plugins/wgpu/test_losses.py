"""Work that the system drops or cuts short, and does not report, is never taken for done."""

from contextlib import nullcontext
from dataclasses import replace
from itertools import count

import numpy as np
import pytest

from ggplug.backend import DeviceLost, Pending
from ggplug.graph import Builder, DType, SampleRule, Weight, ops
from ggplug_conformance.rig import Rig
from ggplug_conformance.scenario import Run, graph_of
from ggplug_wgpu import Tuning
from ggplug_wgpu._native import Gpu
from ggplug_wgpu._queue import Queue
from plugins.wgpu.fixtures import both_runtimes, results
from support.operands import floats, weight

pytestmark = [both_runtimes, pytest.mark.parametrize("unified", [False, True])]

# A step has a submission for each 256 values.
X, SUBMISSIONS = np.ones((12, 64), np.float32), 3


@pytest.fixture
def step(gpu, unified):
    """Queues a step, which has run well once. It gives the ticket."""
    run = Run(graph_of(ops.Scale(floats(64), 2.0)), {floats(64): X})
    with Rig(gpu(tuning=Tuning(submission_work=1), unified_memory=unified), [run]) as rig:
        np.testing.assert_array_equal(*rig.play()[0].values(), 2 * X)
        _, (executable,) = rig._compiled[run.graph]
        yield lambda wanted=run.graph.outputs: executable.run(run.inputs, run.live, wanted)


def replace_call(monkeypatch, name, index, other):
    """The call of that index, from now on, goes to `other`, which is also given the method."""
    method, calls = getattr(Gpu, name), count()

    def calling(*arguments):
        return other(method, *arguments) if next(calls) == index else method(*arguments)

    monkeypatch.setattr(Gpu, name, calling)


def interrupted(method, *arguments):
    method(*arguments)
    raise KeyboardInterrupt


def dropped(submit, gpu, encoder):
    encoder.release()
    return submit(gpu, gpu.encode([]))


@pytest.mark.parametrize("index", range(SUBMISSIONS))
def test_a_dropped_submission(step, monkeypatch, index):
    replace_call(monkeypatch, "submit", index, dropped)
    ticket = step()
    for again in (ticket.result, ticket.result, step):
        with pytest.raises(DeviceLost, match="ended a step early"):
            again()


def test_a_pass_that_is_cut_short_before_its_copies(step, monkeypatch):
    # The first submission was encoded ahead, so this is the last.
    replace_call(monkeypatch, "encode", 1, lambda encode, gpu, work, to: encode(gpu, work[:1], to))
    with pytest.raises(DeviceLost, match="ended a step early"):
        step().result()


def test_lost_inputs(step, monkeypatch):
    monkeypatch.setattr(Gpu, "write", lambda *_: None)
    with pytest.raises(DeviceLost, match="ended a step early"):
        step().result()


@pytest.mark.parametrize("is_followed", [False, True])
def test_a_step_with_no_results_is_proved_too(step, monkeypatch, is_followed):
    replace_call(monkeypatch, "submit", 0, dropped)
    ticket = step(wanted=())
    with pytest.raises(DeviceLost, match="ended a step early"):
        (step() if is_followed else ticket).result()


def apart(weights, binding_bytes):
    """One buffer for the matrices, and one for each vector."""
    matrices = [(own, 0, own.row_count) for own in weights if own.row_count > 1]
    return [matrices, *([(own, 0, 1)] for own in weights if own.row_count == 1)]


def test_a_dropped_copy_of_joined_biases(gpu, unified, monkeypatch):
    copy = Queue._copy

    def losing(*arguments):
        with monkeypatch.context() as patch:
            replace_call(patch, "submit", 0, dropped)
            copy(*arguments)

    monkeypatch.setattr(Queue, "_copy", losing)
    monkeypatch.setattr("ggplug_wgpu._upload._fill_buffers", apart)
    norm, *biases = (Weight.from_floats(name, X[0]) for name in ("norm", "first", "second"))
    matrices = weight(64, 64), weight(64, 64, name="other")
    op = ops.NormProject(floats(64), norm, 1e-5, matrices, tuple(biases))
    with pytest.raises(DeviceLost, match="ended a step early"):
        results(gpu(unified_memory=unified), op, {floats(64): X[:1]})


def test_an_interrupt_is_no_loss(step, monkeypatch):
    replace_call(monkeypatch, "submit", 1, interrupted)
    with pytest.raises(KeyboardInterrupt):
        step()
    for _ in range(2):
        np.testing.assert_array_equal(*step().result().values(), 2 * X)


@pytest.mark.parametrize("fault", ["none", "feed", "copies", "mailbox", "interrupt"])
def test_a_draw_that_feeds_the_next_run(gpu, unified, monkeypatch, fault):
    table, rules = (replace(floats(width), name=f"{width}", dtype=DType.I32) for width in (2, 5))
    picks, g = replace(table, name="picks", row_shape=()), Builder()
    drawn = g(ops.Sample(g(ops.Gather(floats(2), picks)), table, rules))
    # With these rules, a row gives its second id only if its logits are level.
    inputs = {
        floats(2): np.float32([[0, 0], [9, 0]]),
        picks: np.int32([0, 1]),
        table: np.int32([[0, 1], [0, 1]]),
        rules: np.int32([SampleRule.of(2, 1, 0, 1).at(0.9)] * 2),
    }
    run = Run(g.finish(drawn), inputs)
    with Rig(gpu(unified_memory=unified), [run]) as rig:
        if fault == "interrupt":
            replace_call(monkeypatch, "start_read", 0, interrupted)
            with pytest.raises(KeyboardInterrupt):
                rig.queue(run)
            rig.queue(run)
        first = rig.queue(run)
        if fault == "copies":
            replace_call(monkeypatch, "encode", 0, lambda encode, gpu, work, _: encode(gpu, work))
        elif fault in ("feed", "mailbox"):
            replace_call(monkeypatch, "submit", 0 if fault == "feed" else 2, dropped)
        is_lost = fault not in ("none", "interrupt")
        second = rig.queue(run, inputs | {picks: Pending(first, drawn)})
        assert first.result()[drawn].tolist() == [1, 0]
        with pytest.raises(DeviceLost, match="ended a step early") if is_lost else nullcontext():
            assert second.result()[drawn].tolist() == [0, 1]
