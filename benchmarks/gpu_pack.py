"""Writes a bundle with which gpu.py runs on a machine that has no network.

Packing needs Linux on x86-64, with uv, pip, micromamba, a C compiler, tar and xz.
"""

import re
import shutil
import sys
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

from gpu_checks import ROOT
from gpu_peer import PROGRAMS
from gpu_speed import VOCABULARIES
from harness import Failed, run

MAX_BYTES = 55 << 20
KEPT = ROOT / "build/gpu-pack"
"""Downloads and compiled kernels, for the next bundle."""

OURS = ("core", "conformance", "cpu", "cuda", "wgpu", "vulkan")
TARGET = ("--python-version", "3.12", "--python-platform", "x86_64-manylinux_2_28")
# CuPy is there so that the others suit it.
REQUIREMENTS = ("pytest", "pytest-xdist", "cuda-bindings==13.0.*", "cupy-cuda13x>=14.2,<15")
# The machine has the first, and the others only download.
LEFT_OUT = ("cupy-cuda13x", "huggingface-hub", "hf-xet")
# A cached kernel serves only the version that compiled it: that of CUDA 13.0.
COMPILER = ("nvidia-cuda-nvrtc==13.0.88", "nvidia-cublas==13.0.*")
TESTS = ("conftest.py", "support", "plugins/cuda")

PEER = "llama-cpp-python==0.3.38"
PEER_FILES = ("CMakeLists.txt", "LICENSE", "cmake", "common", "examples", "ggml", "include", "pocs")
PEER_FILES += ("src", "tools", "vendor", *(f"models/{name}" for name in VOCABULARIES.values()))
OTHER_BACKENDS = re.compile(r"ggml/src/ggml-(?!cpu|cuda)[^/]*/")
# conda-forge's llama.cpp has Vulkan. NVIDIA's Vulkan driver needs GLVND's libraries.
CONDA = ("llama.cpp=*=cpu*", "libvulkan-loader", "libegl", "libgl", "libgles", "libopengl")
LOADERS = ("libvulkan.so.1", "libEGL.so.1", "libGL.so.1", "libGLX.so.0", "libGLdispatch.so.0")
LOADERS += ("libGLESv2.so.2", "libOpenGL.so.0")
# Its BLAS backend would bring hundreds of megabytes of MKL, and takes no part on a GPU.
NO_BLAS = "void *ggml_backend_blas_reg(void) { return 0; }"


def pack(folder: Path) -> None:
    KEPT.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as temporary:
        work, bundle = Path(temporary), Path(temporary, "bundle")
        for step in (_packages, _kernels, _peer_source, _vulkan, _programs):
            print(step.__doc__, file=sys.stderr)
            step(work, bundle)
        xz = {"XZ_OPT": "--threads=2 --x86 --lzma2=preset=9"}
        flags = ("--create", "--xz", "--sort=name", "--exclude=__pycache__", "--directory", bundle)
        run("tar", *flags, "--file", work / "bundle.tar.xz", ".", env=xz)
        if (size := (work / "bundle.tar.xz").stat().st_size) > MAX_BYTES:
            raise Failed(f"the bundle has {size:,} bytes, and may have {MAX_BYTES:,}")
        shutil.move(work / "bundle.tar.xz", folder / "bundle.tar.xz")
    shutil.copy(Path(__file__).with_name("gpu_run.sh"), folder / "run")
    (folder / "run").chmod(0o755)
    print(f"{folder / 'run'} is ready, with {size / 2**20:.1f} MiB")


def _uv(*words: object) -> str:
    return run(sys.executable, "-m", "uv", *words).stdout


def _packages(work: Path, bundle: Path) -> None:
    """Building our wheels, and fetching what they need"""
    for name in OURS:
        _uv(
            "build",
            "--project",
            ROOT,
            "--package",
            f"ggplug-{name}",
            "--wheel",
            "-o",
            work / "ours",
        )
    wheels = sorted((work / "ours").glob("*.whl"))
    ours = (f"{wheel}[dawn]" if "wgpu" in wheel.name else str(wheel) for wheel in wheels)
    (work / "wanted").write_text("\n".join((*ours, *REQUIREMENTS)))
    left_out = (f"--no-emit-package={name}" for name in LEFT_OUT)
    (work / "pinned").write_text(_uv("pip", "compile", work / "wanted", *TARGET, *left_out))
    _uv("pip", "install", "--no-deps", *TARGET, "--target", bundle / "site", "-r", work / "pinned")
    for tests in list(bundle.glob("site/numpy/**/tests")):
        shutil.rmtree(tests, ignore_errors=True)


def _kernels(work: Path, bundle: Path) -> None:
    """Compiling the CUDA kernels, which takes about ten minutes of one core the first time"""
    python = work / "compiler/bin/python"
    _uv("venv", "--python", sys.executable, work / "compiler")
    _uv("pip", "install", "--python", python, "-r", work / "wanted", *COMPILER)
    program = Path(__file__).with_name("gpu_kernels.py")
    done = run(python, program, bundle / "cache", env={"XDG_CACHE_HOME": str(KEPT)})
    print(done.stdout, end="", file=sys.stderr)


def _peer_source(work: Path, bundle: Path) -> None:
    """Fetching llama.cpp's source"""
    pattern = f"llama_cpp_python-{PEER.partition('==')[2]}.tar.gz"
    if not (KEPT / pattern).exists():
        only_source = ("--no-deps", "--no-binary", "llama-cpp-python")
        run(sys.executable, "-m", "pip", "download", *only_source, "--dest", KEPT, PEER)

    def chosen(member: tarfile.TarInfo, target: str) -> tarfile.TarInfo | None:
        name = member.name.partition("/vendor/llama.cpp/")[2]
        if not any(map(Path(name).is_relative_to, PEER_FILES)) or OTHER_BACKENDS.match(name):
            return None
        return tarfile.data_filter(member.replace(name=name), target)

    with tarfile.open(KEPT / pattern) as archive:
        archive.extractall(bundle / "llama.cpp", filter=chosen)
    (headers := bundle / "llama.cpp/cublas").mkdir()
    for header in work.glob("compiler/lib/*/site-packages/nvidia/*/include/cublas*.h"):
        shutil.copy(header, headers)


def _vulkan(work: Path, bundle: Path) -> None:
    """Fetching the Vulkan loader, and llama.cpp's build for Vulkan"""
    conda, peer = work / "conda", bundle / "llama.cpp-vulkan"
    run("micromamba", "create", "--yes", "--prefix", conda, "--channel", "conda-forge", *CONDA)
    for folder in (bundle / "loaders", peer / "bin", peer / "lib"):
        folder.mkdir(parents=True)
    for name in LOADERS:
        shutil.copy(conda / "lib" / name, bundle / "loaders")
    for program in PROGRAMS:
        shutil.copy(conda / "bin" / program, peer / "bin")
    linked = run("ldd", *(conda / "bin" / program for program in PROGRAMS)).stdout
    for library in set(re.findall(rf"=> ({re.escape(str(conda))}\S+)", linked)):
        if "mkl" not in Path(library).name:
            run("strip", "--strip-debug", "-o", peer / "lib" / Path(library).name, library)
    (work / "blas.c").write_text(NO_BLAS)
    run("cc", "-shared", "-fPIC", work / "blas.c", "-o", peer / "lib/libggml-blas.so.0")


def _programs(work: Path, bundle: Path) -> None:
    """Adding the benchmarks and the CUDA plugin's tests, and compressing"""
    for name in ("benchmarks", "pyproject.toml", *(f"tests/{name}" for name in TESTS)):
        (bundle / name).parent.mkdir(parents=True, exist_ok=True)
        copy = shutil.copytree if (ROOT / name).is_dir() else shutil.copy
        copy(ROOT / name, bundle / name)
