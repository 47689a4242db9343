import inspect
import pickle
from dataclasses import MISSING, FrozenInstanceError, fields

import pytest

from ggplug.graph import Builder, KVCache, Tensor, Weight, ops
from support.operands import ADDRESSES, CACHE, floats, weight
from support.reference_devices import OPS, PRIMITIVES

X = floats(16)
NORM, GATE, UP = weight(16, name="norm"), weight(8, 16, name="gate"), weight(8, 16, name="up")
WQ, WK, WV = weight(32, 16, name="q"), weight(16, 16, name="k"), weight(12, 16, name="v")

# Plugins spell these out, so a line here may gain optional arguments and change in no other way.
PUBLISHED = {
    "add": ("x addend", ""),
    "attention": (
        "cache q positions sequences page_table scale",
        "window sinks recent recent_table last_positions value_q",
    ),
    "axial_rope": ("x positions frequencies axes head_size gap", ""),
    "causal_conv": ("state x weight positions sequences slot_table", "token_slots silu bias"),
    "clamp": ("x low high", ""),
    "copy_pages": ("cache sources targets", ""),
    "expert_glu": ("x gate up ids", "activation gate_bias up_bias"),
    "expert_matmul": ("x weight ids", "bias"),
    "gated_delta": (
        "state qkv alpha beta rate bias key_heads key_size eps positions sequences slot_table",
        "token_slots grouped",
    ),
    "gather": ("x rows", ""),
    "gelu": ("x exact", ""),
    "glu": ("gate up", "activation"),
    "hadamard": ("x size", ""),
    "kv_write": ("cache k v positions sequences page_table", ""),
    "layer_norm": ("x weight bias eps", ""),
    "log_sum_exp": ("x", ""),
    "lookup": ("table ids", ""),
    "matmul": ("x weight", ""),
    "matmul_add": ("x weight addend", ""),
    "mul": ("x factor", ""),
    "norm_glu": ("x norm eps gate up", "activation"),
    "norm_project": ("x norm eps weights", "biases"),
    "rms_norm": ("x weight eps", ""),
    "rope": ("x positions frequencies head_size interleaved", "magnitude"),
    "rope_kv_write": (
        "cache q k v positions sequences page_table frequencies interleaved",
        "q_norm k_norm eps magnitude key_hadamard value_hadamard recent recent_table",
    ),
    "route": ("x k", "scales sigmoid bias normalized groups used_groups"),
    "sample": ("logits ids rules", ""),
    "scale": ("x factor", "cap"),
    "selective_scan": (
        "state xbc dt rate bias skip groups state_size positions sequences slot_table",
        "token_slots",
    ),
    "slice": ("x run start size", ""),
    "span_attention": ("q k v spans head_size scale", ""),
    "span_mean": ("x spans", ""),
    "top_k": ("x k", ""),
    "weighted_sum": ("x shares", ""),
}


@pytest.fixture
def graph():
    g = Builder(layer=3)
    q, k, v = g.add(ops.NormProject(X, NORM, 1e-5, (WQ, WK, WV), (None, weight(16), None)))
    q = g(ops.RopeKVWrite(CACHE, q, k, v, *ADDRESSES, weight(4), True, weight(8), weight(8), 0.1))
    heads = g(ops.Attention(CACHE, q, *ADDRESSES, 0.5))
    x = g(ops.MatmulAdd(heads, weight(16, 24), X))
    return g.finish(g(ops.NormGlu(x, NORM, 1e-5, GATE, UP)))


def test_the_ops_keep_their_published_names_and_arguments():
    def spelled(op, required):
        return " ".join(it.name for it in fields(op) if (it.default is MISSING) == required)

    assert {name: (spelled(op, True), spelled(op, False)) for name, op in OPS.items()} == PUBLISHED


@pytest.mark.parametrize("name", PRIMITIVES)
def test_a_reference_takes_its_ops_arguments_with_their_defaults(name):
    parameters = inspect.signature(OPS[name].reference).parameters.values()
    assert {it.name: MISSING if it.default is it.empty else it.default for it in parameters} == {
        it.name: it.default for it in fields(OPS[name])
    }


def test_an_argument_at_its_default_is_not_set():
    assert "window" not in ops.Attention(CACHE, X, *ADDRESSES, 0.5).arguments()
    assert ops.Attention(CACHE, X, *ADDRESSES, 0.5, window=4).arguments()["window"] == 4
    assert ops.Rope(X, ADDRESSES[0], NORM, 32, False).arguments()["interleaved"] is False


def test_operands_are_found_and_converted_inside_tuples():
    op = ops.NormProject(X, NORM, 0.5, (GATE, UP), (None, weight(8, name="bias")))
    assert [it.name for it in op.operands(Weight)] == ["norm", "gate", "up", "bias"]
    assert op.arguments(lambda it: it.name) == {
        "x": "x",
        "norm": "norm",
        "eps": 0.5,
        "weights": ("gate", "up"),
        "biases": (None, "bias"),
    }


def test_a_graph_lists_its_inputs_and_each_operand_once(graph):
    assert graph.inputs == (X, *ADDRESSES)
    assert graph.operands(KVCache) == (CACHE,)
    assert graph.operands(Weight).count(NORM) == 1


def test_fused_ops_decompose_one_level_or_all_the_way(graph):
    project, rope, attention, _, glu = graph.nodes
    assert [it.op.name for it in glu.pieces()] == ["norm_project", "glu"]
    assert [it.op.name for it in glu.primitives()] == ["rms_norm", "matmul", "matmul", "glu"]
    assert [it.op.name for it in project.pieces()] == ["rms_norm", "matmul", "matmul_add", "matmul"]
    assert [it.op.name for it in rope.pieces()] == [*["rms_norm", "rope"] * 2, "kv_write"]
    assert (attention.pieces(), list(attention.primitives())) == ((), [attention])


def test_pieces_stand_in_for_their_node(graph):
    known, names = set(graph.inputs), []
    for node in graph.nodes:
        for piece in node.primitives():
            assert known.issuperset(piece.op.operands(Tensor))
            assert known.isdisjoint(piece.outputs)
            assert piece.layer == 3
            known.update(piece.outputs)
            names.append(piece.name)
        assert known.issuperset(node.outputs)
    assert len(set(names)) == len(names)


def test_a_graph_is_immutable(graph):
    with pytest.raises(FrozenInstanceError):
        graph.nodes[0].op.eps = 1.0


def test_a_pickled_graph_is_equal_and_still_keys_a_table(graph):
    layers = {node: node.layer for node in graph.nodes}
    assert graph.inputs  # What the graph has cached must travel too.
    copy = pickle.loads(pickle.dumps(graph))
    assert (copy, copy.inputs) == (graph, graph.inputs)
    assert [layers[node] for node in copy.nodes] == [3] * 5
    assert copy.nodes[0].pieces() == graph.nodes[0].pieces()
