"""Small graphs, with their inputs, that together use every feature."""

import numpy as np

from ggplug.graph import Array, Builder, DType, Extent, Graph, KVCache, Tensor, Weight, ops
from ggplug_wgpu._layout import PAGE, RUN, ceil_div

# Every variant of the mat-vec takes several turns along this row, and its last is partly empty.
WIDE = 127 * RUN
HEAD = 128

Probe = tuple[Graph, dict[Tensor, Array]]


def matvec_probe() -> Probe:
    rng, g = np.random.default_rng(0), Builder()
    x = Tensor("x", DType.F32, Extent.TOKENS, (WIDE,))
    return g.finish(g(_projection(x, 21, rng))), {x: rng.standard_normal((1, WIDE), np.float32)}


def prefill_probe(tokens: int) -> Probe:
    """Products with quants and with f16 weights, and attention."""
    rng, g, pages = np.random.default_rng(0), Builder(), ceil_div(tokens, PAGE)
    x = Tensor("x", DType.F32, Extent.TOKENS, (HEAD,))
    halves = (rng.standard_normal((HEAD, HEAD)) * HEAD**-0.5).astype(np.float16)
    cache = KVCache("cache", pages, PAGE, 1, HEAD, HEAD)
    addresses = (
        Tensor("positions", DType.I32, Extent.TOKENS),
        Tensor("sequences", DType.I32, Extent.TOKENS),
        Tensor("table", DType.I32, Extent.SEQUENCES, (pages,)),
    )
    projected = g(_projection(x, HEAD, rng))
    keys = g(ops.Matmul(x, Weight("f16", DType.F16, halves.shape, halves.tobytes())))
    g.add(ops.KVWrite(cache, keys, x, *addresses))
    # Scores spread so widely that a later page often has a far higher one.
    attended = g(ops.Attention(cache, x, *addresses, 4 * HEAD**-0.5))
    inputs: dict[Tensor, Array] = {x: rng.standard_normal((tokens, HEAD), np.float32)}
    # With a second sequence in the table, a few tokens keep to the plain attention.
    indices = np.arange(tokens), np.zeros(tokens), np.tile(np.arange(pages), (2, 1))
    inputs |= zip(addresses, (index.astype(np.int32) for index in indices), strict=True)
    return g.finish(projected, keys, attended), inputs


def _projection(x: Tensor, rows: int, rng: np.random.Generator) -> ops.NormProject:
    blocks = rng.integers(256, size=(rows * x.width // RUN, DType.Q8_0.block_bytes), dtype=np.uint8)
    blocks[:, :2] = np.array([1e-3], np.float16).view(np.uint8)
    weight = Weight("quantized", DType.Q8_0, (rows, x.width), blocks.tobytes())
    norm = Weight.from_floats("norm", rng.uniform(0.5, 1, x.width))
    return ops.NormProject(x, norm, 1e-5, (weight,))
