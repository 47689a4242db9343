"""These tests start Ray. Their names keep them out of the default run; `.ci/ray` runs each file."""

import os
import socket

import numpy as np
import psutil
import pytest

import ggplug


@pytest.fixture(scope="session", autouse=True)
def only_loopback():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.exit("run this under tests/plugins/ray/isolated", returncode=1)


@pytest.fixture(scope="session")
def smollm2():
    """A GGUF file of it, made beforehand, since the hub is out of reach."""
    return os.environ["SMOLLM2_GGUF"]


@pytest.fixture(scope="session")
def same_logits():
    """Checks a model against its file on one CPU device, bit for bit."""

    def check(model, path, count=70):
        ids = np.random.default_rng(count).integers(0, 250, count).tolist()
        with ggplug.load(path, device="cpu", context=model.context, threads=1) as cpu:
            assert np.array_equal(model.logits(ids), cpu.logits(ids))

    return check


@pytest.fixture(scope="session")
def process_of():
    """The process of a device's actor."""
    import ray

    def find(device):
        return psutil.Process(ray.get(device.link.actor.__ray_call__.remote(lambda _: os.getpid())))

    return find
