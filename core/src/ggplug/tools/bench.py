"""Measures whole tokens per second, as llama-bench does: host work and sampling count."""

import re
import sys
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from math import prod
from pathlib import Path
from random import Random
from statistics import fmean, stdev

from ggplug.backend.discovery import Choice
from ggplug.engine import pages
from ggplug.engine.checks import require_integer
from ggplug.engine.runner import Runner
from ggplug.engine.sampling import Sampler, Sampling
from ggplug.errors import InputError
from ggplug.graph import Extent, Weight, ops
from ggplug.models.step import PAGE_SIZE


@dataclass(frozen=True)
class Case:
    """Each of `n_parallel` sequences has `n_depth` tokens cached, and reads or generates more."""

    n_prompt: int = 0
    n_gen: int = 0
    n_depth: int = 0
    n_parallel: int = 1

    def __post_init__(self) -> None:
        require_integer("the prompt's length (-p)", self.n_prompt, 0)
        require_integer("the tokens to generate (-n)", self.n_gen, 0)
        require_integer("the depth (-d)", self.n_depth, 0)
        require_integer("the number of sequences (-np)", self.n_parallel, 1)
        if bool(self.n_prompt) == bool(self.n_gen):
            raise InputError("a test either reads a prompt or generates")

    @property
    def name(self) -> str:
        """As llama-bench spells it."""
        return (
            (f"pp{self.n_prompt}" if self.n_prompt else f"tg{self.n_gen}")
            + (f" @ d{self.n_depth}" if self.n_depth else "")
            + (f" x{self.n_parallel}" if self.n_parallel > 1 else "")
        )

    @property
    def context(self) -> int:
        """The positions that its sequences take, in whole pages."""
        length = self.n_depth + self.n_prompt + self.n_gen
        return self.n_parallel * pages.pages_for(length) * PAGE_SIZE


@dataclass(frozen=True)
class Result:
    """Rates are over all the sequences together."""

    avg_ts: float
    stddev_ts: float
    samples_ts: Sequence[float]
    ttft_ms: float
    peak_memory_bytes: int
    gop_s: float
    """Multiplications and additions with weight matrices."""
    gb_s: float | None
    """Stored bytes of weights and cache that generating must read. None for a prompt."""


def measure(runner: Runner, case: Case, repetitions: int) -> Result:
    require_integer("the number of repetitions (-r)", repetitions, 1)
    if case.context > pages.pages_for(runner.context) * PAGE_SIZE:
        raise InputError(
            f"{case.name} needs a context of {case.context:,}, not {runner.context:,}; leave -c out"
        )
    random = Random(0)
    sequences = [runner.start([]) for _ in range(case.n_parallel)]

    def repeat(kept: int, fresh: int, steps: int) -> list[float]:
        for sequence in sequences:
            sequence.tokens[kept:] = random.choices(range(runner.vocabulary), k=fresh)
            sequence.cached = kept
        return _generate(runner, sequences, steps)

    try:
        if case.n_depth:
            repeat(0, case.n_depth, 1)
        repeat(case.n_depth, case.n_prompt or 1, 1)  # warms up
        runs = [
            repeat(case.n_depth, case.n_prompt or 1, case.n_gen or 1) for _ in range(repetitions)
        ]
    finally:
        for sequence in sequences:
            sequence.release()

    tokens = case.n_parallel * (case.n_prompt + case.n_gen)
    rates = [tokens / run[-1] for run in runs]
    runs_per_second = fmean(rates) / tokens
    return Result(
        avg_ts=fmean(rates),
        stddev_ts=stdev(rates) if repetitions > 1 else 0.0,
        samples_ts=rates,
        ttft_ms=1e3 * fmean(run[0] for run in runs),
        peak_memory_bytes=peak_memory(),
        gop_s=_operations(runner, case) * runs_per_second / 1e9,
        gb_s=_bytes_read(runner, case) * runs_per_second / 1e9 if case.n_gen else None,
    )


def _generate(runner: Runner, sequences: Sequence[pages.Sequence], steps: int) -> list[float]:
    """The seconds from the start to the end of each step."""
    sampler = Sampler(Sampling(temperature=0), runner.step)
    one_each = dict.fromkeys(sequences, 1)
    started, ends = time.perf_counter(), []
    for _ in range(steps):
        outputs = runner.advance(one_each, sampler.wanted)
        for row, sequence in enumerate(sequences):
            sequence.tokens.append(sampler.choose(outputs, sequence.tokens, row))
        ends.append(time.perf_counter() - started)
    return ends


def _multiplied(runner: Runner) -> list[tuple[Weight, Extent]]:
    """Each matrix that is multiplied, and by which rows. An embedding is only looked up."""
    return [
        (weight, node.outputs[0].rows)
        for node in runner.step.graph.nodes
        for weight in node.op.operands(Weight)
        if len(weight.shape) == 2 and not isinstance(node.op, ops.Lookup)
    ]


def _operations(runner: Runner, case: Case) -> int:
    rows = {Extent.TOKENS: case.n_prompt + case.n_gen, Extent.OUTPUTS: case.n_gen or 1}
    products = sum(prod(weight.shape) * rows[extent] for weight, extent in _multiplied(runner))
    return 2 * case.n_parallel * products


def _bytes_read(runner: Runner, case: Case) -> int:
    total = case.n_gen * sum(weight.nbytes for weight, _ in _multiplied(runner))
    lengths = range(case.n_depth + 1, case.n_depth + case.n_gen + 1)
    for node in runner.step.graph.nodes:
        if isinstance(node.op, ops.Attention):
            positions = sum(min(length, node.op.window or length) for length in lengths)
            total += case.n_parallel * positions * node.op.cache.position_bytes
    return total


def read_bandwidth(choice: Choice) -> float | None:
    """The device's GB/s. This allocates, so call it after the peak of memory has been read."""
    with closing(choice.open()) as device:
        rate = device.read_bandwidth()
    return None if rate is None else rate / 1e9


def peak_memory() -> int:
    """The most bytes that this process has had resident."""
    if sys.platform == "linux":
        # getrusage would count what the parent held when it forked.
        status = Path("/proc/self/status").read_bytes()
        if peak := re.search(rb"VmHWM:\s*(\d+) kB", status):
            return 1024 * int(peak[1])
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def reset_peak_memory() -> None:
    """Starts the peak afresh, which only Linux can do."""
    if sys.platform == "linux":
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")
