"""Every call into CuPy, NVRTC and cuda-bindings. Addresses and handles are integers.

CuPy's arrays and memory pool are left out, since a plan must account for every byte.
"""

import ctypes
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial

import numpy as np
from cuda.bindings import driver as bindings
from cuda.pathfinder import DynamicLibNotFoundError
from cupy_backends.cuda.api import driver, runtime
from cupy_backends.cuda.libs import nvrtc

from ggplug.backend import DeviceError, DeviceLost, OutOfMemory, Unavailable
from ggplug.graph import Array
from ggplug_cuda._blas import Blas, Product
from ggplug_cuda._cards import Card

# The runtime and the driver number their errors alike.
OUT_OF_MEMORY, OLD_DRIVER = 2, 35
# After these, the process cannot use CUDA again.
FATAL = frozenset({214, 220, 226, 700, 702, 709, 710, *range(714, 720), 721, 810, 911, 999})
CUDA_ERRORS = (runtime.CUDARuntimeError, driver.CUDADriverError)
OVERLAP = bindings.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION


def require_nvrtc(driver_major: int, remedy: str) -> None:
    try:
        major, _ = nvrtc.getVersion()
    except (DynamicLibNotFoundError, RuntimeError) as error:
        raise Unavailable("NVRTC, which compiles the CUDA kernels, is missing", remedy) from error
    # Where both versions' wheels are installed, the newer may be the one that is found.
    if major > driver_major:
        reason = f"NVRTC is for CUDA {major}, and the NVIDIA driver for CUDA {driver_major}"
        raise Unavailable(reason, f"{remedy} Leave CUDA {major}'s wheels out of that environment.")


def list_cards(install: str) -> list[Card]:
    try:
        return [_card(ordinal) for ordinal in range(runtime.getDeviceCount())]
    except CUDA_ERRORS as error:
        remedy = "Check that nvidia-smi lists a GPU, and that CUDA_VISIBLE_DEVICES allows it."
        reason = f"CUDA cannot start ({error})"
        raise Unavailable(reason, install if error.status == OLD_DRIVER else remedy) from error


@contextmanager
def _using(ordinal: int) -> Iterator[None]:
    """Selects the device for this thread, then restores the context that other libraries use."""
    earlier = driver.ctxGetCurrent()
    runtime.setDevice(ordinal)
    try:
        yield
    finally:
        driver.ctxSetCurrent(earlier)


def _card(ordinal: int) -> Card:
    properties = runtime.getDeviceProperties(ordinal)
    try:
        with _using(ordinal):
            free, _ = runtime.memGetInfo()
    except CUDA_ERRORS:  # A card that is full or taken must not hide the others.
        free = 0
    return Card(
        ordinal,
        properties["name"].decode(),
        10 * properties["major"] + properties["minor"],
        properties["multiProcessorCount"],
        runtime.deviceGetAttribute(runtime.cudaDevAttrMaxSharedMemoryPerBlockOptin, ordinal),
        properties["l2CacheSize"],
        properties["totalGlobalMem"],
        free,
        runtime.driverGetVersion(),
        bool(properties["integrated"]),
    )


def compile_cubin(
    sources: Mapping[str, str], file: str, options: Sequence[str], architecture: int
) -> tuple[bytes, str]:
    """Machine code and the compiler's log. It needs no GPU."""
    if architecture not in nvrtc.getSupportedArchs():
        raise DeviceError(f"this NVRTC cannot compile for sm_{architecture}; upgrade its package")
    headers = {name.encode(): text.encode() for name, text in sources.items() if name != file}
    program = nvrtc.createProgram(sources[file], file, list(headers.values()), list(headers))
    try:
        # wgmma needs the target that only Hopper runs.
        target = "90a" if architecture == 90 else architecture
        flags = [f"-arch=sm_{target}", "-std=c++17", "-default-device", *options]
        nvrtc.compileProgram(program, flags)
        # CuPy takes the image's last byte for the end of a string, and drops it.
        return nvrtc.getCUBIN(program) + b"\0", nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError as error:
        log = nvrtc.getProgramLog(program)
        raise DeviceError(f"NVRTC failed on {file}; please report this:\n{log}") from error
    finally:
        nvrtc.destroyProgram(program)


def translated(status: int, cause: str, card: Card) -> DeviceError:
    if status == OUT_OF_MEMORY:
        remedy = "lower the context (-c) or the layers on it (-ngl), or stop its other programs"
        return OutOfMemory(f"{card.name} is out of memory; {remedy}")
    if status in FATAL:
        return DeviceLost(f"{card.name} stopped ({cause}); restart the program, and report this")
    remedy = "check it with nvidia-smi, or try --no-cuda-graphs, and report this"
    return DeviceError(f"{card.name} refused a call ({cause}); {remedy}")


class Gpu:
    """One card. Any thread may call it."""

    def __init__(self, card: Card) -> None:
        self.card = card
        self.compiler = "nvrtc {}.{}".format(*nvrtc.getVersion())

    def compile(self, sources: Mapping[str, str], file: str, options: Sequence[str]) -> bytes:
        return compile_cubin(sources, file, options, self.card.architecture)[0]

    def load_module(self, image: bytes) -> int:
        with self._current():
            return int(driver.moduleLoadData(image))

    def unload_module(self, module: int) -> None:
        with self._current():
            driver.moduleUnload(module)

    def function(self, module: int, name: str) -> int:
        """A kernel that may use all of the card's shared memory."""
        with self._current():
            function = driver.moduleGetFunction(module, name)
            static = driver.funcGetAttribute(driver.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
            limit = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            driver.funcSetAttribute(function, limit, self.card.shared_bytes - static)
            return int(function)

    def free_bytes(self) -> int:
        with self._current():
            return int(runtime.memGetInfo()[0])

    def allocate(self, nbytes: int) -> int:
        """Aligned to 256 bytes."""
        with self._current():
            return int(runtime.malloc(nbytes))

    def release(self, address: int) -> None:
        with self._current():
            runtime.free(address)

    def pin(self, nbytes: int) -> Array:
        """Pinned host memory: copies are asynchronous, and kernels see it at the same address."""
        try:
            with self._current():
                address = runtime.hostAlloc(nbytes, runtime.hostAllocMapped)
        except OutOfMemory as error:
            cause = f"{nbytes >> 20:,} MiB of RAM cannot be pinned for {self.card.name}"
            raise OutOfMemory(f"{cause}; lower the micro-batch (-ub), or free some RAM") from error
        return np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(address))

    def unpin(self, array: Array) -> None:
        with self._current():
            runtime.freeHost(array.ctypes.data)

    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        with self._current():
            runtime.memcpyAsync(target, source, nbytes, runtime.memcpyDefault, stream)

    def fill(self, target: int, byte: int, nbytes: int, stream: int) -> None:
        with self._current():
            runtime.memsetAsync(target, byte, nbytes, stream)

    def create_stream(self) -> int:
        with self._current():
            return int(runtime.streamCreateWithFlags(runtime.streamNonBlocking))

    def synchronize(self, stream: int) -> None:
        with self._current():
            runtime.streamSynchronize(stream)

    def destroy_stream(self, stream: int) -> None:
        with self._current():
            runtime.streamDestroy(stream)

    def create_event(self, *, timed: bool = False) -> int:
        flags = runtime.eventDefault if timed else runtime.eventDisableTiming
        with self._current():
            return int(runtime.eventCreateWithFlags(flags))

    def record(self, event: int, stream: int) -> None:
        with self._current():
            runtime.eventRecord(event, stream)

    def wait(self, event: int) -> None:
        with self._current():
            runtime.eventSynchronize(event)

    def seconds(self, start: int, end: int) -> float:
        with self._current():
            return float(runtime.eventElapsedTime(start, end)) / 1000

    def destroy_event(self, event: int) -> None:
        with self._current():
            runtime.eventDestroy(event)

    def capture(self, calls: Sequence[Callable[[], None]], stream: int) -> int:
        """The graph of what the calls queue, uploaded and ready to replay."""
        with self._current():
            # In the stricter modes, a free on any other device would spoil the capture.
            runtime.streamBeginCapture(stream, runtime.streamCaptureModeRelaxed)
            try:
                for call in calls:
                    call()
            except BaseException:
                # Ending a spoilt capture fails too, which would hide the cause.
                with suppress(*CUDA_ERRORS):
                    runtime.graphDestroy(runtime.streamEndCapture(stream))
                raise
            graph = runtime.streamEndCapture(stream)
            try:
                ready = runtime.graphInstantiate(graph)
            finally:
                runtime.graphDestroy(graph)
            try:
                runtime.graphUpload(ready, stream)
            except BaseException:
                runtime.graphExecDestroy(ready)
                raise
            return int(ready)

    def replay(self, graph: int, stream: int) -> None:
        with self._current():
            runtime.graphLaunch(graph, stream)

    def destroy_graph(self, graph: int) -> None:
        with self._current():
            runtime.graphExecDestroy(graph)

    def launcher(
        self,
        function: int,
        shape: tuple[int, int, int],
        parameters: Sequence[bytes],
        stream: int,
        *,
        overlap: bool,
    ) -> Callable[[], None]:
        """A call that queues the kernel. `shape` is blocks, threads and bytes of shared memory."""
        # CuPy has no cuLaunchKernelEx, which is the only way to ask for overlap.
        config = bindings.CUlaunchConfig()
        config.gridDimX, config.blockDimX, config.sharedMemBytes = shape
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.hStream = bindings.CUstream(stream)
        if overlap:
            attribute = bindings.CUlaunchAttribute()
            attribute.id = OVERLAP
            attribute.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [attribute], 1
        handle = bindings.CUfunction(function)
        # The array keeps the bytes alive.
        pointers = (ctypes.c_char_p * len(parameters))(*parameters)

        def launch() -> None:
            with self._current():
                (status,) = bindings.cuLaunchKernelEx(config, handle, ctypes.addressof(pointers), 0)
            if status != bindings.CUresult.CUDA_SUCCESS:
                raise translated(int(status), status.name, self.card)

        return launch

    def multiplier(self, product: Product, stream: int) -> Callable[[], None]:
        """A call that queues the product. It must have run once before it is captured."""
        return partial(self._multiply, product, stream)

    def close(self) -> None:
        if blas := vars(self).pop("_blas", None):
            with self._current():
                blas.close()

    @cached_property
    def _blas(self) -> Blas:
        return Blas()

    def _multiply(self, product: Product, stream: int) -> None:
        with self._current():
            self._blas.multiply(product, stream)

    @contextmanager
    def _current(self) -> Iterator[None]:
        try:
            with _using(self.card.ordinal):
                yield
        except CUDA_ERRORS as error:
            raise translated(error.status, str(error), self.card) from error
