"""The released wheel for Windows, with a Python for Windows under wine."""

import shutil

import pytest

from support.environments import QUICK_TIER, artifact, release
from support.wine import windows

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (shutil.which("wine") and shutil.which("micromamba")),
        reason="needs wine and micromamba",
    ),
]


@pytest.fixture(scope="module")
def system(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    with windows(tmp_path_factory.mktemp("windows")) as system:
        wheel = artifact(base, "ggplug-*.whl")
        system.install("--find-links", release(base), f"{wheel}[conformance,server]", "pytest")
        yield system


def test_the_kernels_pass_the_quick_tier(system):
    # The wheel for Linux has the processor's best set tested, so this takes the commonest.
    assert "\nPASSED: " in system.python("-m", "ggplug", *QUICK_TIER, "--cpu-isa", "avx2").stdout


def test_the_commands_work_as_a_user_runs_them(system):
    checks = ("--noconftest", "-p", "no:cacheprovider", "tests/packaging/as_a_user.py")
    assert "skipped" not in system.python("-m", "pytest", *checks).stdout
