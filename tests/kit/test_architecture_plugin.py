"""The example architecture, and plugins that are broken, each as a distribution of its own."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from uv import find_uv_bin

from support.environments import call
from support.seeded_models import SIZES, seed, their_logits

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/ggplug-olmo2"
LOGITS = """
import sys, numpy, ggplug
with ggplug.load(sys.argv[1], device="cpu", cache_type_k="f32", cache_type_v="f32") as model:
    numpy.save(sys.argv[2], model.logits(range(70)))
"""


def test_the_tutorial_shows_the_examples_own_code():
    page = (ROOT / "docs/architecture-tutorial.md").read_text(encoding="utf-8")
    sources = (EXAMPLE / "src/ggplug_olmo2/__init__.py", EXAMPLE / "pyproject.toml")
    code = "".join(path.read_text(encoding="utf-8") for path in sources)
    blocks = re.findall(r"```(?:python|toml)\n(.*?)```", page, re.DOTALL)
    assert len(blocks) >= 4
    assert [block for block in blocks if block not in code] == []


def test_the_tutorial_lists_the_whole_kit():
    from ggplug.models import kit

    page = (ROOT / "docs/architecture-tutorial.md").read_text(encoding="utf-8")
    assert set(kit.__all__) - set(re.findall(r"(?:`|kit\.)(\w+)", page)) == set()


@pytest.mark.slow
def test_the_example_converts_as_transformers_runs_and_joins_the_suite(tmp_path):
    transformers = pytest.importorskip("transformers")
    install = (find_uv_bin(), "pip", "install", "--python", sys.executable, "--no-deps")
    call(*install, "--target", tmp_path / "site", EXAMPLE, cwd=tmp_path)

    def python(*arguments):
        return call(sys.executable, *arguments, cwd=tmp_path, PYTHONPATH=tmp_path / "site")

    sizes = {key: value for key, value in SIZES.items() if key != "head_dim"}
    model = seed(transformers.Olmo2ForCausalLM(transformers.Olmo2Config(**sizes)))
    model.save_pretrained(tmp_path / "olmo")
    python("-m", "ggplug", "convert", "olmo", "m.gguf", "--type", "F32")
    python("-c", LOGITS, "m.gguf", "logits.npy")
    expected = their_logits(model, list(range(70)))
    assert np.abs(np.load(tmp_path / "logits.npy") - expected).max() < 1e-3 * expected.std()

    python("-m", "ggplug", "conformance", "-dev", "cpu", "-k", "model/olmo2", "--json", "r.json")
    results = json.loads((tmp_path / "r.json").read_text("utf-8"))["results"]
    assert [result["outcome"] for result in results] == ["passed"] * 7


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("", "no ggplug_architectures hook"),
        ("from ggplug.models.families.llama import *", "already an architecture named llama"),
    ],
)
def test_a_broken_plugin_is_named_and_costs_only_itself(tmp_path, source, cause):
    (tmp_path / "broken.py").write_text(source)
    (info := tmp_path / "broken-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: broken\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[ggplug.architectures]\nmine = broken\n")
    script = "from ggplug.models import architectures; print(*architectures())"
    done = call(sys.executable, "-c", script, cwd=tmp_path, PYTHONPATH=tmp_path)
    assert "llama" in done.stdout.split()
    assert re.search(f"plugin mine is not used: .*{cause}", done.stderr)
