"""On unified memory, Dawn reads weights in their file, if they lie there as the kernels want."""

import gc
import os
from dataclasses import replace

import numpy as np
import psutil
import pytest

import ggplug
from ggplug.backend import DeviceError, ModelError, WeightSet
from ggplug.graph import DType, FileRange, Weight, ops
from ggplug_conformance.rig import Rig
from ggplug_conformance.scenario import Run, graph_of
from ggplug_wgpu import Runtime, Settings, Tuning
from plugins.wgpu.fixtures import both_runtimes, error_share, on_dawn
from support.operands import floats, weight

# GGUF aligns a weight to 32 bytes, and a binding needs up to 256.
HEADER = 96


def is_mapped(path):
    return str(path) in {region.path for region in psutil.Process().memory_maps()}


@pytest.fixture
def mapping(gpu, tmp_path, monkeypatch):
    """Opens a device that puts each matrix in one file, and reads it from there if it can."""
    from ggplug_wgpu._device import WgpuDevice

    path, load, mapped = tmp_path / "weights", WgpuDevice.load, []

    def through_the_file(device, weights):
        stored = {}
        with path.open("wb") as file:
            for own in weights.uses:
                file.write(bytes(HEADER + -file.tell() % 32))
                stored[own] = replace(own, source=FileRange(str(path), file.tell()))
                file.write(own.read().tobytes())
        paged = frozenset(filter(device.can_page, stored.values()))
        mapped.extend(paged)
        held = load(device, WeightSet(dict.fromkeys(stored.values(), ()), paged))
        held.shards = {own: held.shards[twin] for own, twin in stored.items()}
        return held

    monkeypatch.setattr(WgpuDevice, "load", through_the_file)

    def opened(**changes):
        device = gpu(unified_memory=True, **changes)
        if not device._queue.gpu.can_wrap:
            pytest.skip("the driver cannot use the host's pages")
        return device

    return opened, path, mapped


@on_dawn
@pytest.mark.parametrize(
    ("case", "binding_bytes"),
    [
        ("lookup/q4_k/n=101,k=768,t=1+0+70", 2**15),
        ("norm_project/q4_k/n=70+23+23,k=768,t=1+0+5+29", 2**30),
    ],
)
def test_ops_are_right_on_mapped_weights(mapping, case, binding_bytes):
    opened, path, mapped = mapping
    device = opened(binding_bytes=binding_bytes)
    device.max_arena_bytes = None
    assert error_share(device, case) <= 1
    assert mapped
    assert device.allocated() == 0
    device.close()
    assert not is_mapped(path)
    assert str(path) not in {file.path for file in psutil.Process().open_files()}


@on_dawn
def test_a_model_is_mapped_by_default_if_it_can_be(adapter, tiny_model, monkeypatch, request):
    from ggplug_wgpu.runtimes.dawn import DawnGpu

    gc.disable()  # The file must be let go at once, and not when a cycle is next collected.
    request.addfinalizer(gc.enable)
    settings = Settings(2**30, frozenset(), Tuning(busy_groups=8), unified_memory=True)
    monkeypatch.setattr("ggplug_vulkan._adapters.settings_for", lambda *_: settings)
    options = {"device": "vulkan:0", "vulkan_runtime": "dawn", "context": 64}

    def logits(mode, maps):
        with ggplug.load(tiny_model, load_mode=mode, **options) as model:
            assert is_mapped(tiny_model) == maps
            return model.logits([5])

    copied = logits("none", False)
    for mode in ("auto", "mmap"):
        np.testing.assert_array_equal(logits(mode, True), copied)

    # Dawn refuses bytes that do not start on a page.
    wrap = DawnGpu.wrap
    monkeypatch.setattr(DawnGpu, "wrap", lambda gpu, start, *rest: wrap(gpu, start + 1, *rest))
    np.testing.assert_array_equal(logits("auto", False), copied)
    with pytest.raises(DeviceError):
        logits("mmap", True)


@both_runtimes
@pytest.mark.parametrize("unified", [False, True])
def test_only_the_kernels_own_layout_is_mapped(gpu, runtime, unified):
    device = gpu(unified_memory=unified)

    def pages(dtype, shape=(4, 256), offset=32):
        return device.can_page(Weight("w", dtype, shape, FileRange("file", offset)))

    expected = {DType.F16, DType.Q4_K, DType.Q5_K} if unified and runtime is Runtime.DAWN else set()
    assert (
        set(filter(pages, [DType.F16, DType.Q8_0, DType.Q4_K, DType.Q5_K, DType.Q6_K])) == expected
    )
    assert not any(
        [pages(DType.F16, (4, 40)), pages(DType.F32, (256,)), pages(DType.F16, offset=8)]
    )


@on_dawn
@pytest.mark.parametrize(
    "change", [lambda path: os.truncate(path, 10), lambda path: os.utime(path, (1, 1))]
)
def test_a_file_that_changes_is_an_error(mapping, change):
    opened, path, _ = mapping
    run = Run(
        graph_of(ops.Matmul(floats(64), weight(64, 64))), {floats(64): np.ones((1, 64), np.float32)}
    )
    with Rig(opened(), [run]) as rig:
        _, (executable,) = rig._compiled[run.graph]
        ticket = executable.run(run.inputs, run.live, run.graph.outputs)
        rig.play()
        change(path)
        for use in (ticket.result, rig.play):
            with pytest.raises(ModelError, match="has changed while it was mapped"):
                use()
