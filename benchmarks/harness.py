"""What the benchmarks share: running both engines in turns, their models, and printing tables.

Runs on one machine differ by a fifth and more, so only the ratios from one run mean anything.
Needs Linux or macOS.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any, TypeVar

GGPLUG = (sys.executable, "-m", "ggplug")
LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"
LLAMA3_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|start_header_id|>{{ message.role }}"
    "<|end_header_id|>\n\n{{ message.content }}<|eot_id|>{% endfor %}"
    "<|start_header_id|>assistant<|end_header_id|>\n\n"
)

T = TypeVar("T")
Table = Iterator[Sequence[str]]
"""The headings, and then the rows."""
Stage = Callable[[argparse.Namespace], Table]


@dataclass(frozen=True)
class Run:
    stdout: str
    stderr: str
    seconds_to_output: float
    peak_bytes: int
    seconds: float
    cpu_seconds: float


class Failed(Exception):
    """A program or a check went wrong. `output` is all that it printed."""

    def __init__(self, cause: str, output: str = "") -> None:
        super().__init__(cause)
        self.output = output


@dataclass(frozen=True)
class Target:
    """A device by our name and by llama.cpp's, and the folder of the peer's build for it."""

    device: str
    peer_device: str
    peer: Path | None


def run(*words: object, env: Mapping[str, str] | None = None, timeout: float | None = None) -> Run:
    """`env` adds to the environment."""
    command = [str(word) for word in words]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        started = time.perf_counter()
        child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            env={**os.environ, **(env or {})},
        )
        assert child.stdout
        watchdog = threading.Timer(timeout or threading.TIMEOUT_MAX, kill_family, [child.pid])
        watchdog.start()
        try:
            with child.stdout:
                output = child.stdout.read(1)
                seconds = time.perf_counter() - started
                output += child.stdout.read()
            _, status, usage = os.wait4(child.pid, 0)
        finally:
            watchdog.cancel()
        child.returncode = os.waitstatus_to_exitcode(status)
        log.seek(0)
        stdout, stderr = output.decode(errors="replace"), log.read()
    if child.returncode:
        late = timeout and time.perf_counter() - started >= timeout
        ending = f"took over {timeout:.0f} s" if late else f"ended with status {child.returncode}"
        tails = "\n".join(output[-2000:].strip() for output in (stdout, stderr) if output)
        raise Failed(f"{shlex.join(command)[:300]} {ending}:\n{tails}", stdout + stderr)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    whole = time.perf_counter() - started
    return Run(stdout, stderr, seconds, peak, whole, usage.ru_utime + usage.ru_stime)


def time_left(args: argparse.Namespace) -> float | None:
    """The seconds that the next program may take."""
    if args.deadline is None:
        return args.timeout
    if (left := args.deadline - time.monotonic()) <= 0:
        raise Failed("the deadline came first")
    return min(left, args.timeout or left)


def kill_family(pid: int) -> None:
    import psutil

    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        for process in (parent, *parent.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                process.kill()


def ours(
    args: argparse.Namespace, command: str, model: Path, *flags: object, on: Target | None = None
) -> Run:
    """On the CPU, unless all layers go `on` a target."""
    place = ("-dev", on.device, "-ngl", "all") if on else ("-dev", "cpu")
    shared = ("-m", model, "-t", args.threads, *place)
    return run(*GGPLUG, command, *shared, *flags, timeout=time_left(args))


def peer(
    args: argparse.Namespace,
    program: str,
    model: Path,
    *flags: object,
    on: Target | None = None,
    env: Mapping[str, str] | None = None,
) -> Run:
    # Unless its device is named, a peer that cannot load its backend runs on the CPU.
    place = ("-dev", on.peer_device, "-ngl", 999) if on else ("-ngl", 0)
    # An older llama-bench would take "-fa on" for off.
    shared = ("-m", model, "-t", args.threads, "-fa", 1, *place)
    return run(peer_program(args, program, on), *shared, *flags, env=env, timeout=time_left(args))


def peer_program(args: argparse.Namespace, name: str, on: Target | None = None) -> Path:
    if not (folder := on.peer if on else args.peer):
        flag = f"a peer for {on.device}" if on else "--peer"
        raise Failed(f"this stage needs {flag}, the folder that holds {name}")
    return Path(folder, name).absolute()


def in_turns(rounds: int, *jobs: Callable[[], Any]) -> list[list[Any]]:
    """Each job's results. The order flips every round, so that a drift favours no job."""
    results: list[list[Any]] = [[] for _ in jobs]
    for number in range(rounds):
        print(f"round {number + 1} of {rounds}", file=sys.stderr)
        for job, own in list(zip(jobs, results, strict=True))[:: -1 if number % 2 else 1]:
            own.append(job())
    return results


def apart(function: Callable[..., T], *arguments: Any) -> T:
    """Calls it in another process, since a child's peak memory starts from its parent's."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def ceilings(threads: int, name: str = "cpu", precision: str = "INT8") -> tuple[str, float, float]:
    """A device's description, read bandwidth in GB/s and rate in GOP/s; 0 where it cannot tell."""
    from ggplug.backend import Precision
    from ggplug.backend.discovery import Catalog, discover

    choice = Catalog(discover(), {"threads": threads}).select(name)[0]
    with closing(choice.open()) as device:
        bandwidth, rate = device.read_bandwidth(), device.peak_rate(Precision[precision])
    return choice.info.description, (bandwidth or 0) / 1e9, (rate or 0) / 1e9


def made(args: argparse.Namespace, name: str, make: Callable[[Path], object]) -> Path:
    """A file in the work folder, made on first use."""
    path: Path = args.work / f"{name}.gguf"
    if not path.exists():
        print(f"making {path}", file=sys.stderr)
        args.work.mkdir(parents=True, exist_ok=True)
        make(path.with_suffix(".partial"))
        path.with_suffix(".partial").replace(path)
    return path


def small_model(args: argparse.Namespace, dtype: str) -> Path:
    command = (*GGPLUG, "convert", SMALL_MODEL, "--type", dtype)
    return made(args, f"SmolLM2-135M-{dtype}", lambda out: run(*command, out))


def large_model(args: argparse.Namespace) -> Path:
    def make(out: Path) -> None:
        run(*GGPLUG, "convert", LARGE_MODEL, wide := out.with_suffix(".f16"), "--type", "F16")
        run(peer_program(args, "llama-quantize"), wide, out, "Q4_K_M")
        wide.unlink()

    return made(args, "SmolLM2-1.7B-Q4_K_M", make)


def synthetic(args: argparse.Namespace, shape: str, dtype: str) -> Path:
    command = (*GGPLUG, "synth", shape, "--type", dtype)
    return made(args, f"{shape}-{dtype}", lambda out: run(*command, out, timeout=time_left(args)))


def speaking(args: argparse.Namespace, shape: str, vocabulary: Path) -> Path:
    """The shape in Q4_K_M, with one of llama.cpp's vocabularies."""
    make = partial(apart, add_vocabulary, synthetic(args, shape, "Q4_K_M"), vocabulary)
    return made(args, f"{shape}-chat", make)


def add_vocabulary(model: Path, vocabulary: Path, out: Path) -> None:
    from ggplug.formats.gguf_reader import read_gguf
    from ggplug.formats.gguf_writer import PendingWeight, write_gguf
    from ggplug.graph import Weight

    file, words = read_gguf(model), read_gguf(vocabulary).metadata
    metadata = {**file.metadata, **{key: words[key] for key in words if "tokenizer." in key}}
    metadata.setdefault("tokenizer.chat_template", LLAMA3_TEMPLATE)
    weights = [
        PendingWeight(weight.name, weight.dtype, weight.shape, map(Weight.read, [weight]))
        for weight in file.weights.values()
    ]
    write_gguf(out, metadata, weights)


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def stage_parser(
    description: str | None,
    stages: Sequence[Callable[..., object]],
    default: str,
    **groups: Sequence[Callable[..., object]],
) -> argparse.ArgumentParser:
    """The flags that every benchmark has. `groups` name several stages each."""
    named = {"all": stages, **groups, **{stage.__name__: [stage] for stage in stages}}

    def stage_list(text: str) -> Sequence[Callable[..., object]]:
        names = text.split(",")
        if unknown := set(names) - named.keys():
            raise argparse.ArgumentTypeError(f"{min(unknown)!r} is not among {', '.join(named)}")
        return [stage for name in names for stage in named[name]]

    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    add = parser.add_argument
    choices = f"a comma list of {', '.join(named)} ({default})"
    add("--stages", type=stage_list, default=default, help=choices)
    add("--work", type=Path, default=Path(__file__).parents[1] / "build/models", metavar="DIR")
    add("-t", "--threads", type=count, default=2)
    add("--rounds", type=count, default=3)
    add("-r", "--repetitions", type=count, default=3, help="in each round")
    add("--timeout", type=count, metavar="S", help="for one run of an engine or a check")
    add(
        "--deadline",
        type=lambda seconds: time.monotonic() + count(seconds),
        metavar="S",
        help="for all of it",
    )
    return parser


def new_parser(description: str | None, stages: Sequence[Stage]) -> argparse.ArgumentParser:
    """For a benchmark of the CPU. The first stage is the default."""
    parser = stage_parser(description, stages, stages[0].__name__)
    add = parser.add_argument
    add("--peer", type=Path, metavar="DIR", help="the folder that holds llama-bench")
    add("--text", type=Path, default=Path("/usr/share/common-licenses/GPL-3"), metavar="FILE")
    add("--chunks", type=count, default=8, help="of the text, for perplexity")
    return parser


def print_table(table: Iterable[Sequence[str]]) -> None:
    head, *body = table
    widths = [max(map(len, column)) for column in zip(head, *body, strict=True)]
    for row in (head, ["-" * width for width in widths], *body):
        print("|", " | ".join(map(str.ljust, row, widths)), "|", flush=True)


def run_stages(args: argparse.Namespace) -> None:
    try:
        print("Processor:", apart(ceilings, args.threads)[0])
        for stage in args.stages:
            table = list(stage(args))
            print(f"\n{stage.__doc__}\n")
            print_table(table)
    except (Failed, OSError) as error:
        sys.exit(f"error: {error}")
