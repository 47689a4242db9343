import subprocess
import sys
from types import SimpleNamespace

import pytest

import ggplug
from ggplug.engine.runner import Runner
from ggplug.measure import bench
from ggplug.measure.bench import Case, measure
from ggplug.tools.synth import Experts, Shape, synth
from support.stateful_model import KINDS, stateful_runner

ATTENTION_INPUTS, LAYER, OUTPUT = 64 * 128, 64 * (128 + 64 + 3 * 96), 64 * 260


@pytest.fixture
def runner(tiny_model):
    with ggplug.load(tiny_model, device="reference") as model:
        yield model._runner


@pytest.fixture
def steps(monkeypatch):
    """The positions that each step computes. The clock ticks one second a step."""
    seen, run = [], Runner.queue

    def recording(runner, batch, *rest):
        seen.append([(it.start, it.stop) for it in batch])
        return run(runner, batch, *rest)

    monkeypatch.setattr(Runner, "queue", recording)
    monkeypatch.setattr(bench, "time", SimpleNamespace(perf_counter=lambda: len(seen)))
    return seen


def test_every_repetition_computes_its_whole_prompt(runner, steps):
    for _ in range(2):
        result = measure(runner, Case(n_prompt=40), 3)
    assert steps == [[(0, 40)]] * 2 * (1 + 3)
    assert (result.samples_ts, result.stddev_ts, result.gb_s) == ([40] * 3, 0, None)
    # Past the last cache, only the last token is computed.
    products = 40 * (LAYER + ATTENTION_INPUTS) + LAYER - ATTENTION_INPUTS + OUTPUT
    assert result.gop_s == pytest.approx(2 * products / 1e9)


def test_sequences_decode_together_at_a_depth_that_is_filled_once_and_not_timed(runner, steps):
    result = measure(runner, Case(n_gen=3, n_depth=10, n_parallel=2), 2)
    decoding = [[(position, position + 1)] * 2 for position in (10, 11, 12)]
    assert steps == [[(0, 10)] * 2, *decoding * (1 + 2)]
    assert (result.avg_ts, result.ttft_ms) == (2, 1000)
    assert result.gb_s == pytest.approx((4 * (2 * LAYER + OUTPUT) + 2 * 12 * 256) / 1e9)
    assert runner.cache.in_use == 0


def test_the_spread_is_over_single_steps(runner, monkeypatch):
    ticks = iter([0, 0, 0, 1, 1, 2, 4, 7, 10, 11, 12, 22])  # The warm-up, and two runs.
    monkeypatch.setattr(bench, "time", SimpleNamespace(perf_counter=lambda: next(ticks) / 1e3))
    spread = measure(runner, Case(n_gen=3), 2).token_ms
    assert spread == pytest.approx({"min": 1, "p50": 1.5, "p99": 9.65, "max": 10})


@pytest.mark.parametrize("kind", KINDS)
def test_state_that_cannot_go_back_is_recomputed_before_the_clock_starts(kind, steps):
    with stateful_runner(kind) as runner:
        result = measure(runner, Case(n_gen=50, n_depth=100), 2)
    assert result.samples_ts == [1, 1]
    assert sum(stop - start for ((start, stop),) in steps) < 100 + 3 * (50 + 32)


def test_a_mixture_counts_the_experts_that_a_token_uses(tmp_path, steps):
    results = []
    for used in (2, 3):
        shape = Shape("qwen3moe", 1, 32, 64, 2, 1, 16, 96, experts=Experts(8, used, 64))
        synth(shape, tmp_path / f"{used}.gguf", "F32")
        with ggplug.load(tmp_path / f"{used}.gguf", device="reference") as model:
            results.append(measure(model._runner, Case(n_gen=2), 1))
    expert = 3 * 32 * 64
    assert results[1].gb_s - results[0].gb_s == pytest.approx(4 * expert / 1e9)
    assert results[1].gop_s - results[0].gop_s == pytest.approx(2 * expert / 1e9)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can reset the peak")
def test_peak_memory_is_the_processs_own_high_mark():
    script = """
from ggplug.measure.bench import peak_memory, reset_peak_memory
before = peak_memory()
b"x" * 100_000_000
print(peak_memory() - before)
reset_peak_memory()
print(peak_memory() - before)
"""
    out = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    assert list(map(int, out.split())) == pytest.approx([100e6, 0], abs=10e6)
