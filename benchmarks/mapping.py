"""Mapped weights on the CPU, beside a native llama.cpp that maps the same file.

Each figure is the median of the rounds. `paged` needs Linux, and a control group to write to.
"""

import argparse
import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from harness import (
    QUESTION,
    Failed,
    Table,
    in_turns,
    new_parser,
    ours,
    peer,
    peer_program,
    run,
    run_stages,
    speaking,
    synthetic,
    time_left,
)

# llama-bench decodes random tokens. A seeded model's own would repeat, and so would its experts.
OUR_DECODE = """
import json, sys, time
import numpy as np
from ggplug.backend.discovery import Catalog, discover
from ggplug.engine.scoring import score
from ggplug.engine.startup import Settings, start_runner
from ggplug.formats.gguf_reader import read_gguf
path, (threads, tokens, repetitions) = sys.argv[1], map(int, sys.argv[2:])
settings = Settings(device="cpu", context=tokens * repetitions + 1, speculation="none")
with start_runner(read_gguf(path), settings, Catalog(discover(), {"threads": threads})) as runner:
    rng, rates = np.random.default_rng(0), []
    sequence = runner.start([0], 1)
    for _ in range(repetitions):
        started = time.perf_counter()
        for token in rng.integers(0, runner.vocabulary, tokens).tolist():
            score(runner, {sequence: 1}, [runner.step.logits])
            sequence.tokens.append(token)
        rates.append(tokens / (time.perf_counter() - started))
print(json.dumps({"samples_ts": rates}))
"""


def paged(args: argparse.Namespace) -> Table:
    """Tokens per second of a mixture with memory for half of its file, once that is full."""
    yield "model", "file MB", "memory MB", "ggplug", "llama.cpp", "ratio", "by round"
    model: Path = args.model or synthetic(args, "olmoe-1b-7b", "Q4_K_M")
    size, repetitions = model.stat().st_size, args.repetitions + 1

    def rate(*command: object) -> float:
        # Cached pages count against the group that first read them.
        with model.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        with limited(args.cgroup or own_group(), size // 2) as members:
            enter = ("sh", "-c", 'echo $$ > "$0" && exec "$@"', members)
            done = run(*enter, *command, timeout=time_left(args))
        return float(median(json.loads(done.stdout)["samples_ts"][1:]))

    bench = (peer_program(args, "llama-bench"), "-m", model, "-t", args.threads, "-fa", 1)
    flags = ("-lm", "mmap", "--repack", 0, "-p", 0, "-n", args.n_gen, "-r", repetitions)
    own, other = in_turns(
        args.rounds,
        lambda: rate(
            sys.executable, "-c", OUR_DECODE, model, args.threads, args.n_gen, repetitions
        ),
        lambda: rate(*bench, "-ngl", 0, *flags, "-o", "jsonl"),
    )
    yield model.stem, f"{size / 1e6:.0f}", f"{size / 2e6:.0f}", *compared(own, other, own, other)


def start(args: argparse.Namespace) -> Table:
    """Seconds from the start of the process to the first token, with the file in the page cache."""
    yield "model", "prompt", "ggplug", "llama.cpp", "speed ratio", "by round"
    if not (args.model or args.vocabulary):
        raise Failed("this stage needs --vocabulary")
    model: Path = args.model or speaking(args, "qwen3-8b", args.vocabulary)
    chat = ("-p", QUESTION, "-n", 1, "--temp", 0)
    # This also fills the page cache.
    (tokens,) = re.findall(r"prompt: (\d+) tokens", ours(args, "run", model, *chat).stderr)
    # The peer does not repack, has no text to tokenize, and only makes room for the prompt.
    flags = ("--repack", 0, "--no-warmup", "-p", tokens, "-n", 0, "-r", 1, "-o", "jsonl")
    own, other = in_turns(
        args.rounds,
        lambda: ours(args, "run", model, *chat).seconds_to_output,
        lambda: peer(args, "llama-bench", model, *flags).seconds_to_output,
    )
    yield model.stem, tokens, *compared(own, other, other, own)


def compared(
    own: list[float], other: list[float], above: list[float], below: list[float]
) -> tuple[str, ...]:
    ratios = [a / b for a, b in zip(above, below, strict=True)]
    figures = (median(own), median(other), median(above) / median(below))
    return *(f"{figure:.2f}" for figure in figures), f"{min(ratios):.2f} to {max(ratios):.2f}"


def own_group() -> Path:
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    groups = {controller: group for _, controller, group in lines}
    controller = "memory" if "memory" in groups else ""
    return Path("/sys/fs/cgroup", controller, groups[controller].lstrip("/"))


@contextmanager
def limited(parent: Path, nbytes: int) -> Iterator[Path]:
    """A new control group, as the file to which a process adds itself."""
    (group := parent / f"ggplug-benchmark-{os.getpid()}").mkdir()
    try:
        limits = [group / name for name in ("memory.max", "memory.limit_in_bytes")]
        if not (limit := next(filter(Path.exists, limits), None)):
            raise Failed(f"groups in {parent} cannot limit memory; name another with --cgroup")
        limit.write_text(str(nbytes))
        yield group / "cgroup.procs"
    finally:
        group.rmdir()


def main() -> None:
    parser = new_parser(__doc__, (paged, start))
    add = parser.add_argument
    add("-m", "--model", type=Path, help="in place of the stage's own")
    add("--vocabulary", type=Path, help="llama.cpp's ggml-vocab-qwen2.gguf, for start")
    add("--cgroup", type=Path, metavar="DIR", help="in which to make a group (this process's)")
    add("-n", "--n-gen", type=int, default=32)
    run_stages(parser.parse_args())


if __name__ == "__main__":
    main()
