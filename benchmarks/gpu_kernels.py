"""Compiles what the checks need on an H100 or H200, and copies it to the folder given.

It needs NVRTC and no card. A module that it misses is compiled on first use, as ever.
"""

import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ggplug._progress import progress_bar
from ggplug.scheduler import make_plan
from ggplug_conformance.cases import all_cases, select
from ggplug_conformance.scenario import Scenario, limits_of
from ggplug_conformance.trial import Finding, Trial
from ggplug_cuda import _self_test
from ggplug_cuda._cards import Card
from ggplug_cuda._device import CudaDevice
from ggplug_cuda._driver import Gpu
from ggplug_cuda._kernels import cache_folder, image_path, images
from ggplug_cuda._settings import Feature, Settings
from ggplug_cuda._steps import Module
from gpu_checks import PATHS, PRODUCTS

HOPPER = Card(0, "Hopper", 90, 132, 227 << 10, 50 << 20, 80 << 30, 80 << 30, 13000)


class IdleGpu:
    """Enough for a device that only plans."""

    card = HOPPER

    def __getattr__(self, name: str) -> Any:
        return lambda *arguments: 0


@dataclass(frozen=True)
class PlannedTrial(Trial):
    """Plans a scenario as a trial would, and runs nothing."""

    modules: list[Module] = field(default_factory=list)

    def check(self, scenario: Scenario) -> Finding:
        assert isinstance(self.device, CudaDevice)
        for runs in (scenario.checked, scenario.runs):
            for graph in dict.fromkeys(run.graph for run in runs):
                limits = limits_of([run for run in runs if run.graph == graph])
                (stage,) = make_plan(graph, {"cuda": self.device}, limits).stages
                self.modules.extend(self.device.modules(stage.parts))
        return Finding()

    check_placed = check


def modules(ids: list[str], options: dict[str, Any]) -> Iterator[Module]:
    device = CudaDevice(IdleGpu(), Settings.parse(options), {})
    trial = PlannedTrial(None, device, np.random.default_rng(0))
    for id in ids:
        # The other contracts, and the cases with NaN, drive the device with op cases' kernels.
        if id.count("/") > 1 and not id.endswith("values=nan"):
            all_cases()[id].run(trial)
    yield from trial.modules


def main(target: Path) -> None:
    gpu = Gpu(HOPPER)
    wanted = [*_self_test.modules(gpu, list(Feature)), *modules(select("full"), {})]
    for path, flags in PATHS.items():
        options = {"cuda_path": path, "cuda_wgmma": "--no-cuda-wgmma" not in flags}
        wanted += modules(select("quick", PRODUCTS), options)
    with progress_bar(f"Compiling with {gpu.compiler}", True) as report:
        compiled = images(gpu, list(dict.fromkeys(wanted)), report)
    folder = target / "ggplug" / cache_folder().name / "kernels"
    folder.mkdir(parents=True)
    for module in compiled:
        shutil.copy(image_path(gpu, module), folder)
    print(f"{len(compiled)} CUDA modules")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
