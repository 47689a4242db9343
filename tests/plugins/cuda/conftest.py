import os
import platform
import shutil
from contextlib import ExitStack

import pytest

from ggplug.backend import Unavailable
from ggplug_cuda import ggplug_backend
from plugins.cuda.cuda_shim import ShimBackend


@pytest.fixture(autouse=True)
def cache_home(tmp_path_factory, monkeypatch):
    """All workers share the compiled kernels, which never reach the user's cache. A run on a card
    names a cache that was filled beforehand."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    monkeypatch.setenv("XDG_CACHE_HOME", os.getenv("GGPLUG_TEST_CACHE", str(shared / "cuda-cache")))


@pytest.fixture
def shim():
    if platform.machine() != "x86_64" or not shutil.which("g++"):
        pytest.skip("the shim needs g++ on x86-64")
    return ShimBackend()


@pytest.fixture(params=["shim", "gpu"])
def backend(request):
    if request.param == "shim":
        return request.getfixturevalue("shim")
    try:
        ggplug_backend().devices({})
    except Unavailable as problem:
        pytest.skip(problem.reason)
    return ggplug_backend()


@pytest.fixture
def open_device(backend):
    with ExitStack() as owned:

        def opened(**options):
            device = backend.open(0, options)
            owned.callback(device.close)
            return device

        yield opened
