"""Each missing piece has its own error, and none gives a quiet run on the CPU."""

import subprocess
import sys
from dataclasses import replace

import pytest

import ggplug_cuda
from ggplug.backend import InputError, Memory, Unavailable
from ggplug.backend.discovery import Catalog, Plugin
from ggplug_cuda import _cards, _discovery, ggplug_backend
from plugins.cuda.cuda_shim import card


def select(names="cuda"):
    return Catalog([Plugin("cuda", "ggplug-cuda", ggplug_backend())], {}).select(names)


@pytest.fixture
def driver(monkeypatch):
    """The real libraries, on a machine that seems to have a driver for CUDA 12."""
    pytest.importorskip("cupy_backends")
    from ggplug_cuda import _driver

    monkeypatch.setattr(_discovery, "_driver_major", lambda: 12)
    return _driver


def test_no_plugin():
    with pytest.raises(Unavailable, match=r"no installed plugin provides.*Install"):
        Catalog([], {}).select("cuda")


def test_no_driver(monkeypatch):
    monkeypatch.setattr(_discovery, "DRIVER_LIBRARY", "libabsent.so.1")
    with pytest.raises(Unavailable, match=r"no NVIDIA driver.*Install NVIDIA's driver"):
        select()
    assert [it.name for it in select("auto")] == ["reference"]


def test_no_driver_costs_no_import_and_prints_nothing():
    script = """
import sys
from ggplug.backend.discovery import Catalog, Plugin
from ggplug_cuda import _discovery, ggplug_backend
_discovery.DRIVER_LIBRARY = "libabsent.so.1"
Catalog([Plugin("cuda", "", ggplug_backend())], {}).select("auto")
print([it for it in sys.modules if it.startswith(("cupy", "cuda.", "ggplug_cuda._device"))])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("[]\n", "")


def test_no_cupy(monkeypatch):
    monkeypatch.setattr(_discovery, "_driver_major", lambda: 13)
    monkeypatch.delattr(ggplug_cuda, "_driver", raising=False)
    monkeypatch.delitem(sys.modules, "ggplug_cuda._driver", raising=False)
    monkeypatch.setitem(sys.modules, "cupy_backends.cuda.api", None)
    with pytest.raises(Unavailable, match=r"cannot be imported.*`cuda13` extra"):
        select()


def test_no_nvrtc(driver, monkeypatch):
    def missing():
        raise driver.DynamicLibNotFoundError("libnvrtc.so.12")

    monkeypatch.setattr(driver.nvrtc, "getVersion", missing)
    with pytest.raises(Unavailable, match=r"NVRTC.*is missing.*`cuda12` extra"):
        select()


def test_nvrtc_that_is_newer_than_the_driver(driver, monkeypatch):
    monkeypatch.setattr(driver.nvrtc, "getVersion", lambda: (13, 0))
    with pytest.raises(Unavailable, match=r"for CUDA 13.*driver for CUDA 12.*`cuda12` extra"):
        select()


def test_cards_before_turing_are_left_out(driver, monkeypatch):
    cards = [replace(card(), name="old", architecture=61), card(89), card(75)]
    monkeypatch.setattr(driver, "require_nvrtc", lambda major, remedy: None)
    monkeypatch.setattr(driver, "list_cards", lambda remedy: cards)
    found = [(it.name, it.info.description[-5:]) for it in select("cuda:0,cuda:1")]
    assert found == [("cuda:0", "sm_89"), ("cuda:1", "sm_75")]
    del cards[1:]
    with pytest.raises(Unavailable, match="Turing GPU or later, and found old"):
        select()


def test_a_card_that_shares_the_ram_is_fitted_to_it(monkeypatch):
    monkeypatch.setattr(_cards, "host_memory", lambda: Memory(9 << 30, 7 << 30, is_host=True))
    memory = card(is_integrated=True, free_bytes=1 << 20).info().memory
    assert memory == Memory(9 << 30, (7 << 30) - _cards.RESERVE_BYTES, is_host=True)
    assert not card().info().memory.is_host


@pytest.mark.parametrize("setting", ["f16", "matmul=f8", "matmul=bf16", "rope=f32", "=f32"])
def test_a_bad_precision_is_named(setting):
    with pytest.raises(InputError, match=f"not '{setting}'.*the ops are attention"):
        ggplug_backend().open(0, {"cuda_precision": setting})
