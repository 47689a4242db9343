"""Every call into WebGPU's C interface. `runtimes/` has what differs between its two libraries."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from enum import Enum
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ggplug.backend import DeviceError, DeviceLost, OutOfMemory, Unavailable
from ggplug.graph import Array
from ggplug_wgpu._settings import Adapter, Api, Feature, MatrixShape, Runtime, Settings

# The most that Dawn gives a kernel on Metal. Devices are opened with no more, so that every runtime
# refuses a kernel that would fail there.
BINDING_LIMITS = {"maxStorageBuffersPerShaderStage": 10, "maxImmediateSize": 64}
# What the kernels need of an adapter.
LIMITS = {
    "maxComputeWorkgroupStorageSize": 32_768,
    "maxComputeInvocationsPerWorkgroup": 256,
    "maxComputeWorkgroupSizeX": 256,
    **BINDING_LIMITS,
}
LOSS = "device is lost"
# Flags of webgpu.h. The first two are both usages of a buffer and modes of mapping one.
_MAP_READ, _MAP_WRITE, _COPY_SOURCE, _COPY_TARGET = 0x1, 0x2, 0x4, 0x8
_UNIFORM, _STORAGE, _QUERY_RESOLVE = 0x40, 0x80, 0x200
_COMPUTE_STAGE = 0x4
STORAGE = _STORAGE | _COPY_SOURCE | _COPY_TARGET
UNIFORM = _UNIFORM | _COPY_TARGET
SHARED_WEIGHTS = STORAGE | _MAP_WRITE
SHARED_RESULTS = STORAGE | _MAP_READ
MAPPED_WEIGHTS = _STORAGE
READBACK = _MAP_READ | _COPY_TARGET
TIMESTAMPS = _QUERY_RESOLVE | _COPY_SOURCE | _COPY_TARGET


class Access(Enum):
    """How a kernel uses a binding. The values are webgpu.h's names."""

    UNIFORM = "Uniform"
    READ = "ReadOnlyStorage"
    WRITE = "Storage"


@dataclass(frozen=True, eq=False)
class Handle:
    """An object of the runtime's. It lives on after `release` while queued work uses it."""

    pointer: Any
    _release: Callable[[Any], None]

    def release(self) -> None:
        self._release(self.pointer)


class View(NamedTuple):
    """A run of bytes in a buffer."""

    buffer: Handle
    offset: int
    nbytes: int

    def part(self, offset: int, nbytes: int) -> "View":
        return View(self.buffer, self.offset + offset, nbytes)


class Dispatch(NamedTuple):
    pipeline: Handle
    bind_group: Handle
    immediates: bytes
    grid: tuple[int, int]


class Gpu(ABC):
    """An open adapter and its one queue. It is for one thread at a time."""

    runtime: ClassVar[Runtime]
    ffi: ClassVar[Any]
    lib: ClassVar[Any]
    can_wrap = False

    @classmethod
    def adapters(cls, api: Api) -> list[Adapter]:
        found, info = [], cls.ffi.new("WGPUAdapterInfo *")
        with cls._adapter_pointers(api) as pointers:
            for index, pointer in enumerate(pointers):
                cls.lib.wgpuAdapterGetInfo(pointer, info)
                names = cls._text(info.device), cls._text(info.description)
                identity = *names, info.vendorID, info.deviceID
                shapes = cls._matrix_shapes(pointer)
                found.append(Adapter(api, index, *identity, cls.runtime, shapes))
                cls.lib.wgpuAdapterInfoFreeMembers(info[0])
        return found

    @classmethod
    @contextmanager
    def _adapter_pointers(cls, api: Api) -> Iterator[list[Any]]:
        """New ones each time, since one of Dawn's opens only once."""
        room = cls.ffi.new("WGPUAdapter[]", cls._enumerate(api, cls.ffi.new("WGPUAdapter[]", 0)))
        cls._enumerate(api, room)
        pointers = [pointer for pointer in room if pointer]
        try:
            yield pointers
        finally:
            for pointer in pointers:
                cls.lib.wgpuAdapterRelease(pointer)

    def __init__(self, adapter: Adapter, settings: Settings) -> None:
        """Opens it with those of the settings' features that it has."""
        self.name = adapter.name
        self._errors: list[DeviceError] = []
        self._lost: str | None = None
        lib = self.lib
        with self._adapter_pointers(adapter.api) as pointers:
            pointer = pointers[adapter.index]
            limits = self._limits(pointer)
            self.binding_bytes: int = min(limits.maxStorageBufferBindingSize, limits.maxBufferSize)
            self.grid_width: int = limits.maxComputeWorkgroupsPerDimension
            # Both runtimes turn packed dots into plain arithmetic where the driver lacks them.
            present = {
                feature: codes
                for feature, codes in self._feature_codes().items()
                if feature in settings.features
                and all(lib.wgpuAdapterHasFeature(pointer, code) for code in codes)
            }
            self.features = frozenset(present)
            timestamps = lib.WGPUFeatureName_TimestampQuery
            self.has_timestamps = bool(lib.wgpuAdapterHasFeature(pointer, timestamps))
            codes = sorted(set().union(*present.values(), [timestamps] * self.has_timestamps))
            self._device = self._open(pointer, limits, codes, settings)
        self._queue = lib.wgpuDeviceGetQueue(self._device)

    @classmethod
    @abstractmethod
    def _enumerate(cls, api: Api, room: Any) -> int:
        """Fills an array with the adapters, unless it is empty. Gives their number."""

    @classmethod
    def _matrix_shapes(cls, adapter: Any) -> tuple[MatrixShape, ...]:
        return ()

    @abstractmethod
    def _feature_codes(self) -> dict[Feature, list[int]]:
        """What to ask of an adapter for each feature that the runtime has."""

    @abstractmethod
    def _open(self, adapter: Any, limits: Any, features: list[int], settings: Settings) -> Any:
        """Calls `_request`, with what the runtime adds."""

    @abstractmethod
    def _shader_module(self, source: str) -> Any: ...

    @abstractmethod
    def _tick_seconds(self) -> float:
        """The unit of timestamps."""

    @abstractmethod
    def _submit(self, commands: Any) -> int: ...

    def _request_later(self, function: Callable[..., Any], *arguments: Any, callback: Any) -> None:
        """Calls a function whose callback is to have been called by the end of a `wait` for all."""
        function(*arguments, self._calling(callback))

    @abstractmethod
    def wait(self, submission: int | None = None) -> None:
        """Waits until that submission has ended, or all of them."""

    def _limits(self, adapter: Any) -> Any:
        limits = self.ffi.new("WGPULimits *")
        self.lib.wgpuAdapterGetLimits(adapter, limits)
        for name, needed in LIMITS.items():
            if getattr(limits, name) < needed:
                raise Unavailable(
                    f"{self.name} has a {name} of {getattr(limits, name)}, not {needed}",
                    "Update its driver, or use -dev cpu.",
                )
        for name, most in BINDING_LIMITS.items():
            setattr(limits, name, most)
        return limits

    def _request(self, adapter: Any, limits: Any, features: list[int], chain: Any) -> Any:
        ffi, lib = self.ffi, self.lib
        answers = []

        def answered(status: int, device: Any, message: Any, *_: Any) -> None:
            answers.append((device, self._text(message)))

        def lost(device: Any, reason: int, message: Any, *_: Any) -> None:
            self._lost = self._text(message)

        def failed(device: Any, kind: int, message: Any, *_: Any) -> None:
            # A call that meets a lost device reports a validation error, before `lost` is called.
            if LOSS in self._text(message).lower():
                self._lost = self._lost or LOSS
            error = OutOfMemory if kind == lib.WGPUErrorType_OutOfMemory else DeviceError
            remedy = (
                "Lower -c or -ngl." if error is OutOfMemory else "Try -dev cpu, and report this."
            )
            self._errors.append(error(f"{self.name}: {self._text(message).strip()}\n{remedy}"))

        on_answer = ffi.callback("WGPURequestDeviceCallback", answered)
        self._on_loss = ffi.callback("WGPUDeviceLostCallback", lost)
        self._on_error = ffi.callback("WGPUUncapturedErrorCallback", failed)
        self._on_map = ffi.callback("WGPUBufferMapCallback", self._mapped)
        codes = ffi.new("WGPUFeatureName[]", features)
        wanted = ffi.new("WGPUDeviceDescriptor *", {"nextInChain": chain, "requiredLimits": limits})
        wanted.requiredFeatureCount, wanted.requiredFeatures = len(codes), codes
        wanted.deviceLostCallbackInfo = self._calling(self._on_loss)
        wanted.uncapturedErrorCallbackInfo.callback = self._on_error
        lib.wgpuAdapterRequestDevice(adapter, wanted, self._calling(on_answer))
        ((device, message),) = answers
        if not device:
            raise Unavailable(f"{self.name} did not open: {message}", "Update its driver.")
        return device

    def close(self) -> None:
        self.lib.wgpuQueueRelease(self._queue)
        self.lib.wgpuDeviceRelease(self._device)

    def check(self) -> None:
        """Raises what has been reported. wgpu would end the process on submitting broken work."""
        errors, self._errors = self._errors, []
        if self._lost is not None:
            raise DeviceLost(f"{self.name} stopped working ({self._lost}); load the model again")
        if errors:
            # Left in the list, it would be in a cycle with its frames, and keep a file mapped.
            raise errors.pop(0)

    def lose(self, cause: str) -> None:
        """Raises `DeviceLost`, as all later calls will."""
        self._lost = self._lost or cause
        self.check()

    def _made(self, pointer: Any, release: Callable[[Any], None]) -> Handle:
        if self._errors or self._lost is not None:
            if pointer:
                release(pointer)
            self.check()
        return Handle(pointer, release)

    def buffer(self, nbytes: int, usage: int) -> View:
        return self._buffer(nbytes, usage=usage, mappedAtCreation=usage == SHARED_WEIGHTS)

    def _buffer(self, nbytes: int, **fields: Any) -> View:
        wanted = self.ffi.new("WGPUBufferDescriptor *", {"size": nbytes, **fields})
        made = self.lib.wgpuDeviceCreateBuffer(self._device, wanted)
        return View(self._made(made, self.lib.wgpuBufferRelease), 0, nbytes)

    def wrap(self, address: int, nbytes: int, owner: object) -> View:
        """A read-only buffer of the host's pages, if it `can_wrap`. It keeps their owner alive."""
        raise NotImplementedError

    def layout(self, accesses: Mapping[int, Access]) -> Handle:
        """A bind group layout, from each binding's number and use."""
        ffi, lib = self.ffi, self.lib
        entries = ffi.new("WGPUBindGroupLayoutEntry[]", len(accesses))
        for entry, (number, access) in zip(entries, accesses.items(), strict=True):
            entry.binding, entry.visibility = number, _COMPUTE_STAGE
            entry.buffer.type = getattr(lib, f"WGPUBufferBindingType_{access.value}")
        wanted = ffi.new("WGPUBindGroupLayoutDescriptor *", {"entries": entries})
        wanted.entryCount = len(entries)
        made = lib.wgpuDeviceCreateBindGroupLayout(self._device, wanted)
        return self._made(made, lib.wgpuBindGroupLayoutRelease)

    def pipeline(self, source: str, layout: Handle, immediate_bytes: int) -> Handle:
        ffi, lib = self.ffi, self.lib
        groups = ffi.new("WGPUBindGroupLayout[]", [layout.pointer])
        shape = ffi.new("WGPUPipelineLayoutDescriptor *", {"bindGroupLayouts": groups})
        shape.bindGroupLayoutCount, shape.immediateSize = 1, immediate_bytes
        wanted, entry = ffi.new("WGPUComputePipelineDescriptor *"), ffi.from_buffer(b"main")
        wanted.compute.entryPoint = entry, len(entry)
        with ExitStack() as parts:
            wanted.compute.module = self._shader_module(source)
            parts.callback(lib.wgpuShaderModuleRelease, wanted.compute.module)
            wanted.layout = lib.wgpuDeviceCreatePipelineLayout(self._device, shape)
            parts.callback(lib.wgpuPipelineLayoutRelease, wanted.layout)
            made = lib.wgpuDeviceCreateComputePipeline(self._device, wanted)
        return self._made(made, lib.wgpuComputePipelineRelease)

    @contextmanager
    def _describing(self, source: str) -> Iterator[Any]:
        """A shader module's descriptor, and the life of what it points to."""
        ffi, lib = self.ffi, self.lib
        code = ffi.from_buffer(source.encode())
        wgsl = ffi.new("WGPUShaderSourceWGSL *", {"code": (code, len(code))})
        wgsl.chain.sType = lib.WGPUSType_ShaderSourceWGSL
        yield ffi.new("WGPUShaderModuleDescriptor *", [ffi.addressof(wgsl.chain)])

    def bind_group(self, layout: Handle, views: dict[int, View]) -> Handle:
        ffi, lib = self.ffi, self.lib
        fields = [
            (ffi.NULL, number, view.buffer.pointer, *view[1:]) for number, view in views.items()
        ]
        entries = ffi.new("WGPUBindGroupEntry[]", fields)
        wanted = ffi.new("WGPUBindGroupDescriptor *", {"layout": layout.pointer})
        wanted.entryCount, wanted.entries = len(entries), entries
        made = lib.wgpuDeviceCreateBindGroup(self._device, wanted)
        return self._made(made, lib.wgpuBindGroupRelease)

    def encode(
        self, dispatches: Sequence[Dispatch], copies: Sequence[tuple[View, View]] = ()
    ) -> Handle:
        """An encoder with one submission's commands: dispatches, then copies from a source to a
        target.

        Only `submit` finishes it. wgpu never frees a command buffer that was not submitted, nor the
        buffers and the device that it holds.
        """
        encoder = self.lib.wgpuDeviceCreateCommandEncoder(self._device, self.ffi.NULL)
        if dispatches:
            self._compute_pass(encoder, dispatches, self.ffi.NULL)
        return self._with_copies(encoder, copies)

    def _with_copies(self, encoder: Any, copies: Sequence[tuple[View, View]]) -> Handle:
        for (source, start, nbytes), (target, offset, _) in copies:
            ends = source.pointer, start, target.pointer, offset
            self.lib.wgpuCommandEncoderCopyBufferToBuffer(encoder, *ends, nbytes)
        return self._made(encoder, self.lib.wgpuCommandEncoderRelease)

    def time(self, dispatches: Sequence[Dispatch]) -> list[float]:
        """Runs one submission's dispatches, and gives the seconds that each took."""
        ffi, lib = self.ffi, self.lib
        count = 2 * len(dispatches)
        wanted = ffi.new("WGPUQuerySetDescriptor *", {"type": lib.WGPUQueryType_Timestamp})
        wanted.count = count
        with ExitStack() as owned:
            queries = lib.wgpuDeviceCreateQuerySet(self._device, wanted)
            owned.callback(lib.wgpuQuerySetRelease, queries)
            stamps, readable = (self.buffer(8 * count, usage) for usage in (TIMESTAMPS, READBACK))
            for view in (stamps, readable):
                owned.callback(view.buffer.release)
            encoder = lib.wgpuDeviceCreateCommandEncoder(self._device, ffi.NULL)
            for i, dispatch in enumerate(dispatches):
                writes = ffi.new("WGPUPassTimestampWrites *", (ffi.NULL, queries, 2 * i, 2 * i + 1))
                timed = ffi.new("WGPUComputePassDescriptor *", {"timestampWrites": writes})
                self._compute_pass(encoder, [dispatch], timed)
            target = stamps.buffer.pointer
            lib.wgpuCommandEncoderResolveQuerySet(encoder, queries, 0, count, target, 0)
            self.submit(self._with_copies(encoder, [(stamps, readable)]))
            ticks = self.read([readable])[0].view(np.int64)
        tick = self._tick_seconds()
        return [float(count) * tick for count in ticks[1::2] - ticks[::2]]

    def submit(self, encoder: Handle) -> int:
        """Queues and releases the commands, after earlier writes. Gives a number for `wait`."""
        ffi, lib = self.ffi, self.lib
        with ExitStack() as owned:
            owned.callback(encoder.release)
            self.check()
            commands = lib.wgpuCommandEncoderFinish(encoder.pointer, ffi.NULL)
            owned.callback(lib.wgpuCommandBufferRelease, commands)
            self.check()
            return self._submit(ffi.new("WGPUCommandBuffer[]", [commands]))

    def write(self, target: View, data: Array) -> None:
        """Writes through a staging buffer, ahead of the next submission."""
        start = target.buffer.pointer, target.offset
        self.lib.wgpuQueueWriteBuffer(self._queue, *start, self.ffi.from_buffer(data), data.nbytes)

    @contextmanager
    def filling(self, new: View) -> Iterator[Array]:
        """The bytes of a new SHARED_WEIGHTS buffer."""
        try:
            start = self.lib.wgpuBufferGetMappedRange(new.buffer.pointer, 0, new.nbytes)
            yield np.frombuffer(self.ffi.buffer(start, new.nbytes), np.uint8)
        finally:
            self.lib.wgpuBufferUnmap(new.buffer.pointer)

    def read(self, views: Sequence[View]) -> list[Array]:
        """Waits for the queue, then copies bytes out of buffers that the host can map."""
        ffi, lib = self.ffi, self.lib
        ends: dict[Handle, int] = {}
        for view in views:
            ends[view.buffer] = max(ends.get(view.buffer, 0), view.offset + view.nbytes)
        # Submitting while a buffer is mapped ends the process, so unmap even on an interrupt.
        with ExitStack() as mapped:
            for buffer, end in ends.items():
                mapped.callback(lib.wgpuBufferUnmap, buffer.pointer)
                span = buffer.pointer, _MAP_READ, 0, end
                self._request_later(lib.wgpuBufferMapAsync, *span, callback=self._on_map)
            self.wait()
            self.check()
            starts = {
                end: lib.wgpuBufferGetConstMappedRange(end.pointer, 0, ends[end]) for end in ends
            }
            data = {
                end: np.frombuffer(ffi.buffer(starts[end], ends[end]), np.uint8) for end in ends
            }
            return [
                data[view.buffer][view.offset : view.offset + view.nbytes].copy() for view in views
            ]

    def start_read(self, view: View, submission: int) -> int:
        """Maps the start of a buffer once that submission has filled it, whatever is queued later.

        Gives a number for `finish_read`. No submission may use the buffer until `unmap`.
        """
        span = view.buffer.pointer, _MAP_READ, 0, view.nbytes
        self._request_later(self.lib.wgpuBufferMapAsync, *span, callback=self._on_map)
        return submission

    def finish_read(self, view: View, number: int) -> Array:
        self.check()  # The buffers of a lost device may have been freed.
        self.wait(number)
        self.check()
        start = self.lib.wgpuBufferGetConstMappedRange(view.buffer.pointer, 0, view.nbytes)
        return np.frombuffer(self.ffi.buffer(start, view.nbytes), np.uint8).copy()

    def unmap(self, view: View) -> None:
        self.lib.wgpuBufferUnmap(view.buffer.pointer)

    def _mapped(self, status: int, message: Any, *_: Any) -> None:
        if status == self.lib.WGPUMapAsyncStatus_Error:
            self._lost = self._text(message)

    def _calling(self, callback: Any, mode: int | None = None) -> tuple[Any, ...]:
        # Dawn's bindings leave rubbish in any field that is not named, if a struct goes by value.
        null = self.ffi.NULL
        return null, mode or self.lib.WGPUCallbackMode_AllowSpontaneous, callback, null, null

    @classmethod
    def _text(cls, view: Any) -> str:
        data: bytes = cls.ffi.unpack(view.data, view.length) if view.length else b""
        return data.decode(errors="replace")

    def _compute_pass(self, encoder: Any, dispatches: Sequence[Dispatch], descriptor: Any) -> None:
        ffi, lib = self.ffi, self.lib
        work = lib.wgpuCommandEncoderBeginComputePass(encoder, descriptor)
        for pipeline, bind_group, immediates, (width, height) in dispatches:
            lib.wgpuComputePassEncoderSetPipeline(work, pipeline.pointer)
            lib.wgpuComputePassEncoderSetBindGroup(work, 0, bind_group.pointer, 0, ffi.NULL)
            lib.wgpuComputePassEncoderSetImmediates(work, 0, immediates, len(immediates))
            lib.wgpuComputePassEncoderDispatchWorkgroups(work, width, height, 1)
        lib.wgpuComputePassEncoderEnd(work)
        lib.wgpuComputePassEncoderRelease(work)
