"""Plugins that are installed as their own distributions, as an author's would be."""

import json
import re
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from ggplug.convert.convert import convert
from support.environments import QUESTION, REPOSITORY, Environment, call, clone, model_cache
from support.llama_programs import run_llama
from support.tutorial import add_method, blocks

pytestmark = pytest.mark.slow

SHORT_QUESTION = (
    *QUESTION[:2],
    "--raw",
    "-p",
    "The capital of France is",
    "-n",
    "2",
    "--temp",
    "0",
)
# What the example claimed when it was frozen.
TORCH_OPS = {
    *("add", "attention", "copy_pages", "gather", "glu", "kv_write", "log_sum_exp", "lookup"),
    *("matmul", "matmul_add", "rms_norm", "rope", "top_k"),
}


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    environment = Environment.create(tmp_path_factory, "pip")
    environment.install_release("[conformance]")
    return environment


def test_the_tutorial_works_as_typed_in_an_empty_environment(environment):
    runs = []
    for language, code in blocks("sh", "python"):
        if language == "python":
            add_method(environment.folder / "ggplug-demo", code)
        else:
            runs.append(environment.shell(code))

    report, answer, glu, checks = runs
    assert len(blocks("sh")[0][1].splitlines()) == 3
    assert "\nPASSED: " in report.stdout
    assert "Paris" in answer.stdout
    ((_, notice),) = blocks("text")
    assert notice in answer.stderr
    assert "\nPASSED: " in glu.stdout
    assert re.search(r"\d+ passed, \d+ skipped", checks.stdout)


def test_the_kits_page_works_as_typed_for_buffers_and_for_c(environment):
    (_, buffers), (_, sanitized) = blocks("sh", page="backend-kit.md")
    done = environment.shell(f"{buffers}pip uninstall -qy ggplug-chip\nrm -r ggplug-chip")
    assert re.search(r"\nAdd .*attention.*\nPASSED: .*Paris", done.stdout, re.DOTALL)

    done = environment.shell(f"ggplug new-backend chip --kind c\n{sanitized}")
    assert re.search(r"\nRuns wholly on the device: .*llama.*every type.*\n.*\nPASSED", done.stdout)
    environment.shell("grep -q __asan_report venv/lib/*/site-packages/ggplug_chip/library*.so")
    environment.shell("rm -r ggplug-chip/build\npip install --force-reinstall ./ggplug-chip")
    require_whole_answer(environment.ggplug("run", "-dev", "chip", *SHORT_QUESTION), "chip")


def require_whole_answer(answer, device):
    assert "Paris" in answer.stdout
    assert f"device: {device}:0 (" in answer.stderr
    assert "does not run all" not in answer.stderr


def example(name, base, folder):
    """Installs it in a folder of its own, and runs commands on it with this environment's help."""
    install = (find_uv_bin(), "pip", "install", "--python", sys.executable, "--no-deps")
    call(*install, "--target", "site", clone(base) / f"examples/ggplug-{name}", cwd=folder)

    def ggplug(*arguments):
        command = (sys.executable, "-m", "ggplug", *arguments, "-dev", name)
        return call(*command, cwd=folder, PYTHONPATH=folder / "site", **model_cache(base))

    return ggplug


@pytest.mark.skipif(not any(Path("/etc/OpenCL/vendors").glob("*")), reason="no OpenCL driver")
def test_the_opencl_example_runs_all_of_smollm2(tmp_path_factory, tmp_path, smollm2_folder):
    (source,) = (REPOSITORY / "examples/ggplug-opencl").glob("src/**/*.py")
    assert len(source.read_text("utf-8").splitlines()) <= 100
    ggplug = example("opencl", tmp_path_factory.getbasetemp(), tmp_path)
    assert "llama" in ggplug("conformance", "--tier", "quick").stdout.partition("Runs wholly")[2]

    convert(smollm2_folder, tmp_path / "f16.gguf", "F16")
    run_llama("llama-quantize", tmp_path / "f16.gguf", tmp_path / "q4.gguf", "Q4_K_M")
    for model in (SHORT_QUESTION[:2], ("-m", "q4.gguf")):
        require_whole_answer(ggplug("run", *model, *SHORT_QUESTION[2:]), "opencl")
        plan = json.loads(ggplug("plan", *model, "--json").stdout)
        assert (plan["crossings"], plan["reencoded"]) == ([], [])


def test_the_frozen_example_passes_the_suite_and_runs_a_whole_model(tmp_path_factory, tmp_path):
    ggplug = example("torch", tmp_path_factory.getbasetemp(), tmp_path)
    ggplug("conformance", "--tier", "quick", "--json", "report.json")
    results = json.loads((tmp_path / "report.json").read_text("utf-8"))["results"]
    passed = {it["id"].partition("/")[0] for it in results if it["outcome"] == "passed"}
    assert passed >= {*TORCH_OPS, "contract", "model"}

    require_whole_answer(ggplug("run", *QUESTION, "--torch-threads", "1"), "torch")
