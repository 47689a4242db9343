"""Runs llama.cpp's programs as oracles."""

import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile

import httpx2
import pytest

# conda-forge's build is older than these.
LATE_ARCHITECTURES = ("muse-glimmer",)


def _found(program):
    return shutil.which(program) or pytest.skip(f"llama.cpp's {program} is not on PATH")


def skip_unless_known(architecture):
    """By its library's strings, since a program that fails may lose the log that says why."""
    if architecture in LATE_ARCHITECTURES:
        folder = Path(_found("llama-results")).parent
        libraries = [*folder.glob("libllama.*"), *folder.parent.glob("lib/libllama.*")]
        if not any(architecture.encode() in library.read_bytes() for library in libraries):
            pytest.skip(f"this build of llama.cpp has no {architecture}")


@contextmanager
def llama_server(*arguments):
    """Gives a function that posts JSON to it. The other programs may lose their last output."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [_found("llama-server"), "--port", port, "-t", 1, "-fa", "off", "-np", 1, *arguments]
    with (
        TemporaryFile() as log,
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client,
        subprocess.Popen([*map(str, words)], stdout=log, stderr=log) as process,
    ):
        try:
            while process.poll() is None:
                with suppress(httpx2.TransportError):
                    if client.get("/health").is_success:
                        break
                time.sleep(0.02)
            log.seek(0)
            assert process.poll() is None, log.read()[-2000:]
            yield lambda path, **body: client.post(path, json=body).raise_for_status().json()
        finally:
            process.kill()


def run_llama(program, *arguments, log=False):
    """Its output, or its `log`. Skips the test if it is not on PATH, and fails it if it fails."""
    done = subprocess.run(
        [_found(program), *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=120,
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stderr if log else done.stdout


def llama_bench(*models):
    """Runs a short prefill and decode of each model, and gives llama-bench's JSON."""
    paths = ",".join(map(str, models))
    return run_llama("llama-bench", "-m", paths, "-p", 4, "-n", 2, "-r", 1, "-t", 1, "-o", "json")
