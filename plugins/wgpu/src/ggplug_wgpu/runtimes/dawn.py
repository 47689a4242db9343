"""Dawn, Chromium's runtime. It has the matrix units and a cache, and waits without polling."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import cache
from itertools import count
from typing import Any

from wgpudawn._lib import dawn_version, ffi, lib  # type: ignore[import-untyped]

from ggplug.backend import DeviceError, cache_folder
from ggplug_wgpu._native import MAPPED_WEIGHTS, Gpu, View
from ggplug_wgpu._settings import Adapter, Api, Feature, MatrixShape, Runtime, Settings
from ggplug_wgpu.runtimes.blob_cache import BlobCache

BACKENDS = {Api.VULKAN: lib.WGPUBackendType_Vulkan, Api.METAL: lib.WGPUBackendType_Metal}
SCALARS = {
    getattr(lib, f"WGPUSubgroupMatrixComponentType_{name.upper()}"): name
    for name in ("f32", "f16", "u32", "i32", "u8", "i8")
}
EXTENSIONS = {
    lib.WGPUFeatureName_Subgroups: "subgroups",
    lib.WGPUFeatureName_ChromiumExperimentalSubgroupMatrix: "chromium_experimental_subgroup_matrix",
}
# The analysis cannot see that a whole workgroup reads the same position or expert from a buffer.
NO_UNIFORMITY_ANALYSIS = "chromium_disable_uniformity_analysis"
# The guards that Dawn adds to a web page's kernels. Ours check the indices that are data.
UNGUARDED = (
    "disable_robustness",
    "disable_workgroup_init",
    "disable_polyfills_on_integer_div_and_mod",
)
FOREVER = 2**64 - 1
# The bindings leave out WGPUDawnCacheDeviceDescriptor. These are from Dawn's webgpu.h.
CACHE_DESCRIPTOR = 0x50007
CACHE_ARGUMENTS = "(size_t, uint8_t *, size_t, uint8_t *, void *, void *)"

_ignore_end = ffi.callback("WGPUQueueWorkDoneCallback", lambda *_: None)
# What holds the pages of each wrapped buffer. Dawn may use them for a while after its release.
_owners: dict[int, object] = {}
_owner_numbers = count(1)


@ffi.callback("WGPUCallback")  # type: ignore[untyped-decorator]
def _disown(key: Any) -> None:
    _owners.pop(int(ffi.cast("size_t", key)), None)


class _Toggles:
    """A link for a descriptor's chain, and the strings that must live as long as it does."""

    def __init__(self, on: Sequence[str], off: Sequence[str] = ()) -> None:
        self._names = [ffi.new("char[]", name.encode()) for name in (*on, *off)]
        self._list = ffi.new("char *[]", self._names)
        chain = ffi.NULL, lib.WGPUSType_DawnTogglesDescriptor
        fields = chain, len(on), self._list, len(off), self._list + len(on)
        self._descriptor = ffi.new("WGPUDawnTogglesDescriptor *", fields)
        self.link = ffi.addressof(self._descriptor.chain)


class _Caching:
    """A link for a device's chain, through which Dawn loads and stores what it compiles."""

    def __init__(self, following: Any) -> None:
        self._cache = BlobCache(cache_folder("dawn") / dawn_version)
        self._found = b""
        self._callbacks = load, store = (
            ffi.callback(f"size_t{CACHE_ARGUMENTS}", self._load),
            ffi.callback(f"void{CACHE_ARGUMENTS}", self._store),
        )
        # The chain, an empty isolation key, and each callback with its chain and its user's data.
        words = following, CACHE_DESCRIPTOR, 0, 0, *(0, load, 0, 0), *(0, store, 0, 0)
        self._descriptor = ffi.new("void *[]", [ffi.cast("void *", word) for word in words])
        self.link = ffi.cast("WGPUChainedStruct *", self._descriptor)

    def _load(self, key_size: int, key: Any, room: int, value: Any, *_: Any) -> int:
        """Dawn asks for the size and then for the bytes, which must not change in between."""
        if not value:
            self._found = self._cache.load(ffi.buffer(key, key_size)[:])
        elif room == len(self._found):
            ffi.memmove(value, self._found, room)
        return len(self._found)

    def _store(self, key_size: int, key: Any, size: int, value: Any, *_: Any) -> None:
        self._cache.store(ffi.buffer(key, key_size)[:], ffi.buffer(value, size)[:])


@cache
def _instance() -> Any:
    # Dawn calls a feature unsafe until the standard has it.
    toggles = _Toggles(["allow_unsafe_apis"])
    features = ffi.new("WGPUInstanceFeatureName[]", [lib.WGPUInstanceFeatureName_TimedWaitAny])
    return lib.wgpuCreateInstance(ffi.new("WGPUInstanceDescriptor *", (toggles.link, 1, features)))


class DawnGpu(Gpu):
    runtime, ffi, lib = Runtime.DAWN, ffi, lib

    def __init__(self, adapter: Adapter, settings: Settings) -> None:
        # Submissions and mappings that have not been waited for. Their numbers rise.
        self._futures: deque[int] = deque()
        super().__init__(adapter, settings)

    @classmethod
    def _enumerate(cls, api: Api, room: Any) -> int:
        toggles = _Toggles(["vulkan_enable_f16_on_nvidia"])
        wanted = {"nextInChain": toggles.link, "backendType": BACKENDS[api]}
        options = ffi.new("WGPURequestAdapterOptions *", wanted)
        return int(lib.wgpu_dawn_enumerate_adapters(_instance(), options, room, len(room)))

    @classmethod
    def _matrix_shapes(cls, adapter: Any) -> tuple[MatrixShape, ...]:
        if not lib.wgpuAdapterHasFeature(
            adapter, lib.WGPUFeatureName_ChromiumExperimentalSubgroupMatrix
        ):
            return ()
        listed = ffi.new("WGPUAdapterPropertiesSubgroupMatrixConfigs *")
        listed.chain.sType = lib.WGPUSType_AdapterPropertiesSubgroupMatrixConfigs
        info = ffi.new("WGPUAdapterInfo *", [ffi.addressof(listed.chain)])
        lib.wgpuAdapterGetInfo(adapter, info)
        shapes = tuple(
            MatrixShape(
                SCALARS[config.componentType],
                SCALARS[config.resultComponentType],
                config.M,
                config.N,
                config.K,
                (config.minSubgroupSize, config.maxSubgroupSize),
            )
            for config in listed.configs[0 : listed.configCount]
        )
        lib.wgpuAdapterPropertiesSubgroupMatrixConfigsFreeMembers(listed[0])
        lib.wgpuAdapterInfoFreeMembers(info[0])
        return shapes

    def _feature_codes(self) -> dict[Feature, list[int]]:
        subgroups, f16 = lib.WGPUFeatureName_Subgroups, lib.WGPUFeatureName_ShaderF16
        matrices = lib.WGPUFeatureName_ChromiumExperimentalSubgroupMatrix
        return {
            Feature.SUBGROUPS: [subgroups],
            Feature.F16: [f16],
            Feature.DOTS: [],
            Feature.MATRICES: [matrices, subgroups, f16],
        }

    def _open(self, adapter: Any, limits: Any, features: list[int], settings: Settings) -> Any:
        enabled = [EXTENSIONS[code] for code in features if code in EXTENSIONS]
        self._directive = f"enable {', '.join([*enabled, NO_UNIFORMITY_ANALYSIS])};\n"
        own = [lib.WGPUFeatureName_BufferMapExtendedUsages] * settings.unified_memory
        wrapping = lib.WGPUFeatureName_HostMappedPointer
        self.can_wrap = settings.unified_memory and bool(
            lib.wgpuAdapterHasFeature(adapter, wrapping)
        )
        own += [wrapping] * self.can_wrap
        # A monolithic cache is stored only on request, and whole.
        toggles = _Toggles(
            UNGUARDED, ["timestamp_quantization", "vulkan_monolithic_pipeline_cache"]
        )
        self._caching = _Caching(toggles.link)
        return self._request(adapter, limits, features + own, self._caching.link)

    def wrap(self, address: int, nbytes: int, owner: object) -> View:
        _owners[key := next(_owner_numbers)] = owner
        chain = ffi.NULL, lib.WGPUSType_BufferHostMappedPointer
        fields = chain, ffi.cast("void *", address), _disown, ffi.cast("void *", key)
        pages = ffi.new("WGPUBufferHostMappedPointer *", fields)
        link = ffi.addressof(pages.chain)
        try:
            return self._buffer(nbytes, usage=MAPPED_WEIGHTS, nextInChain=link)
        except DeviceError:
            _owners.pop(key, None)  # Dawn does not hand back pages that it refused.
            raise

    def _shader_module(self, source: str) -> Any:
        with self._describing(self._directive + source) as text:
            return lib.wgpuDeviceCreateShaderModule(self._device, text)

    def _tick_seconds(self) -> float:
        return 1e-9

    def _submit(self, commands: Any) -> int:
        lib.wgpuQueueSubmit(self._queue, 1, commands)
        self.check()
        self._request_later(lib.wgpuQueueOnSubmittedWorkDone, self._queue, callback=_ignore_end)
        return self._futures[-1]

    def _request_later(self, function: Callable[..., Any], *arguments: Any, callback: Any) -> None:
        # Otherwise a thread of Metal's might call into Python, even while that exits.
        in_wait = self._calling(callback, lib.WGPUCallbackMode_WaitAnyOnly)
        self._futures.append(function(*arguments, in_wait).id)

    def start_read(self, view: View, submission: int) -> int:
        super().start_read(view, submission)
        return self._futures[-1]

    def wait(self, submission: int | None = None) -> None:
        while self._futures and (submission is None or self._futures[0] <= submission):
            awaited = ffi.new("WGPUFutureWaitInfo *", [[self._futures[0]]])
            status = lib.wgpuInstanceWaitAny(_instance(), 1, awaited, FOREVER)
            if status != lib.WGPUWaitStatus_Success:
                self._lost = self._lost or "waiting for it failed"
            self._futures.popleft()

    def close(self) -> None:
        self.wait()  # The instance would keep what nobody waited for.
        super().close()
