from dataclasses import replace

import pytest

from ggplug import InputError
from ggplug.graph import Builder, DType, Extent, Tensor, Weight, ops
from support.operands import ADDRESSES, CACHE, floats, indices, weight
from support.reference_devices import OPS

TOKENS, OUTPUTS = Extent.TOKENS, Extent.OUTPUTS
X, Q, K, V = floats(16), floats(32, "q"), floats(16, "k"), floats(12, "v")
OTHER_ROWS = floats(16, "other", OUTPUTS)
OTHER_INDICES = indices("other", OUTPUTS)
INT_MATRIX = Tensor("ints", DType.I32, TOKENS, (16,))
BAD_ADDRESSES = [
    {"cache": replace(CACHE, pages=0)},
    {"cache": replace(CACHE, key_size=0)},
    {"positions": OTHER_INDICES},
    {"sequences": X},
    {"page_table": indices()},
    {"page_table": X},
]

# A valid op, the (type, rows, width) of its results, and changes that must each be refused.
CASES = [
    (
        ops.Lookup(weight(10, 16), OTHER_INDICES),
        [(DType.F32, OUTPUTS, 16)],
        [{"table": weight(16)}, {"table": weight(0, 16)}, {"ids": X}, {"ids": INT_MATRIX}],
    ),
    (
        ops.Gather(X, OTHER_INDICES),
        [(DType.F32, OUTPUTS, 16)],
        [{"x": INT_MATRIX}, {"x": floats(0)}, {"rows": X}],
    ),
    (
        ops.Matmul(X, weight(5, 16)),
        [(DType.F32, TOKENS, 5)],
        [
            {"weight": weight(16, 5)},
            {"weight": weight(2, 5, 16)},
            {"weight": Weight("half a block", DType.Q8_0, (5, 16), b"")},
            {"x": INT_MATRIX},
            {"x": Tensor("heads", DType.F32, TOKENS, (2, 8))},
        ],
    ),
    (
        ops.RmsNorm(X, weight(8), 1e-5),
        [(DType.F32, TOKENS, 16)],
        [{"weight": weight(5)}, {"weight": weight(0)}, {"weight": weight(1, 16)}],
    ),
    (
        ops.Add(X, X),
        [(DType.F32, TOKENS, 16)],
        [{"addend": it} for it in (Q, OTHER_ROWS, INT_MATRIX, weight(8), weight(1, 16))],
    ),
    (
        ops.Glu(X, X),
        [(DType.F32, TOKENS, 16)],
        [{"up": Q}, {"up": OTHER_ROWS}, {"gate": INT_MATRIX}],
    ),
    (
        ops.Rope(X, ADDRESSES[0], weight(4), 8, False),
        [(DType.F32, TOKENS, 16)],
        [
            {"positions": OTHER_INDICES},
            {"frequencies": weight(5)},
            {"frequencies": weight(2, 2)},
            {"head_size": 12},
            {"head_size": 0},
        ],
    ),
    (
        ops.KVWrite(CACHE, K, V, *ADDRESSES),
        [],
        [{"k": V}, {"v": K}, {"v": floats(12, rows=OUTPUTS)}, *BAD_ADDRESSES],
    ),
    (
        ops.Attention(CACHE, Q, *ADDRESSES, 0.5),
        [(DType.F32, TOKENS, 24)],
        [{"q": floats(24)}, {"q": INT_MATRIX}, {"window": 0}, *BAD_ADDRESSES],
    ),
    (
        ops.CopyPages(CACHE, indices("from", Extent.COPIES), indices("to", Extent.COPIES)),
        [],
        [{"targets": indices()}, {"sources": X}, {"cache": replace(CACHE, heads=0)}],
    ),
    (
        ops.TopK(X, 16),
        [(DType.F32, TOKENS, 16), (DType.I32, TOKENS, 16)],
        [{"k": 0}, {"k": 17}, {"x": INT_MATRIX}],
    ),
    (ops.LogSumExp(X), [(DType.F32, TOKENS, 1)], [{"x": indices()}]),
    (
        ops.MatmulAdd(X, weight(5, 16), weight(5)),
        [(DType.F32, TOKENS, 5)],
        [{"addend": X}, {"weight": weight(5, 8)}],
    ),
    (
        ops.NormProject(X, weight(16), 1e-5, (weight(5, 16), weight(3, 16)), (None, weight(3))),
        [(DType.F32, TOKENS, 5), (DType.F32, TOKENS, 3)],
        [{"weights": (), "biases": ()}, {"biases": (None,)}, {"biases": (weight(3), None)}],
    ),
    (
        ops.NormGlu(X, weight(16), 1e-5, weight(5, 16), weight(5, 16)),
        [(DType.F32, TOKENS, 5)],
        [{"up": weight(6, 16)}, {"norm": weight(7)}],
    ),
    (
        ops.RopeKVWrite(CACHE, Q, K, V, *ADDRESSES, weight(4), True, weight(8), None, 1e-5),
        [(DType.F32, TOKENS, 32)],
        [{"eps": None}, {"k_norm": weight(16)}, {"k": Q}, *BAD_ADDRESSES],
    ),
]


def test_every_op_has_a_case():
    assert {op.name for op, _, _ in CASES} == set(OPS)


@pytest.mark.parametrize(("op", "results", "faults"), CASES, ids=[it[0].name for it in CASES])
def test_a_shape_rule_gives_the_results_and_refuses_bad_operands(op, results, faults):
    g = Builder()
    assert [(it.dtype, it.rows, it.width) for it in g.add(op)] == results
    for fault in faults:
        with pytest.raises(InputError):
            g.add(replace(op, **fault))
    assert len(g.nodes) == 1


def test_a_refusal_names_the_op_the_rule_and_the_operands():
    with pytest.raises(InputError, match=r"matmul: x must be as wide.*name='down'.*\(16, 5\)"):
        Builder()(ops.Matmul(X, weight(16, 5, name="down")))
