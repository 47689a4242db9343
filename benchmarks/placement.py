"""What a split costs and gains, on one-thread CPU devices, and how long planning takes."""

import argparse
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

from ggplug.backend import DeviceInfo, DeviceKind, Memory
from ggplug.backend.discovery import Catalog, Plugin, discover
from ggplug.engine.fitting import fit, machine_for
from ggplug.engine.runner import Runner
from ggplug.engine.scoring import score
from ggplug.engine.startup import Settings, start_runner
from ggplug.formats.gguf_reader import read_gguf
from ggplug.measure.bench import Case, measure
from ggplug.measure.tune import fileless_model
from ggplug.models.kit.shape import Experts, Shape
from ggplug.scheduler.plan import crossings
from ggplug.scheduler.pool import DevicePool
from ggplug_cpu import CpuBackend
from harness import GGPLUG, Table, in_turns, new_parser, run, run_stages, small_model

# SmolLM2 has 30 layers, and the output counts as one more.
HALVES: dict[str, Any] = {"device": "cpu:0,cpu:1", "tensor_split": (15, 16)}
PROMPT, MICRO_BATCHES, GENERATED = 2048, (None, 512, 64), 32
GPU_LAYERS = (2, 8, 16, 24)

LLAMA_70B = Shape("llama", 80, 8192, 28_672, 64, 8, 128, 128_256, context=131_072)
MIXTURE = replace(LLAMA_70B, architecture="qwen3moe", experts=Experts(32, 4, 1024))
LAYER_COUNTS = (20, 40, 80, 160)
# In proportion to the layers, so that each model has the same part of itself on a card.
CARD_BYTES_PER_LAYER = 24 * 2**30 // 80


def start(args: argparse.Namespace, **settings: Any) -> Runner:
    catalog = Catalog(discover(), {"cpu_devices": 2, "threads": 1})
    return start_runner(read_gguf(small_model(args, "Q8_0")), Settings(**settings), catalog)


def prefill_rate(runner: Runner, depth: int) -> float:
    runner.depth = depth
    sequence, started = runner.start([]), time.perf_counter()
    sequence.tokens += range(PROMPT)
    score(runner, {sequence: 1}, [runner.step.top_ids])
    sequence.release()
    return PROMPT / (time.perf_counter() - started)


def pipeline(args: argparse.Namespace) -> Table:
    """Tokens per second of SmolLM2-135M Q8_0 on 2,048 tokens, with 15 layers on each device."""
    yield "micro-batch", "in sequence", "as a pipeline", "ratio", "by round", "at best"
    for size in MICRO_BATCHES:
        with start(args, **HALVES, context=PROMPT, micro_batch=size) as runner:
            jobs = [partial(prefill_rate, runner, depth) for depth in (1, runner.depth)]
            jobs[1]()  # touches the cache's memory
            serial, piped = in_turns(args.rounds, *jobs)
            tokens = runner.step_tokens([PROMPT])
        ratios, steps = [a / b for a, b in zip(piped, serial, strict=True)], PROMPT // tokens
        yield (
            str(size or f"default ({tokens})"),
            *(f"{median(serial):,.0f}", f"{median(piped):,.0f}"),
            f"{median(piped) / median(serial):.2f}",
            f"{min(ratios):.2f} to {max(ratios):.2f}",
            f"{2 * steps / (steps + 1):.2f}",
        )


def crossing(args: argparse.Namespace) -> Table:
    """The median time of a generated token of SmolLM2-135M Q8_0."""
    yield "placement", "crossings", "token", "for each crossing"
    placements = {
        "one device": {"device": "cpu:0"},
        "halves": HALVES,
        "feed-forward blocks apart": {"device": "cpu:0", "override_tensor": {"ffn": "cpu:1"}},
    }

    def microseconds(runner: Runner) -> float:
        spread = measure(runner, Case(n_gen=GENERATED), 1).token_ms
        assert spread
        return 1e3 * spread["p50"]

    with ExitStack() as owned:
        runners = [
            owned.enter_context(start(args, **flags, context=64)) for flags in placements.values()
        ]
        jobs = [partial(microseconds, runner) for runner in runners]
        times = in_turns(args.rounds * args.repetitions, *jobs)
        for name, runner, own in zip(placements, runners, times, strict=True):
            count = len(crossings(runner.program.plan.stages))
            extra = median(a - b for a, b in zip(own, times[0], strict=True))
            each = f"{extra / count:,.0f} µs" if count else ""
            yield name, str(count), f"{median(own):,.0f} µs", each


def quality(args: argparse.Namespace) -> Table:
    """Perplexity of SmolLM2-135M Q8_0 at -c 512, split between the CPU and --device."""
    yield "-ngl", "perplexity", "against the CPU"
    command = (*GGPLUG, "perplexity", "-m", small_model(args, "Q8_0"), "-f", args.text)
    flags = ("--chunks", args.chunks, "-t", args.threads, "-dev", args.device, "--stream-from", 0)
    alone = None
    for layers in (0, *GPU_LAYERS):
        value = float(run(*command, *flags, "-ngl", layers).stdout.split()[-3])
        alone = alone or value
        yield str(layers), f"{value:.4f}", f"{value / alone - 1:+.2%}"


class Sized(CpuBackend):
    """The CPU plugin's answers, with other devices' memory. A plan allocates nothing."""

    def __init__(self, name: str, kind: DeviceKind, *sizes: int) -> None:
        self.name, self.kinds = name, (kind,)
        self._devices = [DeviceInfo(name, kind, Memory(size, size)) for size in sizes]

    def devices(self, options: Mapping[str, Any]) -> Sequence[DeviceInfo]:
        return self._devices


def planning_seconds(shape: Shape, cards: Sequence[float], settings: Settings) -> float:
    sizes = (int(card * CARD_BYTES_PER_LAYER * shape.layers) for card in cards)
    backends = Sized("card", DeviceKind.GPU, *sizes), Sized("host", DeviceKind.CPU, 2**40)
    catalog, model = (
        Catalog([Plugin(backend.name, "", backend) for backend in backends], {}),
        fileless_model(shape),
    )
    with DevicePool(catalog) as pool:
        started = time.perf_counter()
        fit(model, settings, machine_for(settings, pool))
        return time.perf_counter() - started


def planning(args: argparse.Namespace) -> Table:
    """Seconds from a header to a fitted plan, for Llama 3 70B's sizes in Q4_K_M, by its layers."""
    yield "task", *map(str, LAYER_COUNTS)
    streaming = Settings(stream_from=32)
    tasks = {
        "all on one card": (LLAMA_70B, [8], Settings()),
        "-ngl 10 -c 8192": (LLAMA_70B, [8], replace(streaming, gpu_layers=10, context=8192)),
        "fit the context to two cards": (LLAMA_70B, [1, 1], streaming),
        "fit the layers and the context to one": (LLAMA_70B, [1], streaming),
        "fit a mixture's experts and the context": (MIXTURE, [1], streaming),
    }
    for name, (shape, cards, settings) in tasks.items():
        shapes = (replace(shape, layers=count) for count in LAYER_COUNTS)
        jobs = (partial(planning_seconds, shape, cards, settings) for shape in shapes)
        yield name, *(f"{median(figures):.2f}" for figures in in_turns(args.rounds, *jobs))


if __name__ == "__main__":
    parser = new_parser(__doc__, [pipeline, crossing, planning, quality])
    parser.add_argument("--device", default="vulkan:0", help="the other device of `quality`")
    run_stages(parser.parse_args())
