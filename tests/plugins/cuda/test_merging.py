"""One launch for a token's cache write and attention gives what a launch for each gives."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from ggplug.graph import Builder, DType, Extent, ops
from ggplug.scheduler import make_plan
from ggplug_conformance.cases.pages import Pages
from ggplug_conformance.cases.rows import frequencies
from ggplug_conformance.draw import Draw, floats
from ggplug_conformance.rig import Rig
from ggplug_conformance.scenario import Run
from ggplug_cuda._merging import launches_by_node
from ggplug_cuda._settings import Feature
from plugins.cuda.cuda_shim import open_shim

slow = pytest.mark.slow


def layer(dtype, size, heads, group, length, mix=None, recent=False, window=None):
    draw, g = Draw(np.random.default_rng(0)), Builder()
    pages = Pages(draw, (dtype, dtype), (length,), heads, size, size, recent=recent)
    inputs = (pages.cache, floats("q", heads * group * size), pages.k, pages.v, *pages.addresses)
    turn = (frequencies(size // 2 - 3), recent, draw.vector(size), draw.vector(size), 0.25, 1.1)
    q = g(ops.RopeKVWrite(*inputs, *turn, mix, mix, **pages.recent))
    y = g(ops.Attention(pages.cache, q, *pages.addresses, size**-0.5, window, **pages.recent))
    return pages, g.finish(q, y, g(ops.Hadamard(y, mix))) if mix else g.finish(y)


@pytest.mark.parametrize(
    ("dtype", "size", "heads", "group", "options", "launches"),
    [
        (DType.Q4_K, 96, 9, 2, {"mix": 32, "recent": True}, 1),
        pytest.param(DType.Q8_0, 128, 2, 8, {"mix": 128}, 1, marks=slow),
        pytest.param(DType.F16, 150, 1, 7, {"window": 40}, 1, marks=slow),
        # Two blocks would share a head's position.
        pytest.param(DType.F16, 128, 1, 9, {}, 2, marks=slow),
    ],
)
def test_a_merged_launch_changes_no_result(shim, dtype, size, heads, group, options, launches):
    # The first token has one block to a head. The others, on both sides of a page's edge, have two.
    positions = (0, 287, 288, 289)
    pages, graph = layer(dtype, size, heads, group, positions[-1] + 1, **options)
    steps = [pages.run(graph, pages.tokens([position], [1])) for position in positions]
    steps = [Run(graph, {**it.inputs, pages.table.tensor: pages.table.entries}) for it in steps]
    filler, last = pages.writer(), pages.tokens([positions[-1]], [1])
    readers = dict.fromkeys((pages.reader(group), pages.reader(group, **pages.recent)))
    runs = [pages.run(filler, pages.first([positions[-1] + 1])), *steps]
    runs += [pages.run(reader, last) for reader in readers]

    def play(features):
        with closing(open_shim(90, {"shim_races": True}, multiprocessors=64)) as device:
            device.settings = replace(device.settings, features=features)
            with Rig(device, runs) as rig:
                return rig.play(), device.counters()["launches"]

    (expected, apart), (found, merged) = map(play, ({*Feature} - {Feature.MERGING}, {*Feature}))
    assert apart - merged == len(steps) * (len(graph.nodes) - launches)
    for first, second in zip(found, expected, strict=True):
        for tensor, values in second.items():
            np.testing.assert_allclose(first[tensor], values, atol=1e-6, equal_nan=False)


def test_nodes_whose_slots_overlap_are_not_merged(shim):
    pages, graph = layer(DType.F16, 64, 1, 2, 40)
    with closing(open_shim()) as device:
        (part,) = make_plan(graph, {"cuda": device}, dict.fromkeys(Extent, 1)).stages[0].parts
        reusing = replace(part, slots={**part.slots, graph.outputs[0]: part.slots[pages.k]})
        found = [launches_by_node(it, device.scope(it.capacity)) for it in (part, reusing)]
    assert list(map(len, found)) == [2, 0]
