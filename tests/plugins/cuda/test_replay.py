"""Graphs give what eager launches give, are captured once, and do not pile up."""

import re
from contextlib import closing
from functools import partial
from random import Random

import numpy as np
import pytest

import ggplug
from ggplug.api.load import load_parts
from ggplug.backend import Scratch
from ggplug.backend.discovery import Catalog, Plugin
from ggplug.engine.sampling import Sampler
from ggplug.engine.scoring import score
from ggplug.engine.startup import Settings, start_runner
from ggplug.formats.gguf_reader import read_gguf
from ggplug.tools.synth import TINY_SHAPES, synth
from ggplug_cuda._kernels import cache_folder
from support import speculating
from support.speculating import PROMPTS, Guesser, outcomes, small, texts_of
from support.tiny_model import SHAPE


@pytest.fixture
def start(backend, tiny_model):
    def started(placing=None, **options):
        catalog = Catalog([Plugin(backend.name, "", backend)], options)
        settings = Settings(
            device=backend.name, context=256, micro_batch=64, sequences=8, **placing or {}
        )
        return closing(start_runner(read_gguf(tiny_model), settings, catalog))

    return started


def device_of(runner):
    (device,) = runner.devices.values()
    return device


def logits(runner, sequences):
    return score(runner, dict.fromkeys(sequences, 1), [runner.step.logits])[runner.step.logits]


def walk(runner, between=lambda: None):
    """Steps of sizes on both sides of each capacity, then single tokens over a page's edge."""
    random, rows = Random(0), []
    sequence = runner.start([1])
    for count in (0, 4, 5, 16, 17, 33, 18, 1, 1, 1, 1):
        sequence.tokens.extend(random.choices(range(SHAPE.vocabulary), k=count))
        rows.append(logits(runner, [sequence]))
        between()
    return np.concatenate(rows)


def test_replay_is_the_same_as_eager(start):
    with start(cuda_graphs=False) as runner:
        eager, counters = walk(runner), device_of(runner).counters()
    assert counters["replays"] == counters["graphs"] == 0
    with start() as runner:
        device, held = device_of(runner), []

        def allocate():
            held.append(device.allocate(Scratch((4096 * len(held) + 1,))))
            device.free(held[len(held) // 2])

        np.testing.assert_array_equal(walk(runner, allocate), eager)
        counters = device.counters()
        assert counters["replays"] == 11
        assert counters["captures"] == counters["graphs"] <= 5


def test_streamed_weights_give_the_logits_of_resident_ones(start):
    found = []
    for placing in ({}, {"gpu_layers": 0, "stream_from": 2}):
        with start(placing) as runner:
            assert bool(runner.program.plan.streaming) == bool(placing)
            found.append(logits(runner, [runner.start([*range(1, 100)])]))
    np.testing.assert_allclose(*found, atol=2e-2)


def test_fusion_saves_launches_and_changes_no_logits(start):
    found = {}
    for fusion in (False, True):
        with start(cuda_fusion=fusion) as runner:
            found[fusion] = (
                logits(runner, [runner.start([7])]),
                device_of(runner).counters()["launches"],
            )
    np.testing.assert_allclose(found[True][0], found[False][0], atol=1e-2)
    # Beside the layers: the lookup, two gathers, the output matrix, two reductions and the draw.
    assert found[True][1] == 5 * SHAPE.layers + 7 < found[False][1] / 2


@pytest.mark.parametrize(
    "cache", ["f16", *(pytest.param(it, marks=pytest.mark.slow) for it in ("q8_0", "q4_k"))]
)
def test_a_q4_k_m_layer_decodes_in_five_launches(backend, tmp_path, cache):
    shape = TINY_SHAPES["qwen3"]
    synth(shape, tmp_path / "model.gguf", "Q4_K_M")
    file, types = read_gguf(tmp_path / "model.gguf"), {"cache_type_k": cache, "cache_type_v": cache}
    assert {file.weights[f"blk.1.attn_{it}.weight"].dtype.name for it in "qkv"} == {"Q4_K", "Q6_K"}
    settings = Settings(device=backend.name, context=64, micro_batch=4, **types)
    catalog = Catalog([Plugin(backend.name, "", backend)], {})
    with closing(start_runner(file, settings, catalog)) as runner:
        logits(runner, [runner.start([7])])
        assert device_of(runner).counters()["launches"] == 5 * shape.layers + 7


@pytest.mark.parametrize("requests", [40, pytest.param(1000, marks=pytest.mark.slow)])
def test_graphs_and_memory_level_off(start, requests):
    random = Random(0)
    with start() as runner:
        device = device_of(runner)

        def held():
            counters = device.counters()
            return device.allocated(), counters["captures"], counters["graph_bytes"]

        def request(length):
            return runner.start(random.choices(range(SHAPE.vocabulary), k=length))

        for length in (1, 3, 9, 20, 150):  # Each capacity.
            logits(runner, [sequence := request(length)])
            sequence.release()
        before = held()
        for size in (1, 3, 8, 1):
            batch = [request(2) for _ in range(size)]
            logits(runner, batch)
            replays = device.counters()["replays"]
            for sequence in batch:
                sequence.tokens.append(5)
            logits(runner, batch)
            assert device.counters()["replays"] == replays + 1
            for sequence in batch:
                sequence.release()
        for _ in range(requests):
            logits(runner, [sequence := request(random.choice((1, 2, 3, 9, 20, 40)))])
            sequence.release()
        assert held() == before
        assert device.counters()["graphs"] == 5
        assert len(device.tickets._buffers) <= 4


def test_a_first_load_compiles_every_kernel_under_one_bar(
    shim, tiny_model, monkeypatch, tmp_path, capsys
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    catalog = Catalog([Plugin("shim", "", shim)], {})
    load = partial(
        start_runner,
        read_gguf(tiny_model),
        Settings(device="shim", context=64, micro_batch=4),
        catalog,
    )
    with load(progress=True) as runner:
        logits(runner, [runner.start([1, 2, 3, 4, 5])])
    count = len(list((cache_folder() / "kernels").iterdir()))
    assert re.fullmatch(
        rf"Compiling kernels for shim:0 .* {count}/{count} .*\n", capsys.readouterr().err
    )
    load(progress=True).close()
    assert capsys.readouterr().err == ""


def test_a_step_that_verifies_a_draft_is_one_replay(backend, tmp_path):
    path, options = (
        small(tmp_path, "qwen35", head=True),
        {"max_tokens": 12, "temperature": 0, "logprobs": None},
    )
    settings = Settings(
        device=backend.name, context=128, micro_batch=8, speculation="mtp", draft_max=3
    )
    with ggplug.load(path, device="cpu", speculation="none") as plain:
        expected = outcomes(plain, PROMPTS[2:], **options)[0]
    catalog = Catalog([Plugin(backend.name, "", backend)], {})
    with ggplug.Model(*load_parts(path, None, settings, catalog, progress=False)) as model:
        runner, runs = model._runner, []
        speculating.eager(model).drafters.append(Guesser(texts_of(expected, PROMPTS[2:])))
        run, counters = runner.program.run, device_of(runner).counters
        runner.program.run = lambda *arguments: runs.append(arguments[2:]) or run(*arguments)
        before = counters()["replays"]
        found, drafted, accepted = outcomes(model, PROMPTS[2:], **options)
        assert (found, set(runs)) == (expected, {(), ("head",)})
        assert 0 < accepted < drafted
        assert counters()["replays"] - before == len(runs)


def test_a_step_is_on_the_stream_before_the_last_token_is_read(shim, tiny_model, monkeypatch):
    catalog, settings = Catalog([Plugin(shim.name, "", shim)], {}), Settings(device=shim.name)
    with ggplug.Model(*load_parts(tiny_model, None, settings, catalog, progress=False)) as model:
        device, is_busy, choose = device_of(model._runner), [], Sampler.choose

        def choosing(*arguments):
            # The shim runs its stream only as far as the host waits for it.
            is_busy.append(bool(device.gpu.live["stream", device.queue.stream]))
            return choose(*arguments)

        monkeypatch.setattr(Sampler, "choose", choosing)
        ahead = model.complete("012", max_tokens=5, seed=0).read()
        assert is_busy == [True] * 4 + [False]
        assert model.complete("012", max_tokens=5, seed=0, logit_bias={0: 0}).read() == ahead
        assert not any(is_busy[5:])
