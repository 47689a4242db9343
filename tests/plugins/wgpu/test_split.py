"""A model that a wgpu device shares with the CPU, so that its calls come from several threads."""

import json

import numpy as np
import pytest

import ggplug
from ggplug.cli import main

pytestmark = pytest.mark.usefixtures("adapter")


@pytest.mark.parametrize(
    "placement",
    [
        {"gpu_layers": 2},
        {"gpu_layers": 1, "stream_from": 16},
        {"override_tensor": {"ffn_down": "cpu"}},
    ],
)
def test_a_split_gives_the_cpus_logits(tiny_model, placement):
    ids = list(range(50))
    with ggplug.load(tiny_model, device="cpu") as model:
        expected = model.logits(ids)
    with ggplug.load(tiny_model, device="vulkan", micro_batch=16, **placement) as model:
        assert sorted(model.devices) == ["cpu", "vulkan:0"]
        np.testing.assert_allclose(model.logits(ids), expected, atol=0.05, equal_nan=False)


def test_a_profile_covers_both_devices(tiny_model, capsys, monkeypatch):
    for device in ("ggplug_cpu._device.CpuDevice", "ggplug_wgpu._device.WgpuDevice"):
        monkeypatch.setattr(f"{device}.read_bandwidth", lambda self: None)
        monkeypatch.setattr(f"{device}.peak_rate", lambda self, precision: None)
    flags = "-dev vulkan -ngl 2 -p 0 -n 2 --json"
    assert main(["profile", "-m", str(tiny_model), *flags.split()]) == 0
    (test,) = json.loads(capsys.readouterr().out)["tests"]
    assert {it["device"] for it in test["ops"] if it["ms"] > 0} == {"cpu", "vulkan:0"}
