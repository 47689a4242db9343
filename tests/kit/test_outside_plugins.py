"""Plugins that are installed as their own distributions, as an author's would be."""

import json
import re
import sys

import pytest
from uv import find_uv_bin

from support.environments import QUESTION, Environment, call, clone, model_cache
from support.tutorial import add_method, blocks

pytestmark = pytest.mark.slow

# What the example claimed when it was frozen.
TORCH_OPS = {
    *("add", "attention", "copy_pages", "gather", "glu", "kv_write", "log_sum_exp", "lookup"),
    *("matmul", "matmul_add", "rms_norm", "rope", "top_k"),
}


def test_the_tutorial_works_as_typed_in_an_empty_environment(tmp_path_factory):
    environment = Environment.create(tmp_path_factory, "pip")
    environment.install_release("[conformance]")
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


def test_the_frozen_example_passes_the_suite_and_runs_a_whole_model(tmp_path_factory, tmp_path):
    base, site = tmp_path_factory.getbasetemp(), tmp_path / "site"
    # It goes in a folder of its own, and borrows torch and ggplug from this environment.
    install = (find_uv_bin(), "pip", "install", "--python", sys.executable, "--no-deps")
    call(*install, "--target", site, clone(base) / "examples/ggplug-torch", cwd=tmp_path)

    def ggplug(*arguments):
        command = (sys.executable, "-m", "ggplug", *arguments, "-dev", "torch")
        return call(*command, cwd=tmp_path, PYTHONPATH=site, **model_cache(base))

    ggplug("conformance", "--tier", "quick", "--json", "report.json")
    results = json.loads((tmp_path / "report.json").read_text("utf-8"))["results"]
    passed = {it["id"].partition("/")[0] for it in results if it["outcome"] == "passed"}
    assert passed >= {*TORCH_OPS, "contract", "model"}

    answer = ggplug("run", *QUESTION, "--torch-threads", "1")
    assert "Paris" in answer.stdout
    assert "device: torch:0 (" in answer.stderr
    assert "does not run all" not in answer.stderr
