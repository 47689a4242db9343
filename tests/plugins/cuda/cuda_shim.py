"""A backend that runs the CUDA plugin's kernels and host code on the processor.

`ShimGpu` takes the place of the plugin's `Gpu`, and so of CuPy, NVRTC, the driver and cuBLASLt.
shim/ptx.cuh lists what is stood in for inside a kernel. Streams do nothing until they are waited
for, fresh memory is NaN, and a capture refuses all but launches.
"""

import ctypes
import hashlib
import itertools
import re
import subprocess
import tempfile
import threading
import time
from collections import deque
from ctypes import POINTER, c_int, c_uint64, c_void_p
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from ggplug.backend import DeviceInfo, DeviceKind, Option, OutOfMemory, Precision, hookimpl
from ggplug_conformance.draw import Draw
from ggplug_conformance.trial import Trial
from ggplug_cuda import CudaBackend
from ggplug_cuda._cards import Card
from ggplug_cuda._device import CudaDevice
from ggplug_cuda._plans import plan_for
from ggplug_cuda._self_test import open_tested
from ggplug_cuda._settings import Settings

SHIM = Path(__file__).with_name("shim")
FLAGS = ("-std=c++17", "-shared", "-fPIC", "-mavx2", "-mf16c", "-fno-strict-aliasing", "-w")
KERNEL_FLAGS = (
    *("-O1", "-fvisibility=hidden", "-fno-exceptions", "-nostdlib", "-pipe"),
    # NVRTC fuses products with sums, which changes the last bits.
    *("-mfma", "-ffp-contract=fast", "-fexpensive-optimizations"),
    *("-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"),
)
RACE_FLAGS = ("-fsanitize=thread", "--param=tsan-instrument-func-entry-exit=0")
# The shared memory that a block may have.
ARCHITECTURES = {
    75: 64 << 10,
    80: 163 << 10,
    89: 99 << 10,
    90: 227 << 10,
    120: 99 << 10,
    121: 99 << 10,
}
MAX_PARAMETER_BYTES = 4096
# The runtime has one set of fibers.
_running = threading.RLock()


def card(architecture=90, **changes):
    sizes = (4, ARCHITECTURES[architecture], 1 << 16, 2 << 30, 2 << 30)
    return replace(Card(0, "the shim", architecture, *sizes, 13000), **changes)


class Kernel(ctypes.Structure):
    _fields_ = (
        *(("call", c_void_p), ("count", c_int), ("sizes", POINTER(c_int))),
        *(("max_threads", c_int), ("waits", c_int), ("start", c_uint64), ("end", c_uint64)),
    )


def _build(*arguments):
    done = subprocess.run(["g++", *FLAGS, *arguments], capture_output=True, text=True)
    assert not done.returncode, done.stderr[:3000]


@cache
def runtime():
    with tempfile.TemporaryDirectory() as folder:
        files = (SHIM / "runtime.cpp", SHIM / "races.cpp")
        flags = ("-O3", "-mno-red-zone", "-fno-semantic-interposition")
        _build(*flags, *files, "-o", f"{folder}/runtime.so")
        library = ctypes.CDLL(f"{folder}/runtime.so", ctypes.RTLD_GLOBAL)
    library.shim_map.restype = c_uint64
    library.shim_launch.restype = ctypes.c_char_p
    return library


@cache
def _library(image):
    with tempfile.TemporaryDirectory() as folder:
        # The loader takes a path that it has seen for the same library.
        path = Path(folder, hashlib.sha256(image).hexdigest())
        path.write_bytes(image)
        return ctypes.CDLL(path)


def _view(address, dtype, shape, stride):
    size = np.dtype(dtype).itemsize
    data = (ctypes.c_uint8 * (((shape[0] - 1) * stride + shape[1]) * size)).from_address(address)
    return np.ndarray(shape, dtype, data, strides=(stride * size, size))


class ShimGpu:
    """`live` has all that was made and not yet released, and `launched` the kernels that ran."""

    def __init__(self, card, races=False):
        self.card, self.live, self.launched = card, {}, set()
        self._flags = KERNEL_FLAGS + RACE_FLAGS * races
        shim = (SHIM / "ptx.cuh").read_bytes() + repr((FLAGS, self._flags)).encode()
        self.compiler = hashlib.sha256(shim).hexdigest()
        self._runtime, self._serial = runtime(), itertools.count(1)
        self._captured = None
        self._multiplied = False

    def compile(self, sources, file, options):
        kernels = re.findall(r"^KERNEL\((.*?)\)\s+void (\w+)\(", sources[file], re.MULTILINE)
        exports = "".join(f"EXPORT({name}, {bounds})\n" for bounds, name in kernels)
        own = {"ptx.cuh": (SHIM / "ptx.cuh").read_text(), file: sources[file] + exports}
        with tempfile.TemporaryDirectory() as folder:
            for name, text in (sources | own).items():
                Path(folder, name).write_text(text)
            target = f"-D__CUDA_ARCH__={10 * self.card.architecture}"
            _build(
                *self._flags, target, *options, "-xc++", f"{folder}/{file}", "-o", f"{folder}/so"
            )
            return Path(folder, "so").read_bytes()

    def load_module(self, image):
        return self._make("module", _library(image))

    def unload_module(self, module):
        self._drop("module", module)

    def function(self, module, name):
        return name, Kernel.in_dll(self.live["module", module], f"{name}_kernel")

    def free_bytes(self):
        return self.card.free_bytes - sum(n for (kind, _), n in self.live.items() if kind == "card")

    def allocate(self, nbytes):
        if nbytes > self.free_bytes():
            raise OutOfMemory("the shim is out of memory")
        return self._map("card", nbytes)

    def release(self, address):
        self._unmap("card", address)

    def pin(self, nbytes):
        return _view(self._map("pinned", nbytes), np.uint8, (1, nbytes), nbytes)[0]

    def unpin(self, array):
        self._unmap("pinned", array.ctypes.data)

    def copy(self, target, source, nbytes, stream):
        assert "card" in {self._kind(it, nbytes) for it in (target, source)}
        self._queue(stream, partial(ctypes.memmove, target, source, nbytes))

    def fill(self, target, byte, nbytes, stream):
        assert self._kind(target, nbytes) == "card"
        self._queue(stream, partial(ctypes.memset, target, byte, nbytes))

    def create_stream(self):
        return self._make("stream", deque())

    def synchronize(self, stream):
        assert self._captured is None, "a wait during a capture"
        self._run(stream, lambda: True)

    def destroy_stream(self, stream):
        assert not self._drop("stream", stream), "a stream was destroyed with work on it"

    def create_event(self, *, timed=False):
        return self._make("event", {"timed": timed, "stream": None})

    def record(self, event, stream):
        # Only the latest record counts.
        state = self.live["event", event] = self.live["event", event] | {"stream": stream}
        state["time"] = None
        self._queue(stream, lambda: state.update(time=time.perf_counter()))

    def wait(self, event):
        state = self.live["event", event]
        if state["stream"]:
            self._run(state["stream"], lambda: state["time"] is None)

    def seconds(self, start, end):
        first, last = self.live["event", start], self.live["event", end]
        assert first["timed"]
        assert last["timed"]
        return last["time"] - first["time"]

    def destroy_event(self, event):
        self._drop("event", event)

    def capture(self, calls, stream):
        self._captured = []
        try:
            for call in calls:
                call()
            return self._make("graph", self._captured)
        finally:
            self._captured = None

    def replay(self, graph, stream):
        for work in self.live["graph", graph]:
            self._queue(stream, work)

    def destroy_graph(self, graph):
        self._drop("graph", graph)

    def launcher(self, function, shape, parameters, stream, *, overlap):
        (name, kernel), (blocks, threads, shared) = function, shape
        assert [len(it) for it in parameters] == kernel.sizes[: kernel.count], name
        assert sum(map(len, parameters)) <= MAX_PARAMETER_BYTES, name
        assert 0 < blocks < 2**31, name
        assert threads in range(32, kernel.max_threads + 1, 32), name
        assert shared <= self.card.shared_bytes, name
        assert self.card.architecture >= 90 or not overlap
        pointers = (ctypes.c_char_p * len(parameters))(*parameters)

        def work():
            self.launched.add(name)
            race = self._runtime.shim_launch(ctypes.byref(kernel), *shape, pointers, overlap)
            assert not race, f"a race in {name}: {race.decode()}"

        return partial(self._queue, stream, work, is_launch=True)

    def multiplier(self, product, stream):
        def multiply():
            assert self._multiplied or self._captured is None, "cuBLASLt started in a capture"
            self._multiplied = True
            self._queue(stream, partial(self._multiply, product), is_launch=True)

        return multiply

    def close(self):
        assert not self.live, f"still held: {list(self.live)}"

    def _multiply(self, it):
        self.launched.add("cublasLtMatmul")

        def view(address, dtype, rows, columns, stride):
            nbytes = ((rows - 1) * stride + columns) * np.dtype(dtype).itemsize
            # The library's heuristics assume this alignment.
            assert (self._kind(address, nbytes), address % 256) == ("card", 0)
            return _view(address, dtype, (rows, columns), stride)

        dtype = np.float16 if it.precision is Precision.F16 else np.float32
        for weights_offset, y_offset in [(0, 0), *([it.twin] if it.twin else [])]:
            assert min(weights_offset, y_offset) >= 0
            x = view(it.x, dtype, it.tokens, it.width, it.width)
            weights = view(it.weights + weights_offset, dtype, it.rows, it.width, it.width)
            with np.errstate(all="ignore"):
                y = x.astype(np.float32) @ weights.astype(np.float32).T
                if it.bias:
                    y += view(it.bias, np.float32, 1, it.rows, it.rows)
                if it.residual:
                    y += view(it.residual, np.float32, it.tokens, it.rows, it.stride)
            view(it.y + y_offset, np.float32, it.tokens, it.rows, it.stride)[:] = y

    def _make(self, kind, value):
        handle = next(self._serial)
        self.live[kind, handle] = value
        return handle

    def _drop(self, kind, handle):
        return self.live.pop((kind, handle))

    def _map(self, kind, nbytes):
        assert nbytes > 0
        assert self._captured is None, "an allocation during a capture"
        nbytes = -(-nbytes // 256) * 256
        address = self._runtime.shim_map(c_uint64(nbytes))
        # Larger buffers are only passed through, and would be slow to fill.
        ctypes.memset(address, 0xFF, nbytes if kind == "card" and nbytes < 4 << 20 else 256)
        self.live[kind, address] = nbytes
        return address

    def _unmap(self, kind, address):
        assert self._captured is None, "a free during a capture"
        self._runtime.shim_unmap(c_uint64(address), c_uint64(self._drop(kind, address)))

    def _kind(self, address, nbytes):
        for (kind, start), size in list(self.live.items()):
            if kind in ("card", "pinned") and start <= address <= start + size - nbytes:
                return kind
        raise AssertionError(f"{nbytes} bytes at {address:#x} are not in one allocation")

    def _queue(self, stream, work, is_launch=False):
        assert is_launch or self._captured is None, "a copy or an event during a capture"
        (self.live["stream", stream] if self._captured is None else self._captured).append(work)

    def _run(self, stream, is_wanted):
        with _running:
            queued = self.live["stream", stream]
            while queued and is_wanted():
                queued.popleft()()


def open_shim(architecture=90, options=None, **changes):
    options = options or {}
    gpu = ShimGpu(card(architecture, **changes), options.get("shim_races", False))
    if options.get("shim_self_test"):
        return open_tested(gpu, Settings.parse(options))
    return CudaDevice(gpu, Settings.parse(options), plan_for(gpu.card).read())


def check(device, build):
    """Judges a scenario as the conformance suite does."""
    trial = Trial(None, device, np.random.default_rng(0))
    return trial.check(build(Draw(trial.rng)))


class ShimBackend(CudaBackend):
    name = "shim"
    kinds = (DeviceKind.SOFTWARE,)
    options = (
        *CudaBackend.options,
        Option("shim_sm", ("--shim-sm",), int, "the architecture"),
        Option("shim_races", ("--shim-races",), bool, "look for races, which is slower"),
        Option("shim_self_test", ("--shim-self-test",), bool, "open it as a card is opened"),
    )

    def devices(self, options):
        info = card(options.get("shim_sm", 90)).info()
        return [DeviceInfo(info.description, DeviceKind.SOFTWARE, info.memory)]

    def open(self, index, options):
        return open_shim(options.get("shim_sm", 90), options)


@hookimpl
def ggplug_backend():
    return ShimBackend()
