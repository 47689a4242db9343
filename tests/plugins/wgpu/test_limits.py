"""Tensors are sharded, dispatches folded and submissions bounded, at any subgroup size."""

import numpy as np
import pytest

from ggplug.graph import DType, Extent, Tensor, Weight, ops
from ggplug_conformance.cases import all_cases
from ggplug_conformance.cases.pages import LAST_POSITIONS, Pages
from ggplug_conformance.draw import Draw
from ggplug_conformance.scenario import Run, Scenario, Unsupported
from ggplug_conformance.trial import Trial
from ggplug_wgpu import Feature, Tuning
from ggplug_wgpu._layout import round_up, row_bytes, shard_starts
from plugins.wgpu.fixtures import error_share, on_the_strictest, results
from support.operands import floats, indices, weight

SHARDED = [
    "lookup/q4_k/n=101,k=768,t=1+0+70",
    "matmul_add/q8_0/n=53,k=288,t=1+0+5+29,addend=residual",
    "norm_glu/q8_0/n=53,k=288,t=1+0+5+29",
    "norm_project/q8_0/n=70+23+23,k=288,t=1+0+5+29",
    "expert_glu/q8_0/n=21,k=288,t=1+0+5+29",
    "attention/q4_0+q4_0/size=64,group=3,recent=true,past=27,new=43",
    "copy_pages/q4_0+q4_0/size=64",
    "causal_conv/f32/width=211,crowd=37",
    "gated_delta/f32/size=20,value_size=13,group=3,crowd=5",
]


@pytest.fixture
def submissions(adapter, monkeypatch):
    """The grids of the dispatches in each submission."""
    from ggplug_wgpu._queue import Queue

    seen, submit = [], Queue.submit

    def watched(queue, commands, dispatches=()):
        seen.append([it.grid for it in dispatches])
        return submit(queue, commands, dispatches)

    monkeypatch.setattr(Queue, "submit", watched)
    return seen


def test_a_weight_above_lavapipes_binding_limit(gpu):
    rows, width, device = 2**14 + 5, 2048, gpu(binding_bytes=2**27)
    values = np.add.outer(np.arange(rows), np.arange(width), dtype=np.float32)
    table = Weight("table", DType.F32, values.shape, values.tobytes())
    assert table.nbytes > device.settings.binding_bytes == 2**27
    ids = np.array([rows - 1, 0, 2**14, 2**14 - 1], np.int32)
    (found,) = results(device, ops.Lookup(table, indices()), {indices(): ids})
    np.testing.assert_array_equal(found, values[ids])


@on_the_strictest
@pytest.mark.parametrize("case", SHARDED)
def test_ops_are_right_in_shards_with_folded_grids(gpu, case):
    nodes = all_cases()[case].build(Draw(np.random.default_rng(0))).nodes
    stored = {it for node in nodes for it in (*node.op.operands(Weight), *node.op.states)}
    limit = round_up(max(4096, *map(row_bytes, stored)), 256)
    assert max(len(shard_starts(it, limit)) for it in stored) > 1
    device = gpu(binding_bytes=limit, grid_width=3)
    device.max_arena_bytes = None  # The activations are larger than these shards.
    assert error_share(device, case) <= 1


def test_a_page_above_the_binding_limit_is_refused(gpu):
    with pytest.raises(Unsupported, match="a row, page or slot must fit in 1,024 bytes"):
        error_share(gpu(binding_bytes=1024), "copy_pages/f16+f16/size=64")


def test_65_537_workgroups(gpu, submissions):
    x, norm = np.random.default_rng(0).normal(size=(65_537, 4)).astype(np.float32), weight(4)
    (y,) = results(gpu(), ops.RmsNorm(floats(4), norm, 1e-5), {floats(4): x})
    np.testing.assert_allclose(y, ops.RmsNorm.reference(x, norm.floats(), 1e-5), rtol=1e-5)
    assert submissions[-1] == [(32_769, 2)]


@pytest.mark.parametrize("size", ["none", "the adapter's", 8, 32, 64])
def test_subgroups_of_any_size(gpu, size):
    features = frozenset({Feature.F16} if size == "none" else {Feature.F16, Feature.SUBGROUPS})
    device = gpu(features=features, subgroup_size=size if isinstance(size, int) else None)
    assert device.settings.features == features
    # These reach each reduction. `.ci/wgpu` runs every op with none, with 8 and with 32.
    for case in ("rms_norm/f32/width=211", "log_sum_exp/f32/width=1031"):
        assert error_share(device, case) <= 1


def test_a_long_prefill_is_cut_into_bounded_submissions(gpu, submissions):
    matrix, tile_work = weight(256, 64), 64 * 64 * 64
    device = gpu(tuning=Tuning(submission_work=3 * tile_work))
    x = np.random.default_rng(0).normal(size=(512, 64)).astype(np.float32)
    (y,) = results(device, ops.Matmul(floats(64), matrix), {floats(64): x})
    np.testing.assert_allclose(y, x @ matrix.floats().T, atol=1e-4)
    # The product has 4 × 8 tiles, and comes last.
    assert submissions[-10:] == [[(3, 1)]] * 9 + [[(2, 1)]]


def test_deep_attention_is_cut_into_bounded_submissions(gpu):
    counts = []
    for work in (2**35, 2**20):
        device = gpu(tuning=Tuning(busy_groups=8, submission_work=work))
        assert error_share(device, "attention/f16+f16/size=64,sinks=7,past=600,new=1") <= 1
        counts.append(device.counters()["submissions"])
    assert counts[1] > 2 * counts[0]


def test_a_long_span_is_split_and_keeps_clear_of_another_text(gpu, submissions):
    """One workgroup that read all these rows would pass lavapipe's limit on a loop."""
    count, table = 20_000, Tensor("spans", DType.I32, Extent.TOKENS, (2,))
    x = np.random.default_rng(0).normal(size=(count, 4)).astype(np.float32)
    x[0], spans = np.nan, np.arange(count, dtype=np.int32)[:, None] // 32 * 32 + np.int32([0, 32])
    spans[0], spans[1:32] = (0, 1), (1, count)
    op = ops.SpanAttention(*[floats(4)] * 3, table, 4, 0.5)
    (y,) = results(gpu(), op, {floats(4): x, table: spans})
    expected = op.reference(x[1:32], x, x, spans[1:32], 4, 0.5)
    np.testing.assert_allclose(y[1:32], expected, atol=1e-5)
    assert np.isfinite(y[1:]).all()
    assert len(submissions[-1]) > 2


def test_a_lone_token_reads_ahead_into_its_recent_page(gpu):
    draw = Draw(rng := np.random.default_rng(0))
    pages = Pages(draw, (DType.Q4_0,) * 2, (300,), 1, 64, 64, recent=True)
    subject = pages.reader(window=7, last_positions=LAST_POSITIONS, **pages.recent)
    # The tables come from a run of all the tokens, so they have every page.
    whole = pages.run(subject, pages.first((300,)))
    lone = {
        x: array[250:251] if x.rows is Extent.TOKENS else array for x, array in whole.inputs.items()
    }
    assert lone[LAST_POSITIONS] == 289
    runs = pages.run(pages.writer(), pages.first((300,))), Run(subject, lone)
    assert Trial(None, gpu(), rng).check(Scenario(subject, runs)).error <= 1
