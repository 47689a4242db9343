"""Every call into wgpu.

They go to its C interface, which halves the host's time for a dispatch, and gives each API an
instance of its own, where the Python classes have one for the whole process.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from wgpu import BufferUsage, MapMode, ShaderStage  # type: ignore[import-untyped]
from wgpu.backends.wgpu_native import ffi, lib  # type: ignore[import-untyped]

from ggplug.backend import DeviceError, DeviceLost, OutOfMemory, Unavailable
from ggplug.graph import Array
from ggplug_wgpu._settings import Adapter, Api, Feature

# What the kernels need of an adapter.
LIMITS = {
    "maxComputeWorkgroupStorageSize": 32_768,
    "maxComputeInvocationsPerWorkgroup": 256,
    "maxComputeWorkgroupSizeX": 256,
    "maxStorageBuffersPerShaderStage": 15,
    "maxImmediateSize": 128,
}
# wgpu turns packed dots into plain arithmetic where the driver lacks them.
OPTIONAL = {
    Feature.SUBGROUPS: lib.WGPUNativeFeature_Subgroup,
    Feature.F16: lib.WGPUFeatureName_ShaderF16,
}
# cffi cannot read the header's flags: WGPUInstanceBackend and WGPUShaderRuntimeChecks.
BACKENDS = {Api.VULKAN: 1, Api.METAL: 4}
NO_CHECKS = 0
LOSS = "device is lost"
_COPIED = BufferUsage.COPY_SRC | BufferUsage.COPY_DST
STORAGE = BufferUsage.STORAGE | _COPIED
SHARED_WEIGHTS = STORAGE | BufferUsage.MAP_WRITE
SHARED_RESULTS = STORAGE | BufferUsage.MAP_READ
READBACK = BufferUsage.MAP_READ | BufferUsage.COPY_DST
TIMESTAMPS = BufferUsage.QUERY_RESOLVE | _COPIED


@dataclass(frozen=True, eq=False)
class Handle:
    """An object of wgpu's. It lives on after `release` for as long as queued work uses it."""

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


def _text(view: Any) -> str:
    return ffi.unpack(view.data, view.length).decode(errors="replace") if view.length else ""


@cache
def _adapter_pointers(api: Api) -> list[Any]:
    extras = ffi.new("WGPUInstanceExtras *")
    extras.chain.sType = lib.WGPUSType_InstanceExtras
    extras.backends = BACKENDS[api]
    instance = lib.wgpuCreateInstance(
        ffi.new("WGPUInstanceDescriptor *", [ffi.addressof(extras.chain)])
    )
    found = ffi.new(
        "WGPUAdapter[]", lib.wgpuInstanceEnumerateAdapters(instance, ffi.NULL, ffi.NULL)
    )
    lib.wgpuInstanceEnumerateAdapters(instance, ffi.NULL, found)
    return list(found)


def list_adapters(api: Api) -> list[Adapter]:
    found, info = [], ffi.new("WGPUAdapterInfo *")
    for index, pointer in enumerate(_adapter_pointers(api)):
        lib.wgpuAdapterGetInfo(pointer, info)
        names = _text(info.device), _text(info.description)
        found.append(Adapter(api, index, *names, info.vendorID, info.deviceID))
        lib.wgpuAdapterInfoFreeMembers(info[0])
    return found


class Gpu:
    """An open adapter and its one queue. It is for one thread at a time."""

    def __init__(self, adapter: Adapter, unified_memory: bool) -> None:
        self.name = adapter.name
        pointer, limits = _adapter_pointers(adapter.api)[adapter.index], ffi.new("WGPULimits *")
        lib.wgpuAdapterGetLimits(pointer, limits)
        for name, needed in LIMITS.items():
            if getattr(limits, name) < needed:
                raise Unavailable(
                    f"{self.name} has a {name} of {getattr(limits, name)}, not {needed}",
                    "Update its driver, or use -dev cpu.",
                )
        limits.maxImmediateSize = LIMITS["maxImmediateSize"]
        self.binding_bytes: int = min(limits.maxStorageBufferBindingSize, limits.maxBufferSize)
        self.grid_width: int = limits.maxComputeWorkgroupsPerDimension

        optional = [*OPTIONAL.values(), lib.WGPUFeatureName_TimestampQuery]
        present = [feature for feature in optional if lib.wgpuAdapterHasFeature(pointer, feature)]
        self.lacks = {feature for feature, code in OPTIONAL.items() if code not in present}
        self.has_timestamps = lib.WGPUFeatureName_TimestampQuery in present
        present += [lib.WGPUNativeFeature_Immediates]
        present += [lib.WGPUNativeFeature_MappablePrimaryBuffers] * unified_memory
        self._errors: list[DeviceError] = []
        self._lost: str | None = None
        self._device = self._request(pointer, limits, present)
        self._queue = lib.wgpuDeviceGetQueue(self._device)

    def _request(self, adapter: Any, limits: Any, features: list[int]) -> Any:
        answers = []

        def answered(status: int, device: Any, message: Any, *_: Any) -> None:
            answers.append((device, _text(message)))

        def lost(device: Any, reason: int, message: Any, *_: Any) -> None:
            self._lost = _text(message)

        def failed(device: Any, kind: int, message: Any, *_: Any) -> None:
            # A call that meets a lost device reports a validation error, before `lost` is called.
            if LOSS in _text(message).lower():
                self._lost = self._lost or LOSS
            error = OutOfMemory if kind == lib.WGPUErrorType_OutOfMemory else DeviceError
            remedy = (
                "Lower -c or -ngl." if error is OutOfMemory else "Try -dev cpu, and report this."
            )
            self._errors.append(error(f"{self.name}: {_text(message).strip()}\n{remedy}"))

        on_answer = ffi.callback("WGPURequestDeviceCallback", answered)
        self._on_loss = ffi.callback("WGPUDeviceLostCallback", lost)
        self._on_error = ffi.callback("WGPUUncapturedErrorCallback", failed)
        self._on_map = ffi.callback("WGPUBufferMapCallback", self._mapped)
        codes = ffi.new("WGPUFeatureName[]", features)
        wanted = ffi.new("WGPUDeviceDescriptor *", {"requiredLimits": limits})
        wanted.requiredFeatureCount, wanted.requiredFeatures = len(codes), codes
        wanted.deviceLostCallbackInfo = _calling(self._on_loss)
        wanted.uncapturedErrorCallbackInfo.callback = self._on_error
        lib.wgpuAdapterRequestDevice(adapter, wanted, _calling(on_answer))
        ((device, message),) = answers
        if not device:
            raise Unavailable(f"{self.name} did not open: {message}", "Update its driver.")
        return device

    def close(self) -> None:
        lib.wgpuQueueRelease(self._queue)
        lib.wgpuDeviceRelease(self._device)

    def check(self) -> None:
        """Raises what wgpu has reported. It would end the process if broken work were submitted."""
        errors, self._errors = self._errors, []
        if self._lost is not None:
            raise DeviceLost(f"{self.name} stopped working ({self._lost}); load the model again")
        if errors:
            raise errors[0]

    def _made(self, pointer: Any, release: Callable[[Any], None]) -> Handle:
        if self._errors or self._lost is not None:
            release(pointer)
            self.check()
        return Handle(pointer, release)

    def buffer(self, nbytes: int, usage: int) -> View:
        wanted = {"usage": usage, "size": nbytes, "mappedAtCreation": usage == SHARED_WEIGHTS}
        made = lib.wgpuDeviceCreateBuffer(self._device, ffi.new("WGPUBufferDescriptor *", wanted))
        return View(self._made(made, lib.wgpuBufferRelease), 0, nbytes)

    def layout(self, writable: dict[int, bool]) -> Handle:
        """A bind group layout, from each binding's number and whether it is written."""
        entries = ffi.new("WGPUBindGroupLayoutEntry[]", len(writable))
        kinds = (lib.WGPUBufferBindingType_ReadOnlyStorage, lib.WGPUBufferBindingType_Storage)
        for entry, (number, writes) in zip(entries, writable.items(), strict=True):
            entry.binding, entry.visibility = number, ShaderStage.COMPUTE
            entry.buffer.type = kinds[writes]
        wanted = ffi.new("WGPUBindGroupLayoutDescriptor *", {"entries": entries})
        wanted.entryCount = len(entries)
        made = lib.wgpuDeviceCreateBindGroupLayout(self._device, wanted)
        return self._made(made, lib.wgpuBindGroupLayoutRelease)

    def pipeline(self, source: str, layout: Handle, immediate_bytes: int) -> Handle:
        code = ffi.from_buffer(source.encode())
        wgsl = ffi.new("WGPUShaderSourceWGSL *", {"code": (code, len(code))})
        wgsl.chain.sType = lib.WGPUSType_ShaderSourceWGSL
        text = ffi.new("WGPUShaderModuleDescriptor *", [ffi.addressof(wgsl.chain)])
        groups = ffi.new("WGPUBindGroupLayout[]", [layout.pointer])
        shape = ffi.new("WGPUPipelineLayoutDescriptor *", {"bindGroupLayouts": groups})
        shape.bindGroupLayoutCount, shape.immediateSize = 1, immediate_bytes
        wanted, entry = ffi.new("WGPUComputePipelineDescriptor *"), ffi.from_buffer(b"main")
        wanted.compute.entryPoint = entry, len(entry)
        with ExitStack() as parts:
            # wgpu's own checks keep loops from unrolling. Kernels check the indices that are data.
            wanted.compute.module = lib.wgpuDeviceCreateShaderModuleTrusted(
                self._device, text, NO_CHECKS
            )
            parts.callback(lib.wgpuShaderModuleRelease, wanted.compute.module)
            wanted.layout = lib.wgpuDeviceCreatePipelineLayout(self._device, shape)
            parts.callback(lib.wgpuPipelineLayoutRelease, wanted.layout)
            made = lib.wgpuDeviceCreateComputePipeline(self._device, wanted)
        return self._made(made, lib.wgpuComputePipelineRelease)

    def bind_group(self, layout: Handle, views: dict[int, View]) -> Handle:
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
        encoder = lib.wgpuDeviceCreateCommandEncoder(self._device, ffi.NULL)
        if dispatches:
            _compute_pass(encoder, dispatches, ffi.NULL)
        return self._with_copies(encoder, copies)

    def _with_copies(self, encoder: Any, copies: Sequence[tuple[View, View]]) -> Handle:
        for (source, start, nbytes), (target, offset, _) in copies:
            ends = source.pointer, start, target.pointer, offset
            lib.wgpuCommandEncoderCopyBufferToBuffer(encoder, *ends, nbytes)
        return self._made(encoder, lib.wgpuCommandEncoderRelease)

    def time(self, dispatches: Sequence[Dispatch]) -> list[float]:
        """Runs one submission's dispatches, and gives the seconds that each took."""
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
                _compute_pass(encoder, [dispatch], timed)
            target = stamps.buffer.pointer
            lib.wgpuCommandEncoderResolveQuerySet(encoder, queries, 0, count, target, 0)
            self.submit(self._with_copies(encoder, [(stamps, readable)]))
            ticks = self.read([readable])[0].view(np.int64)
        tick = lib.wgpuQueueGetTimestampPeriod(self._queue) * 1e-9
        return [float(count) * tick for count in ticks[1::2] - ticks[::2]]

    def submit(self, encoder: Handle) -> int:
        """Queues and releases the commands, after earlier writes. Gives a number for `wait`."""
        with ExitStack() as owned:
            owned.callback(encoder.release)
            self.check()
            commands = lib.wgpuCommandEncoderFinish(encoder.pointer, ffi.NULL)
            owned.callback(lib.wgpuCommandBufferRelease, commands)
            self.check()
            listed = ffi.new("WGPUCommandBuffer[]", [commands])
            return int(lib.wgpuQueueSubmitForIndex(self._queue, 1, listed))

    def wait(self, submission: int | None = None) -> None:
        """Waits until that submission has ended, or all of them."""
        if self._lost is None:
            last = ffi.NULL if submission is None else ffi.new("WGPUSubmissionIndex *", submission)
            lib.wgpuDevicePoll(self._device, True, last)

    def write(self, target: View, data: Array) -> None:
        """Writes through a staging buffer, ahead of the next submission."""
        start = target.buffer.pointer, target.offset
        lib.wgpuQueueWriteBuffer(self._queue, *start, ffi.from_buffer(data), data.nbytes)

    @contextmanager
    def filling(self, new: View) -> Iterator[Array]:
        """The bytes of a new SHARED_WEIGHTS buffer."""
        try:
            start = lib.wgpuBufferGetMappedRange(new.buffer.pointer, 0, new.nbytes)
            yield np.frombuffer(ffi.buffer(start, new.nbytes), np.uint8)
        finally:
            lib.wgpuBufferUnmap(new.buffer.pointer)

    def read(self, views: Sequence[View]) -> list[Array]:
        """Waits for the queue, then copies bytes out of buffers that the host can map."""
        ends: dict[Handle, int] = {}
        for view in views:
            ends[view.buffer] = max(ends.get(view.buffer, 0), view.offset + view.nbytes)
        # Submitting while a buffer is mapped ends the process, so unmap even on an interrupt.
        with ExitStack() as mapped:
            for buffer, end in ends.items():
                mapped.callback(lib.wgpuBufferUnmap, buffer.pointer)
                lib.wgpuBufferMapAsync(buffer.pointer, MapMode.READ, 0, end, _calling(self._on_map))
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

    def _mapped(self, status: int, message: Any, *_: Any) -> None:
        if status == lib.WGPUMapAsyncStatus_Error:
            self._lost = _text(message)


def _calling(callback: Any) -> dict[str, Any]:
    return {"mode": lib.WGPUCallbackMode_AllowSpontaneous, "callback": callback}


def _compute_pass(encoder: Any, dispatches: Sequence[Dispatch], descriptor: Any) -> None:
    work = lib.wgpuCommandEncoderBeginComputePass(encoder, descriptor)
    for pipeline, bind_group, immediates, (width, height) in dispatches:
        lib.wgpuComputePassEncoderSetPipeline(work, pipeline.pointer)
        lib.wgpuComputePassEncoderSetBindGroup(work, 0, bind_group.pointer, 0, ffi.NULL)
        lib.wgpuComputePassEncoderSetImmediates(work, 0, immediates, len(immediates))
        lib.wgpuComputePassEncoderDispatchWorkgroups(work, width, height, 1)
    lib.wgpuComputePassEncoderEnd(work)
    lib.wgpuComputePassEncoderRelease(work)
