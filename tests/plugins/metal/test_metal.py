"""The Metal plugin, as far as it can be run without a Mac."""

import platform
import re
import sys
from pathlib import Path

import pytest

import ggplug_wgpu
from ggplug.backend import DeviceKind, InputError, Memory, Unavailable
from ggplug.backend.discovery import discover
from ggplug_metal import _apple, ggplug_backend
from ggplug_wgpu import Adapter, Api, Feature
from plugins.wgpu.fixtures import error_share

GIB = 2**30


@pytest.fixture
def pretend(monkeypatch):
    def pretending(system, machine):
        monkeypatch.setattr(sys, "platform", system)
        monkeypatch.setattr(platform, "machine", lambda: machine)

    return pretending


@pytest.fixture
def mac(pretend, monkeypatch):
    """The adapters of a Mac with 24 GiB. Opening gives the settings."""
    pretend("darwin", "arm64")
    found = [Adapter(Api.METAL, 0, "Apple M2", "", 0, 0)]
    monkeypatch.setattr(_apple, "adapters", lambda api, runtime: found if api is Api.METAL else [])
    monkeypatch.setattr(_apple, "host_memory", lambda: Memory(24 * GIB, 20 * GIB, is_host=True))
    monkeypatch.setattr(_apple, "open_device", lambda adapter, settings: settings)
    return found


def test_both_plugins_load_together():
    assert {"metal", "vulkan"} <= {it.name for it in discover() if it.backend}


@pytest.mark.parametrize(
    ("system", "machine", "words"),
    [("linux", "aarch64", "only on macOS.*ggplug.vulkan"), ("darwin", "x86_64", "arm64 Python")],
)
def test_elsewhere_it_says_why(pretend, system, machine, words):
    pretend(system, machine)
    with pytest.raises(Unavailable, match=words):
        ggplug_backend().devices({})
    with pytest.raises(Unavailable, match=words):
        ggplug_backend().open(0, {})


def test_a_mac_gets_unified_memory_within_a_budget(mac):
    (info,) = ggplug_backend().devices({})
    assert (info.description, info.kind) == ("Apple M2", DeviceKind.GPU)
    assert info.memory == Memory(16 * GIB, 16 * GIB, is_host=True)
    settings = ggplug_backend().open(0, {})
    assert (settings.memory, settings.unified_memory, settings.subgroup_size) == (
        16 * GIB,
        True,
        32,
    )
    assert settings.features == set(Feature) - {Feature.DOTS}
    assert ggplug_backend().open(0, {"metal_features": "none"}).features == set()
    with pytest.raises(InputError, match="not 'all'"):
        ggplug_backend().devices({"metal_features": "all"})


def test_a_mac_without_a_gpu_says_so(mac):
    mac.clear()
    with pytest.raises(Unavailable, match="Metal offers no GPU"):
        ggplug_backend().devices({})


@pytest.mark.parametrize(
    ("total", "free", "expected"), [(24, 5, (16, 5)), (36, 36, (24, 24)), (64, 60, (48, 48))]
)
def test_the_budget_leaves_the_system_room(total, free, expected):
    budget = _apple.budget(Memory(total * GIB, free * GIB))
    assert (budget.total / GIB, budget.free / GIB) == expected


def test_single_values_in_workgroup_memory_are_atomic():
    """Apple's compiler loads a plain one ahead of its barrier, which lavapipe cannot show."""
    files = Path(ggplug_wgpu.__file__).parent.rglob("*.wgsl")
    source = "".join(it.read_text(encoding="utf-8") for it in files)
    assert set(re.findall(r"var<workgroup> \w+: (\w+)", source)) == {"array", "atomic"}


def test_its_settings_give_right_results_on_vulkan(gpu):
    assert error_share(gpu(_apple.settings(None)), "norm_glu/q8_0/n=53,k=288,t=1+0+5+29") <= 1
