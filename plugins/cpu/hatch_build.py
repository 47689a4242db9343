"""Compiles native/ into the package, with $CFLAGS.

The compiler is $CC, or else the system's, or else zig, which the build then installs for itself.
With $GGPLUG_TARGET set to a tag in TARGETS, zig builds the wheel of that tag on any system.
$GGPLUG_SETS may name the only instruction sets to compile besides the portable one.

Run as a script, it compiles into a given folder, which is how tests get instrumented builds.
"""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import cffi
from cffi.recompiler import make_py_source
from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging.tags import platform_tags

NATIVE = Path(__file__).parent / "native"
LIBRARY = "libkernels.so"
BINDINGS = "_ffi.py"

# Only explicit fused multiply-adds, so that every path through a kernel rounds alike.
FLAGS = "-std=gnu11 -O3 -fPIC -ffp-contract=off -fno-math-errno -fno-strict-aliasing -Wall"
AVX2 = "-mavx2 -mfma -mf16c"
AVX512 = f"{AVX2} -mavx512f -mavx512bw -mavx512vl -mavx512dq -mavx512vnni"
ARM = "-march=armv8.2-a"
# Each architecture's instruction sets besides the portable one, with flags as GCC spells them.
SETS = {
    "x86_64": {"avx2": AVX2, "avxvnni": f"{AVX2} -mavxvnni", "avx512": AVX512},
    "aarch64": {
        "neon": f"{ARM}+dotprod",
        "i8mm": f"{ARM}+dotprod+i8mm",
        "sve256": f"{ARM}+dotprod+i8mm+sve -msve-vector-bits=256",
    },
}
# These are left out where the compiler is too old for them.
RECENT_SETS = ("avxvnni", "i8mm", "sve256")

# zig's flags change between releases.
ZIG_PACKAGE = "ziglang==0.17.*"
ZIG_ARM = "-mcpu=generic+v8_2a"
# By default zig builds for this very processor, with debug information and frame pointers.
ZIG_FLAGS = "-mcpu=baseline -g0 -fomit-frame-pointer"
# Only what Windows itself has. zig would take minutes to compile MinGW's runtime.
ZIG_WINDOWS_LIBRARIES = "-nostdlib -rtlib=compiler-rt -Wl,--entry=dll_entry -lkernel32 " + " ".join(
    f"-lapi-ms-win-crt-{part}-l1-1-0" for part in ("heap", "math", "private", "stdio", "string")
)
# The tags of the released wheels, and zig's names for those systems.
TARGETS = {
    "manylinux_2_28_x86_64": "x86_64-linux-gnu.2.28",
    "manylinux_2_28_aarch64": "aarch64-linux-gnu.2.28",
    "macosx_11_0_arm64": "aarch64-macos.11.0",
    "win_amd64": "x86_64-windows-gnu",
}


class Compiler:
    """GCC, Clang, or zig for a `target`."""

    def __init__(self, command: list[str], target: str | None = None) -> None:
        self.is_zig = target is not None
        self._command = [*command, *(["-target", target, *ZIG_FLAGS.split()] if target else [])]
        self._machine = target or self.call("-dumpmachine").strip()

    def call(self, *arguments: str | Path, quiet: bool = False) -> str:
        command = [*self._command, *FLAGS.split(), *arguments, *_words("CFLAGS")]
        done = subprocess.run(command, capture_output=True, errors="replace")
        if not quiet:
            sys.stderr.write(done.stderr)
        done.check_returncode()
        return done.stdout

    def sets(self) -> dict[str, list[str]]:
        """The instruction sets, with their flags as this compiler spells them."""
        architecture = self._machine.partition("-")[0].replace("arm64", "aarch64")
        sets = {"portable": "", **SETS.get(architecture, {})}
        if chosen := os.environ.get("GGPLUG_SETS", "").split():
            if not set(chosen) <= set(sets):
                sys.exit(f"GGPLUG_SETS may name only {', '.join(sets)}")
            sets = {isa: sets[isa] for isa in ("portable", *chosen)}
        if "linux" not in self._machine:
            sets.pop("sve256", None)
        for isa, flags in sets.items():
            if "-mavx512f" in flags and "-DGGPLUG_SIMDE" in _words("CFLAGS"):
                sets[isa] = AVX2
            elif self.is_zig:
                sets[isa] = flags.replace(ARM, ZIG_ARM)
            elif self._machine.endswith("mingw32"):
                # GCC spills wide vectors as if Windows aligned the stack for them.
                sets[isa] += " -Wa,-muse-unaligned-vector-move"
        return {isa: flags.split() for isa, flags in sets.items()}

    def can_compile(self, isa: str) -> bool:
        with tempfile.TemporaryDirectory() as scratch:
            flags = (f"-DISA={isa}", *self.sets()[isa], "-o", str(Path(scratch, "trial.o")))
            try:
                self.call("-c", NATIVE / "trial.c", *flags, quiet=True)
            except subprocess.CalledProcessError:
                return False
        return True

    def link(self, objects: list[Path], library: Path) -> None:
        libraries = "-lm -pthread"
        if "windows" in self._machine or "mingw" in self._machine:
            libraries = ZIG_WINDOWS_LIBRARIES if self.is_zig else ""
        self.call("-shared", *objects, "-o", library, *libraries.split())


@cache
def system_compiler() -> Compiler | None:
    """None where zig is to build: for a release, or if `cc` is missing, broken or too old."""
    if os.environ.get("GGPLUG_TARGET"):
        return None
    if command := _words("CC"):
        try:
            return Compiler(command)
        except (OSError, subprocess.CalledProcessError):
            sys.exit(f"CC is {command[0]!r}, which is no working GCC or Clang; unset CC to use zig")
    try:
        if sys.platform == "darwin":
            # Without Apple's tools, `cc` opens a window that offers to install them.
            subprocess.run(["xcode-select", "--print-path"], check=True, capture_output=True)
        compiler = Compiler(["cc"])
    except (OSError, subprocess.CalledProcessError):
        return None
    needed = (isa for isa in compiler.sets() if isa not in RECENT_SETS)
    return compiler if all(map(compiler.can_compile, needed)) else None


def zig() -> Compiler:
    machine = platform.machine().lower()
    architecture = {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)
    system = "windows" if sys.platform == "win32" else "native"
    target = TARGETS.get(wheel_platform(), f"{architecture}-{system}")
    return Compiler([sys.executable, "-m", "ziglang", "cc"], target)


def wheel_platform() -> str:
    if tag := os.environ.get("GGPLUG_TARGET"):
        if tag not in TARGETS:
            sys.exit(f"GGPLUG_TARGET is {tag!r}, and must be one of {', '.join(TARGETS)}")
        return tag
    if system_compiler():
        # What it builds may need this very system's C library.
        return next(tag for tag in platform_tags() if not tag.startswith(("many", "musl")))
    return next((tag for tag in platform_tags() if tag in TARGETS), next(platform_tags()))


def build(folder: Path) -> None:
    """Writes the library and its cffi bindings, which serve every Python version."""
    compiler = system_compiler() or zig()
    sets = compiler.sets()
    # A released wheel must have them all, and zig does.
    for isa in () if compiler.is_zig else RECENT_SETS:
        if isa in sets and not compiler.can_compile(isa):
            print(f"the compiler is too old for {isa}, which is left out", file=sys.stderr)
            del sets[isa]
    units = {
        f"{name}_{isa}": [f"{name}.c", f"-DISA={isa}", *flags]
        for name in ("kernels", "encode")
        for isa, flags in sets.items()
    }
    units |= {name: [f"{name}.c"] for name in ("platform", "cores", "pool")}
    units["run"] = ["run.c", *(f"-DWITH_{isa}" for isa in sets)]

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:

        def compile_unit(name: str) -> Path:
            source, *flags = units[name]
            compiler.call("-c", NATIVE / source, *flags, "-o", Path(scratch, f"{name}.o"))
            return Path(scratch, f"{name}.o")

        # Linkers for Windows leave other files beside the library.
        compiler.link(list(pool.map(compile_unit, units)), Path(scratch, LIBRARY))
        # A running process may have the old one mapped, so that must not be written over.
        (folder / LIBRARY).unlink(missing_ok=True)
        shutil.move(Path(scratch, LIBRARY), folder)

    ffi = cffi.FFI()
    ffi.cdef((NATIVE / "api.h").read_text(encoding="utf-8"))
    make_py_source(ffi, "ggplug_cpu._ffi", str(folder / BINDINGS))


def _words(variable: str) -> list[str]:
    """A command or flags from the environment. On Windows a backslash is a part of a path."""
    text = os.environ.get(variable, "")
    if program := shutil.which(text):  # Its path may have spaces.
        return [str(Path(program).absolute())]
    return shlex.split(text.replace("\\", "\\\\") if sys.platform == "win32" else text)


class NativeHook(BuildHookInterface):  # type: ignore[type-arg]
    def dependencies(self) -> list[str]:
        return [] if system_compiler() else [ZIG_PACKAGE]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build_data.update(tag=f"py3-none-{wheel_platform()}", pure_python=False)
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
