"""Tries every feature against NumPy, the first time that a card and its driver are seen."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ggplug.backend import DeviceError, DeviceLost, find_fault, write_whole
from ggplug_cuda._device import CudaDevice
from ggplug_cuda._kernels import cache_folder, images, short_hash, sources_hash
from ggplug_cuda._lowering import modules_of
from ggplug_cuda._merging import merged_launches
from ggplug_cuda._plans import plan_for
from ggplug_cuda._probes import probes
from ggplug_cuda._scope import Scope
from ggplug_cuda._settings import Feature, Settings
from ggplug_cuda._steps import Module

if TYPE_CHECKING:
    from ggplug_cuda._driver import Gpu

# CUDA reports only the CUDA version that a driver supports, not the driver's release.
DRIVER_RELEASE = Path("/sys/module/nvidia/version")

log = logging.getLogger("ggplug")


def open_tested(gpu: "Gpu", settings: Settings) -> CudaDevice:
    """Opens a card without the features that it gets wrong."""
    verdicts = tested(gpu, settings.features)
    if wrong := [
        feature for feature in verdicts if feature in settings.features and verdicts[feature]
    ]:
        log.warning(
            "%s gives wrong results with %s, so slower kernels take their place; a newer driver "
            "may cure it, and deleting %s repeats the test",
            gpu.card.name,
            " and ".join(wrong),
            verdict_path(gpu),
        )
    sound = replace(settings, features=settings.features.difference(wrong))
    return CudaDevice(gpu, sound, plan_for(gpu.card).read())


def tested(gpu: "Gpu", wanted: frozenset[Feature]) -> dict[Feature, str | None]:
    """Each feature's fault, or None. Only those that have no stored verdict are tried."""
    path = verdict_path(gpu)
    stored = _read(path)
    verdicts = stored or {}
    untried = [feature for feature in _offered(gpu, wanted) if feature not in verdicts]
    if stored is not None and not untried:
        return verdicts
    log.warning("testing %s and its driver, which is done once", gpu.card.name)
    images(gpu, list(dict.fromkeys(modules(gpu, untried))), lambda done, total: None)
    if fault := _fault(gpu, frozenset(), None):
        raise DeviceError(
            f"{gpu.card.name} fails its self-test even with the plainest kernels: {fault}; "
            "update its driver, or use -dev cpu"
        )
    try:
        for feature in untried:
            sound = frozenset(other for other in wanted if verdicts.get(other, "untried") is None)
            try:
                verdicts[feature] = _fault(gpu, sound | {feature}, feature)
            except DeviceLost as error:
                verdicts[feature] = str(error)
                raise DeviceLost(f"{error}. The next start will do without {feature}") from error
    finally:
        with suppress(OSError):  # Without a place for the verdicts, the test runs again.
            write_whole(path, json.dumps({"card": gpu.card.name, "faults": verdicts}).encode())
    return verdicts


def verdict_path(gpu: "Gpu") -> Path:
    card, release = gpu.card, b""
    with suppress(OSError):
        release = DRIVER_RELEASE.read_bytes()
    hardware = (card.name, card.architecture, card.multiprocessors, card.driver_version, release)
    return (
        cache_folder() / "self-tests" / f"{short_hash(hardware, gpu.compiler, sources_hash())}.json"
    )


def modules(gpu: "Gpu", features: Sequence[Feature]) -> Iterator[Module]:
    """What the test compiles, if it finds no fault."""
    for count, feature in enumerate((None, *features)):
        for graph, runs, path in probes(feature):
            settings = Settings(frozenset(features[:count]), path=path)
            capacity = {tensor.rows: len(array) for tensor, array in runs[0].items()}
            scope = Scope(gpu.card, settings, {}, capacity)
            yield from (module for node in graph.nodes for module in modules_of(node, scope))
            yield from (launch.module for _, launch in merged_launches(graph.nodes, scope))


def _offered(gpu: "Gpu", wanted: frozenset[Feature]) -> list[Feature]:
    has = {Feature.WGMMA: gpu.card.has_wgmma, Feature.OVERLAP: gpu.card.can_overlap}
    return [feature for feature in Feature if feature in wanted and has.get(feature, True)]


def _read(path: Path) -> dict[Feature, str | None] | None:
    try:
        faults = json.loads(path.read_bytes())["faults"]
        return {Feature(name): fault for name, fault in faults.items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def _fault(gpu: "Gpu", features: frozenset[Feature], on_trial: Feature | None) -> str | None:
    for graph, runs, path in probes(on_trial):
        with closing(CudaDevice(gpu, Settings(features, path=path), {})) as device:
            if fault := find_fault(device, graph, runs):
                return fault
    return None
