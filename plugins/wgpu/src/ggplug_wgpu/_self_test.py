"""Tries the fast kernels the first time that a GPU and its driver are seen."""

import hashlib
import json
import logging
import platform
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import version

import numpy as np
import platformdirs

from ggplug.backend import DeviceError, find_fault
from ggplug.graph import Array, Builder, DType, Extent, Graph, KVCache, Tensor, Weight, ops
from ggplug_wgpu._device import WgpuDevice
from ggplug_wgpu._settings import Adapter, Feature
from ggplug_wgpu.runtimes import PACKAGES

FORMAT_VERSION = 1
WIDTH = 128

log = logging.getLogger("ggplug")


def sound_features(device: WgpuDevice, adapter: Adapter) -> frozenset[Feature]:
    """Those of the device's features that give right results."""
    settings, offered = device.settings, device.settings.features
    # On a Mac, the driver is a part of the system.
    driver = adapter.driver or platform.release()
    runtime = adapter.runtime, version(PACKAGES[adapter.runtime])
    seen = (adapter.api, adapter.name, driver, version("ggplug-wgpu"), *runtime)
    key = repr((seen, sorted(offered), settings.tuning, settings.subgroup_size))
    folder = platformdirs.user_cache_path("ggplug", appauthor=False) / f"wgpu-{FORMAT_VERSION}"
    path = folder / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
    try:
        wrong = frozenset(map(Feature, json.loads(path.read_bytes())["wrong"]))
    except (OSError, ValueError, KeyError, TypeError):
        wrong = offered - _find_sound(device, adapter)
        # Without a place to keep the verdict, or after half a write, the test runs again.
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps({"adapter": seen, "wrong": sorted(wrong)}), encoding="utf-8")
    if wrong:
        log.warning(
            "%s gives wrong results with %s, so slower kernels take their place; a newer driver "
            "may cure it, and deleting %s repeats the test",
            adapter.name,
            " and ".join(sorted(wrong)),
            path,
        )
    return offered - wrong


def _find_sound(device: WgpuDevice, adapter: Adapter) -> frozenset[Feature]:
    offered, sound = device.settings.features, frozenset[Feature]()
    if not _fault(device, offered):
        return offered
    if fault := _fault(device, sound):
        raise DeviceError(
            f"{adapter.name} fails its self-test even with the plainest kernels: {fault}; "
            "update its driver, or use -dev cpu"
        )
    for feature in sorted(offered):
        if not _fault(device, sound | {feature}):
            sound |= {feature}
    return sound


def _fault(device: WgpuDevice, features: frozenset[Feature]) -> str | None:
    device.use(features)
    for graph, inputs in _probes(device.settings.tuning.matvec_tokens + 1):
        if fault := find_fault(device, graph, [inputs]):
            return fault
    return None


def _probes(many: int) -> Iterator[tuple[Graph, dict[Tensor, Array]]]:
    """A mat-vec, an int8 GEMM, an f16 GEMM and attention, which together use every feature."""
    rng = np.random.default_rng(0)
    blocks = rng.integers(256, size=(WIDTH * WIDTH // 32, DType.Q8_0.block_bytes), dtype=np.uint8)
    blocks[:, :2] = np.array([1e-3], np.float16).view(np.uint8)
    halves = (rng.standard_normal((WIDTH, WIDTH)) * WIDTH**-0.5).astype(np.float16)
    quantized = Weight("quantized", DType.Q8_0, (WIDTH, WIDTH), blocks.tobytes())
    norm = Weight.from_floats("norm", rng.uniform(0.5, 1, WIDTH))
    x = Tensor("x", DType.F32, Extent.TOKENS, (WIDTH,))
    positions, sequences = (Tensor(name, DType.I32, Extent.TOKENS) for name in ("at", "sequences"))
    addresses = positions, sequences, Tensor("table", DType.I32, Extent.SEQUENCES, (1,))
    for tokens in (1, many):
        g = Builder()
        outputs = [g(ops.NormProject(x, norm, 1e-5, (quantized,)))]
        inputs: dict[Tensor, Array] = {x: rng.standard_normal((tokens, WIDTH), np.float32)}
        if tokens > 1:
            cache = KVCache("cache", 1, 32, 1, WIDTH, WIDTH)
            outputs.append(
                g(ops.Matmul(x, Weight("f16", DType.F16, halves.shape, halves.tobytes())))
            )
            g.add(ops.KVWrite(cache, outputs[1], x, *addresses))
            outputs.append(g(ops.Attention(cache, x, *addresses, WIDTH**-0.5)))
            indices = np.arange(tokens) % 32, np.zeros(tokens), np.zeros((1, 1))
            inputs |= zip(addresses, (index.astype(np.int32) for index in indices), strict=True)
        yield g.finish(*outputs), inputs
