import pytest

from ggplug import DeviceError
from ggplug.graph import Builder, DType, Extent, ops
from ggplug.scheduler import Preferences, make_plan
from ggplug.scheduler.place import Placed, place
from ggplug.scheduler.plan import crossings
from ggplug.scheduler.split import split
from support.operands import ADDRESSES, CACHE, floats, weight
from support.reference_devices import FUSED, ArenaDevice

X = floats(16)


def feed_forward():
    g = Builder()
    up = weight(8, 16, name="up")
    return g.finish(g(ops.NormGlu(X, weight(16), 1e-5, weight(8, 16, name="gate"), up)))


def attention():
    g = Builder()
    q = g(ops.RopeKVWrite(CACHE, X, X, floats(12, "v"), *ADDRESSES, weight(4), True))
    return g.finish(g(ops.Attention(CACHE, q, *ADDRESSES, 0.5, window=3)))


def placement(graph, **devices):
    return " ".join(f"{it.node.op.name}@{it.device}" for it in place(graph, devices))


def notice(graph, **devices):
    return make_plan(graph, devices, dict.fromkeys(Extent, 2)).fallbacks()


@pytest.mark.parametrize(
    ("fused", "expected"),
    [
        (FUSED, "norm_glu@a"),
        (["norm_project"], "norm_project@a glu@a"),
        ([], "rms_norm@a matmul@a matmul@a glu@a"),
    ],
)
def test_a_node_is_broken_up_only_as_far_as_the_preferred_device_needs(fused, expected):
    devices = {"a": ArenaDevice(fused=fused), "b": ArenaDevice(fused=FUSED)}
    assert placement(feed_forward(), **devices) == expected
    assert notice(feed_forward(), **devices) == []


def test_the_next_device_takes_whole_what_the_first_has_no_use_for():
    b = ArenaDevice(fused=FUSED)
    only_glu = ArenaDevice(without=["rms_norm", "matmul"])
    assert placement(feed_forward(), a=only_glu, b=b) == "norm_project@b glu@a"
    nothing = ArenaDevice(refuses=lambda node: True)
    assert placement(feed_forward(), a=nothing, b=b) == "norm_glu@b"


def test_a_refusal_is_per_node():
    a = ArenaDevice(refuses=lambda node: node.op.name == "matmul" and node.op.weight.name == "up")
    assert placement(feed_forward(), a=a, b=ArenaDevice()) == "rms_norm@a matmul@a matmul@b glu@a"


@pytest.mark.parametrize("lacking", ["kv_write", "attention", "attention.window"])
def test_a_cache_and_its_writes_go_to_a_device_that_can_both_write_and_read_it(lacking):
    devices = {"a": ArenaDevice(without=[lacking]), "b": ArenaDevice()}
    assert placement(attention(), **devices) == "rope@a rope@a kv_write@b attention@b"


def test_a_fused_write_is_enough_to_keep_the_cache():
    a = ArenaDevice(fused=FUSED, without=["kv_write"])
    assert placement(attention(), a=a, b=ArenaDevice()) == "rope_kv_write@a attention@a"


def test_a_fused_write_is_broken_up_where_the_cache_is_elsewhere():
    a = ArenaDevice(fused=FUSED, without=["attention"])
    assert placement(attention(), a=a, b=ArenaDevice()) == "rope@a rope@a kv_write@b attention@b"


def test_supports_never_sees_an_argument_that_the_device_lacks():
    seen = []
    a = ArenaDevice(without=["attention.window"], refuses=lambda node: seen.append(node.op.name))
    place(attention(), {"a": a, "b": ArenaDevice()})
    assert set(seen) == {"rope", "kv_write"}


@pytest.mark.parametrize(
    ("graph", "op", "thing"),
    [(feed_forward(), "glu", "norm_glu.0/glu.1"), (attention(), "kv_write", "cache")],
)
def test_what_no_device_takes_is_an_error_with_each_devices_reason(graph, op, thing):
    a, b = ArenaDevice(without=[op]), ArenaDevice(refuses=lambda node: node.op.name == op)
    with pytest.raises(DeviceError) as raised:
        place(graph, {"a": a, "b": b})
    reasons = f"a: it has no {op} op; b: it was told not to"
    assert str(raised.value) == f"no device can take {thing} ({reasons})"


def test_the_notice_counts_what_ran_elsewhere_and_says_why():
    a = ArenaDevice(without=["rope", "attention.window"])
    assert notice(attention(), a=a, b=ArenaDevice()) == [
        "2 × rope on b: it has no rope op",
        "1 × kv_write on b: its state is on b",
        "1 × attention on b: its attention op lacks the argument window",
    ]


def test_the_notice_blames_the_pieces_and_not_a_missing_fusion():
    a = ArenaDevice(without=["rms_norm"])
    a.weight_types = [DType.F16]
    assert notice(feed_forward(), a=a, b=ArenaDevice(fused=FUSED)) == [
        "1 × norm_project on b: it has no rms_norm op, it has no F32 weights"
    ]


def test_light_nodes_follow_a_refused_one_where_less_data_crosses():
    g = Builder()
    narrow = g(ops.Matmul(X, weight(16, 16)))
    wide = g(ops.Matmul(narrow, weight(4096, 16, name="refused")))
    graph = g.finish(g(ops.Matmul(g(ops.LogSumExp(g(ops.Glu(wide, wide)))), weight(16, 1))))
    devices = {"a": ArenaDevice(refuses=lambda node: "refused" in str(node)), "b": ArenaDevice()}
    plan = make_plan(graph, devices, dict.fromkeys(Extent, 2), Preferences(("a",)))
    assert "".join(it.device for it in plan.placed) == "abbba"
    assert [tensor.width for it in crossings(plan.stages) for tensor in it.tensors] == [16, 1]
    assert "1 × glu on b: less data crosses that way" in plan.fallbacks()


def test_a_residual_is_added_on_the_other_device_and_not_sent_back_to_its_own():
    g = Builder()
    residual = g(ops.Matmul(X, weight(16, 16)))
    branch = g(ops.Matmul(g(ops.Matmul(residual, weight(16, 16))), weight(16, 16, name="far")))
    graph = g.finish(g(ops.Matmul(g(ops.Add(residual, branch)), weight(16, 16))))
    devices = {"a": ArenaDevice(), "b": ArenaDevice()}
    plan = make_plan(graph, devices, dict.fromkeys(Extent, 2), Preferences(("a",), {"far": "b"}))
    assert "".join(it.device for it in plan.placed) == "aabba"
    assert [(it.source, it.target) for it in crossings(plan.stages)] == [(0, 1), (1, 2)]


def test_split_passes_on_just_what_is_needed_later():
    g = Builder()
    first = g(ops.Glu(X, X))
    second = g(ops.Glu(first, X))
    third = g(ops.Add(second, second))
    g(ops.LogSumExp(third))
    last = g(ops.Add(first, third))
    placed = [Placed(node, device) for node, device in zip(g.nodes, "aabba", strict=True)]
    assert [(it.device, it.graph.inputs, it.graph.outputs) for it in split(placed, [last])] == [
        ("a", (X,), (first, second)),
        ("b", (second,), (third,)),
        ("a", (first, third), (last,)),
    ]
