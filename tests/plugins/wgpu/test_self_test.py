"""A driver that gets a fast kernel wrong loses that feature, once, with a notice."""

from contextlib import closing
from dataclasses import replace

import pytest

from ggplug.backend import DeviceError
from ggplug_wgpu import Feature, Settings, Tuning, open_device
from plugins.wgpu.fixtures import error_share
from plugins.wgpu.stand_ins import SHUFFLE

SETTINGS = Settings(2**30, tuning=Tuning(busy_groups=8))
FAULTS = {
    Feature.SUBGROUPS: (SHUFFLE, "return value;"),
    Feature.DOTS: ("dot4I8Packed(a.w, b.w)", "0"),
    Feature.F16: ("enable f16;", "a driver that refuses to compile"),
}


@pytest.fixture(autouse=True)
def verdicts(adapter, tmp_path, monkeypatch):
    """A folder for this test alone. The driver's cache stays shared."""
    monkeypatch.setattr("platformdirs.user_cache_path", lambda *_, **__: tmp_path)
    return tmp_path


def opened(adapter):
    """The features that a new device has, and whether it ran the self-test."""
    with closing(open_device(adapter, SETTINGS)) as device:
        return device.settings.features, device.counters()["runs"] > 0


def test_it_runs_once_for_a_device_and_driver(adapter, verdicts, caplog):
    assert opened(adapter) == (set(FAULTS), True)
    assert opened(adapter) == (set(FAULTS), False)
    (verdict,) = verdicts.rglob("*.json")
    verdict.write_text('{"wrong": ["sub')
    assert opened(adapter) == (set(FAULTS), True)
    assert opened(replace(adapter, driver="a newer one")) == (set(FAULTS), True)
    assert not caplog.records


def test_it_needs_no_writable_cache(adapter, verdicts):
    (verdicts / "wgpu-1").write_text("a file where the folder would be")
    assert opened(adapter) == (set(FAULTS), True)


@pytest.mark.parametrize(
    "feature", [Feature.SUBGROUPS, Feature.F16, pytest.param(Feature.DOTS, marks=pytest.mark.slow)]
)
def test_the_plain_kernel_replaces_a_wrong_one(adapter, edit_kernels, caplog, feature):
    edit_kernels(lambda source: source.replace(*FAULTS[feature]))
    with closing(open_device(adapter, SETTINGS)) as device:
        assert device.allocated() == 0
        assert error_share(device, "matmul_add/q8_0/n=53,k=288,t=1+0+5+29,addend=bias") <= 1
    assert opened(adapter) == (set(FAULTS) - {feature}, False)
    first, second = caplog.messages
    assert first == second
    assert f"gives wrong results with {feature}, so slower kernels" in first


def test_a_device_that_is_always_wrong_is_not_used(adapter, edit_kernels, verdicts):
    edit_kernels(lambda source: source.replace("before + value;", "before - value;"))
    with pytest.raises(DeviceError, match="even with the plainest kernels: norm_project is wrong"):
        opened(adapter)
    assert not list(verdicts.rglob("*.json"))
