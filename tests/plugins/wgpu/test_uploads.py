"""Weights travel in pieces and are checked, and unified memory has no staging."""

import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest

from ggplug.backend import DeviceError, OutOfMemory, WeightSet
from ggplug.graph import ops
from plugins.wgpu.fixtures import results
from support.operands import floats, weight

PIECE = 2**16
MATRIX = weight(4096, 256)


@pytest.fixture
def on_write(adapter, monkeypatch):
    """Shows each staged write to a function, which drops it by returning true."""
    from ggplug_wgpu._native import Gpu

    def watch(drops):
        write = Gpu.write
        monkeypatch.setattr(Gpu, "write", lambda gpu, to, data: drops(data) or write(gpu, to, data))

    return watch


@pytest.mark.parametrize("unified", [False, True])
def test_the_host_holds_one_piece_at_a_time(gpu, on_write, unified):
    device, sizes = gpu(upload_bytes=PIECE, unified_memory=unified), []
    device.load(WeightSet({weight(4): ()}))  # Reads and compiles the kernel that checks.
    on_write(lambda data: sizes.append(data.nbytes))
    tracemalloc.start()
    try:
        device.load(WeightSet({MATRIX: ()}))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * PIECE
    assert sizes == ([] if unified else [PIECE] * (MATRIX.nbytes // PIECE))


def test_a_piece_that_leaves_zeros_is_an_error(gpu, on_write):
    device, pieces = gpu(upload_bytes=PIECE), iter(range(100))
    on_write(lambda data: next(pieces) == 40)
    with pytest.raises(DeviceError, match=r"did not reach .* intact.*lower -ngl"):
        device.load(WeightSet({MATRIX: ()}))
    assert device.allocated() == 0


def test_unified_memory_is_checked_too(gpu, monkeypatch):
    from ggplug_wgpu._native import Gpu

    def lost(filling):
        def wrapper(gpu, view):
            with filling(gpu, view) as memory:
                yield memory
                memory[-PIECE:] = 0

        return contextmanager(wrapper)

    monkeypatch.setattr(Gpu, "filling", lost(Gpu.filling))
    with pytest.raises(DeviceError, match="did not reach"):
        gpu(unified_memory=True).load(WeightSet({MATRIX: ()}))


@pytest.mark.parametrize("unified", [False, True])
def test_only_separate_memory_copies_its_results(gpu, monkeypatch, unified):
    from ggplug_wgpu._native import Gpu

    copied, encode = [], Gpu.encode

    def watched(gpu, dispatches, copies=()):
        copied.extend(copies)
        return encode(gpu, dispatches, copies)

    monkeypatch.setattr(Gpu, "encode", watched)
    x = np.arange(24, dtype=np.float32).reshape(3, 8)
    (y,) = results(gpu(unified_memory=unified), ops.Scale(floats(8), 2.0), {floats(8): x})
    np.testing.assert_array_equal(y, 2 * x)
    assert bool(copied) != unified


def test_nothing_is_taken_beyond_the_budget(gpu):
    device = gpu(memory=MATRIX.nbytes - 1)
    with pytest.raises(OutOfMemory, match="4,194,303 bytes left, and needs 4,194,304"):
        device.load(WeightSet({MATRIX: ()}))
    assert device.allocated() == 0
