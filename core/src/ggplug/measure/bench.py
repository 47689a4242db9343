"""Measures whole tokens per second, as llama-bench does, through the loop that serves replies."""

import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from random import Random
from statistics import fmean, stdev

import numpy as np

from ggplug.backend.discovery import Choice
from ggplug.engine import kv_cache
from ggplug.engine.checks import require_integer
from ggplug.engine.driver import Driver
from ggplug.engine.generation import Generation
from ggplug.engine.runner import Runner
from ggplug.engine.sampling import Sampler, Sampling
from ggplug.engine.scoring import score
from ggplug.errors import InputError
from ggplug.graph import Extent, Work, ops
from ggplug.models.kit.step import PAGE_SIZE, POSITIONS, SEQUENCES, page_start, pages_for

LATENCY_PERCENTILES = {"min": 0, "p50": 50, "p99": 99, "max": 100}
# The prompt, a step that draws its token on the device, and a last one that does not.
WARM_UP_STEPS = 3


@dataclass(frozen=True)
class Case:
    """Each of `n_parallel` sequences has `n_depth` tokens cached, and reads and generates more."""

    n_prompt: int = 0
    n_gen: int = 0
    n_depth: int = 0
    n_parallel: int = 1

    def __post_init__(self) -> None:
        require_integer("the prompt's length (-p)", self.n_prompt, 0)
        require_integer("the tokens to generate (-n)", self.n_gen, 0)
        require_integer("the depth (-d)", self.n_depth, 0)
        require_integer("the number of sequences (-np)", self.n_parallel, 1)
        if not (self.n_prompt or self.n_gen):
            raise InputError("a test reads a prompt, generates, or does both")

    @property
    def name(self) -> str:
        """As llama-bench spells it."""
        return (
            "+".join(f"{kind}{n}" for kind, n in (("pp", self.n_prompt), ("tg", self.n_gen)) if n)
            + (f" @ d{self.n_depth}" if self.n_depth else "")
            + (f" x{self.n_parallel}" if self.n_parallel > 1 else "")
        )

    @property
    def context(self) -> int:
        """The positions that its sequences take, in whole pages."""
        length = self.n_depth + self.n_prompt + self.n_gen
        return self.n_parallel * pages_for(length) * PAGE_SIZE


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
    """Stored bytes of weights and state that generating must read. None for a prompt."""
    token_ms: Mapping[str, float] | None
    """The spread of the time that one step of generating takes. None for a prompt."""
    counters: Mapping[str, Mapping[str, int]]
    """The devices' own figures since the model was loaded, for those that have any."""


def measure(runner: Runner, case: Case, repetitions: int) -> Result:
    require_integer("the number of repetitions (-r)", repetitions, 1)
    with prepared(runner, case) as ready:
        runs = [ready()() for _ in range(repetitions)]
    tokens = case.n_parallel * (case.n_prompt + case.n_gen)
    rates = [tokens / run[-1] for run in runs]
    runs_per_second, work = fmean(rates) / tokens, _work(runner, case)
    is_mixed = bool(case.n_prompt and case.n_gen)
    steps = 1e3 * np.diff(runs, prepend=0)[:, int(is_mixed) :]
    spread = {
        name: float(np.percentile(steps, percent)) for name, percent in LATENCY_PERCENTILES.items()
    }
    return Result(
        avg_ts=fmean(rates),
        stddev_ts=stdev(rates) if repetitions > 1 else 0.0,
        samples_ts=rates,
        ttft_ms=1e3 * fmean(run[0] for run in runs),
        peak_memory_bytes=peak_memory(),
        gop_s=work.operations * runs_per_second / 1e9,
        gb_s=work.nbytes * runs_per_second / 1e9 if not case.n_prompt else None,
        token_ms=spread if case.n_gen else None,
        counters={
            name: own for name, device in runner.devices.items() if (own := dict(device.counters()))
        },
    )


@contextmanager
def prepared(runner: Runner, case: Case) -> Iterator[Callable[[], Callable[[], list[float]]]]:
    """Warms up, and gives a function that goes back to the case's depth and gives the timed run."""
    if case.context > pages_for(runner.context) * PAGE_SIZE:
        raise InputError(
            f"{case.name} needs a context of {case.context:,}, not {runner.context:,}; leave -c out"
        )
    if case.n_parallel > runner.step.sequences:
        raise InputError(f"{case.name} needs a model that was loaded for as many sequences")
    draw = partial(Random(0).choices, range(runner.vocabulary))
    # Each has a scope of its own, so that no prompt is found in the cache.
    sequences = [
        kv_cache.Sequence(draw(k=case.n_depth), key=kv_cache.CacheKey(scope=object()))
        for _ in range(case.n_parallel)
    ]

    all_steps = case.n_gen + bool(case.n_prompt)

    def ready(steps: int = all_steps) -> Callable[[], list[float]]:
        for sequence in sequences:
            del sequence.tokens[case.n_depth :]
            sequence.cached = min(sequence.cached, case.n_depth)
        # Windows and recurrent state cannot go back, and recomputing them must not be timed.
        score(runner, dict.fromkeys(sequences, 0), ())
        for sequence in sequences:
            sequence.tokens += draw(k=case.n_prompt or 1)
        return partial(_generate, runner, sequences, steps)

    try:
        for sequence in sequences:
            sequence.snapshots.add(page_start(case.n_depth))
        ready(min(all_steps, WARM_UP_STEPS))()
        yield ready
    finally:
        for sequence in sequences:
            sequence.release()


def _generate(runner: Runner, sequences: Sequence[kv_cache.Sequence], steps: int) -> list[float]:
    """The seconds from the start until all the sequences have each of their tokens."""
    driver, greedy = Driver(runner), Sampler(Sampling(temperature=0), runner.step)
    generations = [Generation(own, greedy, steps, keeps_sequence=True) for own in sequences]
    for generation in generations:
        driver.submit(generation)

    def all_have(count: int) -> bool:
        return all(len(each.tokens) >= count or each.is_over for each in generations)

    started, ends = time.perf_counter(), []
    for count in range(1, steps + 1):
        driver.run_until(partial(all_have, count))
        ends.append(time.perf_counter() - started)
    for generation in generations:
        if generation.error:
            raise generation.error
    return ends


def _work(runner: Runner, case: Case) -> Work:
    """The bytes that generating reads, and the products with weight matrices."""
    if case.n_prompt and case.n_gen:
        read = _work(runner, replace(case, n_gen=0))
        rest = _work(runner, replace(case, n_prompt=0, n_depth=case.n_depth + case.n_prompt))
        return Work(read.nbytes + rest.nbytes, read.operations + rest.operations)
    steps, each = case.n_gen or 1, np.arange(case.n_parallel)
    live = {Extent.TOKENS: case.n_parallel * (case.n_prompt or 1), Extent.OUTPUTS: case.n_parallel}
    # Each step reads the cache anew, as the tokens of different sequences do.
    cached = {POSITIONS: case.n_depth + np.arange(steps), SEQUENCES: np.arange(steps)}
    nbytes = operations = 0
    for piece in (piece for node in runner.step.graph.nodes for piece in node.primitives()):
        if isinstance(piece.op, ops.Attention):
            nbytes += case.n_parallel * piece.op.work(cached, live).nbytes
        elif isinstance(piece.op, ops.CausalConv | ops.GatedDelta | ops.SelectiveScan):
            nbytes += steps * piece.op.work({SEQUENCES: each}, live).nbytes
        elif isinstance(piece.op, ops.Matmul | ops.ExpertMatmul):
            work = piece.op.work({}, live)
            nbytes, operations = nbytes + steps * work.nbytes, operations + steps * work.operations
    return Work(nbytes, operations)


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
