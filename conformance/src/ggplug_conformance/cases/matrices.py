"""Cases of the ops that read a weight matrix."""

from collections.abc import Iterator, Sequence

import numpy as np

from ggplug.backend import CODEBOOK_TYPES
from ggplug.graph import Activation, DType, Weight, ops
from ggplug_conformance.cases.grid import (
    USUAL_CODEBOOK_TYPES,
    WEIGHT_TYPES,
    case,
    odd_width,
    of_type,
)
from ggplug_conformance.draw import SPIKE_SPACING, Draw, Pattern, floats, indices
from ggplug_conformance.scenario import Arrays, Scenario, graph_of
from ggplug_conformance.trial import OpCase

# (rows, width) from SmolLM2-135M, Llama 3.2 1B, Llama 2 7B and Qwen3 8B. The two widest have fewer
# rows than in the model, to save the oracle's memory.
REAL_SHAPES = ((1536, 576), (576, 1536), (2048, 2048), (256, 11_008), (256, 12_288))
# One type of each family, for what does not depend on how a block is unpacked.
USUAL_TYPES = (DType.F32, DType.F16, DType.Q8_0, DType.Q4_K)


def lookup(
    draw: Draw, dtype: DType, n: int, k: int, t: Sequence[int], values: Pattern = "normal"
) -> Scenario:
    ids = indices("ids")

    def given(rows: int) -> Arrays:
        return {ids: np.array([n - 1, 0, *draw.rng.integers(n, size=rows)][:rows], np.int32)}

    graph = graph_of(ops.Lookup(draw.matrix(dtype, n, k, values), ids))
    return draw.replays(graph, t, given=given)


def matmul(
    draw: Draw,
    dtype: DType,
    n: int,
    k: int,
    t: Sequence[int],
    values: Pattern = "normal",
    spare: int = 3,
    constant: int | None = None,
) -> Scenario:
    x = floats("x", k)
    if constant is None:
        graph = graph_of(ops.Matmul(x, draw.matrix(dtype, n, k, values)))
        return draw.replays(graph, t, values, spare=spare)
    import gguf

    stored = gguf.GGMLQuantizationType(dtype.value)
    data = gguf.quants.quantize(np.full((n, k), constant, np.float32), stored).tobytes()
    graph = graph_of(ops.Matmul(x, Weight("constant", dtype, (n, k), data)))
    return draw.replays(graph, t, given=lambda rows: {x: np.full((rows, k), constant, np.float32)})


def matmul_add(
    draw: Draw,
    dtype: DType,
    n: int,
    k: int,
    t: Sequence[int],
    addend: str,
    values: Pattern = "normal",
) -> Scenario:
    x = floats("x", k)
    other = draw.vector(n) if addend == "bias" else floats(addend, n)
    return draw.replays(graph_of(ops.MatmulAdd(x, draw.matrix(dtype, n, k), other)), t, values)


def norm_project(
    draw: Draw,
    dtype: DType,
    n: Sequence[int],
    k: int,
    t: Sequence[int],
    siblings: Sequence[DType] = (),
    biases: Sequence[int] = (),
    values: Pattern = "normal",
) -> Scenario:
    """`siblings` are the types of the last weights, and `biases` says which weights have one."""
    types = [*[dtype] * (len(n) - len(siblings)), *siblings]
    weights = tuple(
        draw.matrix(dtype, rows, k, values) for dtype, rows in zip(types, n, strict=True)
    )
    vectors = tuple(draw.vector(n[i]) if present else None for i, present in enumerate(biases))
    op = ops.NormProject(floats("x", k), draw.norm(k, values), 1e-5, weights, vectors)
    return draw.replays(graph_of(op), t, values)


def norm_glu(
    draw: Draw,
    dtype: DType,
    n: int,
    k: int,
    t: Sequence[int],
    up: DType | None = None,
    activation: Activation = Activation.SILU,
    values: Pattern = "normal",
) -> Scenario:
    gate_weight, up_weight = (draw.matrix(stored, n, k, values) for stored in (dtype, up or dtype))
    op = ops.NormGlu(floats("x", k), draw.norm(k, values), 1e-6, gate_weight, up_weight, activation)
    return draw.replays(graph_of(op), t, values)


def cases() -> Iterator[OpCase]:
    for dtype in WEIGHT_TYPES:
        narrow, odd = dtype.block_size, odd_width(dtype)
        yield from of_type(dtype, _lookup_cases(dtype, narrow, odd))
        yield from of_type(dtype, _matmul_cases(dtype, narrow, odd))
        yield from of_type(dtype, _fused_cases(dtype, odd))
    yield case(False, matmul, DType.Q8_0, n=49_152, k=576, t=(1,))
    yield case(False, lookup, DType.Q8_0, n=151_936, k=32, t=(512,))
    for t in (1, 512):
        yield case(False, matmul, DType.Q4_K, n=8192, k=2048, t=(t,))
    # More rows than a GPU's grid has workgroups in one dimension.
    yield case(False, matmul, DType.Q4_0, n=65_537, k=32, t=(1, 5))


def _lookup_cases(dtype: DType, narrow: int, odd: int) -> Iterator[OpCase]:
    yield case(True, lookup, dtype, n=101, k=odd, t=(1, 0, 70))
    yield case(False, lookup, dtype, n=1, k=narrow, t=(2,))
    for values in ("zeros", "extreme"):
        yield case(False, lookup, dtype, n=33, k=512, t=(64,), values=values)


def _matmul_cases(dtype: DType, narrow: int, odd: int) -> Iterator[OpCase]:
    yield case(True, matmul, dtype, n=83, k=odd, t=range(14))
    yield case(True, matmul, dtype, n=1, k=narrow, t=(1,))
    yield case(True, matmul, dtype, n=197, k=odd, t=(1,), spare=511)
    yield case(True, matmul, dtype, n=197, k=min(odd, 512), t=(1, 2, 3, 4), values="even")
    yield case(True, matmul, dtype, n=131, k=512, t=(131, 33))
    yield case(True, matmul, dtype, n=19, k=512, t=(SPIKE_SPACING,), values="spikes")
    yield case(True, matmul, dtype, n=35, k=4096, t=(1, 17), values="spikes")
    for values in ("extreme", "zeros", "outliers", "large", "tiny"):
        quick = values in ("extreme", "zeros") or (values == "outliers" and dtype in USUAL_TYPES)
        yield case(quick, matmul, dtype, n=37, k=512, t=(1, 4, 17), values=values)
    if dtype.block_size < 256 and dtype is not DType.IQ4_NL:  # The types that gguf can write.
        yield case(True, matmul, dtype, n=5, k=256, t=(1, 17), constant=20)
    for t in (*range(2, 14), 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 513):
        yield case(False, matmul, dtype, n=47, k=odd, t=(t,))
    for n in (15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 257):
        yield case(False, matmul, dtype, n=n, k=256, t=(1, 3, 19))
    if dtype in CODEBOOK_TYPES and dtype not in USUAL_CODEBOOK_TYPES:
        return
    for n, k in REAL_SHAPES:
        for t in (1, 64) if k % dtype.block_size == 0 else ():
            yield case(False, matmul, dtype, n=n, k=k, t=(t,))


def _fused_cases(dtype: DType, odd: int) -> Iterator[OpCase]:
    paths, both = (1, 0, 5, 29), (1, 29)
    for addend in ("residual", "bias"):
        quick = addend == "residual" or dtype in USUAL_TYPES
        yield case(quick, matmul_add, dtype, n=53, k=odd, t=paths, addend=addend)
    yield case(False, matmul_add, dtype, n=256, k=256, t=range(1, 14), addend="x")
    yield case(False, matmul_add, dtype, n=576, k=1536, t=(1, 131), addend="residual")

    qkv, others = (70, 23, 23), (DType.F16, DType.Q6_K)
    yield case(True, norm_project, dtype, n=qkv, k=odd, t=paths)
    mixed = {"siblings": others, "biases": (1, 0, 1)}
    yield case(dtype in USUAL_TYPES, norm_project, dtype, n=qkv, k=256, t=both, **mixed)
    yield case(False, norm_project, dtype, n=(1031,), k=odd, t=range(1, 14), biases=(1,))
    yield case(False, norm_project, dtype, n=(512, 128, 128), k=2048, t=(1, 131), biases=(1, 1, 1))

    yield case(True, norm_glu, dtype, n=53, k=odd, t=paths)
    yield case(False, norm_glu, dtype, n=64, k=odd, t=range(1, 14))
    yield case(False, norm_glu, dtype, n=512, k=2048, t=(1, 131))
    for activation in (Activation.GELU, Activation.SIGMOID, Activation.CLAMPED_SILU):
        if dtype in USUAL_TYPES:
            gating = {"activation": activation, "values": "wide"}
            yield case(dtype is DType.Q8_0, norm_glu, dtype, n=53, k=odd, t=both, **gating)
    for up in (DType.Q8_0, DType.F16):
        if up is not dtype:
            yield case(dtype is DType.Q4_K, norm_glu, dtype, n=53, k=256, t=both, up=up)
    for values in ("outliers", "large", "tiny", "zeros", "spikes"):
        quick = dtype is DType.Q8_0
        yield case(quick, norm_project, dtype, n=qkv, k=512, t=both, values=values)
        yield case(quick, norm_glu, dtype, n=53, k=512, t=both, values=values)
