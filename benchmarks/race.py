"""`ggplug bench` beside the llama-bench of llama.cpp, and that of its fork ik_llama.cpp."""

import argparse
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from harness import Table, apart, ceilings, in_turns, ours, peer, run, time_left

Row = dict[str, Any]
Rates = Mapping[bool, Sequence[float]]
"""A peer's rate in each round, without repacking and with it."""


@dataclass(frozen=True)
class Work:
    """A test of reading a prompt and one of generating, each unless its length is 0."""

    prompt: int = 0
    generated: int = 0
    depth: int = 0
    """The tokens in the cache beforehand."""
    cache: str = "f16"


def add_fork_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--fork", type=Path, metavar="DIR", help="the folder that holds ik_llama.cpp's llama-bench"
    )


def headings(fork: Path | None) -> Sequence[str]:
    names = ["llama.cpp", "ik_llama.cpp"] if fork else ["llama.cpp"]
    of_peers = [heading for name in names for heading in (name, "repack", "ratio", "by round")]
    return "ggplug", *of_peers, "of the ceiling"


def race(args: argparse.Namespace, model: Path, work: Work) -> Table:
    """For each test, its name and `headings`."""
    shared = ("-ctk", work.cache, "-ctv", work.cache, "-r", args.repetitions, "-o", "json")
    flags = (*shared, "-p", work.prompt, "-n", work.generated, "-d", work.depth)
    peers: list[Callable[[], list[Row]]] = [
        lambda: json.loads(peer(args, "llama-bench", model, *flags, "--repack", "0,1").stdout)
    ]
    if args.fork:
        peers.append(partial(_fork_rows, args, model, work, shared))
    our_rounds, *peer_rounds, limits = in_turns(
        args.rounds,
        lambda: json.loads(ours(args, "bench", model, *flags).stdout),
        *peers,
        lambda: apart(ceilings, args.threads),
    )
    for rows in zip(*our_rounds, strict=True):
        rates = [_rates(rounds, generating=bool(rows[0]["n_gen"])) for rounds in peer_rounds]
        yield rows[0]["test"], *judged(rows, rates, limits)


def _fork_rows(
    args: argparse.Namespace, model: Path, work: Work, flags: Sequence[object]
) -> list[Row]:
    """It takes one setting of repacking in a run, and has a depth only for generating."""
    lengths: Sequence[object] = ("-p", work.prompt, "-n", work.generated)
    if work.depth:
        lengths = ("-p", 0, "-n", 0, "-gp", f"{work.depth},{work.generated}")
    program = args.fork.absolute() / "llama-bench"
    command = (program, "-m", model, "-t", args.threads, "-fa", 1, "-ngl", 0, *flags, *lengths)
    runs = [run(*command, "-rtr", repack, timeout=time_left(args)) for repack in (0, 1)]
    return [row for done in runs for row in json.loads(done.stdout[done.stdout.index("[") :])]


def _rates(rounds: Sequence[Sequence[Row]], generating: bool) -> Rates:
    rows = [row for of_round in rounds for row in of_round if bool(row["n_gen"]) == generating]
    return {
        repack: [row["avg_ts"] for row in rows if bool(row["repack"]) == repack]
        for repack in (False, True)
    }


def judged(
    rows: Sequence[Row], peers: Sequence[Rates], limits: Sequence[tuple[str, float, float]]
) -> Sequence[str]:
    """`headings` for one test, from each round's row of ours, the peers' rates and the ceilings."""
    rates = [row["avg_ts"] for row in rows]
    # Noise only lowers a ceiling, so the highest reading is the truest.
    key, ceiling, unit = (
        ("gb_s", max(limit[1] for limit in limits), "GB/s")
        if rows[0]["n_gen"]
        else ("gop_s", max(limit[2] for limit in limits), "GOP/s")
    )
    reached = median(row[key] for row in rows)
    return (
        f"{median(rates):.1f}",
        *(cell for of_peer in peers for cell in _against(rates, of_peer)),
        f"{reached:.1f} of {ceiling:.1f} {unit} ({reached / ceiling:.0%})",
    )


def _against(our_rates: Sequence[float], by_repack: Rates) -> Sequence[str]:
    repack = max(by_repack, key=lambda setting: median(by_repack[setting]))
    rates = by_repack[repack]
    ratios = [ours / theirs for ours, theirs in zip(our_rates, rates, strict=True)]
    return (
        f"{median(rates):.1f}",
        "on" if repack else "off",
        f"{median(our_rates) / median(rates):.2f}",
        f"{min(ratios):.2f} to {max(ratios):.2f}",
    )
