"""Compiles native/ into the package, with $CC and $CFLAGS.

Run as a script, it compiles into a given folder, which is how tests get instrumented builds.
"""

import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import cffi
from cffi.recompiler import make_py_source
from hatchling.builders.hooks.plugin.interface import BuildHookInterface

NATIVE = Path(__file__).parent / "native"
LIBRARY = "libkernels.so"
BINDINGS = "_ffi.py"

# Only explicit fused multiply-adds, so that every path through a kernel rounds alike.
FLAGS = "-std=gnu11 -O3 -fPIC -ffp-contract=off -fno-math-errno -fno-strict-aliasing -Wall"
AVX2 = "-mavx2 -mfma -mf16c"
AVX512 = f"{AVX2} -mavx512f -mavx512bw -mavx512vl -mavx512dq -mavx512vnni"
NEON = "-march=armv8.2-a+dotprod"


def build(folder: Path) -> None:
    """Writes the library and its cffi bindings, which serve every Python version."""
    compiler = shlex.split(os.environ.get("CC", "cc"))
    extra = shlex.split(os.environ.get("CFLAGS", ""))

    def call(*arguments: str | Path) -> str:
        command = [*compiler, *FLAGS.split(), *arguments, *extra]
        try:
            return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        except FileNotFoundError:
            sys.exit(f"ggplug-cpu needs GCC or Clang, and found no {compiler[0]!r}; install one")

    target = call("-dumpmachine")
    sets = {"portable": ""}
    if target.startswith("x86_64"):
        sets |= {"avx2": AVX2, "avx512": AVX2 if "-DGGPLUG_SIMDE" in extra else AVX512}
    elif target.startswith(("aarch64", "arm64")):
        sets |= {"neon": NEON}
    units = {
        f"{name}_{isa}": [f"{name}.c", f"-DISA={isa}", *flags.split()]
        for name in ("kernels", "encode")
        for isa, flags in sets.items()
    }
    units |= {name: [f"{name}.c"] for name in ("platform", "pool", "run")}

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:

        def compile_unit(name: str) -> Path:
            source, *flags = units[name]
            call("-c", NATIVE / source, *flags, "-o", Path(scratch, f"{name}.o"))
            return Path(scratch, f"{name}.o")

        call("-shared", *pool.map(compile_unit, units), "-o", folder / LIBRARY, "-lm", "-pthread")

    ffi = cffi.FFI()
    ffi.cdef((NATIVE / "api.h").read_text(encoding="utf-8"))
    make_py_source(ffi, "ggplug_cpu._ffi", str(folder / BINDINGS))


class NativeHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data.update(tag=f"py3-none-{platform}", pure_python=False)
        if version == "editable":
            build(Path(self.root, "src", "ggplug_cpu"))
            return
        # Apart from the sources, so that building a wheel leaves an editable install alone.
        self._output = tempfile.TemporaryDirectory()
        build(Path(self._output.name))
        for file in Path(self._output.name).iterdir():
            build_data["force_include"][str(file)] = f"ggplug_cpu/{file.name}"


if __name__ == "__main__":
    build(Path(sys.argv[1]))
