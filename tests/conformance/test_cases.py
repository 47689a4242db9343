"""The cases reach all that the op definitions allow, and check something."""

import re
from dataclasses import MISSING, fields
from itertools import product

import numpy as np
import pytest

from ggplug.engine.startup import CACHE_TYPES
from ggplug.errors import InputError
from ggplug.formats.random_blocks import RANDOM_TYPES
from ggplug.graph import DType, Fused, KVCache, Primitive, Weight, ops
from ggplug.models import ARCHITECTURES
from ggplug_conformance.cases import all_cases, contracts, models, op_cases, select
from ggplug_conformance.draw import Draw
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


@pytest.mark.parametrize("op", OPS)
def test_quick_tier_has_every_type_and_an_empty_run(quick, op):
    tried = [it for it, _ in quick[op]]
    matrices = {w.dtype for it in tried for w in it.operands(Weight) if len(w.shape) > 1}
    caches = {(c.key_type, c.value_type) for it in tried for c in it.operands(KVCache)}
    assert matrices in (set(), set(RANDOM_TYPES))
    assert caches in (set(), set(product(map(DType.parse, CACHE_TYPES), repeat=2)))
    runs = [run for _, it in quick[op] for run in it.checked if run.graph == it.subject]
    assert any(not len(array) for run in runs for array in run.inputs.values())


def test_quick_tier_has_every_architecture():
    assert {it.split("/")[1] for it in select("quick", ["model/"])} == set(ARCHITECTURES)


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
