"""Runs llama.cpp's programs as oracles."""

import shutil
import subprocess

import pytest


def run_llama(program, *arguments):
    """The program's output. Skips the test if it is not on PATH, and fails it if it fails."""
    path = shutil.which(program)
    if path is None:
        pytest.skip(f"llama.cpp's {program} is not on PATH")
    done = subprocess.run(
        [path, *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=120,
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


def llama_bench(*models):
    """Runs a short prefill and decode of each model, and gives llama-bench's JSON."""
    paths = ",".join(map(str, models))
    return run_llama("llama-bench", "-m", paths, "-p", 4, "-n", 2, "-r", 1, "-t", 1, "-o", "json")
