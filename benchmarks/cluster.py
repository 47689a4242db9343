"""What Ray costs and gains, on one-thread workers of this machine. Needs Linux and iproute2.

It goes into a network namespace that has only loopback once it has its models.
"""

import argparse
import os
import re
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from ggplug.backend import DeviceLost, find_devices
from ggplug.backend.discovery import Catalog, discover
from ggplug.engine.runner import Runner
from ggplug.engine.startup import Settings, start_runner
from ggplug.formats.gguf_reader import read_gguf
from ggplug.measure.bench import Case, measure, prepared
from harness import Table, apart, in_turns, new_parser, run_stages, small_model, synthetic

ISOLATED = Path(__file__).parents[1] / "tests/plugins/ray/isolated"
PROMPT, GENERATED = 2048, 64


def options(workers: int) -> dict[str, Any]:
    return {"ray": f"local:{max(workers, 1)}", "ray_device": "cpu", "threads": 1}


def start(model: Path, workers: int, copies: str | None = None, **settings: Any) -> Runner:
    """With no workers, on the CPU in this process. The last worker also has the output."""
    file = read_gguf(model)
    if workers:
        layers = file.metadata.integer("llama.block_count")
        edges = [layers * worker // workers for worker in range(workers)] + [layers + 1]
        settings["tensor_split"] = [edges[worker + 1] - edges[worker] for worker in range(workers)]
    device = ",".join(f"ray:{worker}" for worker in range(workers)) or "cpu"
    catalog = Catalog(discover(), options(workers) | {"ray_copies": copies})
    return start_runner(file, Settings(device=device, **settings), catalog)


def processes() -> list[psutil.Process]:
    """The actors, in the order that they started."""
    found = (
        child
        for child in psutil.Process().children(recursive=True)
        if "ray::Worker" in child.name()
    )
    return sorted(found, key=lambda process: process.pid)


def hop(args: argparse.Namespace) -> Table:
    """The median time of a generated token of SmolLM2-135M Q8_0. A hop is a call to a worker."""
    yield "workers", "token", "added for each hop", "by round", "GB/s"
    counts = (0, 1, 2, 4)
    with ExitStack() as owned:
        model, case = small_model(args, "Q8_0"), Case(n_gen=GENERATED)
        runners = [owned.enter_context(start(model, count, context=GENERATED)) for count in counts]
        jobs = [partial(measure, runner, case, 1) for runner in runners]
        results = in_turns(args.rounds * args.repetitions, *jobs)
    times = [[result.token_ms["p50"] for result in own] for own in results]
    for count, own, measured in zip(counts, times, results, strict=True):
        added = [(a - b) / max(count, 1) for a, b in zip(own, times[0], strict=True)]
        yield (
            str(count or "none"),
            f"{median(own):.2f} ms",
            f"{median(added):.2f} ms" if count else "",
            f"{min(added):.2f} to {max(added):.2f}" if count else "",
            f"{median(result.gb_s for result in measured):.1f}",
        )


def prefill(args: argparse.Namespace) -> Table:
    """Tokens per second of SmolLM2-135M Q8_0 on 2,048 tokens."""
    yield "micro-batch", "no worker", "one", "two", "two against one", "by round", "GOP/s of one"
    model, case = small_model(args, "Q8_0"), Case(n_prompt=PROMPT)
    for size in (512, 128):
        with ExitStack() as owned:
            runners = (start(model, count, context=PROMPT, micro_batch=size) for count in (0, 1, 2))
            runners = [owned.enter_context(runner) for runner in runners]
            readies = [owned.enter_context(prepared(runner, case)) for runner in runners]
            jobs = [lambda ready=prepare_run: PROMPT / ready()()[-1] for prepare_run in readies]
            rates = in_turns(args.rounds, *jobs)
        ratios = [two / one for _, one, two in zip(*rates, strict=True)]
        weights = read_gguf(model).weights
        values = sum(
            weight.row_count * weight.shape[-1] for name, weight in weights.items() if "blk" in name
        )
        yield (
            *(str(size), *(f"{median(rate):,.0f}" for rate in rates)),
            f"{median(rates[2]) / median(rates[1]):.2f}",
            f"{min(ratios):.2f} to {max(ratios):.2f}",
            f"{2 * values * median(rates[1]) / 1e9:.0f}",
        )


def peak_bytes(process: psutil.Process) -> int:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+) kB", status)[0])


def memory_rows(model: Path, way: str, copies: str | None) -> list[Sequence[str]]:
    for count in (1, 2):  # One after the other, so that they are known apart.
        find_devices("ray", options(count))
    idle = [peak_bytes(process) for process in (*processes(), psutil.Process())]
    started = time.perf_counter()
    with start(model, 2, copies, context=256, micro_batch=128) as runner:
        seconds = time.perf_counter() - started
        measure(runner, Case(n_gen=8, n_depth=248), 1)
        first, second, *reader = processes()
        peaks = [peak_bytes(process) for process in (first, second, psutil.Process(), *reader)]
        shares = [share.nbytes for share in runner.program.plan.shares.values()]
    cells = [
        f"{peak / 1e6:,.0f} ({start / 1e6:,.0f} + {(peak - start) / 1e6:,.0f})"
        for peak, start in zip(peaks, idle, strict=False)
    ]
    sender = f"{peaks[-1] / 1e6:,.0f}" if reader else ""
    planned = (f"{share / 1e6:,.0f}" for share in shares)
    return [("planned", *planned, "", "", ""), (way, *cells, sender, f"{seconds:.1f} s")]


def memory(args: argparse.Namespace) -> Table:
    """Peak resident MB (idle + the model's) for Llama 3.2 1B's sizes in Q4_K_M, on 256 tokens."""
    yield "weights", "ray:0", "ray:1", "driver", "sender", "loading"
    model = synthetic(args, "llama3.2-1b", "Q4_K_M")
    yield from apart(memory_rows, model, "read", None)
    yield apart(memory_rows, model, "sent", os.devnull)[-1]


def loss(args: argparse.Namespace) -> Table:
    """Seconds from the harm to the error, in a reply over two workers."""
    yield "the first worker is", "seconds"
    for name, harm in (("killed", psutil.Process.kill), ("stopped", psutil.Process.suspend)):
        yield name, f"{apart(seconds_to_error, small_model(args, 'Q8_0'), harm):.2f}"


def seconds_to_error(model: Path, harm: Any) -> float:
    find_devices("ray", options(1))
    (worker,) = processes()
    with start(model, 2, context=GENERATED) as runner, prepared(runner, Case(n_gen=8)) as ready:
        generate, started = ready(), time.perf_counter()
        harm(worker)
        with suppress(DeviceLost):
            generate()
            sys.exit("error: the loss went unnoticed")
        return time.perf_counter() - started


if __name__ == "__main__":
    arguments = new_parser(__doc__, [hop, prefill, memory, loss]).parse_args()
    if [name for _, name in socket.if_nameindex()] != ["lo"] or "RAY_TMPDIR" not in os.environ:
        small_model(arguments, "Q8_0")
        os.execv(ISOLATED, [ISOLATED, sys.executable, *sys.argv])
    run_stages(arguments)
