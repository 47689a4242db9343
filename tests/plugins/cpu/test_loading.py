"""The library reads a file's weights itself, and leaves every fault for `Weight.read` to name."""

import os

import pytest

from ggplug.backend.discovery import Catalog, discover
from ggplug.engine.startup import Settings, start_runner
from ggplug.errors import ModelError
from ggplug.formats.gguf_reader import read_gguf
from ggplug.graph import Weight
from support.tiny_model import write_tiny_model


@pytest.fixture
def file(tmp_path):
    return read_gguf(write_tiny_model(tmp_path / "mon modèle.gguf"))


def start(file):
    return start_runner(file, Settings(device="cpu"), Catalog(discover(), {}))


def test_python_reads_only_the_vectors(file, monkeypatch):
    ranks, read = set(), Weight.read

    def noting_ranks(weight, *rows):
        if len(data := read(weight, *rows)):
            ranks.add(len(weight.shape))
        return data

    monkeypatch.setattr(Weight, "read", noting_ranks)
    with start(file):
        assert ranks == {1}


def test_a_file_that_shrinks_inside_a_matrix_is_an_error(file):
    matrices = (it for it in file.weights.values() if len(it.shape) == 2)
    last = max(matrices, key=lambda it: it.source.offset)
    os.truncate(last.source.path, last.source.offset + last.nbytes - 1)
    with pytest.raises(ModelError, match=r"has changed since it was opened|was cut short while"):
        start(file)


def test_a_file_that_vanishes_is_an_error(file, tmp_path):
    (tmp_path / "mon modèle.gguf").unlink()
    with pytest.raises(ModelError, match=r"cannot read .* No such file"):
        start(file)
