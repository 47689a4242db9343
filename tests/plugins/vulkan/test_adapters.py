"""Which GPU comes first, how much memory it offers, and how it is tuned."""

import struct
from dataclasses import replace

import pytest

from ggplug.backend import DeviceKind, InputError, Memory, Unavailable
from ggplug_vulkan import _adapters, _loader, ggplug_backend
from ggplug_vulkan._adapters import AMD, INTEL, MESA, NVIDIA, TUNINGS, settings_for
from ggplug_vulkan._loader import RESERVE_BYTES, Kind, PhysicalDevice, usable_memory
from ggplug_wgpu import Adapter, Api, Feature
from plugins.wgpu.fixtures import error_share

GIB = 2**30
CARD = PhysicalDevice("card", Kind.DISCRETE, AMD, 1, Memory(8 * GIB, 7 * GIB), has_fast_dots=True)
BUILT_IN = replace(CARD, name="built in", kind=Kind.INTEGRATED, vendor_id=INTEL)
SOFTWARE = replace(CARD, name="llvmpipe", kind=Kind.SOFTWARE, vendor_id=MESA)


@pytest.fixture
def machine(monkeypatch):
    """Software, a built-in GPU and two identical cards. Opening gives the adapter."""
    gpus = [SOFTWARE, CARD, BUILT_IN, CARD]
    known = [Adapter(Api.VULKAN, i, it.name, "", it.vendor_id, 1) for i, it in enumerate(gpus)]
    monkeypatch.setattr(_adapters, "physical_devices", lambda: gpus)
    monkeypatch.setattr(_adapters, "adapters", lambda api, runtime: known)
    monkeypatch.setattr(_adapters, "open_device", lambda adapter, settings: adapter)
    return known


def test_discrete_cards_come_first_and_each_index_opens_its_own(machine):
    listed = ggplug_backend().devices({})
    assert [it.description for it in listed[:3]] == ["card, discrete"] * 2 + [
        "built in, integrated"
    ]
    assert [it.kind for it in listed] == [DeviceKind.GPU] * 3 + [DeviceKind.SOFTWARE]
    assert [ggplug_backend().open(i, {}).index for i in range(4)] == [1, 3, 2, 0]


def test_a_driver_that_wgpu_rejects_is_named(machine):
    del machine[2]
    with pytest.raises(Unavailable, match="does not accept the Vulkan driver of built in"):
        ggplug_backend().open(2, {})


def test_features_follow_the_gpu_unless_they_are_given(machine):
    slow = replace(CARD, has_fast_dots=False)
    assert settings_for(CARD, None).features == set(Feature)
    assert settings_for(slow, None).features == set(Feature) - {Feature.DOTS}
    assert settings_for(slow, "Dots, f16").features == {Feature.DOTS, Feature.F16}
    assert settings_for(CARD, "none").features == set()
    with pytest.raises(
        InputError, match="a comma list of subgroups, f16, dots, matrices, not 'fp16'"
    ):
        ggplug_backend().devices({"vulkan_features": "fp16"})


def test_an_unknown_vendor_gets_the_shortest_submissions():
    def work(gpu):
        return settings_for(gpu, None).tuning.submission_work

    assert work(replace(BUILT_IN, vendor_id=1)) < work(BUILT_IN) < work(CARD)


def test_the_number_of_cores_sets_the_work_that_fills_a_card():
    small, large = (settings_for(replace(CARD, cores=it), None).tuning for it in (20, 120))
    assert large.busy_groups == 6 * small.busy_groups


def heaps(*rows):
    """Vulkan's memory properties and budgets, from each heap's size, flags, budget and use."""
    sizes, flags, budgets, uses = (
        [*column, *[0] * (16 - len(rows))] for column in zip(*rows, strict=True)
    )
    listed = [it for pair in zip(sizes, flags, strict=True) for it in pair]
    properties = struct.pack("IP" + "I64I" + "I" + "QI" * 16, *[0] * 67, len(rows), *listed)
    return properties, struct.pack("IP32Q", 0, 0, *budgets, *uses)


@pytest.mark.parametrize(
    ("budget", "used", "free"),
    [(7 * GIB, GIB, 6 * GIB - RESERVE_BYTES), (0, 0, 8 * GIB - RESERVE_BYTES), (GIB, GIB, 0)],
    ids=["in use", "no budget extension", "full"],
)
def test_a_card_offers_what_is_left_of_its_own_heap(budget, used, free):
    given = heaps((GIB // 4, 1, 0, 0), (32 * GIB, 0, 0, 0), (8 * GIB, 1, budget, used))
    assert usable_memory(Kind.DISCRETE, *given) == Memory(8 * GIB, free)


def test_a_built_in_gpu_shares_the_hosts_memory(monkeypatch):
    monkeypatch.setattr(_loader, "host_memory", lambda: Memory(16 * GIB, 3 * GIB, is_host=True))
    memory = usable_memory(Kind.INTEGRATED, *heaps((8 * GIB, 1, 0, 0)))
    assert memory == Memory(8 * GIB, 3 * GIB, is_host=True)


def test_the_loader_and_wgpu_describe_the_same_device(adapter):
    known = [(it.name, it.vendor_id, it.device_id) for it in _loader.physical_devices()]
    assert (adapter.name, adapter.vendor_id, adapter.device_id) in known


@pytest.mark.slow
@pytest.mark.parametrize("vendor", [NVIDIA, AMD, INTEL, _adapters.ARM], ids=hex)
def test_each_tuning_is_right(gpu, vendor):
    assert error_share(gpu(tuning=TUNINGS[vendor]), "norm_glu/q8_0/n=53,k=288,t=1+0+5+29") <= 1
