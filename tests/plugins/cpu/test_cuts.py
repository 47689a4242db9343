"""Single ops give the same bits however threads and tiles cut them. These also run under qemu."""

from contextlib import closing

import numpy as np
import pytest

from ggplug.formats.random_blocks import RANDOM_TYPES, random_rows
from ggplug.graph import Builder, DType, Extent, Tensor, Weight, ops
from ggplug.scheduler import Program, make_plan
from ggplug_cpu import ggplug_backend
from ggplug_cpu._native import instruction_sets
from ggplug_cpu._support import WEIGHT_TYPES


def rows_of(width):
    return Tensor("x", DType.F32, Extent.TOKENS, (width,))


def outputs_of(all_ops, values, batch, **options):
    """The results of all the ops, which take `batch` rows of `values` at a time."""
    g, x = Builder(), rows_of(values.shape[1])
    outputs = [output for op in all_ops for output in g.add(op)]
    with closing(ggplug_backend().open(0, options)) as device:
        plan = make_plan(g.finish(*outputs), {"cpu": device}, {Extent.TOKENS: batch})
        with Program(plan, {"cpu": device}) as program:
            starts = range(0, len(values), batch)
            runs = [program.run({x: values[at : at + batch]}).result() for at in starts]
    return [np.concatenate([run[output] for run in runs]) for output in outputs]


@pytest.mark.parametrize("isa", instruction_sets())
def test_a_product_is_the_same_in_any_tile(isa):
    rng, x, shape = np.random.default_rng(0), rows_of(256), (37, 256)
    products = [
        ops.Matmul(x, Weight(dtype.name, dtype, shape, random_rows(dtype, shape, rng, 1).tobytes()))
        for dtype in RANDOM_TYPES
        if dtype.name in WEIGHT_TYPES
    ]
    values = rng.normal(size=(27, 256)).astype(np.float32)
    alone = outputs_of(products, values, 1, cpu_isa=isa, threads=1)
    for batch in (7, 27):
        together = outputs_of(products, values, batch, cpu_isa=isa, threads=3)
        np.testing.assert_array_equal(together, alone)


def test_a_router_is_the_same_in_any_batch():
    rng = np.random.default_rng(0)
    weight, bias = rng.normal(size=(37, 1100)), rng.normal(size=37)
    values = rng.normal(size=(70, 1100)).astype(np.float32)
    router = ops.MatmulAdd(
        rows_of(1100), Weight.from_floats("router", weight), Weight.from_floats("bias", bias)
    )
    (alone,) = outputs_of([router], values, 1, threads=1)
    np.testing.assert_allclose(alone, values @ weight.T + bias, atol=1e-3)
    np.testing.assert_array_equal(outputs_of([router], values, 70, threads=3)[0], alone)


@pytest.mark.parametrize(("batch", "threads"), [(1, 16), (5, 16), (5, 2)])
def test_pieces_of_logits_make_no_difference(batch, threads):
    values = np.random.default_rng(0).normal(size=(5, 41_003)).astype(np.float32)
    values[1] = values[1].round()  # Ties, across pieces.
    values[2, :-9] = -np.inf
    values[3, :30_000], values[3, 5] = -np.inf, np.nan
    x = rows_of(values.shape[1])
    reductions = [ops.TopK(x, 64), ops.LogSumExp(x)]
    best, ids, totals = outputs_of(reductions, values, batch, threads=threads)

    sound = [0, 1, 2, 4]
    np.testing.assert_array_equal((best[sound], ids[sound]), ops.TopK.reference(values[sound], 64))
    assert 0 <= ids[3].min() <= ids[3].max() < x.width
    np.testing.assert_allclose(totals, ops.LogSumExp.reference(values.astype(float)), rtol=1e-6)
    np.testing.assert_array_equal(totals, outputs_of(reductions, values, 1, threads=1)[2])
