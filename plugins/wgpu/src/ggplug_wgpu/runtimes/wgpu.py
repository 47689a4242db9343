"""wgpu-native, the default runtime.

Its C interface halves the host's time for a dispatch, and gives each API an instance of its own,
where its Python classes have one for the whole process.
"""

from functools import cache
from typing import Any

from wgpu.backends.wgpu_native import ffi, lib  # type: ignore[import-untyped]

from ggplug_wgpu._native import Gpu
from ggplug_wgpu._settings import Api, Feature, Runtime, Settings

# cffi cannot read the header's flags: WGPUInstanceBackend and WGPUShaderRuntimeChecks.
BACKENDS = {Api.VULKAN: 1, Api.METAL: 4}
NO_CHECKS = 0


@cache
def _instance(api: Api) -> Any:
    extras = ffi.new("WGPUInstanceExtras *")
    extras.chain.sType = lib.WGPUSType_InstanceExtras
    extras.backends = BACKENDS[api]
    return lib.wgpuCreateInstance(
        ffi.new("WGPUInstanceDescriptor *", [ffi.addressof(extras.chain)])
    )


class WgpuGpu(Gpu):
    runtime, ffi, lib = Runtime.WGPU, ffi, lib

    @classmethod
    def _enumerate(cls, api: Api, room: Any) -> int:
        found = room if len(room) else ffi.NULL
        return int(lib.wgpuInstanceEnumerateAdapters(_instance(api), ffi.NULL, found))

    def _feature_codes(self) -> dict[Feature, list[int]]:
        return {
            Feature.SUBGROUPS: [lib.WGPUNativeFeature_Subgroup],
            Feature.F16: [lib.WGPUFeatureName_ShaderF16],
            Feature.DOTS: [],
        }

    def _open(self, adapter: Any, limits: Any, features: list[int], settings: Settings) -> Any:
        own = [lib.WGPUNativeFeature_Immediates]
        own += [lib.WGPUNativeFeature_MappablePrimaryBuffers] * settings.unified_memory
        return self._request(adapter, limits, features + own, ffi.NULL)

    def _shader_module(self, source: str) -> Any:
        # wgpu's own checks keep loops from unrolling. Kernels check the indices that are data.
        with self._describing(source) as text:
            return lib.wgpuDeviceCreateShaderModuleTrusted(self._device, text, NO_CHECKS)

    def _tick_seconds(self) -> float:
        return float(lib.wgpuQueueGetTimestampPeriod(self._queue)) * 1e-9

    def _submit(self, commands: Any) -> int:
        return int(lib.wgpuQueueSubmitForIndex(self._queue, 1, commands))

    def wait(self, submission: int | None = None) -> None:
        if self._lost is None:
            last = ffi.NULL if submission is None else ffi.new("WGPUSubmissionIndex *", submission)
            lib.wgpuDevicePoll(self._device, True, last)
