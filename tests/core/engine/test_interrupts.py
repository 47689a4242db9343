import subprocess
import sys

import pytest

import ggplug

# The interrupt leaves the executor without waiting, as a second Ctrl-C does.
ABANDONED_LOAD = """
import sys, threading
from concurrent.futures import ThreadPoolExecutor
import ggplug
from ggplug.graph import Weight

read, reading, abandoned = Weight.read, threading.Event(), threading.Event()

def slow_read(self, *rows):
    reading.set()
    abandoned.wait()
    return read(self, *rows)

def interrupted_map(pool, work, items):
    futures.extend(pool.submit(work, it) for it in items)
    reading.wait()
    raise KeyboardInterrupt

futures = []
Weight.read, ThreadPoolExecutor.map = slow_read, interrupted_map
ThreadPoolExecutor.shutdown = lambda *_, **__: None
try:
    ggplug.load(sys.argv[1], device="cpu")
except KeyboardInterrupt:
    pass
abandoned.set()
print([future.result() for future in futures])
"""


def test_a_thread_that_outlives_an_interrupted_load_keeps_its_memory(tiny_model):
    command = [sys.executable, "-c", ABANDONED_LOAD, tiny_model]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (0, "[None]\n"), done.stderr


def test_closing_from_inside_a_step_waits_for_the_step(tiny_model, monkeypatch):
    model = ggplug.load(tiny_model, device="cpu")
    expected, program = model.logits([1, 2]), model._runner.program
    run = program.run

    def run_with_a_signal_handler(*arguments):
        model.close()
        return run(*arguments)

    monkeypatch.setattr(program, "run", run_with_a_signal_handler)
    assert (model.logits([1, 2]) == expected).all()
    assert model._runner.devices["cpu"].allocated() == 0
    with pytest.raises(ggplug.InputError, match="closed"):
        model.logits([1])
