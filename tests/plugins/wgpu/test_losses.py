"""Work that the system drops or cuts short, and does not report, is never taken for done."""

from itertools import count

import numpy as np
import pytest

from ggplug.backend import DeviceLost
from ggplug.graph import ops
from ggplug_conformance.rig import Rig
from ggplug_conformance.scenario import Run, graph_of
from ggplug_wgpu import Tuning
from ggplug_wgpu._native import Gpu
from plugins.wgpu.fixtures import both_runtimes
from support.operands import floats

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


def test_an_interrupt_is_no_loss(step, monkeypatch):
    def interrupted(submit, *arguments):
        submit(*arguments)
        raise KeyboardInterrupt

    replace_call(monkeypatch, "submit", 1, interrupted)
    with pytest.raises(KeyboardInterrupt):
        step()
    for _ in range(2):
        np.testing.assert_array_equal(*step().result().values(), 2 * X)
