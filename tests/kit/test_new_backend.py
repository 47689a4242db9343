import runpy
import tomllib
from pathlib import Path

import numpy as np
import pytest

from ggplug import InputError
from ggplug.api.model import Model
from ggplug.backend.discovery import Catalog, Plugin
from ggplug.chat.lazy import LazyText
from ggplug.engine.startup import Settings, start_runner
from ggplug.formats.gguf_reader import read_gguf
from ggplug.tools.new_backend import new_backend
from ggplug.tools.synth import Shape, synth
from support.tutorial import add_method, blocks


def backend_of(project):
    """The backend that the project's entry point leads to."""
    settings = tomllib.loads((project / "pyproject.toml").read_text("utf-8"))["project"]
    ((name, module),) = settings["entry-points"]["ggplug"].items()
    backend = runpy.run_path(project / "src" / module / "__init__.py")["ggplug_backend"]()
    assert (backend.name, settings["name"]) == (name, project.name)
    return backend


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "tiny.gguf"
    synth(Shape("qwen3", 2, 32, 64, 4, 2, 8, 96, True, 64), path, "Q8_0")
    return read_gguf(path)


def own_ops(backend, file):
    """The ops of a model that run on the backend, once its logits are found to be right."""
    catalog = Catalog([Plugin(backend.name, "", backend)], {})
    runners = [
        start_runner(
            file,
            Settings(
                device=device, context=None, micro_batch=16, cache_type_k="f32", cache_type_v="f32"
            ),
            catalog,
        )
        for device in (backend.name, "auto")
    ]
    text = LazyText(file.metadata)
    with Model(text, runners[0]) as model, Model(text, runners[1]) as reference:
        assert reference.devices == ("reference",)
        np.testing.assert_allclose(model.logits(range(40)), reference.logits(range(40)), atol=1e-4)
    return {it.node.op.name for it in runners[0].program.plan.placed if it.device != "reference"}


@pytest.mark.parametrize("name", ["demo", "my-npu2", "my_npu", "class", "true", "x"])
def test_a_new_backend_runs_a_model_with_the_rest_falling_back(tmp_path, file, name):
    project = new_backend(name, tmp_path)
    assert list(tmp_path.iterdir()) == [tmp_path / f"ggplug-{name}"] == [project]
    assert own_ops(backend_of(project), file) == {"add", "matmul", "rms_norm"}
    (source,) = project.glob("src/*/*.py")
    assert len(source.read_text("utf-8").splitlines()) < 100


def test_the_buffer_scaffold_runs_a_model_with_the_rest_falling_back(tmp_path, file):
    project = new_backend("demo", tmp_path, "buffer")
    assert own_ops(backend_of(project), file) == {"add", "matmul", "rms_norm"}


def test_the_tutorials_methods_take_over_their_ops(tmp_path, file):
    project = new_backend("demo", tmp_path)
    for _, method in blocks("python"):
        add_method(project, method)
    added = {"glu", "matmul_add", "kv_write", "attention"}
    assert own_ops(backend_of(project), file) == {"matmul", "rms_norm", *added}


@pytest.mark.parametrize(
    "name",
    ["", "auto", "Demo", "2d", "a b", "a:0", "a,b", "../up", "é", "a-", 'a"', "a\n", "a" * 33],
)
def test_a_bad_name_gets_the_rule_and_writes_nothing(tmp_path, name):
    with pytest.raises(InputError, match="cannot name a backend: a name is a letter"):
        new_backend(name, tmp_path)
    assert not list(tmp_path.iterdir())


OUR_PLUGINS = sorted(it.name for it in (Path(__file__).parents[2] / "plugins").iterdir())


@pytest.mark.parametrize("name", ["reference", "core", "conformance", *OUR_PLUGINS])
def test_a_name_that_would_replace_something_is_refused(tmp_path, name):
    with pytest.raises(InputError, match=f"'{name}' is taken"):
        new_backend(name, tmp_path)


@pytest.mark.parametrize("make", [Path.mkdir, Path.touch, lambda path: path.symlink_to("nowhere")])
def test_what_is_already_there_is_left_alone(tmp_path, make):
    path = tmp_path / "ggplug-demo"
    make(path)
    before = path.lstat()
    with pytest.raises(InputError, match="ggplug-demo already exists"):
        new_backend("demo", tmp_path)
    assert (list(tmp_path.iterdir()), path.lstat()) == ([path], before)


def test_a_failed_write_leaves_no_half_project(tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_text", full)
    with pytest.raises(OSError, match="No space"):
        new_backend("demo", tmp_path)
    assert not list(tmp_path.iterdir())
