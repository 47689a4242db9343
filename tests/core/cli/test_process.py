"""What only a real process shows: signals, pipes, terminals and imports."""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from threading import Timer

import psutil
import pytest

from support.servers import wait_until
from support.tiny_model import ACCENTS, only, write_tiny_model

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals and terminals")
ENDLESS = ("-c", 2**20, "-t", 1)


@contextmanager
def started(*words, python=(), env=None, **streams):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    command = [sys.executable, *python, "-m", "ggplug", *map(str, words)]
    with subprocess.Popen(command, env=os.environ | (env or {}), **streams) as process:
        watchdog = Timer(60, process.kill)
        watchdog.start()
        try:
            yield process
        finally:
            watchdog.cancel()
            process.kill()


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    path = tmp_path_factory.mktemp("long") / "long.gguf"
    return write_tiny_model(path, {"llama.context_length": 2**20})


@posix_only
def test_ctrl_c_is_quiet(long_model):
    # A shell's background job ignores the signal, and its children inherit that.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with started("run", "-m", long_model, "-p", "Hi", *ENDLESS, preexec_fn=heed) as process:
        assert process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        _, err = process.communicate()
    assert (process.returncode, len(err.splitlines())) == (130, 1), err


def test_a_closed_pipe_is_quiet(long_model):
    with started("run", "-m", long_model, "-p", "Hi", *ENDLESS) as process:
        assert process.stdout.read(1)
        process.stdout.close()
        err = process.stderr.read()
        assert (process.wait(), len(err.splitlines())) == (141, 1), err


@posix_only
def test_ctrl_c_on_a_terminal_stops_the_reply_and_not_the_chat(long_model):
    keyboard, terminal = os.openpty()
    with started("run", "-m", long_model, *ENDLESS, stdin=terminal) as process:
        for _ in range(2):
            os.write(keyboard, b"Hi\n")
            assert process.stdout.read(1).isalpha()
            process.send_signal(signal.SIGINT)
            assert process.stdout.readline().endswith(b"\n")
        os.write(keyboard, b"\x04")
        _, err = process.communicate()
    os.close(keyboard)
    os.close(terminal)
    assert (process.returncode, err.count(b"> ")) == (0, 3), err


@posix_only
@pytest.mark.parametrize("has_readline", [True, False])
def test_ctrl_c_on_a_half_typed_line_loses_only_that_line(cli, tiny_model, tmp_path, has_readline):
    import fcntl
    import termios

    def take_terminal():
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        fcntl.ioctl(0, termios.TIOCSCTTY)

    def press(keys, until):
        os.write(keyboard, keys)
        shown = b""
        while not re.search(until, shown, re.DOTALL):
            shown += os.read(keyboard, 4096)
        return shown.decode()

    if not has_readline:  # As on Windows.
        (tmp_path / "readline.py").write_text("raise ImportError")
    words = ("run", "-m", tiny_model, "-t", 1, "-n", 16, "--temp", 0)
    first, second = cli.ok(*words, stdin=b"Hi\nAnd?\n").split()
    keyboard, terminal = os.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    session = {"start_new_session": True, "preexec_fn": take_terminal, "cwd": tmp_path}
    with started(*words, **streams, **session) as process:
        os.close(terminal)
        press(b"", b"> ")
        assert first in press(b"Hi\r", b"reply: .*> ")
        press(b"one line\\\rand a half", b"half")
        wait_until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_SLEEPING)
        press(b"\x03", b"leaves.*> ")
        assert second in press(b"And?\r", b"reply: .*> ")
        assert "unknown command /what" in press(b"/what\r", b"error: .*> ")
        assert "/regen" in press(b"/help\r", b"goes on.*> ")
        assert second in press(b"/regen\r", b"reply: .*> ")
        press(b"/bye\r", b"bye")
        assert process.wait() == 0
    os.close(keyboard)


@posix_only
def test_a_reply_cannot_steer_the_terminal(tmp_path):
    path = write_tiny_model(tmp_path / "escapes.gguf", tensors=only(0x1B))
    screen, terminal = os.openpty()
    with started("run", "-m", path, "-p", "Hi", "-n", 2, stdout=terminal) as process:
        assert process.wait() == 0
    assert os.read(screen, 100).strip() == rb"\x1b\x1b"
    os.close(screen)
    os.close(terminal)


def test_a_terminal_that_cannot_encode_the_reply_gets_escapes(tmp_path):
    path = write_tiny_model(tmp_path / "accents.gguf", tensors=only(ACCENTS))
    with started("run", "-m", path, "-p", "Hi", "-n", 2, env={"PYTHONIOENCODING": "ascii"}) as it:
        assert (it.communicate()[0].strip(), it.returncode) == (rb"\xe9\xe9", 0)


def test_run_imports_nothing_heavy_that_it_does_not_need(tiny_model):
    with started("run", "-m", tiny_model, "-p", "Hi", "-n", 1, python=("-X", "importtime")) as it:
        lines = it.communicate()[1].decode().splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert (it.returncode, "tokenizers" in imported) == (0, True)
    assert not imported & {"gguf", "rich", "huggingface_hub", "safetensors", "filelock"}
    assert not imported & {"asyncio", "fastapi", "pydantic", "uvicorn", "llguidance"}
    assert not imported & {"ggplug.convert.convert", "ggplug.hub.repository"}
