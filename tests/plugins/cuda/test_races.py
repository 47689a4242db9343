"""The shim's search for races, on the shipped kernels with one safeguard taken out of each."""

from contextlib import closing
from functools import partial

import pytest

from ggplug.graph import DType, ops
from ggplug_conformance.cases import caches
from ggplug_conformance.draw import floats
from ggplug_conformance.scenario import graph_of
from ggplug_cuda import _kernels
from plugins.cuda.cuda_shim import check, open_shim

pytestmark = pytest.mark.slow

decode = partial(caches.attention, types=(DType.F16,) * 2, size=64, past=(600,), new=(1,), heads=1)


def product(draw, tokens=7):
    return draw.replays(
        graph_of(ops.Matmul(floats("x", 768), draw.matrix(DType.Q4_0, 5, 768))), (tokens,)
    )


@pytest.mark.parametrize(
    ("file", "safeguard", "build", "race"),
    [
        ("weights.cu", "__syncwarp();", product, "unpack.*shared"),
        ("matvec.cu", "__syncthreads();", partial(product, tokens=1), "matvec.*shared"),
        ("f16_tiles.cu", "wait_for_inputs();", product, "f16_tile.*an earlier launch"),
        ("common.cuh", "fence();", decode, "attention.*global"),
    ],
    ids=["warp barrier", "barrier", "wait", "fence"],
)
def test_a_race_is_found(shim, monkeypatch, file, safeguard, build, race):
    options = {"shim_races": True, "cuda_path": "blas" if file == "weights.cu" else None}

    def play():
        with closing(open_shim(90, options, multiprocessors=64)) as device:
            check(device, build)

    play()
    sources = _kernels.sources()
    broken = sources[file].replace(safeguard, "", 1)
    if "wait" in safeguard:  # A thread that never waits is caught sooner.
        later = "if (tiling.splits > 1)"
        broken = broken.replace(later, f"{safeguard} {later}")
    monkeypatch.setitem(sources, file, broken)
    monkeypatch.setattr(_kernels, "sources_hash", lambda: _kernels.short_hash(broken))
    with pytest.raises(AssertionError, match=f"a race in {race}"):
        play()
