"""benchmarks/gpu.py, with the CPU in the card's place: what goes wrong must not pass for right."""

import subprocess
import sys
from pathlib import Path

import pytest

from ggplug_conformance.reports.results import read_report

PROGRAM = Path(__file__).parents[2] / "benchmarks/gpu.py"


@pytest.fixture
def gpu(tmp_path):
    def run(*flags):
        command = [sys.executable, PROGRAM, "--cuda", "cpu", "--out", tmp_path, "--work", tmp_path]
        done = subprocess.run([*command, *flags], capture_output=True, text=True)
        assert "Traceback" not in done.stdout + done.stderr
        return done.returncode, " ".join(done.stdout.split())

    return run


def test_a_sanitizers_warning_fails_its_check_alone(gpu, tmp_path):
    sanitizer = tmp_path / "sanitizer"
    sanitizer.write_text(
        '#!/bin/sh\nshift 4\n"$@"\necho "========= ERROR SUMMARY: 0 errors"\n'
        'echo "========= RACECHECK SUMMARY: 1 hazard displayed (0 errors, 1 warning)"\n'
    )
    sanitizer.chmod(0o755)
    status, out = gpu("--stages=memcheck,racecheck", "-j1", "-kgather/", "--sanitizer", sanitizer)
    assert status == 1
    assert "no finding in 4 cases" in out
    assert "1 hazard displayed" in out
    assert "FAILED: racecheck." in out


def test_a_check_that_hangs_is_ended_with_its_children(gpu, tmp_path):
    sanitizer = tmp_path / "sanitizer"
    sanitizer.write_text("#!/bin/sh\nsleep 600\n")
    sanitizer.chmod(0o755)
    status, out = gpu("--stages=memcheck", "--timeout=1", "-kgather/", "--sanitizer", sanitizer)
    assert status == 1
    assert "took over 1 s" in out


def test_a_peer_that_fails_leaves_our_figures(gpu, tmp_path, tiny_model):
    (tmp_path / "qwen3-8b-Q4_K_M.gguf").symlink_to(tiny_model)
    (tmp_path / "llama-batched-bench").write_text("#!/bin/sh\necho out of memory\nexit 3\n")
    (tmp_path / "llama-batched-bench").chmod(0o755)
    status, out = gpu("--stages=batch", "--rounds=1", "-n2", "--peer-cuda", tmp_path)
    assert status == 1
    assert "status 3: out of memory" in out
    assert "32 sequences | FAILED" not in out
    assert out.count("| llama.cpp | FAILED |") == 2
    assert "only the run with graphs should replay" in out


def test_a_deadline_keeps_what_is_known_and_names_what_did_not_run(gpu, tmp_path, tiny_model):
    (tmp_path / "qwen3-8b-Q4_K_M.gguf").symlink_to(tiny_model)
    status, out = gpu("--stages=vulkan_suite,depth,conformance", "--deadline=8", "-j1")
    assert status == 1
    assert "FAILED: conformance, cpu; ceilings; depth; " in out
    assert "FAILED depth the deadline came first" in out
    assert " ".join((tmp_path / "results.md").read_text().split()) == out
    assert read_report(tmp_path / "cuda.json").partial


def test_a_feature_that_failed_its_self_test_fails_the_check(gpu, tmp_path):
    sanitizer = tmp_path / "sanitizer"
    sanitizer.write_text(
        "#!/bin/sh\necho 'X gives wrong results with wgmma. ERROR SUMMARY: 0 errors'"
    )
    sanitizer.chmod(0o755)
    status, out = gpu("--stages=memcheck", "-kgather/", "--sanitizer", sanitizer)
    assert status == 1
    assert "wrong results with wgmma" in out
