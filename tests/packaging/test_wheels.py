"""The CPU plugin's released wheels: what each holds, and that it keeps the promise of its tag."""

import hashlib
import re
import struct
import sys
import zipfile
from pathlib import Path

import pytest
from macholib import mach_o
from macholib.MachO import MachO
from macholib.SymbolTable import SymbolTable
from uv import find_uv_bin

from support.environments import QUICK_TIER, REPOSITORY, Environment, artifact, call, release

pytestmark = pytest.mark.slow

# Each with uv's name for its system. The server's llguidance needs glibc 2.31.
TAGS = {
    "manylinux_2_28_x86_64": "x86_64-manylinux_2_31",
    "manylinux_2_28_aarch64": "aarch64-manylinux_2_31",
    "macosx_11_0_arm64": "aarch64-apple-darwin",
    "win_amd64": "x86_64-pc-windows-msvc",
}
LIBRARY = "ggplug_cpu/libkernels.so"


@pytest.fixture
def base(tmp_path_factory):
    return tmp_path_factory.getbasetemp()


def wheel_for(base, tag):
    return artifact(base, f"ggplug_cpu-*-py3-none-{tag}.whl")


@pytest.mark.parametrize("tag", TAGS)
def test_a_system_needs_only_wheels_and_gets_one_library(base, tmp_path, tag):
    with zipfile.ZipFile(wheel_for(base, tag)) as wheel:
        others = [name for name in wheel.namelist() if not re.search(r"\.py$|typed|info/", name)]
    assert others == [LIBRARY]
    root = artifact(base, "ggplug-*.whl")
    system = ("--python-platform", TAGS[tag], "--only-binary", ":all:")
    needs = ("--find-links", release(base), f"{root}[conformance,server,vision]")
    install = (find_uv_bin(), "pip", "install", "--python", sys.executable, "--target", "site")
    call(*install, "--dry-run", *system, *needs, cwd=tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="auditwheel runs only on Linux")
@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_a_linux_wheel_needs_no_newer_c_library_than_its_tag_says(base, machine):
    wheel = wheel_for(base, f"manylinux_2_28_{machine}")
    report = call(sys.executable, "-m", "auditwheel", "show", wheel, cwd=base).stdout
    (oldest,) = re.findall(rf'platform\s+tag:\s+"manylinux_2_(\d+)_{machine}"', report)
    assert int(oldest) <= 28


def test_the_kernels_that_zig_builds_pass_the_quick_tier(tmp_path_factory):
    environment = Environment.create(tmp_path_factory, "uv")
    environment.install_release("[conformance]")
    assert "\nPASSED: " in environment.ggplug(*QUICK_TIER, "--in-process").stdout


@pytest.fixture
def mac_library(base, tmp_path):
    with zipfile.ZipFile(wheel_for(base, "macosx_11_0_arm64")) as wheel:
        return MachO(wheel.extract(LIBRARY, tmp_path))


def load_command(library, kind):
    (found,) = [body for head, body, _ in library.headers[0].commands if head.cmd == kind]
    return found


def test_the_mac_library_is_for_arm64_and_macos_11_and_needs_only_the_system(mac_library):
    (image,) = mac_library.headers
    assert mach_o.CPU_TYPE_NAMES[image.header.cputype] == "ARM64"
    assert image.header.filetype == mach_o.MH_DYLIB
    version = load_command(mac_library, mach_o.LC_BUILD_VERSION)
    assert (version.platform, version.minos) == (1, 11 << 16)
    assert [name for *_, name in image.walkRelocatables()] == ["/usr/lib/libSystem.B.dylib"]

    symbols = SymbolTable(mac_library)
    # The upper byte numbers the library that has the symbol. None may be left to a search.
    assert {entry.n_desc >> 8 for entry, _ in symbols.undefsyms} == {1}
    header = (REPOSITORY / "plugins/cpu/native/api.h").read_text("utf-8")
    calls = {f"_{name}".encode() for name in re.findall(r"(ggplug_\w+)\(", header)}
    assert calls <= {name for _, name in symbols.extdefsyms}


def test_the_mac_library_is_signed_as_apple_silicon_demands(mac_library):
    start = load_command(mac_library, mach_o.LC_CODE_SIGNATURE).dataoff
    with Path(mac_library.filename).open("rb") as file:
        code, signature = file.read(start), file.read()
    # The code directory holds a SHA-256 of each page before the signature.
    directory = signature[signature.index(b"\xfa\xde\x0c\x02") :]
    hashes_at, signed_bytes, page_bits = struct.unpack_from(">16xI12xI3xB", directory)
    pages = [code[at : at + (1 << page_bits)] for at in range(0, start, 1 << page_bits)]
    assert signed_bytes == start
    assert directory[hashes_at:].startswith(b"".join(hashlib.sha256(p).digest() for p in pages))
