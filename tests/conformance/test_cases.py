"""The cases reach all that the op definitions allow, and check something."""

import dataclasses
import re
from dataclasses import MISSING, fields
from itertools import product

import numpy as np
import pytest

from ggplug.engine.settings import CACHE_TYPES
from ggplug.errors import InputError
from ggplug.formats.random_blocks import RANDOM_TYPES
from ggplug.graph import Activation, DType, Fused, KVCache, Primitive, Weight, ops
from ggplug.graph._rounding import rounded
from ggplug.models import architectures, encoders
from ggplug.models.kit.step import MICRO_BATCH
from ggplug_conformance import reach
from ggplug_conformance.cases import all_cases, contracts, models, op_cases, select
from ggplug_conformance.draw import Draw
from ggplug_conformance.ties import doubt, settled
from support.broken_devices import OneRopeStyle
from support.sound_devices import session_on

OPS = [
    op
    for op in (*Primitive.__subclasses__(), *Fused.__subclasses__())
    if op.__module__.startswith(ops.__name__)
]


@pytest.fixture(scope="module")
def quick():
    """The quick op cases' scenarios, by the class of the op on trial."""
    found = {op: [] for op in OPS}
    for case in op_cases():
        if case.quick:
            scenario = case.build(Draw(np.random.default_rng(0)))
            (node,) = scenario.subject.nodes
            assert node.op.name == case.op
            found[type(node.op)].append((node.op, scenario))
    return found


@pytest.mark.parametrize("op", OPS)
def test_quick_tier_sets_and_omits_every_argument(quick, op):
    tried = [it for it, _ in quick[op]]
    assert tried, f"{op.name} has no quick case"
    for field in fields(op):
        values = [getattr(it, field.name) for it in tried]
        if field.default is not MISSING:
            assert {it == field.default for it in values} == {True, False}, field.name
        if field.type is bool:
            assert set(values) == {True, False}, field.name
        if field.type is Activation and op is ops.Glu:
            assert set(values) == set(Activation)


@pytest.mark.parametrize("op", OPS)
def test_quick_tier_has_every_type_and_an_empty_run(quick, op):
    tried = [it for it, _ in quick[op]]
    matrices = {w.dtype for it in tried for w in it.operands(Weight) if len(w.shape) > 1}
    caches = [cache for it in tried for cache in it.operands(KVCache)]
    assert matrices in (set(), set(RANDOM_TYPES))
    for types in ({it.key_type for it in caches}, {it.value_type for it in caches}):
        assert types in (set(), set(map(DType.parse, CACHE_TYPES)))
    runs = [run for _, it in quick[op] for run in it.checked if run.graph == it.subject]
    assert any(not len(array) for run in runs for array in run.inputs.values())


@pytest.mark.parametrize("op", OPS)
def test_quick_tier_runs_each_op_past_256_rows(quick, op):
    runs = [run for _, it in quick[op] for run in it.checked if run.graph == it.subject]
    most = max(count for run in runs for count in run.live.values())
    assert most >= (MICRO_BATCH if op is not ops.CopyPages else 257)


def test_full_tier_has_every_pair_of_cache_types():
    ids = "\n".join(select("full"))
    for pair in map("+".join, product(CACHE_TYPES, repeat=2)):
        due = [f"attention/{pair}/size={size}," for size in (64, 80, 96, 100, 128, 256, 512)]
        due += [f"{op}/{pair}/" for op in ("kv_write", "rope_kv_write", "copy_pages")]
        assert [it for it in due if f"\n{it}" not in ids] == []


@pytest.mark.parametrize("dtype", [DType.Q8_0, DType.Q4_0, DType.Q5_K])
def test_settled_values_are_off_the_ties_but_still_need_rounding(dtype):
    rng = np.random.default_rng(0)
    drawn = rng.standard_normal((200, 2, 100), np.float32)
    x = settled(dtype, drawn, rng)
    assert doubt(dtype, drawn, 2.0**-15).max() > 0.01
    assert doubt(dtype, x, 2.0**-15).max() < 0.001
    errors = [np.std(rounded(dtype, it) - it) for it in (x, drawn)]
    assert errors[0] == pytest.approx(errors[1], rel=0.05)


def test_the_suite_has_every_architecture_and_its_quick_models_use_all_that_they_do():
    def uses(names):
        return {
            (node.op.name, field.name, value if isinstance(value, str) else None)
            for name in names
            for node in reach._nodes(reach.SHAPES[name])
            for field in dataclasses.fields(node.op)
            if (value := getattr(node.op, field.name)) != field.default
        }

    quick, full = (
        {id.split("/")[1] for id in select(own, ["model/"])} for own in ("quick", "full")
    )
    assert full == {*architectures(), *encoders()}
    assert uses(quick) == uses(full)


def test_ids_are_distinct_and_need_no_quoting():
    assert len(all_cases()) == len([*op_cases(), *contracts.cases(op_cases()), *models.cases()])
    assert [it for it in all_cases() if not re.fullmatch(r"[a-z0-9_/=,.+-]+", it)] == []


def test_a_case_depends_on_the_seed_and_not_on_its_neighbours():
    first, second = select("quick", ["rope/*size=64"])
    session = session_on(OneRopeStyle)
    session.run(first)
    after_another = session.run(second).detail
    assert "row" in after_another
    assert session_on(OneRopeStyle).run(second).detail == after_another
    assert session_on(OneRopeStyle, seed=1).run(second).detail != after_another


def test_selection():
    assert select("quick", ["model/llama/f32"]) == ["model/llama/f32"]
    assert select("quick", ["model/llama/q5_1"]) == ["model/llama/q5_1"]
    assert select("quick", ["TIED/q4_*k", "stat"]) == ["contract/state", "contract/tied/q4_k"]
    assert {it.partition("/")[0] for it in select("quick", ["add/"])} == {"add"}
    assert set(select("quick")) < set(select("full"))
    with pytest.raises(InputError, match="no case of the quick tier matches 'matmull'"):
        select("quick", ["matmul", "matmull"])
