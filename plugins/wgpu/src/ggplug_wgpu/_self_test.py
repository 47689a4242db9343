"""Tries the fast kernels the first time that a GPU and its driver are seen."""

import hashlib
import json
import logging
import platform
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version

import numpy as np
import platformdirs

from ggplug.backend import DeviceError, find_fault
from ggplug.graph import Array, Builder, DType, Extent, Graph, KVCache, Tensor, Weight, ops
from ggplug_wgpu._device import WgpuDevice
from ggplug_wgpu._layout import PAGE, ceil_div
from ggplug_wgpu._settings import Adapter, Feature
from ggplug_wgpu.runtimes import PACKAGES

FORMAT_VERSION = 1
WIDTH = 128
# Enough tokens to reach every subgroup of a matrix kernel, and several pages.
LONG = 137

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
    tuning = device.settings.tuning
    counts = [1, tuning.matvec_tokens + 1, *[LONG] * (Feature.MATRICES in features)]
    try:
        for tokens in counts:
            # The long probe takes the largest tiles, which it is too small for on a real GPU.
            busy_groups = 1 if tokens == LONG else tuning.busy_groups
            device.use(features=features, tuning=replace(tuning, busy_groups=busy_groups))
            graph, inputs = _probe(tokens)
            if fault := find_fault(device, graph, [inputs]):
                return fault
    finally:
        device.use(tuning=tuning)
    return None


def quantized_weight(rows: int, width: int) -> Weight:
    """Random, and the same at each call."""
    shape = rows * width // 32, DType.Q8_0.block_bytes
    blocks = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    blocks[:, :2] = np.array([1e-3], np.float16).view(np.uint8)
    return Weight("quantized", DType.Q8_0, (rows, width), blocks.tobytes())


def _probe(tokens: int) -> tuple[Graph, dict[Tensor, Array]]:
    """A product with quants, and for several tokens one with f16 weights, and attention."""
    rng, g = np.random.default_rng(0), Builder()
    norm = Weight.from_floats("norm", rng.uniform(0.5, 1, WIDTH))
    x = Tensor("x", DType.F32, Extent.TOKENS, (WIDTH,))
    outputs = [g(ops.NormProject(x, norm, 1e-5, (quantized_weight(WIDTH, WIDTH),)))]
    inputs: dict[Tensor, Array] = {x: rng.standard_normal((tokens, WIDTH), np.float32)}
    if tokens > 1:
        halves = (rng.standard_normal((WIDTH, WIDTH)) * WIDTH**-0.5).astype(np.float16)
        keys = g(ops.Matmul(x, Weight("f16", DType.F16, halves.shape, halves.tobytes())))
        pages = ceil_div(tokens, PAGE)
        cache = KVCache("cache", pages, PAGE, 1, WIDTH, WIDTH)
        addresses = (
            Tensor("positions", DType.I32, Extent.TOKENS),
            Tensor("sequences", DType.I32, Extent.TOKENS),
            Tensor("table", DType.I32, Extent.SEQUENCES, (pages,)),
        )
        g.add(ops.KVWrite(cache, keys, x, *addresses))
        # Scores spread so widely that a later page often has a far higher one.
        outputs += [keys, g(ops.Attention(cache, x, *addresses, 4 * WIDTH**-0.5))]
        # With a second sequence in the table, the short probe keeps to the plain attention.
        indices = np.arange(tokens), np.zeros(tokens), np.tile(np.arange(pages), (2, 1))
        inputs |= zip(addresses, (index.astype(np.int32) for index in indices), strict=True)
    return g.finish(*outputs), inputs
