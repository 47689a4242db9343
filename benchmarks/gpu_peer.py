"""Builds llama.cpp for the card. It needs nvcc, CMake and make, and resumes if cut off."""

import ctypes
import os
import time
from argparse import Namespace
from pathlib import Path

import psutil

from harness import run, time_left

PROGRAMS = ("llama-bench", "llama-batched-bench", "llama-simple")
OPTIONS = {
    "CMAKE_BUILD_TYPE": "Release",
    "GGML_CUDA": "ON",
    **dict.fromkeys(("GGML_CUDA_NCCL", "LLAMA_OPENSSL", "LLAMA_USE_PREBUILT_UI"), "OFF"),
    **dict.fromkeys(("LLAMA_BUILD_TESTS", "LLAMA_BUILD_SERVER", "LLAMA_BUILD_APP"), "OFF"),
}
# One that includes cuBLAS's headers, as nearly all do.
REHEARSED_FILE = "ggml/src/ggml-cuda/CMakeFiles/ggml-cuda.dir/scale.cu.o"


def build_folder(args: Namespace) -> Path:
    return Path(args.work, "llama.cpp-cuda").absolute()


def build(args: Namespace) -> str:
    started, folder = time.perf_counter(), build_folder(args)
    folder.mkdir(parents=True, exist_ok=True)
    options = OPTIONS | (_without_a_card(folder) if args.rehearse else _for_the_card())
    # A bundle has cuBLAS's headers beside the source, since a toolkit from wheels may lack them.
    headers = Path(args.peer_source, "cublas").absolute()
    options |= {f"CMAKE_{language}_FLAGS": f"-I{headers}" for language in ("CUDA", "CXX")}
    definitions = (f"-D{name}={value}" for name, value in options.items())
    configure = ("cmake", "-G", "Unix Makefiles", "-S", args.peer_source, "-B", folder)
    run(*configure, *definitions, timeout=time_left(args))
    if args.rehearse:
        makefile = Path(REHEARSED_FILE).with_name("build.make")
        run("make", "-C", folder, "-f", makefile, REHEARSED_FILE, timeout=time_left(args))
    else:
        # At the lowest priority, it takes only the cores that the checks leave.
        make = ("nice", "-n", 19, "cmake", "--build", folder, "-j", os.cpu_count(), "--target")
        run(*make, *PROGRAMS, timeout=time_left(Namespace(deadline=args.deadline, timeout=None)))
    done = "was configured, and compiled one file," if args.rehearse else "was built"
    return f"llama.cpp {done} in {time.perf_counter() - started:.0f} s."


def _for_the_card() -> dict[str, str]:
    """CMake looks for unversioned libraries in the toolkit, and wheels and drivers have neither."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    from ggplug_cuda._discovery import DRIVER_LIBRARY

    ctypes.CDLL(DRIVER_LIBRARY)
    mapped = (region.path for region in psutil.Process().memory_maps())
    found = {name: load_nvidia_dynamic_lib(name).abs_path for name in ("cublasLt", "cublas")}
    found["cuda_driver"] = next(path for path in mapped if "/libcuda.so" in path)
    libraries = {f"CUDA_{name}_LIBRARY": path for name, path in found.items()}
    return libraries | {"CMAKE_CUDA_ARCHITECTURES": "native"}


def _without_a_card(folder: Path) -> dict[str, str]:
    """Nothing is linked, so an empty file will do for each library."""
    (empty := folder / "libempty.so").touch()
    libraries = {
        f"CUDA_{name}_LIBRARY": str(empty) for name in ("cublasLt", "cublas", "cuda_driver")
    }
    return libraries | {"CMAKE_CUDA_ARCHITECTURES": "90-real"}
