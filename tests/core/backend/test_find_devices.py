from contextlib import closing

import pytest

from ggplug.backend import DeviceKind, InputError, Unavailable, find_devices


def test_named_devices_are_listed_with_their_options_and_open():
    cpu, reference = find_devices("cpu,reference", {"threads": 1})
    assert (cpu.name, cpu.info.kind, reference.name) == ("cpu", DeviceKind.CPU, "reference")
    assert cpu.info.description.endswith("1 thread")
    with closing(cpu.open()) as device:
        assert "matmul" in device.ops


def test_auto_finds_real_hardware():
    assert {it.info.kind for it in find_devices()} in ({DeviceKind.CPU}, {DeviceKind.GPU})


def test_mistakes_are_named():
    with pytest.raises(Unavailable, match="no installed plugin provides the device 'abacus'"):
        find_devices("abacus")
    with pytest.raises(InputError, match="unknown option 'beads'"):
        find_devices("cpu", {"beads": 3})
