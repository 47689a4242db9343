"""The matrix instructions against NVIDIA's own account of them, in the shim and on a card.

Each layout is a shape and its strides, from CUTLASS 4.2's mma_traits_sm80.hpp and
copy_traits_sm75.hpp. It takes a lane and then a value, the first digit fastest, to a place in a
column-major matrix.
"""

import struct
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from ggplug_cuda._kernels import sources

SUMS = (4, 8, 2, 2), (32, 1, 16, 8)
PRODUCTS = {
    "f16": (np.float16, ((4, 8, 2, 2, 2), (32, 1, 16, 8, 128)), ((4, 8, 2, 2), (16, 1, 8, 64))),
    "int8": (np.int8, ((4, 8, 4, 2, 2), (64, 1, 16, 8, 256)), ((4, 8, 4, 2), (32, 1, 8, 128))),
    "int8_half": (np.int8, ((4, 8, 4, 2), (64, 1, 16, 8)), ((4, 8, 4), (32, 1, 8))),
}
# To the 16-bit values of the lanes' rows, laid end to end.
LOADS = {"loaded": ((32, 2, 4), (2, 1, 64)), "transposed": ((4, 8, 2, 4), (16, 1, 8, 64))}
LANE = np.dtype(
    [
        *(("a", "u2", 8), ("b", "u2", 4), ("f16", "f4", 4)),
        *((it, "i4", 4) for it in ("int8", "int8_half")),
        *((it, "u2", 8) for it in LOADS),
    ]
)


def places(shape, strides):
    """By lane and value."""
    return np.tensordot(strides, np.indices(shape), 1).reshape(32, -1, order="F")


def matrix(registers, layout, rows):
    at = places(*layout)
    values = np.zeros(at.size)
    values[at] = registers[:, : at.shape[1]]
    return values.reshape(rows, -1, order="F")


def run(device, lanes):
    gpu, queue, file = device.gpu, device.queue, Path(__file__).with_name("fragments.cu")
    module = gpu.load_module(gpu.compile(sources() | {file.name: file.read_text()}, file.name, []))
    queue.defer(gpu.unload_module, module)
    pinned, address = gpu.pin(lanes.nbytes), queue.reserve(lanes.nbytes)
    queue.defer(gpu.unpin, pinned)
    pinned[:] = lanes.view(np.uint8)
    function, parameters = gpu.function(module, "fragments"), [struct.pack("Q", address)]
    gpu.copy(address, pinned.ctypes.data, lanes.nbytes, queue.stream)
    gpu.launcher(function, (1, 32, 0), parameters, queue.stream, overlap=False)()
    gpu.copy(pinned.ctypes.data, address, lanes.nbytes, queue.stream)
    gpu.synchronize(queue.stream)
    return pinned.view(LANE).copy()


@pytest.mark.parametrize("architecture", [75, 90])
def test_registers_hold_what_cutlass_says(backend, architecture):
    rng, lanes = np.random.default_rng(0), np.zeros(32, LANE)
    for name in "ab":
        lanes[name] = rng.standard_normal(lanes[name].shape).astype(np.float16).view(np.uint16)
    for name in PRODUCTS:
        lanes[name] = rng.integers(-9, 9, (32, 4))
    with closing(backend.open(0, {"shim_sm": architecture})) as device:
        found = run(device, lanes)
    for name, (dtype, a_layout, b_layout) in PRODUCTS.items():
        a, b = (lanes[it].copy().view(dtype) for it in "ab")
        sums = matrix(a, a_layout, 16) @ matrix(b, b_layout, 8).T + matrix(lanes[name], SUMS, 16)
        np.testing.assert_allclose(matrix(found[name], SUMS, 16), sums, 0, 1e-4, err_msg=name)
    for name, layout in LOADS.items():
        np.testing.assert_array_equal(found[name], lanes["a"].ravel()[places(*layout)], name)
