"""What the conformance suite's cases do not reach by default: each path that a tuning plan may
choose, each precision, and the shapes of attention on the smallest and the largest card."""

from contextlib import closing
from functools import partial

import pytest

from ggplug.backend import Precision
from ggplug.graph import Activation, DType, ops
from ggplug_conformance.cases import all_cases, caches, encoders, sizes
from ggplug_conformance.draw import floats
from ggplug_conformance.scenario import graph_of
from ggplug_cuda import _paths
from ggplug_cuda._settings import ROUNDING_OPS, Path
from plugins.cuda.cuda_shim import check, open_shim

pytestmark = pytest.mark.slow

KERNELS = dict(zip(Path, ("matvec", "f16_tile", "int8_tile", "rescale"), strict=True))
LARGE = {it.id for it in sizes.cases()}


def products(draw, values="normal"):
    x, norm = floats("x", 768), draw.norm(768, values)

    def matrix(rows, dtype=DType.Q4_K):
        return draw.matrix(dtype, rows, 768)

    # Where one input outweighs the rest, the oracle cannot tell a row's scale from three outputs.
    narrow = 19 if values == "overflow" else 3
    siblings = (matrix(150), matrix(70), matrix(70, DType.Q6_K))
    siblings += (matrix(narrow), matrix(9, DType.F16))
    graph = graph_of(
        ops.MatmulAdd(x, matrix(131), floats("residual", 131)),
        ops.MatmulAdd(x, matrix(131, DType.F16), draw.vector(131)),
        ops.NormProject(x, norm, 1e-5, siblings),
        ops.NormGlu(x, norm, 1e-5, matrix(131), matrix(131)),
        ops.NormGlu(x, norm, 1e-5, matrix(70), matrix(70), Activation.GELU),
        ops.NormGlu(x, norm, 1e-5, matrix(70), matrix(70, DType.Q6_K)),
    )
    return draw.replays(graph, (1, 7, 70), values)


def first_case(prefix):
    return next(
        it
        for it in all_cases().values()
        if it.id.startswith(prefix) and it.quick and it.id not in LARGE
    )


@pytest.mark.parametrize(
    ("path", "precision"),
    [
        *((path, precision) for path in Path for precision in ("int8", "f16")),
        *((Path.MATVEC, "f32"), (Path.BLAS, "f32"), (Path.BLAS, "tf32")),
    ],
)
def test_each_path_at_each_precision(open_device, monkeypatch, path, precision):
    monkeypatch.setattr(_paths, "UNPACKED_BYTES", 1)  # Bands of 64 rows.
    precisions = ",".join(f"{op}={precision}" for op in ROUNDING_OPS)
    device = open_device(cuda_path=path.value, cuda_precision=precisions)
    assert check(device, products).precision == precision
    check(device, partial(products, values="overflow"))
    for op in ("expert_matmul", "expert_glu"):
        check(device, first_case(f"{op}/q4_k").build)
    if precision == "int8":
        assert KERNELS[path] in {name for _, name in device.queue.kernels._functions}


def test_a_precision_is_set_for_one_op(open_device):
    device = open_device(cuda_precision="matmul=f32, attention=f32")
    expected = {"matmul/q4_k": "f32", "matmul_add/q4_k": "int8", "attention/f16": "f32"}
    assert {it: check(device, first_case(it).build).precision for it in expected} == expected


@pytest.mark.parametrize("architecture", [75, 90])
@pytest.mark.parametrize("size", [80, 128, 256, 512])
def test_prefill_and_split_decode(shim, architecture, size):
    types, shape = (DType.Q8_0, DType.F16), {"size": size, "heads": 1, "group": 3}
    with closing(open_shim(architecture, multiprocessors=64)) as device:
        for past, new in (((300,), (45,)), ((700, 40), (1, 2))):
            scenario = partial(caches.attention, types=types, past=past, new=new, **shape)
            assert check(device, scenario).precision is Precision.F16


def test_reading_ahead_and_spans_are_split(shim):
    ahead = partial(caches.attention, types=(DType.Q4_0,) * 2, size=64, heads=1, ahead=True)
    with closing(open_shim(multiprocessors=64)) as device:
        # The last page of each image is the one after its first tokens' own.
        for past, new in (((300,), (45,)), ((606,), (4,))):
            check(device, partial(ahead, past=past, new=new, recent=True))
        long = {"size": 64, "spans": "whole", "heads": 1, "texts": 1, "t": (300,)}
        check(device, partial(encoders.span_attention, dtype=DType.F32, **long))


def test_rows_too_wide_for_shared_memory_take_another_path(shim):
    def wide(draw):
        weights = (draw.matrix(it, 5, 16_384) for it in (DType.F32, DType.F16, DType.Q4_K))
        return draw.replays(
            graph_of(*(ops.Matmul(floats("x", 16_384), it) for it in weights)), (1, 3), spare=1
        )

    with closing(open_shim(75)) as device:
        check(device, wide)
        assert {"matvec", "f16_tile", "cublasLtMatmul"} <= device.gpu.launched
