"""The options, which are checked without Ray."""

import subprocess
import sys

import pytest

import ggplug
from ggplug_ray._settings import Settings

WITHOUT_RAY = """
import sys, ggplug, ggplug.cli
assert ggplug.cli.main(["devices"]) == 0
with ggplug.load(sys.argv[1]) as model:
    model.logits([1])
assert ggplug.cli.main(["run", "-m", sys.argv[1], "-dev", "ray:0", "-p", "a"]) == 1
assert ggplug.cli.main(["devices", "--ray", "local:0"]) == 1
assert "ggplug_ray" in sys.modules and "ray" not in sys.modules
"""


def test_ray_is_not_imported_without_a_valid_address(tiny_model):
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_RAY, tiny_model], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "no Ray cluster was named. Join one with --ray HOST:PORT" in done.stdout
    assert "error: no Ray cluster was named" in done.stderr


@pytest.mark.parametrize(
    ("text", "address", "workers"),
    [
        ("local:3", "local", 3),
        ("auto", "auto", None),
        ("localhost:6379", "localhost:6379", None),
        ("head-1.example:6379", "head-1.example:6379", None),
        ("[::1]:6379", "[::1]:6379", None),
    ],
)
def test_addresses(text, address, workers):
    settings = Settings.parse({"ray": text})
    assert (settings.address, settings.workers) == (address, workers)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        *((it, "HOST:PORT, auto or local:N") for it in ("", "local", "local:", "local:-1", "head")),
        ("local:0", "workers must be from 1 to 64"),
        ("local:65", "workers must be from 1 to 64"),
        ("head:65536", "port must be from 1 to 65535"),
        ("ray://head:10001", "not a URL"),
        (2, "must be a string"),
    ],
)
def test_bad_addresses(value, message):
    with pytest.raises(ggplug.InputError, match=message):
        Settings.parse({"ray": value})
