import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

import ggplug

# The interrupt leaves the executor without waiting, as a second Ctrl-C does.
ABANDONED_LOAD = """
import sys, threading
from concurrent.futures import ThreadPoolExecutor
import ggplug
from ggplug_cpu._weights import Weights

read, reading, abandoned = Weights._in_files, threading.Event(), threading.Event()

def slow_read(self, run):
    reading.set()
    abandoned.wait()
    return read(self, run)

def interrupted_map(pool, work, items):
    futures.extend(pool.submit(work, it) for it in items)
    reading.wait()
    raise KeyboardInterrupt

futures = []
Weights._in_files, ThreadPoolExecutor.map = slow_read, interrupted_map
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


def read_until_call(reply, number):
    """Whether Ctrl-C came. Python raises it as a function starts, or as one in C returns."""
    places = (
        "kv_cache.py",
        "reply.py",
        "runner.py",
        "driver.py",
        "loop.py",
        "dispatch.py",
        "threading.py",
    )
    calls = count()

    def interrupt(frame, event, _):
        # A generator expression is also "called" to close it, where errors are dropped.
        is_place = frame.f_code.co_filename.endswith(places) and frame.f_code.co_name != "<genexpr>"
        if is_place and event in ("call", "c_return") and next(calls) == number:
            raise KeyboardInterrupt

    try:
        sys.setprofile(interrupt)
        reply.read()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def test_ctrl_c_at_any_call_leaves_no_lock_held_and_no_wrong_text(tiny_model):
    def start(prompt):
        return model.complete([prompt] * 3, max_tokens=2, temperature=0, logprobs=0)

    def outcome(reply):
        return reply.read(), reply.logprobs

    with ggplug.load(tiny_model, device="cpu", threads=1) as model, ThreadPoolExecutor(1) as other:
        expected = [outcome(start(it)) for it in (1, 2)]
        for number in count():
            model._runner.cache.clear()
            if not read_until_call(reply := start(1), number):
                break
            later = other.submit(lambda: outcome(start(2)))
            assert later.result(timeout=10) == expected[1], number
            if "in the middle of a token" not in str(reply._generation.error):
                assert outcome(reply) == expected[0], number
    assert number > 100
