"""Tries the fast kernels the first time that a GPU and its driver are seen."""

import json
import logging
import platform
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version

from ggplug.backend import DeviceError, find_fault
from ggplug_wgpu._cache import digest, folder
from ggplug_wgpu._device import WgpuDevice
from ggplug_wgpu._probes import matvec_probe, prefill_probe
from ggplug_wgpu._settings import Adapter, Feature
from ggplug_wgpu.runtimes import PACKAGES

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
    key = digest(seen, sorted(offered), settings.tuning, settings.subgroup_size)
    path = folder() / f"{key}.json"
    try:
        wrong = frozenset(map(Feature, json.loads(path.read_bytes())["wrong"]))
    except (OSError, ValueError, KeyError, TypeError):
        wrong = offered - _find_sound(device, adapter)
        # Without a place to keep the verdict, or after half a write, the test runs again.
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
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
            graph, inputs = prefill_probe(tokens) if tokens > 1 else matvec_probe()
            if fault := find_fault(device, graph, [inputs]):
                return fault
    finally:
        device.use(tuning=tuning)
    return None
