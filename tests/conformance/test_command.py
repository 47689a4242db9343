"""`ggplug conformance` and the pytest plugin, as their users meet them."""

import json
import shlex
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from ggplug.cli import main
from ggplug_conformance.cases import all_cases, select
from ggplug_conformance.draw import Draw
from ggplug_conformance.perf import work
from ggplug_conformance.reports.results import read_report
from support import unruly_plugin


@pytest.fixture
def conformance(capsys, tmp_path, monkeypatch):
    unruly_plugin.install(tmp_path / "site", monkeypatch)
    monkeypatch.chdir(tmp_path)

    def run(line):
        return main(["conformance", *shlex.split(line)]), *capsys.readouterr()

    return run


def test_the_cpu_plugin_passes_all_of_the_quick_tier(conformance):
    status, out, _ = conformance("-dev cpu --tier quick --require-all")
    assert (status, out.splitlines()[-1]) == (0, f"PASSED: {len(select('quick'))} passed"), out


def test_a_segfault_or_a_hang_costs_one_case(conformance, tmp_path):
    status, out, err = conformance(
        "-dev unruly --fault segfault,hang,print --tier quick --timeout 2 --json r.json "
        "-k 'add/f32/*residual' -k gather/"
    )
    results = json.loads((tmp_path / "r.json").read_text())["results"]
    outcomes = [it["outcome"] for it in results]
    assert outcomes == [
        "passed",
        "crashed",
        "passed",
        "passed",
        "passed",
        "timed out",
        "passed",
        "passed",
    ]
    assert "Segmentation fault" in results[1]["detail"]
    assert "in op_add" in results[1]["detail"]
    assert "no answer in 2 seconds" in out
    assert "a driver's words" in err
    assert status == 1


@pytest.mark.parametrize(("ending", "jobs"), [(signal.SIGINT, 1), (signal.SIGKILL, 2)])
def test_a_run_that_is_ended_leaves_a_partial_report(tmp_path, capsys, ending, jobs):
    path = tmp_path / "r.json"
    command = [sys.executable, "-m", "ggplug_conformance", "-dev", "cpu", "-j", str(jobs)]
    with subprocess.Popen(
        [*command, "--json", path],
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while not path.exists() or (seen := len(read_report(path).results)) < 3:
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(ending)
        out = process.stdout.read()
    report = read_report(path)
    assert report.partial
    assert seen <= len(report.results) < len(select("full"))
    assert process.returncode
    assert out.startswith("PARTIAL: ") == (ending == signal.SIGINT)
    assert main(["conformance-report", str(path)]) == 0
    assert "PARTIAL, not a pass" in capsys.readouterr().out


def test_a_log_gets_lines_of_progress_and_a_whole_run_is_not_partial(
    conformance, monkeypatch, tmp_path
):
    monkeypatch.setattr("ggplug_conformance.commands.conformance.PROGRESS_SECONDS", 0)
    _, _, err = conformance("-dev cpu --in-process --tier quick -k gather/ --json r.json")
    assert "3 of 4: gather\n" in err
    assert not read_report(tmp_path / "r.json").partial


def test_several_workers_give_the_report_of_one(conformance, tmp_path):
    line = "-dev unruly --fault segfault,swap --tier quick -k add/f32 -k gather/ -k glu/f32"
    reports = []
    for jobs in (1, 3):
        status, out, _ = conformance(f"{line} -j {jobs} --json r.json")
        results = json.loads((tmp_path / "r.json").read_text())["results"]
        assert (status, out.count("repeat:")) == (1, sum("command" in it for it in results))
        # A crash dump has addresses in it.
        reports.append([it | {"detail": it.get("detail", "")[:30]} for it in results])
    assert reports[0] == reports[1]
    assert {it["outcome"] for it in reports[1]} >= {"passed", "wrong", "crashed"}


def test_a_failure_prints_the_command_that_repeats_it(conformance):
    status, out, _ = conformance("-dev unruly --fault 'swap them' --seed 5 --tier quick -k glu/f32")
    failure = out.splitlines()[6:9]
    assert status == 1
    assert failure[0] == "WRONG glu/f32/width=211"
    assert "column" in failure[1]
    status, out, _ = conformance(
        failure[2].split("repeat: ggplug conformance")[1] + " --in-process"
    )
    assert (status, out.splitlines()[:3]) == (1, failure)
    assert out.endswith("FAILED: 1 wrong\n")


def test_unsupported_cases_pass_only_beside_others_and_if_allowed(conformance):
    line = "-dev unruly --in-process --tier quick -k lookup/bf16"
    assert conformance(line)[0] == 1
    assert conformance(f"{line} -k lookup/f16 --require-all")[0] == 1
    status, out, err = conformance(f"{line} -k lookup/f16")
    assert status == 0
    assert "1 passed, 1 unsupported" in out
    assert "<script>" in out
    assert "\x1b" not in out + err


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_worker_that_ends_badly_fails_the_run(conformance, jobs):
    status, out, err = conformance(f"-dev unruly --fault exit --tier quick -k gather/ -j {jobs}")
    assert status == 1
    assert "PASSED" not in out
    assert "after its cases, the worker exited with status 7" in err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-dev nowhere", "no installed plugin provides the device 'nowhere'"),
        ("-dev nowhere -j 2", "no installed plugin provides the device 'nowhere'"),
        ("-j 0", "the number of jobs (-j) must be a whole number from 1 up"),
        ("-j 2 --perf", "leave out -j"),
        ("--seed -1", "the seed must be a whole number from 0 up"),
        ("--timeout nan", "the timeout must be a number"),
        ("-k nothing", "--list shows the ids"),
        ("--json missing/r.json", "--json needs a writable file in an existing folder"),
        ("--html .", "--html needs a writable file"),
        ("--json r --html ./r", "--html would overwrite r"),
    ],
)
def test_a_mistake_is_named_before_any_case_runs(conformance, line, message):
    status, out, err = conformance(line)
    assert (status, out) == (1, "")
    assert message in err
    assert "Traceback" not in err


def test_perf_divides_the_work_by_the_time(conformance, tmp_path):
    id = "matmul/q8_0/n=1536,k=576,t=64"
    status, out, _ = conformance(f"-dev reference --in-process --perf --json r.json -k {id}")
    (result,) = json.loads((tmp_path / "r.json").read_text())["results"]
    assert status == 0
    assert "GFLOP/s" in out
    nanoseconds = result["microseconds"] * 1000
    assert result["gflop_per_s"] * nanoseconds == pytest.approx(2 * 64 * 1536 * 576, 0.01)
    moved = 1536 * 18 * 34 + 4 * 64 * (1536 + 576)
    assert result["gb_per_s"] * nanoseconds == pytest.approx(moved, 0.01)


def test_attention_counts_each_cached_position_once():
    case = all_cases()["attention/f16+f16/size=64,heads=1,past=0,new=70"]
    nbytes, flops = work(case.build(Draw(np.random.default_rng(0))).runs[-1])
    assert flops == 2 * (70 * 71 // 2) * 3 * (64 + 64)
    assert nbytes == 70 * 2 * 64 * 2 + 70 * 2 * 3 * 64 * 4 + 70 * 2 * 4 + 4 * 4


def work_of(pattern):
    (id,) = select("quick", [pattern])
    return work(all_cases()[id].build(Draw(np.random.default_rng(0))).runs[-1])


def test_experts_count_only_the_matrices_that_are_chosen():
    nbytes, flops = work_of("expert_matmul/*routing=same")
    assert flops == 2 * 300 * 2 * 19 * 64
    assert nbytes == 2 * 19 * 2 * 34 + 300 * 2 * 4 * (64 + 19 + 1)


def test_a_recurrence_reads_and_writes_its_slot():
    nbytes, flops = work_of("gated_delta/*size=128,t=")
    assert flops == 2 * 3 * 4 * 128 * 128
    assert nbytes == 4 * (2 * 4 * 128 * 128 + 12 * 128 + 4 * 4 + 4)


def test_a_tokens_own_page_counts_in_f16():
    nbytes, _ = work_of("attention/*recent=true,past=600")
    assert nbytes == 576 * 8 * 18 + 25 * 256 * 2 + 4 * (2 * 6 * 64 + 2 + 2 * 20)


def test_the_module_runs_without_the_heavy_libraries():
    absent = "rich jinja2 tokenizers huggingface_hub safetensors filelock platformdirs pytest"
    script = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({absent.split()}));"
        "runpy.run_module('ggplug_conformance', run_name='__main__')"
    )
    flags = ["-dev", "reference", "--in-process", "-k", "model/qwen3/q4_0"]
    done = subprocess.run([sys.executable, "-c", script, *flags], capture_output=True, text=True)
    assert done.stdout.endswith("PASSED: 1 passed\n"), done.stderr


def test_an_authors_pytest_run(tmp_path, monkeypatch):
    unruly_plugin.install(tmp_path / "site", monkeypatch)
    (tmp_path / "test_mine.py").write_text(
        'def test_conformance(conformance):\n    conformance("unruly", fault="segfault")\n'
    )
    chosen = "(add/f32 and residual and not matmul) or lookup/bf16"
    command = [sys.executable, "-m", "pytest", "-q", "--conformance-seed=3", "-k", chosen]
    out = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "1 failed, 3 passed, 1 skipped" in out
    assert "repeat: ggplug conformance -dev unruly:0 --fault segfault --seed 3 -k add/f32/" in out
