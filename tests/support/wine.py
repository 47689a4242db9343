"""conda-forge's Python for Windows, under wine."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub.constants import HF_HOME
from uv import find_uv_bin

from support.environments import REPOSITORY, call

# Later ones ask WMI about the system, in a way that ends wine 8.
PYTHON_VERSION = "3.11"
# Every extension that is written in Rust needs this call, which wine 8 lacks.
PROCESS_PRNG = """
int SystemFunction036(void *data, unsigned long bytes);
int ProcessPrng(void *data, unsigned long long bytes) { return SystemFunction036(data, bytes); }
int entry(void) { return 1; }
"""


@dataclass(frozen=True)
class Windows:
    folder: Path

    def install(self, *arguments):
        """Wheels for Windows, as pip would choose them there."""
        system = ("--python-platform", "windows", "--python-version", PYTHON_VERSION)
        target = ("--target", "python/Lib/site-packages", "--only-binary", ":all:")
        call(find_uv_bin(), "pip", "install", *system, *target, *arguments, cwd=self.folder)

    def python(self, *arguments):
        return self.call("wine", self.folder / "python/python.exe", *arguments)

    def call(self, *command):
        return call(
            *command,
            cwd=REPOSITORY,
            WINEPREFIX=self.folder / "prefix",
            WINEDEBUG="-all",
            # No .NET, browser or debugger; and Microsoft's C library, which comes with the Python.
            WINEDLLOVERRIDES="mscoree,mshtml,winedbg.exe=;ucrtbase=n,b",
            LC_ALL="C.UTF-8",
            HF_HOME=f"Z:{HF_HOME}",
        )


@contextmanager
def windows(folder: Path) -> Iterator[Windows]:
    packages = ("--platform", "win-64", "--channel", "conda-forge", f"python={PYTHON_VERSION}")
    call("micromamba", "create", "--yes", "--prefix", folder / "python", *packages, cwd=folder)
    (folder / "prng.c").write_text(PROCESS_PRNG)
    zig = (sys.executable, "-m", "ziglang", "cc", "-target", "x86_64-windows-gnu", "-O2")
    library = ("-shared", "-nostdlib", "-Wl,--entry=entry", "-o", "python/bcryptprimitives.dll")
    call(*zig, *library, "prng.c", "-ladvapi32", cwd=folder)

    system = Windows(folder)
    (folder / "prefix").mkdir()
    try:
        # wine's own processes would hold the pipes of the command that started them.
        start = "wineserver --persistent=600 && wineboot --init && wine winecfg -v win10"
        system.call("sh", "-c", f"({start}) >/dev/null 2>&1")
        yield system
    finally:
        system.call("wineserver", "--kill")
