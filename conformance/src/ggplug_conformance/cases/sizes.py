"""Every op at the sizes that the engine compiles for, with large values in every index.

The other cases are small, so they would pass a device that counts rows in 8 bits, or ids in 16.
"""

from collections.abc import Iterator

from ggplug.graph import DType, Extent, Graph, ops
from ggplug.models.kit.step import MICRO_BATCH
from ggplug_conformance.cases import caches, experts, matrices, recurrent, rows
from ggplug_conformance.cases.grid import WEIGHT_TYPES, case
from ggplug_conformance.cases.pages import FarPages, Types
from ggplug_conformance.draw import Draw, floats, indices
from ggplug_conformance.scenario import Run, Scenario, graph_of
from ggplug_conformance.trial import OpCase

F32 = DType.F32
# A full micro-batch, and a prompt that ends inside one.
TOKENS = (MICRO_BATCH, 312)
# Past 8 bits, and past 16.
MANY, VAST = 260, 66_000
HEAD_SIZE, WINDOW = 8, 4


def kv_write(draw: Draw, types: Types, start: int, pool: int) -> Scenario:
    pages = _far_pages(draw, types, start, pool)
    return _prefill_and_decode(pages, pages.writer())


def rope_kv_write(draw: Draw, types: Types, start: int, pool: int) -> Scenario:
    pages = _far_pages(draw, types, start, pool)
    inputs = (floats("q", HEAD_SIZE), pages.k, pages.v, *pages.addresses)
    op = ops.RopeKVWrite(pages.cache, *inputs, rows.frequencies(HEAD_SIZE // 2), False)
    return _prefill_and_decode(pages, graph_of(op))


def attention(draw: Draw, types: Types, start: int, pool: int) -> Scenario:
    scenario = kv_write(draw, types, start, pool)
    return Scenario(scenario.runs[-1].graph, scenario.runs)


def copy_pages(draw: Draw, types: Types, pool: int) -> Scenario:
    """Half of the sequences get the others' pages."""
    lengths = [1] * 2 * MANY
    pages = FarPages(draw, types, lengths, HEAD_SIZE, 0, pool)
    sources, targets = indices("sources", Extent.COPIES), indices("targets", Extent.COPIES)
    subject, held = (
        graph_of(ops.CopyPages(pages.cache, sources, targets)),
        pages.table.entries[:, 0],
    )
    runs = (
        pages.run(pages.writer(), pages.first(lengths)),
        Run(subject, {sources: held[:MANY], targets: held[MANY:]}),
        pages.run(pages.reader(), pages.first(lengths)),
    )
    return Scenario(subject, runs)


def _far_pages(draw: Draw, types: Types, start: int, pool: int) -> FarPages:
    lengths = [WINDOW] * (MANY - 1) + [WINDOW + MICRO_BATCH]
    return FarPages(draw, types, lengths, HEAD_SIZE, start, pool)


def _prefill_and_decode(pages: FarPages, writer: Graph) -> Scenario:
    """All sequences decode a token, and then the last prefills a prompt. A sliding window lets the
    oracle skip the positions before `start`."""
    decode = pages.tokens([WINDOW - 1] * MANY, [1] * MANY)
    prefill = pages.tokens([WINDOW] * MANY, [0] * (MANY - 1) + [MICRO_BATCH])
    reader = pages.reader(window=WINDOW)
    runs = (
        pages.run(pages.writer("past_"), pages.first([WINDOW - 1] * MANY)),
        *(pages.run(graph, tokens) for tokens in (decode, prefill) for graph in (writer, reader)),
    )
    return Scenario(writer, runs)


def cases() -> Iterator[OpCase]:
    yield from _row_cases()
    for dtype in WEIGHT_TYPES:
        yield from _matrix_cases(dtype)
    for types in ((DType.F16,) * 2, (DType.Q8_0,) * 2, (F32,) * 2):
        # The pages of a context of 262,144, and page numbers that need more than 16 bits.
        for pool in (2**13, 2**16) if types == caches.USUAL else (2**13,):
            quick = pool == 2**13 and types == caches.USUAL
            for build in (kv_write, rope_kv_write, attention):
                yield case(quick, build, types, start=2**17, pool=pool)
            yield case(quick, copy_pages, types, pool=pool)
    usual = {"size": 32, "heads": 1, "group": 1}
    yield case(True, caches.attention, caches.USUAL, **usual, past=(0,), new=(MICRO_BATCH,))
    for batch in (caches.DECODE, caches.PREFILL):
        huge = {"size": 64, "scale": 2.0**-20, "values": "overflow"}
        yield case(True, caches.attention, caches.USUAL, **huge, **batch)
    crowd = {"sequences": MANY, "t": (MICRO_BATCH,)}
    yield case(True, recurrent.causal_conv, F32, width=5, **crowd)
    yield case(True, recurrent.gated_delta, F32, size=16, key_heads=1, group=1, **crowd)
    yield case(True, recurrent.selective_scan, F32, size=8, head_size=4, groups=1, each=1, **crowd)


def _row_cases() -> Iterator[OpCase]:
    for addend in ("residual", "bias"):
        yield case(True, rows.add, F32, width=19, addend=addend, t=TOKENS)
    yield case(True, rows.mul, F32, width=19, factor="gate", t=TOKENS)
    for build in (rows.glu, rows.rms_norm, rows.gather):
        yield case(True, build, F32, width=19, t=TOKENS)
    yield case(False, rows.gather, F32, width=1, t=(VAST,))
    yield case(True, rows.scale, F32, width=19, factor=-1.7, t=TOKENS)
    yield case(True, rows.slice, F32, run=7, start=2, size=3, runs=2, t=TOKENS)
    yield case(True, rows.hadamard, F32, size=16, runs=1, t=TOKENS)
    yield case(True, rows.rope, F32, size=8, interleaved=False, below=2**18, t=TOKENS)
    for width, t in ((19, TOKENS), (2**18, (1,))):
        yield case(True, rows.top_k, F32, width=width, k=3, t=t)
        yield case(True, rows.log_sum_exp, F32, width=width, t=t)
    yield case(True, rows.sample, F32, width=3, t=TOKENS)
    yield case(True, experts.route, F32, experts=512, top=2, t=TOKENS)
    yield case(True, experts.weighted_sum, F32, width=19, top=2, t=TOKENS)


def _matrix_cases(dtype: DType) -> Iterator[OpCase]:
    width = max(dtype.block_size, 32)
    yield case(dtype in (F32, DType.Q8_0), matrices.lookup, dtype, n=VAST, k=width, t=TOKENS)
    # A device chooses its kernel by the number of tokens, and may round to f16 in any of them.
    is_usual = dtype in matrices.USUAL_TYPES
    overflow = {"t": (1, 4, 5, 29, 70), "values": "overflow"}
    for quick, batch in ((dtype in (F32, DType.Q4_K), {"t": TOKENS}), (is_usual, overflow)):
        yield case(quick, matrices.matmul, dtype, n=19, k=width, **batch)
        # When one input dominates, the oracle needs more outputs to estimate the row's scale.
        few = 17 if batch is overflow else 5
        if is_usual:
            quick = quick and dtype in (F32, DType.F16, DType.Q4_K)
            yield case(quick, matrices.matmul_add, dtype, n=19, k=width, addend="residual", **batch)
            yield case(
                quick, matrices.norm_project, dtype, n=(19, few), k=width, biases=(1, 0), **batch
            )
            yield case(quick, matrices.norm_glu, dtype, n=19, k=width, **batch)
            for build in (experts.expert_matmul, experts.expert_glu):
                yield case(quick, build, dtype, n=few, k=width, **batch)
    if dtype is DType.Q8_0:
        yield case(True, matrices.matmul, dtype, n=VAST, k=width, t=(1,), spare=0)
        for build in (experts.expert_matmul, experts.expert_glu):
            yield case(True, build, dtype, n=3, k=width, t=(1, 19), experts=512, top=2)
