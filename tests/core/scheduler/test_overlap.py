"""Stages that can run at once do. Each test meets at a barrier, so none depends on speed."""

import threading
import time
from collections.abc import Mapping
from contextlib import nullcontext
from itertools import count

import numpy as np
import pytest

from ggplug import DeviceError, InputError
from ggplug.backend import Finished, Pending, Ticket
from ggplug.graph import Builder, Extent, Graph, ops
from ggplug.scheduler import Preferences, Program, make_plan
from support.operands import floats, weight
from support.reference_devices import ArenaDevice

X = floats(16)
PATIENCE = 30


class Hooked(ArenaDevice):
    """Each run goes through `hook(run, inputs)`."""

    def __init__(self, hook=lambda run, inputs: run(inputs)):
        super().__init__()
        self.hook = hook

    def compile(self, part, bindings):
        executable = super().compile(part, bindings)
        run = executable.run
        executable.run = lambda inputs, *rest: self.hook(lambda it: run(it, *rest), inputs)
        return executable


def meeting(barrier, on_run):
    """A device that waits at the barrier in its run of that number."""

    def hook(run, inputs):
        if len(device.runs) == on_run:
            barrier.wait(PATIENCE)
        return run(inputs)

    return (device := Hooked(hook))


def program_of(graph, **devices):
    """A weight's name is that of its device."""
    preferences = Preferences(("a",), {name: name for name in devices})
    return Program(make_plan(graph, devices, dict.fromkeys(Extent, 4), preferences), devices)


def chain(*names):
    g, x = Builder(), X
    for name in names:
        x = g(ops.Matmul(x, weight(16, 16, name=name)))
    return g.finish(x)


def rows(value):
    return {X: np.full((2, 16), value, np.float32)}


def expected(graph, value):
    with program_of(graph, a=ArenaDevice()) as program:
        return program.run(rows(value)).result()[graph.outputs[0]]


def test_steps_flow_through_the_devices_as_a_pipeline():
    graph, barrier = chain("a", "b", "c"), threading.Barrier(3)
    devices = {"a": meeting(barrier, 2), "b": meeting(barrier, 1), "c": meeting(barrier, 0)}
    with program_of(graph, **devices) as program:
        inputs, tickets = rows(0), []
        for value in range(5):
            inputs[X][:] = value  # The caller may reuse its arrays.
            tickets.append(program.run(inputs))
        for value, ticket in enumerate(tickets):
            np.testing.assert_array_equal(ticket.result()[graph.outputs[0]], expected(graph, value))


def branches():
    g = Builder()
    x = g(ops.Matmul(X, weight(16, 16, name="a")))
    routed = g(ops.Matmul(x, weight(16, 16, name="b")))
    shared = g(ops.Matmul(x, weight(16, 16, name="shared")))
    return g.finish(g(ops.Add(routed, shared)))


def test_branches_with_no_dependency_run_at_once():
    graph, barrier = branches(), threading.Barrier(2)
    with program_of(graph, a=meeting(barrier, 1), b=meeting(barrier, 0)) as program:
        got = program.run(rows(1)).result()[graph.outputs[0]]
    np.testing.assert_array_equal(got, expected(graph, 1))


def test_a_decoding_step_stays_on_its_thread_and_feeds_a_device_before_leaving_it():
    def logging(name):
        return Hooked(lambda run, it: (calls.append((name, threading.get_ident())), run(it))[1])

    graph, calls, table = branches(), [], floats(1, "table", Extent.SEQUENCES)
    (g := Builder("last."))(ops.LogSumExp(table))
    graph = Graph((*graph.nodes, *g.nodes), graph.outputs)
    with program_of(graph, a=logging("a"), b=logging("b")) as program:
        ticket = program.run(rows(1) | {table: np.ones((2, 1), np.float32)})
    assert calls == [(name, threading.get_ident()) for name in "aaba"]
    assert isinstance(ticket, Finished)
    np.testing.assert_array_equal(ticket.result()[graph.outputs[0]], expected(branches(), 1))


def test_a_device_is_never_in_two_calls():
    inside, most = [], []

    def slow(run, inputs):
        inside.append(None)
        time.sleep(0.001)
        most.append(len(inside))
        inside.pop()
        return run(inputs)

    with program_of(chain(*"ababa"), a=Hooked(slow), b=ArenaDevice()) as program:
        for ticket in [program.run(rows(1)) for _ in range(8)]:
            ticket.result()
    assert most == [1] * 3 * 8


@pytest.mark.parametrize("interrupts", [0, 2])
def test_closing_waits_for_the_running_stage_through_ctrl_c_and_starts_no_other(
    monkeypatch, interrupts
):
    running, closing, held = threading.Event(), threading.Event(), []

    def slow(run, inputs):
        running.set()
        assert closing.wait(PATIENCE)
        held.append(a.allocated())
        return run(inputs)

    def interrupted(is_done):
        if next(waits) < interrupts:
            raise KeyboardInterrupt
        closing.set()
        return wait_for(is_done)

    a, b, waits = Hooked(slow), ArenaDevice(), count()
    program = program_of(chain("a", "b"), a=a, b=b)
    tickets, allocated = [program.run(rows(1)) for _ in range(3)], a.allocated()
    assert running.wait(PATIENCE)
    wait_for = program._dispatcher._changed.wait_for
    monkeypatch.setattr(program._dispatcher._changed, "wait_for", interrupted)
    with pytest.raises(KeyboardInterrupt) if interrupts else nullcontext():
        program.close()
    assert (held, len(b.runs), a.allocated()) == ([allocated], 0, 0)
    with pytest.raises(InputError, match="closed"):
        tickets[0].result()


def test_an_output_reaches_the_next_device_as_its_ticket_and_is_never_fetched():
    class Remote(Ticket, Mapping):
        def __init__(self, arrays):
            self.arrays = arrays

        def result(self):
            return self

        def __getitem__(self, tensor):
            raise AssertionError("an activation came to the host")

        def __iter__(self):
            return iter(self.arrays)

        def __len__(self):
            return len(self.arrays)

    def take(run, inputs):
        assert all(isinstance(it, Pending) for it in inputs.values())
        return run({tensor: it.ticket.arrays[it.tensor] for tensor, it in inputs.items()})

    graph = chain("a", "b")
    a, b = Hooked(lambda run, inputs: Remote(run(inputs).result())), Hooked(take)
    with program_of(graph, a=a, b=b) as program:
        got = program.run(rows(1)).result()[graph.outputs[0]]
    np.testing.assert_array_equal(got, expected(graph, 1))
    assert (len(a.runs), len(b.runs)) == (1, 1)


def test_a_failed_step_raises_and_the_next_one_runs():
    def fussy(run, inputs):
        if not inputs[X].any():
            raise DeviceError("no zeros")
        return run(inputs)

    graph = chain("a", "b")
    with program_of(graph, a=Hooked(fussy), b=ArenaDevice()) as program:
        failed, good = program.run(rows(0)), program.run(rows(1))
        np.testing.assert_array_equal(good.result()[graph.outputs[0]], expected(graph, 1))
        with pytest.raises(DeviceError, match="no zeros"):
            failed.result()


def test_steps_run_where_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    graph = chain("a", "b")
    monkeypatch.setattr(threading.Thread, "start", refuse)
    with program_of(graph, a=ArenaDevice(), b=ArenaDevice()) as program:
        got = program.run(rows(1)).result()[graph.outputs[0]]
    np.testing.assert_array_equal(got, expected(graph, 1))
