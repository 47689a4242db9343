from dataclasses import replace

import pytest

from ggplug import InputError
from ggplug.graph import Activation, Builder, DType, Extent, RecurrentState, Tensor, Weight, ops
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
RECENT = replace(CACHE, name="recent", pages=2, key_type=DType.F16, value_type=DType.F16)
RECENT_TABLE = replace(ADDRESSES[2], name="recent_table")
BAD_RECENT = [
    {"recent": RECENT},
    {"recent_table": RECENT_TABLE},
    {"recent": replace(RECENT, key_type=DType.Q8_0), "recent_table": RECENT_TABLE},
    {"recent": replace(RECENT, heads=1), "recent_table": RECENT_TABLE},
    {"recent": RECENT, "recent_table": replace(RECENT_TABLE, row_shape=(2,))},
]
CHOICES = Tensor("choices", DType.I32, TOKENS, (2,))
SLOTS = (*ADDRESSES[:2], Tensor("slot_table", DType.I32, Extent.SEQUENCES, (2,)))
BAD_SLOTS = [
    {"state": RecurrentState("small", 3, 47)},
    {"state": RecurrentState("empty", 0, 48)},
    {"positions": OTHER_INDICES},
    {"slot_table": ADDRESSES[2]},
]
STATE = RecurrentState("state", 3, 48)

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
        ops.Mul(X, weight(16)),
        [(DType.F32, TOKENS, 16)],
        [{"factor": it} for it in (Q, OTHER_ROWS, INT_MATRIX, weight(8), weight(1, 16))],
    ),
    (
        ops.Add(X, X),
        [(DType.F32, TOKENS, 16)],
        [{"addend": it} for it in (Q, OTHER_ROWS, INT_MATRIX, weight(8), weight(1, 16))],
    ),
    (
        ops.Glu(X, X),
        [(DType.F32, TOKENS, 16)],
        [{"up": Q}, {"up": OTHER_ROWS}, {"gate": INT_MATRIX}, {"gate": floats(1)}],
    ),
    (
        ops.Glu(floats(1), X, Activation.SIGMOID),
        [(DType.F32, TOKENS, 16)],
        [{"gate": floats(2)}, {"activation": Activation.GELU}],
    ),
    (ops.Scale(X, 2.0, 30.0), [(DType.F32, TOKENS, 16)], [{"cap": 0.0}, {"x": INT_MATRIX}]),
    (
        ops.Slice(X, 8, 2, 3),
        [(DType.F32, TOKENS, 6)],
        [{"run": 6}, {"run": 0}, {"start": 6}, {"start": -1}, {"size": 0}],
    ),
    (
        ops.Hadamard(floats(768), 8),
        [(DType.F32, TOKENS, 768)],
        [{"size": 1}, {"size": 6}, {"size": 256}, {"x": V}],
    ),
    (
        ops.Route(X, 2, weight(16)),
        [(DType.F32, TOKENS, 2), (DType.I32, TOKENS, 2)],
        [
            {"k": 0},
            {"k": 17},
            {"scales": weight(15)},
            {"bias": weight(15)},
            {"groups": 3},
            {"groups": 16, "used_groups": 2},
            {"used_groups": 2},
            {"groups": 8, "k": 3},
        ],
    ),
    (
        ops.ExpertMatmul(X, weight(3, 5, 16), CHOICES, weight(15)),
        [(DType.F32, TOKENS, 10)],
        [
            {"x": floats(48)},
            {"weight": weight(5, 16)},
            {"weight": weight(1, 15, 16)},
            {"ids": indices()},
            {"bias": weight(3, 5)},
        ],
    ),
    (
        ops.ExpertGlu(Q, weight(3, 5, 16), weight(3, 5, 16), CHOICES),
        [(DType.F32, TOKENS, 10)],
        [{"up": weight(4, 5, 16)}, {"up_bias": weight(5)}],
    ),
    (
        ops.WeightedSum(X, floats(2)),
        [(DType.F32, TOKENS, 8)],
        [{"shares": floats(3)}, {"shares": CHOICES}, {"shares": OTHER_ROWS}],
    ),
    (
        ops.CausalConv(STATE, X, weight(64), *SLOTS),
        [(DType.F32, TOKENS, 16)],
        [
            {"weight": weight(16, 4)},
            {"weight": weight(65)},
            {"weight": weight(16)},
            {"bias": weight(15)},
            *BAD_SLOTS,
        ],
    ),
    (
        ops.SelectiveScan(STATE, floats(28), floats(4), *[weight(4)] * 3, 2, 4, *SLOTS),
        [(DType.F32, TOKENS, 12)],
        [
            {"xbc": floats(29)},
            {"xbc": X},
            {"skip": weight(2)},
            {"groups": 3},
            {"groups": 0},
            *BAD_SLOTS,
        ],
    ),
    (
        ops.GatedDelta(
            STATE, floats(28), floats(4), floats(4), weight(4), weight(4), 2, 4, 1e-6, *SLOTS
        ),
        [(DType.F32, TOKENS, 12)],
        [
            {"qkv": floats(29)},
            {"qkv": X},
            {"beta": floats(2)},
            {"rate": weight(2)},
            {"key_heads": 3},
            {"key_heads": 0},
            *BAD_SLOTS,
        ],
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
        [
            {"q": floats(24)},
            {"q": INT_MATRIX},
            {"window": 0},
            {"sinks": weight(2)},
            *BAD_ADDRESSES,
            *BAD_RECENT,
        ],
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
    (
        ops.LayerNorm(X, weight(16), weight(16), 1e-5),
        [(DType.F32, TOKENS, 16)],
        [{"weight": weight(8)}, {"bias": weight(8)}, {"x": INT_MATRIX}],
    ),
    (ops.Gelu(X, True), [(DType.F32, TOKENS, 16)], [{"x": INT_MATRIX}]),
    (ops.Clamp(X, -1, 1), [(DType.F32, TOKENS, 16)], [{"low": 2}, {"high": float("inf")}]),
    (
        ops.AxialRope(Q, CHOICES, weight(4), weight(4), 8, 2),
        [(DType.F32, TOKENS, 32)],
        [{"axes": weight(3)}, {"gap": 3}, {"head_size": 4}, {"positions": X}],
    ),
    (
        ops.SpanAttention(Q, K, K, CHOICES, 8, 0.5),
        [(DType.F32, TOKENS, 32)],
        [{"v": V}, {"q": floats(24)}, {"head_size": 3}, {"spans": INT_MATRIX}],
    ),
    (
        ops.SpanMean(X, replace(CHOICES, rows=OUTPUTS)),
        [(DType.F32, OUTPUTS, 16)],
        [{"x": INT_MATRIX}, {"spans": INT_MATRIX}],
    ),
    (
        ops.Sample(X, replace(X, dtype=DType.I32), replace(floats(5), dtype=DType.I32)),
        [(DType.I32, TOKENS, 1)],
        [
            {"ids": X},
            {"rules": CHOICES},
            {"logits": floats(8)},
            {"logits": floats(65), "ids": replace(floats(65), dtype=DType.I32)},
        ],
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
        [
            {"eps": None},
            {"k_norm": weight(16)},
            {"k": Q},
            {"key_hadamard": 16},
            {"value_hadamard": 4},
            *BAD_ADDRESSES,
            *BAD_RECENT,
        ],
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
