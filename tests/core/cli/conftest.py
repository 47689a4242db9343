import importlib
import io
import sys
from typing import NamedTuple

import pytest

from ggplug.cli import main


class Done(NamedTuple):
    status: int
    out: str
    err: str


class Command:
    """Runs `ggplug` in this process."""

    def __init__(self, capsys, monkeypatch):
        self._capsys, self._monkeypatch = capsys, monkeypatch

    def __call__(self, *words, stdin=b""):
        self._monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), "utf-8"))
        try:
            status = main([str(word) for word in words])
        except SystemExit as leaving:
            status = leaving.code
        return Done(status, *self._capsys.readouterr())

    def ok(self, *words, **streams):
        done = self(*words, **streams)
        assert done.status == 0, done.err
        return done.out

    def fails(self, *words):
        """The one message of a command that must fail."""
        done = self(*words)
        assert (done.status in (1, 2), done.out, done.err.count("error: ")) == (True, "", 1), done
        return done.err.splitlines()[-1]


@pytest.fixture
def cli(capsys, monkeypatch):
    return Command(capsys, monkeypatch)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a distribution of one module, with one entry point."""
    monkeypatch.syspath_prepend(tmp_path)
    modules = []

    def distribution(group, name, source):
        module = f"installed_{name.replace('-', '_')}"
        modules.append(module)
        (tmp_path / f"{module}.py").write_text(source)
        info = tmp_path / f"{module}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[{group}]\n{name} = {module}\n")
        importlib.invalidate_caches()
        importlib.metadata.MetadataPathFinder().invalidate_caches()

    yield distribution
    for module in modules:
        sys.modules.pop(module, None)
