"""The calls into NVIDIA's libraries, as far as they go without a GPU."""

import ctypes
import inspect
import os
import re
import subprocess
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from ggplug.backend import DeviceError, DeviceLost, OutOfMemory, Precision
from ggplug_cuda import _blas
from plugins.cuda.cuda_shim import SHIM, ShimGpu, card

pytest.importorskip("cupy_backends")

from ggplug_cuda import _driver


def public(kind):
    methods = inspect.getmembers(kind, inspect.isfunction)
    return {name: list(inspect.signature(it).parameters) for name, it in methods if name[0] != "_"}


def test_the_shim_has_the_same_methods():
    assert public(ShimGpu) == public(_driver.Gpu)


def test_cupy_accepts_each_calls_arguments(monkeypatch):
    """With no GPU, a call that is well formed gets as far as CUDA's own refusal."""
    if _driver.runtime.driverGetVersion():
        pytest.skip("there is a driver, so the calls would be made")
    monkeypatch.setattr(_driver, "_using", nullcontext)
    gpu, high = _driver.Gpu(card()), 0x7F0000000000
    calls = {
        **dict.fromkeys(("free_bytes", "create_stream", "create_event"), ()),
        **dict.fromkeys(("allocate", "release", "pin", "synchronize", "wait"), (high,)),
        **dict.fromkeys(("destroy_stream", "destroy_event", "destroy_graph"), (high,)),
        **dict.fromkeys(("record", "seconds", "replay"), (high, high)),
        **dict.fromkeys(("copy", "fill"), (high, 255, high, high)),
        "unpin": (np.zeros(1, np.uint8),),
        "capture": ([], high),
    }
    for name, arguments in calls.items():
        with pytest.raises(DeviceError, match="cudaErrorInsufficientDriver"):
            getattr(gpu, name)(*arguments)


def test_what_the_driver_is_given(shim, tmp_path):
    """CuPy's and cuda-bindings' own calls, into a library that prints them."""
    build = ["g++", "-shared", "-fPIC", SHIM / "driver.cpp", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, check=True)
    script = """
from ggplug.backend import DeviceLost
from ggplug_cuda import _cards, _discovery, _driver
_driver.runtime.setDevice = lambda ordinal: _driver.driver.ctxSetCurrent(100 + ordinal)
gpu = _driver.Gpu(_cards.Card(3, "card", 90, 4, 65536, 1, 1, 1, 13000))
function = gpu.function(gpu.load_module(b"image"), "matvec")
parameters = [bytes([1, 0, 0, 2]), bytes([0, 0, 0, 0, 3, 0, 0, 4])]
for blocks, overlap in ((2**30, False), (5, True), (700, True)):
    try:
        gpu.launcher(function, (blocks, 64, 48), parameters, 2**40, overlap=overlap)()
    except DeviceLost as error:
        print(error)
print("left", _driver.driver.ctxGetCurrent(), "on CUDA", _discovery._driver_major())
"""
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "PYTHONUNBUFFERED": "1"}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    launch = (
        "launch 22 in 103: {}x1x1 of 64x1x1, 48 bytes, on 10000000000, with 2000001 400000300000000"
    )
    assert done.stdout.decode().splitlines() == [
        "load image in 103",
        "find matvec in 11",
        "set attribute 8 of 22 to 65520",
        launch.format(2**30),
        launch.format(5) + ", attribute 6 = 1",
        launch.format(700) + ", attribute 6 = 1",
        "card stopped (CUDA_ERROR_ILLEGAL_ADDRESS); restart the program, and report this",
        "left 7 on CUDA 13",
    ], done.stderr.decode()


def test_a_capture_that_fails_gives_the_first_error(monkeypatch):
    def refuse(status, *arguments):
        raise _driver.runtime.CUDARuntimeError(status)

    monkeypatch.setattr(_driver, "_using", nullcontext)
    monkeypatch.setattr(_driver.runtime, "streamBeginCapture", lambda stream, mode: None)
    monkeypatch.setattr(_driver.runtime, "streamEndCapture", partial(refuse, 901))
    with pytest.raises(OutOfMemory):
        _driver.Gpu(card()).capture([partial(refuse, 2)], 1)


@pytest.mark.parametrize(
    ("status", "kind", "remedy"),
    [
        (2, OutOfMemory, "lower the context"),
        (1, DeviceError, "smi"),
        *((it, DeviceLost, "restart") for it in (226, 700, 810)),
    ],
)
def test_errors_become_ours(monkeypatch, status, kind, remedy):
    def refuse(ordinal):
        raise _driver.runtime.CUDARuntimeError(status)

    monkeypatch.setattr(_driver, "_using", refuse)
    with pytest.raises(DeviceError, match=remedy) as raised:
        _driver.Gpu(card()).allocate(1)
    assert type(raised.value) is kind


def test_a_failure_to_pin_blames_the_ram(monkeypatch):
    def refuse(ordinal):
        raise _driver.runtime.CUDARuntimeError(2)

    monkeypatch.setattr(_driver, "_using", refuse)
    with pytest.raises(OutOfMemory, match=r"64 MiB of RAM cannot be pinned.*-ub"):
        _driver.Gpu(card()).pin(64 << 20)


def test_nvrtc_gives_a_whole_image_or_its_log():
    source = {"a.cu": '#include "b.cuh"', "b.cuh": 'extern "C" __global__ void NAME() {}'}
    image, _ = _driver.compile_cubin(source, "a.cu", ["-DNAME=named"], 75)
    assert b"named" in image
    assert len(image) % 8 == 0
    with pytest.raises(DeviceError, match=r"(?s)a\.cu.*error"):
        _driver.compile_cubin(source, "a.cu", ["-DNAME=+"], 75)
    with pytest.raises(DeviceError, match="cannot compile for sm_999"):
        _driver.compile_cubin(source, "a.cu", [], 999)


def test_cublas_constants_are_the_headers():
    include = Path(_blas.load_library()._name).parents[1] / "include"
    text = (include / "cublasLt.h").read_text() + (include / "cublas_api.h").read_text()
    prefixes = "CUBLAS_|CUBLASLT_|CUBLASLT_MATMUL_|CUBLASLT_MATRIX_"
    for name, value in vars(_blas).items():
        if name.isupper() and not name.startswith("R_"):
            assert re.search(rf"\b({prefixes}){name} = {value}\b", text), name


def test_cublas_accepts_the_descriptions():
    """Without a handle, the product itself is the first call to be refused."""
    blas = _blas.Blas.__new__(_blas.Blas)
    blas._library, blas._handle = _blas.load_library(), ctypes.c_void_p()
    product = _blas.Product(Precision.F16, *[256] * 9, bias=256, twin=(256, 256))
    with pytest.raises(DeviceError, match="cublasLtMatmul failed"):
        blas.multiply(product, 0)
