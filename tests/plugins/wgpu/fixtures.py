"""What the tests of the three packages share. Each folder's conftest imports it."""

from contextlib import ExitStack, suppress
from dataclasses import replace

import numpy as np
import pytest

from ggplug.backend import Unavailable
from ggplug_conformance.cases import all_cases
from ggplug_conformance.rig import Rig
from ggplug_conformance.scenario import Run, graph_of
from ggplug_conformance.trial import Trial
from ggplug_wgpu import Runtime, Settings, Tuning
from plugins.wgpu.stand_ins import editing_sources, vulkan_adapter, with_emulated_subgroups


@pytest.fixture(autouse=True)
def cache_home(tmp_path_factory, monkeypatch):
    """The driver's compiled kernels and the self-test's verdicts never reach the user's cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "wgpu-cache"))


both_runtimes = pytest.mark.parametrize("runtime", Runtime)
on_dawn = pytest.mark.parametrize("runtime", [Runtime.DAWN])
# Only Dawn refuses a range that is bound twice, but it does not accept every driver.
on_the_strictest = pytest.mark.parametrize("runtime", ["strictest"])


@pytest.fixture
def runtime():
    return Runtime.WGPU


@pytest.fixture
def adapter(cache_home, runtime):
    if runtime == "strictest":
        with suppress(Unavailable):
            return vulkan_adapter(Runtime.DAWN)
        runtime = Runtime.WGPU
    try:
        return vulkan_adapter(runtime)
    except Unavailable as problem:
        pytest.skip(problem.reason)


@pytest.fixture
def edit_kernels(adapter, monkeypatch):
    def editing(edit):
        monkeypatch.setattr("ggplug_wgpu._native.Gpu.pipeline", editing_sources(edit))

    return editing


@pytest.fixture
def gpu(adapter, edit_kernels):
    """Opens a device with some settings changed, and without the self-test."""
    from ggplug_wgpu._device import WgpuDevice

    edit_kernels(with_emulated_subgroups)
    with ExitStack() as owned:

        def opened(settings=None, **changes):
            usual = settings or Settings(2**30, tuning=Tuning(busy_groups=8))
            device = WgpuDevice(adapter, replace(usual, **changes))
            owned.callback(device.close)
            return device

        yield opened


def error_share(device, case):
    """Runs a case of the conformance suite. Gives the largest share of a tolerance that it used."""
    return all_cases()[case].run(Trial(None, device, np.random.default_rng(0))).error


def results(device, op, inputs):
    run = Run(graph_of(op), inputs)
    with Rig(device, [run]) as rig:
        return list(rig.play()[0].values())
