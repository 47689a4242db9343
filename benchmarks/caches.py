"""What each type of KV cache costs in memory, quality and time, on SmolLM2-135M and the CPU."""

import argparse
import json
import re
import sys
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import Any

from harness import (
    Table,
    in_turns,
    new_parser,
    ours,
    run,
    run_stages,
    small_model,
)

TYPES = ("f32", "f16", "bf16", "q8_0", "q5_0", "q5_k", "q4_0", "q4_k")
DEPTH, GROWTH_DEPTHS, DECODED = 4096, (3000, 30_000), 128

# The command line, with one measure taken away.
WITHOUT = """
import sys
from ggplug.cli import main
from ggplug.models.kit import cache
if "rotation" in sys.argv[1]:
    cache.MAX_HADAMARD = 1
if "recent page" in sys.argv[1]:
    cache.COARSE_TYPES = ()
sys.exit(main(sys.argv[2:]))
"""


def both(dtype: str) -> tuple[str, ...]:
    return "-ctk", dtype, "-ctv", dtype


def decode(args: argparse.Namespace, dtype: str, depth: int) -> Any:
    flags = ("-p", 0, "-n", DECODED, "-d", depth, "-r", args.repetitions, "-o", "json")
    return json.loads(ours(args, "bench", small_model(args, "Q8_0"), *flags, *both(dtype)).stdout)[
        0
    ]


def divergence(args: argparse.Namespace, dtype: str, without: str = "") -> tuple[str, str]:
    """The rise in perplexity over an f32 cache, and the mean KL divergence from it."""
    base = args.work / "SmolLM2-135M-F16.logits"
    command = ("perplexity", "-m", small_model(args, "F16"), "-dev", "cpu", "-t", args.threads)
    save_base((*command, "-f", args.text, "--chunks", args.chunks), base)
    flags = ("--kl-divergence", "--kl-divergence-base", base, *both(dtype))
    report = run(sys.executable, "-c", WITHOUT, without, *command, *flags).stdout
    means = dict(re.findall(r"Mean (\S+): +(\S+)", report))
    return f"{float(means['PPL(Q)/PPL(base)']) - 1:+.2%}", f"{float(means['KLD']):.5f}"


@cache
def save_base(command: tuple[object, ...], base: Path) -> None:
    run(sys.executable, "-m", "ggplug", *command, *both("f32"), "--kl-divergence-base", base)


def quality(args: argparse.Namespace) -> Table:
    """F16 weights, against an f32 cache."""
    yield "type", "perplexity", "KL divergence"
    for dtype in TYPES[1:]:
        yield dtype, *divergence(args, dtype)


def measures(args: argparse.Namespace) -> Table:
    """The same, with the rotation or the recent page taken away."""
    yield "type", "without", "perplexity", "KL divergence"
    for dtype, without in (
        ("q8_0", "rotation"),
        ("q5_0", "recent page"),
        ("q4_0", "recent page"),
        ("q4_0", "rotation"),
        ("q4_0", "rotation or recent page"),
    ):
        yield dtype, without, *divergence(args, dtype, without)


def speed(args: argparse.Namespace) -> Table:
    """Q8_0 weights, decoding at a depth of 4,096."""
    yield "type", "bytes a token", "tokens/s"
    results = in_turns(args.rounds, *(partial(decode, args, dtype, DEPTH) for dtype in TYPES))
    for dtype, rows in zip(TYPES, results, strict=True):
        rate = median(row["avg_ts"] for row in rows)
        yield dtype, f"{rows[0]['kv_bytes'] / rows[0]['n_ctx']:,.0f}", f"{rate:.1f}"


def growth(args: argparse.Namespace) -> Table:
    """Q8_0 weights, at two depths."""
    yield "type", "depth", "cache, MB", "peak memory, MB", "ms a token"
    for dtype in ("f16", "q8_0"):
        for depth in GROWTH_DEPTHS:
            row = decode(args, dtype, depth)
            sizes = (f"{row[key] / 1e6:.0f}" for key in ("kv_bytes", "peak_memory_bytes"))
            yield dtype, f"{depth:,}", *sizes, f"{1e3 / row['avg_ts']:.1f}"


if __name__ == "__main__":
    run_stages(new_parser(__doc__, (quality, measures, speed, growth)).parse_args())
