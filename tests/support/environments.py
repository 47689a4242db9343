"""A copy of the repository, its release, and empty environments to install them in."""

import os
import shutil
import subprocess
import sys
import venv
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from huggingface_hub.constants import HF_HOME
from uv import find_uv_bin

REPOSITORY = Path(__file__).parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = ("-hf", MODEL, "-p", "What is the capital of France?", "-n", "16", "--temp", "0")
QUICK_TIER = ("conformance", "-dev", "cpu", "--threads", "3", "--require-all", "--tier", "quick")
TIMEOUT = 900


def call(*command, cwd, **variables):
    """Runs a command that must succeed, cut off from this environment's packages."""
    hidden = ("PYTHONPATH", "VIRTUAL_ENV", "PYTEST_CURRENT_TEST", "GGPLUG_RELEASE")
    env = {name: value for name, value in os.environ.items() if name not in hidden}
    env |= {name: str(value) for name, value in variables.items()}
    done = subprocess.run(
        command, cwd=cwd, env=env, text=True, capture_output=True, timeout=TIMEOUT
    )
    assert done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"
    return done


@cache
def clone(base):
    """A repository under `base` of the working tree as it is, without its build products."""
    folder = base / "a clone"
    listing = call("git", "ls-files", "-coz", "--exclude-standard", cwd=REPOSITORY).stdout
    for name in listing.split("\0"):
        if (REPOSITORY / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, folder / name)
    git = ("git", "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false")
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Snapshot"]):
        call(*git, *arguments, cwd=folder)
    return folder


@cache
def release(base):
    """The folder of sdists and wheels that scripts/release builds."""
    path = os.pathsep.join([str(Path(find_uv_bin()).parent), os.environ["PATH"]])
    call(clone(base) / "scripts/release", base / "dist", cwd=base, PATH=path)
    return base / "dist"


def artifact(base, pattern):
    (path,) = release(base).glob(pattern)
    return path


def model_cache(base):
    """Variables that keep downloads where they are, but have the code under test convert them."""
    return {"XDG_CACHE_HOME": base / "cache", "HF_HOME": HF_HOME}


@dataclass(frozen=True)
class Environment:
    """A virtual environment in `folder`, which is also where its commands run."""

    base: Path
    folder: Path
    installer: str

    @classmethod
    def create(cls, factory, installer):
        folder = factory.mktemp(installer)
        venv.create(folder / "venv", with_pip=installer == "pip", symlinks=sys.platform != "win32")
        return cls(factory.getbasetemp(), folder, installer)

    def install(self, *arguments, cwd=None, **variables):
        python = self.folder / "venv/bin/python"
        if self.installer == "uv":
            command = (find_uv_bin(), "pip", "install", "--python", python)
        else:
            command = (python, "-m", "pip", "install", "--no-compile")
        call(*command, *arguments, cwd=cwd or self.folder, **variables)

    def install_release(self, extras="", **variables):
        wheel = artifact(self.base, "ggplug-*.whl")
        self.install("--find-links", release(self.base), f"{wheel}{extras}", **variables)

    def ggplug(self, *arguments, **variables):
        program = self.folder / "venv/bin/ggplug"
        return call(program, *arguments, cwd=self.folder, **model_cache(self.base), **variables)

    def shell(self, script):
        """Runs lines as a user who has activated the environment would."""
        script = f". venv/bin/activate\n{script}"
        return call("sh", "-ec", script, cwd=self.folder, **model_cache(self.base))
