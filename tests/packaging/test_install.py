"""Every way to install ggplug, tried outside the checkout in an empty environment."""

import email
import json
import shutil
import tarfile
import zipfile

import pytest
from uv import find_uv_bin

from support.environments import QUESTION, Environment, artifact, call, clone, release

pytestmark = pytest.mark.slow

SIBLINGS = ("core", "cpu", "cuda", "wgpu", "vulkan", "metal", "ray", "conformance")
NAMES = ("ggplug", *(f"ggplug_{it}" for it in SIBLINGS))
NO_COMPILER = {"PATH": "/nowhere", "CC": ""}


@pytest.fixture
def base(tmp_path_factory):
    return tmp_path_factory.getbasetemp()


def wheel_files(path):
    with zipfile.ZipFile(path) as wheel:
        return {name: wheel.read(name) for name in wheel.namelist()}


def metadata(files):
    (name,) = [it for it in files if it.endswith(("/METADATA", "/PKG-INFO"))]
    return email.message_from_bytes(files[name])


def assert_answers(environment, device):
    done = environment.ggplug("run", *QUESTION, **NO_COMPILER)
    assert "Paris" in done.stdout
    assert f"device: {device} (" in done.stderr
    assert "does not run all" not in done.stderr


@pytest.mark.parametrize("name", NAMES)
def test_a_release_pins_its_siblings_and_names_no_folder(base, name):
    wheel = wheel_files(min(release(base).glob(f"{name}-*.whl")))
    with tarfile.open(artifact(base, f"{name}-*.tar.gz")) as archive:
        sdist = {it.name: archive.extractfile(it).read() for it in archive if it.isfile()}
    version = metadata(wheel_files(artifact(base, "ggplug-*.whl")))["Version"]
    for files in (wheel, sdist):
        fields = metadata(files)
        assert (fields["Version"], fields["License-File"]) == (version, "LICENSE")
        assert "file:" not in "".join(fields.get_all("Requires-Dist"))
        siblings = [it for it in fields.get_all("Requires-Dist") if it.startswith("ggplug")]
        assert bool(siblings) == (name != "ggplug_core")
        assert all(f"=={version}" in it for it in siblings)
    assert not [it for it in sdist if it.endswith((".so", ".pyc", "/_ffi.py"))]


def test_the_core_wheel_and_sdist_hold_the_whole_chat_page(base):
    source = clone(base) / "core/src"
    page = (source / "ggplug/server/page").rglob("*")
    files = {path.relative_to(source).as_posix() for path in page if path.is_file()}
    with tarfile.open(artifact(base, "ggplug_core-*.tar.gz")) as archive:
        sdist = {name.partition("/src/")[2] for name in archive.getnames()}
    assert "ggplug/server/page/vendor/marked/LICENSE" in files
    assert files <= sdist & set(wheel_files(artifact(base, "ggplug_core-*.whl")))


def test_the_root_has_no_code(base):
    assert all(".dist-info/" in it for it in wheel_files(artifact(base, "ggplug-*.whl")))


def test_the_root_sdist_builds_a_pinned_wheel_without_the_switch(base, tmp_path):
    sdist = artifact(base, "ggplug-*.tar.gz")
    call(find_uv_bin(), "build", "--wheel", sdist, "--out-dir", tmp_path, cwd=tmp_path)
    built, released = (next(it.glob("ggplug-*.whl")) for it in (tmp_path, release(base)))
    requirements = [metadata(wheel_files(it)).get_all("Requires-Dist") for it in (built, released)]
    assert requirements[0] == requirements[1]


@pytest.mark.parametrize("installer", ["pip", "uv"])
@pytest.mark.parametrize("source", ["wheels", "git", "clone"])
def test_an_install_answers_a_question_on_the_cpu(tmp_path_factory, base, source, installer):
    environment = Environment.create(tmp_path_factory, installer)
    if source == "wheels":
        environment.install_release(**NO_COMPILER)
    elif source == "git":
        environment.install(f"git+{clone(base).as_uri()}")
    else:
        folder = shutil.copytree(clone(base), environment.folder / "my clone")
        environment.install(".[conformance,server,vulkan,metal]", cwd=folder)
    assert_answers(environment, "cpu")
    assert ("\n  conformance" in environment.ggplug("--help").stdout) == (source == "clone")


def test_a_clone_brings_in_zig_where_there_is_no_compiler(tmp_path_factory, base):
    environment = Environment.create(tmp_path_factory, "pip")
    # The release has shown the full build, and this one takes a third of its time.
    environment.install(".", cwd=clone(base), CFLAGS="-O1 -DGGPLUG_ROLLED", **NO_COMPILER)
    assert_answers(environment, "cpu")
    (installed,) = environment.folder.glob("venv/lib/*/site-packages/ggplug_cpu-*/WHEEL")
    assert "Tag: py3-none-manylinux_2_28_" in installed.read_text()


def test_the_extras_install_together_and_each_plugin_loads(tmp_path_factory):
    environment = Environment.create(tmp_path_factory, "uv")
    environment.install_release("[cuda,vulkan,metal,dawn,ray,server]")
    plugins = json.loads(environment.ggplug("devices", "--json").stdout)
    assert {it["name"] for it in plugins} == {"reference", "cpu", "cuda", "vulkan", "metal", "ray"}
    environment.shell(
        "python -c 'import ggplug_cuda._driver, ggplug_wgpu.runtimes.dawn, ggplug.server.app, ray'"
    )


def test_the_cuda12_extra_brings_nothing_of_cuda_13(base):
    wheel = artifact(base, "ggplug-*.whl")
    (base / "needs").write_text(f"ggplug[cuda12] @ {wheel.as_uri()}")
    command = (find_uv_bin(), "pip", "compile", "needs", "--find-links", release(base))
    pinned = call(*command, cwd=base).stdout
    assert "cupy-cuda12x==" in pinned
    assert "nvidia-cuda-nvrtc-cu12==" in pinned
    assert "cuda13x" not in pinned


def test_core_alone_runs_on_the_reference(tmp_path_factory, base):
    environment = Environment.create(tmp_path_factory, "uv")
    environment.install(artifact(base, "ggplug_core-*.whl"))
    plugins = json.loads(environment.ggplug("devices", "--json").stdout)
    assert [plugin["name"] for plugin in plugins] == ["reference"]
    assert_answers(environment, "reference")
