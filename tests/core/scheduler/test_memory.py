import random
from itertools import combinations

import numpy as np
import pytest

from ggplug import OutOfMemory
from ggplug.backend._reference import ReferenceDevice
from ggplug.graph import Builder, Extent, Tensor, Weight, ops
from ggplug.scheduler import Preferences, Program, make_plan
from ggplug.scheduler.memory import plan_part, scratch_for
from support.operands import floats, weight
from support.reference_devices import FUSED, ArenaDevice

X = floats(16)
FOUR = {Extent.TOKENS: 4}
WIDTHS = (3, 16, 17, 40)


def chain(length):
    g, x = Builder(), X
    for _ in range(length):
        x = g(ops.Add(x, x))
    return g.finish(x)


def random_graph(rng):
    """Has long-lived tensors, unread results, repeated operands and outputs in the middle."""
    g, made = Builder(), [X]
    for index in range(rng.randint(1, 30)):
        x = rng.choice(made[-rng.choice((2, 30)) :])
        twin = rng.choice([it for it in made if it.width == x.width])
        a, b = (weight(rng.choice(WIDTHS), x.width, name=f"{it}{index}") for it in "ab")
        norm = weight(x.width, name=f"norm{index}")
        options = [
            ops.Add(x, twin),
            ops.Matmul(x, a),
            ops.MatmulAdd(x, weight(x.width, x.width), twin),
            ops.NormProject(x, norm, 1e-5, (a, b)),
            ops.NormGlu(x, norm, 1e-5, a, a),
        ]
        made += g.add(rng.choice(options))
    return g.finish(*dict.fromkeys([made[-1], *rng.choices(made[1:], k=2)]))


def random_device(rng, refusals):
    salt = rng.random()
    return ArenaDevice(
        fused=[name for name in FUSED if rng.random() < 0.5],
        refuses=lambda node: random.Random(f"{salt}{node.name}").random() < refusals,
        capacities=rng.sample(range(1, 9), rng.randint(0, 3)),
        workspace=lambda node, capacity: len(node.name) % 3 * 37 * capacity[Extent.TOKENS],
        alignment=rng.choice((4, 64, 256)),
        max_arena_bytes=rng.choice((None, 1280, 3000)),
    )


def lifetimes(part):
    """Each slot in use, with the first and last node during which it must be intact."""
    for tensor, slot in part.slots.items():
        touches = [
            index
            for index, node in enumerate(part.nodes)
            if tensor in (*node.op.operands(Tensor), *node.outputs)
        ]
        first = -1 if tensor in part.inputs else touches[0]
        yield slot, first, len(part.nodes) if tensor in part.outputs else touches[-1]
    for index, slot in enumerate(part.workspaces):
        yield slot, index, index


@pytest.mark.parametrize("seed", range(60))
def test_random_plans_are_sound_and_give_the_references_results(seed):
    rng = random.Random(seed)
    graph, limits = random_graph(rng), {Extent.TOKENS: 8}
    devices = {"a": random_device(rng, 0.3), "b": random_device(rng, 0)}
    pins = {it.name: rng.choice("ab") for it in graph.operands(Weight) if rng.random() < 0.2}
    plan = make_plan(graph, devices, limits, Preferences(("a",), pins) if seed % 2 else None)

    for stage in plan.stages:
        device, arenas = devices[stage.device], plan.shares[stage.device].scratch.arenas
        assert max(arenas) <= (device.max_arena_bytes or np.inf)
        for part in stage.parts:
            assert all(it.nbytes(part.capacity) == slot.nbytes for it, slot in part.slots.items())
            asked = [device.workspace(node, part.capacity) for node in part.nodes]
            assert [slot.nbytes for slot in part.workspaces] == asked
            live = [it for it in lifetimes(part) if it[0].nbytes]
            for slot, _, _ in live:
                assert slot.offset % device.alignment == 0
                assert slot.offset + slot.nbytes <= arenas[slot.arena]
            for (a, a_first, a_last), (b, b_first, b_last) in combinations(live, 2):
                if a.arena == b.arena and a_first <= b_last and b_first <= a_last:
                    assert a.offset + a.nbytes <= b.offset or b.offset + b.nbytes <= a.offset

    alone = {"reference": ReferenceDevice()}
    with (
        Program(plan, devices) as program,
        Program(make_plan(graph, alone, limits), alone) as reference,
    ):
        planned = {name: share.nbytes for name, share in plan.shares.items()}
        assert planned == {name: it.allocated() for name, it in devices.items() if it.allocated()}
        for rows in (8, 1, 0, rng.randint(2, 7)):
            inputs = {X: np.random.default_rng(seed).normal(size=(rows, 16)).astype(np.float32)}
            got, expected = program.run(inputs).result(), reference.run(inputs).result()
            for tensor in graph.outputs:
                np.testing.assert_allclose(
                    got[tensor], expected[tensor], atol=1e-5, equal_nan=False
                )
    assert [device.allocated() for device in devices.values()] == [0, 0]


def test_scratch_does_not_grow_with_the_length_of_a_chain():
    assert scratch_for([plan_part(chain(100), ArenaDevice(), FOUR)]).arenas == (512,)


def test_a_buffer_limit_gives_several_arenas():
    part = plan_part(chain(5), ArenaDevice(max_arena_bytes=511), FOUR)
    assert scratch_for([part]).arenas == (256, 256)


def test_parts_share_the_scratch():
    parts = [plan_part(chain(2), ArenaDevice(), {Extent.TOKENS: rows}) for rows in (1, 8, 2)]
    assert scratch_for(parts).arenas == (1024,)


def test_a_tensor_above_the_buffer_limit_is_an_error_with_a_remedy():
    with pytest.raises(OutOfMemory, match=r"x needs 256 bytes.*hold 255.*-ub"):
        plan_part(chain(1), ArenaDevice(max_arena_bytes=255), FOUR)
