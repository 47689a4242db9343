"""Prefill on the matrix units: on the adapter's own, and at other GPUs' shapes by emulation."""

from contextlib import closing
from itertools import product

import numpy as np
import pytest

from ggplug.graph import DType, Extent, KVCache, Tensor, Weight, ops
from ggplug_conformance.rig import Rig
from ggplug_conformance.scenario import Run, graph_of
from ggplug_wgpu import Feature, MatrixShape, Settings, Tuning, open_device
from ggplug_wgpu._kernels import MATRIX_DIRECTIVE, kernel
from ggplug_wgpu._settings import best_shape
from ggplug_wgpu.lowering.matrices import MATRIX_FILES, attention_constants, gemm_constants
from plugins.wgpu.fixtures import error_share, on_dawn, results
from plugins.wgpu.stand_ins import APPLE_MATRICES, with_emulated_matrices

# The least size of a subgroup is the one that is emulated.
SHAPES = {
    "nvidia": MatrixShape("f16", "f32", 16, 16, 16, (32, 32)),
    "apple": APPLE_MATRICES,
    "amd": MatrixShape("f16", "f32", 16, 16, 16, (64, 64)),
    "amd-wave32": MatrixShape("f16", "f32", 16, 16, 16, (32, 64)),
    "intel": MatrixShape("f16", "f32", 8, 16, 16, (16, 16)),
    "narrow": MatrixShape("f16", "f32", 16, 8, 32, (8, 32)),
}
# The product takes the largest tile and then the smallest.
CASES = ["matmul/q4_k/n=131,k=512,t=131+33", "attention/f16+f16/size=64,heads=1,past=240,new=35"]
MORE_CASES = [
    "expert_glu/q8_0/n=21,k=288,t=1+0+5+29",
    "attention/q8_0+q8_0/size=100,group=7,past=27,new=43",
    "attention/f16+f16/size=256,values=twenties,past=0+31+70+5,new=9+3+1+0",
]
SMALL_GPU = Tuning(busy_groups=1)


@pytest.fixture
def emulating(gpu, edit_kernels):
    def opened(shape):
        def emulated(source):
            if MATRIX_DIRECTIVE not in source:
                return source
            fixed = f"const SUBGROUP = {min(shape.subgroup_sizes)}u;"
            return with_emulated_matrices(source.replace("const SUBGROUP = 0u;", fixed))

        edit_kernels(emulated)
        device = gpu(tuning=SMALL_GPU, matrix_shape=shape)
        device.use(features=frozenset({Feature.SUBGROUPS, Feature.MATRICES}))
        return device

    return opened


def check(device, cases):
    for case in cases:
        before = device.counters()["matrix_launches"]
        assert error_share(device, case) <= 1
        assert device.counters()["matrix_launches"] > before, case


def test_the_shape_has_f32_sums_and_divides_the_tiles():
    def best(*listed):
        shape = best_shape(MatrixShape(*fields, (32, 32)) for fields in listed)
        return shape and (shape.inputs, shape.m, shape.n, shape.k)

    assert best(("f16", "f16", 8, 8, 8), ("f32", "f32", 8, 8, 8)) == ("f32", 8, 8, 8)
    several = ("f16", "f32", 16, 8, 8), ("f16", "f32", 16, 16, 16), ("i8", "i32", 16, 16, 32)
    assert best(("f32", "f32", 16, 16, 32), *several) == ("f16", 16, 16, 16)
    assert best(("f16", "f32", 64, 64, 16), ("f16", "f16", 16, 16, 16)) is None


def test_tiles_of_16_by_emulation(emulating):
    check(emulating(SHAPES["nvidia"]), CASES)


@pytest.mark.slow
@pytest.mark.parametrize("name", SHAPES)
def test_every_shape_by_emulation(emulating, name):
    check(emulating(SHAPES[name]), MORE_CASES if name == "nvidia" else CASES)


@on_dawn
def test_every_shape_compiles(adapter):
    """As far as a module, since only a GPU that has the shape will build its pipeline."""
    from ggplug_wgpu._queue import Queue

    products = f"gemm_matrices tiles {MATRIX_FILES} formats/q4_k formats/blocks results activations"
    attends = f"attention_matrices queries {MATRIX_FILES} attend_spans teams"
    settings = Settings(2**30)
    with closing(Queue(adapter, settings)) as queue:
        if Feature.MATRICES not in queue.settings.features:
            pytest.skip("the driver has no matrices")
        for shape in SHAPES.values():
            made = [(products, gemm_constants(side, False, shape)) for side in (64, 128)]
            for head, latent in ((64, 0), (128, 0), (256, 0), (512, 64)):
                made.append((attends, attention_constants(head, latent, False, shape)))
            for files, constants in filter(all, made):
                source = kernel(files, settings, **constants).source()
                queue.gpu.lib.wgpuShaderModuleRelease(queue.gpu._shader_module(source))
                queue.gpu.check()


def test_usual_heads_and_the_smallest_tile_fit_every_shape():
    for shape, head in product(SHAPES.values(), (64, 80, 128, 256)):
        assert gemm_constants(64, False, shape)
        assert attention_constants(head, 0, True, shape), (shape, head)


@pytest.mark.parametrize(("key_scale", "value_scale"), [(1e9, 1), (1, 1e7), (1e-8, 1e-7)])
def test_a_cache_outside_f16s_range(emulating, key_scale, value_scale):
    rng, tokens = np.random.default_rng(0), 32
    q, k, v = rng.standard_normal((3, tokens, 64), np.float32)
    cache = KVCache("cache", 1, 32, 1, 64, 64, DType.F32, DType.F32)
    tensors = [Tensor(name, DType.F32, Extent.TOKENS, (64,)) for name in "qkv"]
    addresses = [Tensor(name, DType.I32, Extent.TOKENS) for name in ("positions", "sequences")]
    addresses.append(Tensor("table", DType.I32, Extent.SEQUENCES, (1,)))
    graph = graph_of(
        ops.KVWrite(cache, *tensors[1:], *addresses),
        ops.Attention(cache, tensors[0], *addresses, 0.125 / key_scale),
    )
    places = np.arange(tokens, dtype=np.int32), np.zeros(tokens, np.int32), np.int32([[0]])
    values = q, k * np.float32(key_scale), v * np.float32(value_scale), *places
    run = Run(graph, dict(zip([*tensors, *addresses], values, strict=True)))
    with Rig(device := emulating(SHAPES["nvidia"]), [run]) as rig:
        (found,) = rig.play()[0].values()
    shares = np.tril(np.exp(0.125 * q @ k.T))
    np.testing.assert_allclose(found / value_scale, shares @ v / shares.sum(1)[:, None], atol=4e-3)
    assert device.counters()["matrix_launches"] == 1


@on_dawn
def test_weights_outside_f16s_range(gpu):
    if not (device := gpu()).settings.matrices:
        pytest.skip("the driver has no matrices")
    rng, x = np.random.default_rng(0), Tensor("x", DType.F32, Extent.TOKENS, (64,))
    # The first tile has one large row among usual ones, the second is all small, and the last fits.
    sizes = np.float32([1] * 37 + [1e12] + [1] * 26 + [1e-9] * 64 + [1] * 5)
    rows, values = (rng.standard_normal((count, 64), np.float32) for count in (len(sizes), 9))
    weight = Weight.from_floats("w", rows * sizes[:, None])
    (found,) = results(device, ops.Matmul(x, weight), {x: values})
    np.testing.assert_allclose(found / sizes, values @ rows.T, atol=0.03)
    assert device.counters()["matrix_launches"] == 1


@on_dawn
@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(None, marks=pytest.mark.slow),
        pytest.param(("<Right, col_major>", "<Right, row_major>"), marks=pytest.mark.slow),
        # Only attention loads its sums again, and only when a later page has a far higher score.
        ("<Sums, row_major>", "<Sums, col_major>"),
    ],
)
def test_the_self_test_keeps_only_right_matrices(
    adapter, edit_kernels, monkeypatch, tmp_path, fault
):
    if not best_shape(adapter.matrix_shapes):
        pytest.skip("the driver has no matrices")
    monkeypatch.setattr("platformdirs.user_cache_path", lambda *_, **__: tmp_path)
    edit_kernels(lambda source: source.replace(*fault) if fault else source)
    settings = Settings(2**30, frozenset({Feature.MATRICES}), SMALL_GPU)
    with closing(open_device(adapter, settings)) as device:
        assert device.settings.features == (set() if fault else {Feature.MATRICES})
        before = device.counters()["matrix_launches"]
        assert error_share(device, "matmul/q8_0/n=131,k=512,t=131+33") <= 1
        assert (device.counters()["matrix_launches"] > before) == (not fault)
