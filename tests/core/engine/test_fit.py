"""Where the layers go: as the user says, and otherwise as the memory allows."""

import random
import re
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

from ggplug import InputError, OutOfMemory
from ggplug.formats.gguf_reader import read_gguf
from ggplug.graph import DType, Extent, KVCache
from ggplug.scheduler import fit, streaming
from ggplug.scheduler.plan import crossings
from ggplug.tools.synth import TINY_SHAPES, Experts, Shape, synth
from support.capped_backends import PLENTY, logits_of, machine, start_on

DENSE = Shape("llama", 6, 32, 64, 2, 1, 16, 96, context=128)
MIXTURE = replace(DENSE, architecture="qwen3moe", layers=4, experts=Experts(8, 2, 64))


def synthetic(folders, shape):
    path = folders.mktemp("fit") / "model.gguf"
    synth(shape, path, "F32")
    return read_gguf(path)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return synthetic(tmp_path_factory, DENSE)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return synthetic(tmp_path_factory, MIXTURE)


def alone(file, length, **settings):
    with start_on(machine(PLENTY), file, **settings) as runner:
        return logits_of(runner, length)


def needed(file, **settings):
    with start_on(machine(PLENTY), file, **settings) as runner:
        return runner.devices["card:0"].allocated()


def homes(runner, pattern):
    """The devices of the weights that match, in the order of their names, as in `hh001`."""
    found = {
        weight.name: name.removeprefix("card:")[0]
        for name, share in runner.program.plan.shares.items()
        for weight in share.weights.uses
        if re.search(pattern, weight.name)
    }
    return "".join(found[it] for it in sorted(found))


def layout(runner):
    """Each layer's device, and then the output's."""
    return homes(runner, r"attn_output|^output\.weight")


def assert_same(runner, file, length=40, **settings):
    expected = alone(file, length, **settings)
    np.testing.assert_allclose(logits_of(runner, length), expected, atol=1e-4, equal_nan=False)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "0000000"),
        ({"gpu_layers": 0}, "hhhhhhh"),
        ({"gpu_layers": 1}, "hhhhhh0"),
        ({"gpu_layers": 3}, "hhhh000"),
        ({"gpu_layers": 99}, "0000000"),
        ({"device": "card:1,card:0"}, "1111000"),
        ({"device": "card:1,host"}, "1111111"),
        ({"tensor_split": (5, 2)}, "0000011"),
        ({"tensor_split": (0, 1)}, "1111111"),
        ({"tensor_split": (0, 0)}, "0000000"),
        ({"tensor_split": (1, 1), "gpu_layers": 4}, "hhh0011"),
        ({"tensor_split": (2, 5), "device": "card:0,host"}, "00hhhhh"),
    ],
)
def test_layers_go_where_the_flags_say_and_only_activations_cross(dense, settings, expected):
    with start_on(machine(PLENTY, PLENTY), dense, **settings) as runner:
        plan = runner.program.plan
        assert layout(runner) == expected
        caches = {it.name: name for name, share in plan.shares.items() for it in share.caches}
        assert "".join(caches[it].removeprefix("card:")[0] for it in sorted(caches)) == expected[:6]
        widths = [[it.width for it in crossing.tensors] for crossing in crossings(plan.stages)]
        assert widths == [[DENSE.width]] * (len(set(expected)) - 1)
        assert plan.fallbacks() == []
        assert_same(runner, dense)


def test_a_card_that_is_not_needed_is_not_opened(dense):
    catalog = machine(PLENTY, PLENTY)
    start_on(catalog, dense).close()
    assert list(catalog.plugins[0].backend.opened) == [0]


def test_an_override_moves_just_its_weights_and_the_first_match_wins(dense, caplog):
    rules = {r"blk\.1\.ffn_up": "card:1", r"blk\.[12]\.ffn_(up|down)": "host", "typo": "host"}
    with start_on(machine(PLENTY, PLENTY), dense, override_tensor=rules) as runner:
        moved = [homes(runner, it) for it in ("ffn_up", "ffn_down", "ffn_gate")]
        assert moved == ["01h000", "0hh000", "000000"]
        assert_same(runner, dense)
    assert caplog.messages == ["no weight's name matches the pattern 'typo' of -ot"]


def test_moving_a_norms_weight_leaves_the_cache_alone_and_is_no_fallback(mixture, caplog):
    with start_on(machine(PLENTY), mixture, override_tensor={"attn_[qk]": "host"}) as runner:
        assert homes(runner, "attn_k_norm") == "hhhh"
        assert runner.program.plan.shares["host"].caches == ()
        assert_same(runner, mixture)
    assert caplog.messages == []


@pytest.mark.parametrize(("cards", "layers", "is_told"), [(0, 99, 1), (0, 0, 0), (1, 1, 0)])
def test_asking_for_a_gpu_that_is_not_there_gets_a_notice(dense, caplog, cards, layers, is_told):
    start_on(machine(*[PLENTY] * cards), dense, gpu_layers=layers).close()
    assert caplog.text.count("no GPU was found") == is_told


@pytest.mark.parametrize("architecture", sorted(TINY_SHAPES.keys() - {"llama", "qwen2", "qwen3"}))
def test_every_kind_of_state_survives_a_split(tmp_path_factory, architecture):
    file = synthetic(tmp_path_factory, TINY_SHAPES[architecture])
    expected = alone(file, 50, cache_type_k="f32", cache_type_v="f32")
    for settings in ({"gpu_layers": 2, "stream_from": 8}, {"tensor_split": (1, 1)}):
        types = {"cache_type_k": "f32", "cache_type_v": "f32"}
        with start_on(machine(PLENTY, PLENTY), file, **types, **settings) as runner:
            assert len(runner.devices) == 2
            np.testing.assert_allclose(logits_of(runner, 50), expected, atol=1e-3, equal_nan=False)


def test_the_fit_keeps_as_many_layers_on_the_card_as_there_is_room_for(dense, caplog):
    for layers in range(2, 7):
        size = needed(dense, gpu_layers=layers)
        for free, expected in ((size, layers), (size - 1, layers - 1)):
            with start_on(machine(free), dense) as runner:
                assert (layout(runner), runner.context) == (("0" * expected).rjust(7, "h"), 128)
            assert caplog.messages[-1].endswith(f"on host, as with -ngl {expected}")


def test_a_small_capacity_that_needs_more_scratch_than_the_largest_is_fitted_too(dense):
    def workspace(node, capacity):
        return 100_000 * (capacity[Extent.TOKENS] == 1)

    catalog = machine(needed(dense), capacities=[1], workspace=workspace)
    with start_on(catalog, dense) as runner:
        assert re.fullmatch("h+0+", layout(runner))
        assert_same(runner, dense)


def test_the_embedding_leaves_the_card_before_any_layer(dense):
    with start_on(machine(needed(dense) - 1), dense) as runner:
        assert (homes(runner, "token_embd"), layout(runner)) == ("h", "0000000")


def test_a_second_card_is_filled_before_the_host(dense):
    size = needed(dense)
    with start_on(machine(size // 3, size), dense) as runner:
        assert re.fullmatch("0+1+", layout(runner))


def test_the_context_shrinks_to_a_useful_one_before_layers_leave(tmp_path_factory):
    file = synthetic(tmp_path_factory, replace(DENSE, context=2**17))
    with start_on(machine(needed(file, context=8192)), file) as runner:
        assert layout(runner) == "0000000"
        assert 0.95 * 8192 < runner.context <= 8192
    with start_on(machine(needed(file, context=2048)), file) as runner:
        assert re.fullmatch("h+0+", layout(runner))
        assert runner.context >= 4096


@pytest.mark.parametrize("share", [0.6, 0.75, 0.9])
def test_fitting_the_context_to_two_cards_takes_few_plans(tmp_path_factory, monkeypatch, share):
    file = synthetic(tmp_path_factory, replace(DENSE, layers=24, context=2**17))
    size = int(needed(file, context=4096) * share)
    monkeypatch.setattr(fit, "rough_plan", plans := Mock(wraps=fit.rough_plan))
    with start_on(machine(size, size), file) as runner:
        assert list(runner.devices) == ["card:0", "card:1"]
        assert runner.context > 4096
        assert plans.call_count <= 12
        with pytest.raises(OutOfMemory):
            start_on(machine(size, size), file, gpu_layers="all", context=runner.context * 21 // 20)


@pytest.mark.parametrize(
    ("settings", "expected"), [({"cpu_moe": True}, "hhhh"), ({"n_cpu_moe": 3}, "hhh0")]
)
def test_experts_stay_on_the_host_when_asked(mixture, settings, expected, caplog):
    with start_on(machine(PLENTY), mixture, **settings) as runner:
        for name in ("up", "gate", "down"):
            assert homes(runner, f"ffn_{name}_exps") == expected
        assert (layout(runner), homes(runner, "ffn_gate_inp")) == ("00000", "0000")
        hops = [(it.source, it.target) for it in crossings(runner.program.plan.stages)]
        assert hops == [(it, it + 1) for it in range(2 * expected.count("h"))]
        assert_same(runner, mixture)
    assert caplog.messages == []


def test_experts_leave_the_card_before_attention(mixture, caplog):
    for layers in (1, 3, 4):
        with start_on(machine(needed(mixture, n_cpu_moe=layers)), mixture) as runner:
            assert homes(runner, "up_exps") == ("h" * layers).ljust(4, "0")
            assert layout(runner) == "00000"
        assert caplog.messages[-1].endswith(f"-ngl all --n-cpu-moe {layers}")
    with start_on(machine(needed(mixture, cpu_moe=True) // 2), mixture) as runner:
        assert homes(runner, "up_exps") == "hhhh"
        assert re.fullmatch("h+0+", layout(runner))


def advised(message, settings):
    """The settings after each piece of advice in an error."""
    names = {
        "-c": "context",
        "-ub": "micro_batch",
        "-ngl": "gpu_layers",
        "--n-cpu-moe": "n_cpu_moe",
    }
    pins = {"-ts": "tensor_split", "-ot": "override_tensor", "--stream-from": "stream_from"}
    for advice in message.partition("it would fit with ")[2].splitlines()[0].split(", or with "):
        given = re.findall(r"(-\S+) (\d+|all)", advice)
        dropped = {pins[it]: None for it in re.findall(r"no (-\S+)", advice)}
        yield settings | dropped | {names[f]: it if it == "all" else int(it) for f, it in given}


@pytest.mark.parametrize("seed", range(40))
def test_an_accepted_plan_obeys_and_survives_a_full_context_and_advice_fits(dense, mixture, seed):
    rng = random.Random(seed)
    file, layers = rng.choice([(dense, 7), (mixture, 5)])
    size = needed(file)
    cards = [int(size * rng.uniform(0.05, it)) for it in (0.9, 0.4)]
    host = rng.choice([PLENTY, int(size * rng.uniform(0.3, 0.9))])
    refused = rng.sample(["top_k", "lookup", "gather", "attention", "log_sum_exp"], seed % 2)
    choices = {
        "context": rng.choice([20, 64, 100]),
        "gpu_layers": rng.randint(0, layers),
        "tensor_split": (rng.randint(1, 3), rng.randint(1, 3)),
        "override_tensor": {"blk.1.attn_q": rng.choice(["host", "card:1"])},
        "stream_from": 8,
    }
    settings = {name: it for name, it in choices.items() if rng.random() < 0.35}

    def check(settings):
        catalog = machine(*cards, host=host, without=refused, capacities=(1, 4))
        with start_on(catalog, file, **settings) as runner:
            shares = runner.program.plan.shares
            for name, it in shares.items():
                assert runner.devices[name].allocated() == it.nbytes - it.stream_bytes
            assert runner.context == settings.get("context", runner.context)
            if isinstance(count := settings.get("gpu_layers"), int):
                assert layout(runner).count("h") == layers - count
            for pattern, name in (settings.get("override_tensor") or {}).items():
                assert homes(runner, pattern + r"\.") == name.removeprefix("card:")[0]
            if split := settings.get("tensor_split"):
                first, second = layout(runner).count("0"), layout(runner).count("1")
                assert abs(first - (first + second) * split[0] / sum(split)) < 1
            assert_same(runner, file, runner.context)

    try:
        check(settings)
    except OutOfMemory as error:
        message = str(error)
    else:
        return
    needs = re.search(r"needs ([\d,]+) bytes on \S+, where ([\d,]+) are free", message).groups()
    wanted, free = (int(it.replace(",", "")) for it in needs)
    assert wanted > free
    assert free in (*cards, host)
    if "try a smaller model" in message:
        assert sum(cards) + host < 1.5 * size
    else:
        for changed in advised(message, settings):
            check(changed)


def test_long_steps_stream_the_hosts_weights_and_short_ones_do_not(dense):
    with start_on(machine(PLENTY), dense, gpu_layers=2, stream_from=16) as runner:
        card, share = runner.devices["card:0"], runner.program.plan.shares["card:0"]
        held, load = [], card.load
        card.load = lambda weights: (load(weights), held.append(card.allocated()))[0]
        logits_of(runner, 12)
        assert held == []
        assert_same(runner, dense, 50)
        assert share.nbytes - share.stream_bytes < min(held) < max(held) <= share.nbytes
        assert not any(node.op.operands(KVCache) for it in card.runs for node in it.nodes[:1])
        assert share.stream_bytes < runner.program.plan.shares["host"].weight_bytes / 2


@pytest.mark.parametrize(
    ("link", "products", "expected"),
    [(4e8, 2e9, 20), (4e9, 2e9, 2), (4e6, 2e9, None), (4e9, 1e9, None)],
)
def test_streaming_starts_where_the_measured_link_pays(
    dense, monkeypatch, link, products, expected
):
    speeds = {"host": streaming.Speed(1e9, 1e9), "card:0": streaming.Speed(link, products)}
    monkeypatch.setattr(streaming, "measure", lambda devices, weight: speeds[next(iter(devices))])
    settings = {"gpu_layers": 2, "micro_batch": 64, "stream_from": None}
    with start_on(machine(PLENTY), dense, **settings) as runner:
        assert runner.program.plan.stream_from == expected


def test_measuring_the_link_leaves_nothing_behind(dense):
    with start_on(machine(PLENTY), dense, gpu_layers=2, stream_from=None) as runner:
        for name, share in runner.program.plan.shares.items():
            assert runner.devices[name].runs
            assert runner.devices[name].allocated() == share.nbytes - share.stream_bytes


@pytest.mark.parametrize(("has", "size"), [("Q2_K", 84), ("Q8_0", 272)])
def test_a_type_that_a_card_lacks_is_reencoded_at_a_stated_cost(
    tmp_path_factory, caplog, has, size
):
    file = synthetic(tmp_path_factory, TINY_SHAPES["llama"])
    name = "blk.0.ffn_down.weight"
    blocks = np.random.default_rng(0).integers(0, 3, (256, 66), np.uint8) * np.uint8(0x15)
    blocks[:, 64:].view(np.float16)[:] = 0.05
    ternary = replace(file.weights[name], dtype=DType.TQ2_0, source=blocks.tobytes())
    file = replace(file, weights={**file.weights, name: ternary})
    catalog = machine(PLENTY, weight_types=[DType.F32, DType[has]])
    with start_on(catalog, file) as runner:
        assert list(runner.devices) == ["card:0"]
        np.testing.assert_allclose(logits_of(runner, 8), alone(file, 8), atol=0.02)
    assert caplog.messages == [
        f"1 × TQ2_0 weights are re-encoded as {has} for card:0, which slows loading and takes "
        f"{256 * size:,} bytes in place of {256 * 66:,}"
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gpu_layers": -1}, "-ngl"),
        ({"gpu_layers": "most"}, "-ngl"),
        ({"n_cpu_moe": -1}, "--n-cpu-moe"),
        ({"tensor_split": "1,1"}, "a list of numbers"),
        ({"tensor_split": (1, float("nan"))}, "proportion"),
        ({"tensor_split": (1, -1)}, "proportion"),
        ({"tensor_split": (1, 1)}, "2 proportions, but the only devices are card:0"),
        ({"override_tensor": {"(": "host"}}, "not valid"),
        ({"override_tensor": {"a": "card,host"}}, "one device"),
        ({"override_tensor": "a=host"}, "map patterns to devices"),
    ],
)
def test_a_wrong_placement_is_named(dense, settings, message):
    with pytest.raises(InputError, match=message):
        start_on(machine(PLENTY), dense, **settings)
