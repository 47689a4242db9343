"""The small graphs on which the self-test tries each feature."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ggplug.graph import Array, Builder, DType, Extent, Graph, KVCache, Tensor, Weight, ops
from ggplug_cuda._layout import PAGE_SIZE
from ggplug_cuda._settings import Feature, Path

# Large enough that a row of weights, and a sequence's cache, are each split between blocks.
WIDTH, HIDDEN, POSITIONS = 1024, 256, 530
HEAD_SIZE, GROUP, EXPERTS = 128, 2, 3
# Where a block has its f16 scales, and values for them that keep weights near 1/32.
SCALES = {DType.Q4_K: (slice(0, 4), (1e-4, 7.5e-4)), DType.Q6_K: (slice(208, 210), (2e-5,))}


class Probe(NamedTuple):
    graph: Graph
    runs: Sequence[dict[Tensor, Array]]
    path: Path | None = None


def probes(feature: Feature | None) -> Iterator[Probe]:
    """None stands for the plain kernels."""
    match feature:
        case None:
            yield from (_products(1, Path.MATVEC), _products(4, Path.MATVEC), _attention(2))
        case Feature.F16_TILES:
            yield _products(16, Path.F16_TILES)
        case Feature.WGMMA:
            yield from (_products(32, Path.F16_TILES), _products(64, Path.F16_TILES))
        case Feature.INT8_TILES | Feature.BLAS:
            yield _products(64, Path(feature))
        case Feature.ATTENTION_DECODE:
            yield _attention(2)
        case Feature.ATTENTION_PREFILL:
            yield _attention(40)
        case Feature.MERGING:
            yield _attention(1)
        case Feature.OVERLAP | Feature.GRAPHS:
            yield from (_products(1), _products(16), _attention(2), _attention(1))
            if feature is Feature.GRAPHS:  # The library's launches are captured too.
                yield _products(64, Path.BLAS)


def _products(tokens: int, path: Path | None = None) -> Probe:
    """A feed-forward block, in which each launch reads the one before, and a few experts. A second
    run has other values and fewer rows."""
    rng, g = np.random.default_rng(0), Builder()
    x = Tensor("x", DType.F32, Extent.TOKENS, (WIDTH,))
    ids = Tensor("ids", DType.I32, Extent.TOKENS, (1,))
    norm = Weight.from_floats("norm", rng.uniform(0.5, 1, WIDTH))
    gate, up = (_matrix(rng, name, DType.Q4_K, HIDDEN, WIDTH) for name in ("gate", "up"))
    experts = (_matrix(rng, name, DType.Q4_K, EXPERTS, 128, WIDTH) for name in ("gates", "ups"))
    hidden = g(ops.NormGlu(x, norm, 1e-5, gate, up))
    y = g(ops.MatmulAdd(hidden, _matrix(rng, "down", DType.Q6_K, WIDTH, HIDDEN), x))
    bias = Weight.from_floats("bias", rng.standard_normal(64))
    floats = g(ops.MatmulAdd(y, _matrix(rng, "floats", DType.F16, 64, WIDTH), bias))
    graph = g.finish(hidden, y, floats, g(ops.ExpertGlu(x, next(experts), next(experts), ids)))
    runs: list[dict[Tensor, Array]] = [
        {
            x: rng.standard_normal((rows, WIDTH), np.float32),
            ids: rng.integers(EXPERTS, size=(rows, 1), dtype=np.int32),
        }
        for rows in (tokens, tokens // 2 + 1)
    ]
    return Probe(graph, runs, path)


def _attention(queries: int) -> Probe:
    """Fills a cache whose pages are shuffled, and reads it from its last positions. A single query
    first writes its own position again, as in decoding."""
    rng, g, pages = np.random.default_rng(0), Builder(), POSITIONS // PAGE_SIZE + 1
    cache = KVCache("cache", pages, PAGE_SIZE, 1, HEAD_SIZE, HEAD_SIZE)
    k, v = (Tensor(name, DType.F32, Extent.TOKENS, (HEAD_SIZE,)) for name in "kv")
    q = Tensor("q", DType.F32, Extent.OUTPUTS, (GROUP * HEAD_SIZE,))
    written, writers = (Tensor(name, DType.I32, k.rows) for name in ("written", "writers"))
    read, readers = (Tensor(name, DType.I32, q.rows) for name in ("read", "readers"))
    table = Tensor("table", DType.I32, Extent.SEQUENCES, (pages,))
    g.add(ops.KVWrite(cache, k, v, written, writers, table))
    turned, own = q, [Tensor(f"own_{name}", DType.F32, q.rows, (HEAD_SIZE,)) for name in "kv"]
    if queries == 1:
        frequencies = Weight.from_floats("frequencies", rng.uniform(0, 0.1, HEAD_SIZE // 2))
        place = (read, readers, table)
        turned = g(ops.RopeKVWrite(cache, q, own[0], own[1], *place, frequencies, False))
    graph = g.finish(g(ops.Attention(cache, turned, read, readers, table, HEAD_SIZE**-0.5)))
    positions = np.arange(POSITIONS, dtype=np.int32)

    def run() -> dict[Tensor, Array]:
        return {
            # Values this large show in the result, although they are one position of many.
            **{x: 4 * rng.standard_normal((queries, x.width), np.float32) for x in own},
            k: rng.standard_normal((POSITIONS, k.width), np.float32),
            v: rng.standard_normal((POSITIONS, v.width), np.float32),
            q: rng.standard_normal((queries, q.width), np.float32),
            written: positions,
            writers: 0 * positions,
            read: positions[-queries:],
            readers: 0 * positions[-queries:],
            table: rng.permutation(pages).astype(np.int32)[None],
        }

    return Probe(graph, [run(), run()])


def _matrix(rng: np.random.Generator, name: str, dtype: DType, *shape: int) -> Weight:
    if dtype is DType.F16:
        values = rng.standard_normal(shape) / 32
        return Weight(name, dtype, shape, values.astype(np.float16).tobytes())
    count, (place, scales) = np.prod(shape) // dtype.block_size, SCALES[dtype]
    blocks = rng.integers(256, size=(count, dtype.block_bytes), dtype=np.uint8)
    blocks[:, place] = np.array(scales, np.float16).view(np.uint8)
    return Weight(name, dtype, shape, blocks.tobytes())
