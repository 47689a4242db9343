"""Files that are replaced while they are read, and writers that are killed."""

import subprocess
import sys

import pytest

import ggplug
from ggplug.backend._reference import ReferenceDevice
from ggplug.backend.discovery import Catalog, discover
from ggplug.engine.startup import Settings, start_runner
from ggplug.formats.atomic import replacing
from ggplug.formats.gguf_reader import read_gguf
from support.tiny_model import only, write_tiny_model


@pytest.mark.parametrize("how", ["renamed over", "overwritten"])
def test_a_model_is_one_file_from_its_header_to_its_last_weight(tmp_path, host_device, how):
    path = write_tiny_model(tmp_path / "m.gguf")
    other = write_tiny_model(tmp_path / "new.gguf", tensors=only(1))
    file = read_gguf(path)
    other.replace(path) if how == "renamed over" else path.write_bytes(other.read_bytes())
    with pytest.raises(ggplug.ModelError, match="has changed since it was opened"):
        start_runner(file, Settings(device=host_device), Catalog(discover(), {}))
    with pytest.raises(ggplug.ModelError, match="has changed"):
        file.weights["output.weight"].cut("part", 1, 2).read()


def test_a_device_that_opens_the_file_by_itself_is_checked_too(tmp_path, monkeypatch):
    path = write_tiny_model(tmp_path / "m.gguf")
    load = ReferenceDevice.load

    def load_and_replace(self, weights):
        handle = load(self, weights)
        write_tiny_model(path, tensors=only(1))
        return handle

    monkeypatch.setattr(ReferenceDevice, "load", load_and_replace)
    with pytest.raises(ggplug.ModelError, match="has changed"):
        ggplug.load(path, device="reference")


def test_a_killed_writers_file_is_cleared_and_a_live_ones_is_not(tmp_path):
    script = """
import pathlib, sys
from ggplug.formats.atomic import replacing
with replacing(pathlib.Path(sys.argv[1])) as partial:
    print(partial, flush=True)
    input()
"""
    command = [sys.executable, "-c", script, tmp_path / "a"]
    (tmp_path / "notes.partial").touch()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        with replacing(tmp_path / "b"):
            pass
        assert len(list(tmp_path.glob("ggplug-*.partial"))) == 1
        writer.kill()
    with replacing(tmp_path / "a"):
        pass
    assert {it.name for it in tmp_path.iterdir()} == {"a", "b", "notes.partial"}
