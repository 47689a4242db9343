"""Runs ggplug and a native build of llama.cpp in turns on the same files, on the CPU.

Runs on one machine differ by a fifth and more, so only the ratios from one run mean anything.
Each figure is the median of the rounds. Needs Linux or macOS.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Any

GGPLUG = (sys.executable, "-m", "ggplug")
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"
MEMORY_FACTOR, MEMORY_ALLOWANCE = 1.15, 200e6

# The peer keeps its defaults, among them a context of only 512.
PEER_CHAT = """
import sys
from llama_cpp import Llama
path, question, threads = sys.argv[1], sys.argv[2], int(sys.argv[3])
model = Llama(path, n_threads=threads, n_threads_batch=threads, verbose=False)
messages = [{"role": "user", "content": question}]
for chunk in model.create_chat_completion(messages, max_tokens=4, temperature=0, stream=True):
    print(chunk["choices"][0]["delta"].get("content", ""), end="", flush=True)
"""

Table = Iterator[Sequence[str]]


@dataclass(frozen=True)
class Run:
    stdout: str
    stderr: str
    seconds_to_output: float
    peak_bytes: int


def run(*words: object) -> Run:
    command = [str(word) for word in words]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        started = time.perf_counter()
        child = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log
        )
        assert child.stdout
        with child.stdout:
            output = child.stdout.read(1)
            seconds = time.perf_counter() - started
            output += child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
        log.seek(0)
        stderr = log.read()
    if child.returncode:
        sys.exit(f"{shlex.join(command)} failed:\n{stderr[-2000:]}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Run(output.decode(errors="replace"), stderr, seconds, peak)


def ours(args: argparse.Namespace, command: str, model: Path, *flags: object) -> Run:
    return run(*GGPLUG, command, "-m", model, "-dev", "cpu", "-t", args.threads, *flags)


def peer(args: argparse.Namespace, program: str, model: Path, *flags: object) -> Run:
    shared = ("-m", model, "-t", args.threads, "-ngl", 0, "-fa", "on")
    return run(args.peer / program, *shared, *flags)


def in_turns(rounds: int, *jobs: Callable[[], Any]) -> list[list[Any]]:
    """Each job's results. The order flips every round, so that a drift favours no job."""
    results: list[list[Any]] = [[] for _ in jobs]
    for number in range(rounds):
        print(f"round {number + 1} of {rounds}", file=sys.stderr)
        for job, own in list(zip(jobs, results, strict=True))[:: -1 if number % 2 else 1]:
            own.append(job())
    return results


def cpu_facts(threads: int) -> tuple[str, float, float]:
    """The CPU device's description, its read bandwidth in GB/s and its int8 rate in GOP/s."""
    from ggplug.backend.discovery import Catalog, discover

    (choice,) = Catalog(discover(), {"threads": threads}).select("cpu")
    device: Any = choice.open()
    with closing(device):
        return choice.info.description, device.read_bandwidth() / 1e9, device.int8_rate() / 1e9


def ceilings(threads: int) -> tuple[str, float, float]:
    # This process must stay small, since a child's peak memory starts from its parent's.
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(cpu_facts, threads).result()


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


def models(args: argparse.Namespace) -> list[Path]:
    command = (*GGPLUG, "synth", "llama3.2-1b", "--type", "Q4_K_M")
    return args.model or [
        small_model(args, "Q8_0"),
        made(args, "llama3.2-1b-Q4_K_M", lambda out: run(*command, out)),
    ]


def has_vocabulary(model: Path) -> bool:
    return "tokenizer.ggml.tokens" in run(*GGPLUG, "inspect", "-m", model).stdout


def speed(args: argparse.Namespace) -> Table:
    """Tokens per second. The peer has flash attention, and its better setting of repacking."""
    yield "model", "test", "ggplug", "llama.cpp", "repack", "ratio", "by round", "of the ceiling"
    for model in models(args):
        yield from speed_of(args, model)


def speed_of(args: argparse.Namespace, model: Path) -> Table:
    lengths = ("-p", args.n_prompt, "-n", args.n_gen, "-d", args.n_depth)
    flags = (*lengths, "-r", args.repetitions, "-o", "json")
    our_rounds, peer_rounds, limits = in_turns(
        args.rounds,
        lambda: json.loads(ours(args, "bench", model, *flags).stdout),
        lambda: json.loads(peer(args, "llama-bench", model, *flags, "--repack", "0,1").stdout),
        lambda: ceilings(args.threads),
    )
    # Noise only lowers a ceiling, so the highest reading is the truest.
    bandwidth, int8_rate = (max(it[column] for it in limits) for column in (1, 2))
    for rows in zip(*our_rounds, strict=True):
        by_repack: dict[bool, list[float]] = {False: [], True: []}
        for row in (row for rows_of_round in peer_rounds for row in rows_of_round):
            if all(row[key] == rows[0][key] for key in ("n_prompt", "n_gen", "n_depth")):
                by_repack[bool(row["repack"])].append(row["avg_ts"])
        repack = max(by_repack, key=lambda setting: median(by_repack[setting]))
        our_rates, peer_rates = [row["avg_ts"] for row in rows], by_repack[repack]
        ratios = [a / b for a, b in zip(our_rates, peer_rates, strict=True)]
        key, ceiling, unit = (
            ("gb_s", bandwidth, "GB/s") if rows[0]["n_gen"] else ("gop_s", int8_rate, "GOP/s")
        )
        reached = median(row[key] for row in rows)
        yield (
            *(model.stem, rows[0]["test"], f"{median(our_rates):.1f}", f"{median(peer_rates):.1f}"),
            "on" if repack else "off",
            f"{median(our_rates) / median(peer_rates):.2f}",
            f"{min(ratios):.2f} to {max(ratios):.2f}",
            f"{reached:.1f} of {ceiling:.1f} {unit} ({reached / ceiling:.0%})",
        )


def memory(args: argparse.Namespace) -> Table:
    """Peak memory at the default context, in MB. The bound is 1.15 × file + cache in use + 200."""
    yield "model", "work", "file", "cache in use", "peak", "bound", "within"
    for model in models(args):
        flags = ("-p", args.n_prompt, "-n", args.n_gen, "-c", 0, "-r", 1, "-o", "json")
        rows = json.loads(ours(args, "bench", model, *flags).stdout)
        row = max(rows, key=lambda it: it["kv_bytes"])
        peaks = [("bench", row["kv_bytes"], rows[-1]["peak_memory_bytes"])]
        if has_vocabulary(model):
            done = ours(args, "run", model, "-p", QUESTION, "-n", args.n_gen, "--temp", 0)
            counts = re.findall(r"(?:prompt|reply): ([\d,]+) tokens", done.stderr)
            tokens = sum(int(count.replace(",", "")) for count in counts)
            cache = row["kv_bytes"] * tokens / (row["n_prompt"] + row["n_gen"])
            peaks.append(("run", cache, done.peak_bytes))
        size = model.stat().st_size
        for work, cache, peak in peaks:
            bound = MEMORY_FACTOR * size + cache + MEMORY_ALLOWANCE
            sizes = (f"{it / 1e6:.0f}" for it in (size, cache, peak, bound))
            yield model.stem, work, *sizes, "yes" if peak <= bound else "NO"


def startup(args: argparse.Namespace) -> Table:
    """Seconds from the start of the process to the first token on screen."""
    yield "model", "ggplug", "llama-cpp-python", "ratio"
    for model in filter(has_vocabulary, args.model or [small_model(args, "Q8_0")]):
        yield startup_of(args, model)


def startup_of(args: argparse.Namespace, model: Path) -> Sequence[str]:
    results = in_turns(
        args.rounds + 1,  # The first round fills the file cache, and does not count.
        lambda: ours(args, "run", model, "-p", QUESTION, "-n", 4, "--temp", 0),
        lambda: run(args.peer_python, "-c", PEER_CHAT, model, QUESTION, args.threads),
    )
    own, other = (median(it.seconds_to_output for it in runs[1:]) for runs in results)
    return model.stem, f"{own:.3f}", f"{other:.3f}", f"{own / other:.2f}"


def perplexity(args: argparse.Namespace) -> Table:
    """Perplexity at a context of 512. The default files are llama-quantize's."""
    yield "model", "ggplug", "llama.cpp", "difference"
    flags = ("-f", args.text, "-c", 512, "--chunks", args.chunks)
    files = args.model or [quantized(args, it) for it in ("F16", "Q8_0", "Q4_0", "Q4_K_M")]
    for model in filter(has_vocabulary, files):
        runs = (
            ours(args, "perplexity", model, *flags),
            peer(args, "llama-perplexity", model, *flags),
        )
        own, other = (float(re.findall(r"PPL = (\S+)", it.stdout + it.stderr)[-1]) for it in runs)
        yield model.stem, f"{own:.4f}", f"{other:.4f}", f"{own / other - 1:+.2%}"


def quantized(args: argparse.Namespace, dtype: str) -> Path:
    def make(out: Path) -> None:
        run(args.peer / "llama-quantize", small_model(args, "F32"), out, dtype)

    return made(args, f"SmolLM2-135M-llama-quantize-{dtype}", make)


STAGES = {stage.__name__: stage for stage in (speed, memory, startup, perplexity)}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--stages", default="speed", help=f"all, or a comma list of {', '.join(STAGES)} (speed)")
    add("--peer", type=Path, metavar="DIR", help="the folder that holds llama-bench")
    add("--peer-python", type=Path, metavar="PATH", help="a Python that has llama-cpp-python")
    add("-m", "--model", type=Path, action="append", help="in place of the default models")
    add("--work", type=Path, default=Path(__file__).parents[1] / "build/models", metavar="DIR")
    add("-t", "--threads", type=int, default=2)
    add("--rounds", type=int, default=3)
    add("-r", "--repetitions", type=int, default=3, help="in each round")
    add("-p", "--n-prompt", type=int, default=512)
    add("-n", "--n-gen", type=int, default=128)
    add("-d", "--n-depth", default="0", help="a comma list")
    add("--text", type=Path, default=Path("/usr/share/common-licenses/GPL-3"), metavar="FILE")
    add("--chunks", type=int, default=8, help="of the text, for perplexity")
    args = parser.parse_args()
    args.stages = list(STAGES) if args.stages == "all" else args.stages.split(",")
    if unknown := set(args.stages) - STAGES.keys():
        parser.error(f"unknown stage {min(unknown)!r}; the stages are {', '.join(STAGES)}")
    if {"speed", "perplexity"} & set(args.stages) and not args.peer:
        parser.error("speed and perplexity need --peer")
    if "startup" in args.stages and not args.peer_python:
        parser.error("startup needs --peer-python")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    return args


def main() -> None:
    args = parse_arguments()
    print("Processor:", ceilings(args.threads)[0])
    for name in args.stages:
        head, *body = STAGES[name](args)
        widths = [max(map(len, column)) for column in zip(head, *body, strict=True)]
        print(f"\n{STAGES[name].__doc__}\n")
        for row in (head, ["-" * width for width in widths], *body):
            print("|", " | ".join(map(str.ljust, row, widths)), "|", flush=True)


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        sys.exit(f"error: {error}")
