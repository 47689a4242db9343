"""The stages of gpu.py that time both engines. Each needs the GPU to itself."""

import json
import sys
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from gpu_board import Board
from gpu_checks import DAWN
from harness import (
    QUESTION,
    Failed,
    Target,
    apart,
    ceilings,
    in_turns,
    ours,
    peer,
    peer_program,
    run,
    speaking,
    synthetic,
    time_left,
)

MAIN = "qwen3-8b"
WEIGHTS = {MAIN: "Q4_K_M", "llama2-7b": "Q4_0", "llama3.2-1b": "Q4_K_M"}
VOCABULARIES = {"llama3.2-1b": "ggml-vocab-llama-bpe.gguf", MAIN: "ggml-vocab-qwen2.gguf"}
# Our type of cache -> the peer's.
CACHES = {"f16": "f16", "q8_0": "q8_0", "q4_0": "q4_0", "q4_k": "q4_0"}
NO_COOPERATIVE_MATRICES = {"GGML_VK_DISABLE_COOPMAT": "1", "GGML_VK_DISABLE_COOPMAT2": "1"}
VULKAN_PAIRS = (
    ("wgpu", "llama.cpp, no coopmat"),
    ("wgpu", "llama.cpp"),
    ("Dawn", "llama.cpp"),
    ("Dawn", "wgpu"),
)
# llama.cpp rounds each sequence's context up to a multiple of this.
PEER_CONTEXT_STEP = 256

Row = dict[str, Any]
"""One test in one round, as in the JSON of `ggplug bench`."""
Job = Callable[[], Mapping[str, Row]]
"""One process, which gives a row for each of its tests."""


@dataclass(frozen=True)
class Line:
    """A test's rows in each round, ours and those of what we are held `against`."""

    work: str
    own: Sequence[Row]
    other: Sequence[Row]
    against: str = "llama.cpp"
    note: str = ""


Stage = Callable[[Namespace, Board], Iterator[Line]]


def cuda(args: Namespace, board: Board) -> Iterator[Line]:
    for shape in WEIGHTS:
        prompts = args.n_prompt if shape == MAIN else "0"
        bench = (args, args.on_cuda, shape, "-p", prompts, "-r", args.repetitions)
        jobs = {"ggplug": partial(our_bench, *bench), "llama.cpp": partial(peer_bench, *bench)}
        own, other = measure(board, f"CUDA, {shape}", args.rounds, jobs)
        for test in {**own, **other}:
            yield Line(f"CUDA, {shape}, {test}", own[test], other[test])


def batch(args: Namespace, board: Board) -> Iterator[Line]:
    """Graphs on against off are here too, since that saves a load in each round."""
    bench = partial(our_bench, args, args.on_cuda, MAIN, "-p", 0, "-d", 1, "-r", 1, "-np", "1,8,32")
    jobs = {
        "llama.cpp": partial(peer_batches, args, (8, 32)),
        "ggplug": bench,
        "graphs off": partial(bench, "--no-cuda-graphs"),
    }
    other, own, eager = measure(board, "CUDA, batches", args.rounds, jobs)
    for test in ("8 sequences", "32 sequences"):
        yield Line(f"CUDA, {MAIN}, {test}", own[test], other[test])
    for test in ("decode", "8 sequences"):
        note = ""
        if own[test] and eager[test]:
            with board.attempt(f"graphs, {test}"):
                note = graph_memory(own[test][0], eager[test][0])
        yield Line(f"CUDA, {MAIN}, {test}", own[test], eager[test], "graphs off", note)


def graph_memory(replayed: Row, eager: Row) -> str:
    on, off = (dict(*row["counters"].values()) for row in (replayed, eager))
    if not on.get("replays") or off.get("replays"):
        raise Failed(f"only the run with graphs should replay, but it counts {on}, the other {off}")
    # Without the scratch in the total, the share errs on the high side.
    share = on["graph_bytes"] / (replayed["model_size"] + replayed["kv_bytes"])
    return f"graphs add {on['graph_bytes'] / 2**20:.0f} MiB, {share:.1%} of weights and cache"


def depth(args: Namespace, board: Board) -> Iterator[Line]:
    def bench(engine: Callable[..., Mapping[str, Row]], cache: str) -> Job:
        flags = ("-p", 0, "-d", args.n_depth, "-ctk", cache, "-ctv", cache, "-r", args.repetitions)
        return partial(engine, args, args.on_cuda, MAIN, *flags)

    own, other = {}, {}
    for cache, peer_cache in CACHES.items():
        work = f"CUDA, {MAIN}, {cache} at depth {args.n_depth:,}"
        jobs = {"ggplug": bench(our_bench, cache)}
        if peer_cache == cache:
            jobs["llama.cpp"] = bench(peer_bench, cache)
        own[cache], *other[cache] = (
            figures["decode"] for figures in measure(board, work, args.depth_rounds, jobs)
        )
        note = ""
        if cache != "f16" and own[cache] and own["f16"]:
            note = f"{median(rates(own[cache])) / median(rates(own['f16'])):.2f} of our f16"
        yield Line(work, own[cache], other[peer_cache][0], f"llama.cpp, {peer_cache}", note)


def vulkan(args: Namespace, board: Board) -> Iterator[Line]:
    bench = (args, args.on_vulkan, MAIN, "-p", args.n_prompt, "-r", args.repetitions)
    jobs = {
        "wgpu": partial(our_bench, *bench),
        "Dawn": partial(our_bench, *bench, *DAWN),
        "llama.cpp, no coopmat": partial(peer_bench, *bench, env=NO_COOPERATIVE_MATRICES),
        "llama.cpp": partial(peer_bench, *bench),
    }
    found = dict(zip(jobs, measure(board, "Vulkan", args.rounds, jobs), strict=True))
    for runtime, against in VULKAN_PAIRS:
        own, other = found[runtime], found[against]
        for test in {**own, **other}:
            note = "on the matrix units" if any(map(used_matrices, own[test])) else ""
            yield Line(f"Vulkan, {runtime}, {MAIN}, {test}", own[test], other[test], against, note)


def used_matrices(row: Row) -> bool:
    counters = row["counters"].values()
    return row["n_prompt"] > 0 and any(counts.get("matrix_launches") for counts in counters)


def startup(args: Namespace, board: Board) -> Iterator[Line]:
    for shape in VOCABULARIES:
        work = f"CUDA, {shape}, start to first token"
        with board.attempt(work):
            model = speaking_model(args, shape)
            our_start(args, model)  # Fills the kernel cache and the file cache.
            jobs = {
                "ggplug": partial(our_start, args, model),
                "llama.cpp": partial(peer_start, args, model),
            }
            own, other = measure(board, work, args.rounds, jobs)
            yield Line(work, own["start"], other["start"], "llama-simple")


CUDA_STAGES = (cuda, batch, depth, startup)


def shapes_of(stages: Sequence[Stage]) -> list[str]:
    """In the order in which they are needed."""
    needs: dict[Stage, Mapping[str, str]] = {cuda: WEIGHTS, startup: VOCABULARIES}
    return list(dict.fromkeys(shape for stage in stages for shape in needs.get(stage, [MAIN])))


def prepare(args: Namespace, shape: str) -> None:
    """Makes files ahead of time. A stage that misses one tries again, and reports the cause."""
    with suppress(Exception):
        model_of(args, shape)
        if startup in args.stages and shape in VOCABULARIES:
            speaking_model(args, shape)


def model_of(args: Namespace, shape: str) -> Path:
    return synthetic(args, shape, WEIGHTS[shape])


def speaking_model(args: Namespace, shape: str) -> Path:
    if not args.vocabularies:
        raise Failed(f"this needs --vocabularies, the folder that holds {VOCABULARIES[shape]}")
    return speaking(args, shape, args.vocabularies / VOCABULARIES[shape])


def by_test(rows: Sequence[Row]) -> dict[str, Row]:
    def name(row: Row) -> str:
        if row["n_prompt"]:
            return f"prefill of {row['n_prompt']:,}"
        return f"{row['n_parallel']} sequences" if row.get("n_parallel", 1) > 1 else "decode"

    return {name(row): row for row in rows}


def our_bench(args: Namespace, on: Target, shape: str, *flags: object) -> dict[str, Row]:
    flags = (*flags, "-n", args.n_gen, "-o", "json")
    return by_test(json.loads(ours(args, "bench", model_of(args, shape), *flags, on=on).stdout))


def peer_bench(
    args: Namespace, on: Target, shape: str, *flags: object, env: Mapping[str, str] | None = None
) -> dict[str, Row]:
    flags = (*flags, "-n", args.n_gen, "-o", "json")
    done = peer(args, "llama-bench", model_of(args, shape), *flags, on=on, env=env)
    return by_test(json.loads(done.stdout))


def peer_batches(args: Namespace, sizes: Sequence[int]) -> dict[str, Row]:
    # It needs a prompt. Its own warm-up misses these sizes, so a short run of each goes first.
    flags = ("-npp", 1, "-ntg", f"4,{args.n_gen}", "-npl", ",".join(map(str, sizes)))
    context = max(sizes) * PEER_CONTEXT_STEP * (args.n_gen // PEER_CONTEXT_STEP + 1)
    words = (*flags, "-c", context, "--output-format", "jsonl")
    done = peer(args, "llama-batched-bench", model_of(args, MAIN), *words, on=args.on_cuda)
    rows = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    timed = {row["pl"]: row["speed_tg"] for row in rows if row["tg"] == args.n_gen}
    return {f"{size} sequences": {"samples_ts": [timed[size]]} for size in sizes}


def our_start(args: Namespace, model: Path) -> dict[str, Row]:
    """The work of llama-simple: no chat template, greedy sampling and a small context."""
    flags = ("--raw", "-p", QUESTION, "-n", 4, "--temp", 0, "-c", PEER_CONTEXT_STEP)
    done = ours(args, "run", model, *flags, "--spec-type", "none", on=args.on_cuda)
    return {"start": {"seconds": done.seconds_to_output}}


def peer_start(args: Namespace, model: Path) -> dict[str, Row]:
    """llama-simple is the peer at its quickest: llama-completion also fits and warms up."""
    on = args.on_cuda
    program = peer_program(args, "llama-simple", on)
    # It echoes the prompt, but flushes only after the first token.
    done = run(program, "-m", model, "-n", 4, "-ngl", 999, QUESTION, timeout=time_left(args))
    if on.peer_device != "none" and f"using device {on.peer_device}" not in done.stderr:
        raise Failed(f"llama-simple did not use {on.peer_device}", done.stderr)
    return {"start": {"seconds": done.seconds_to_output}}


def measure(
    board: Board, work: str, rounds: int, jobs: Mapping[str, Job]
) -> list[Mapping[str, list[Row]]]:
    """For each job, each test's rows by round. A job that fails sits out the other rounds."""
    found: dict[str, dict[str, list[Row]]] = {name: defaultdict(list) for name in jobs}
    sound = dict.fromkeys(jobs, True)

    def turn(name: str) -> None:
        if sound[name]:
            sound[name] = False
            with board.attempt(f"{work}, {name}"):
                rows = jobs[name]()
                board.log(f"{work}, {name}", json.dumps(rows))
                for test, row in rows.items():
                    found[name][test].append(row)
                sound[name] = True

    in_turns(rounds, *(partial(turn, name) for name in jobs))
    return list(found.values())


def rates(rows: Sequence[Row]) -> list[float]:
    """One for each round, or for each repetition of a lone round."""
    samples = [row.get("samples_ts") or [1 / row["seconds"]] for row in rows]
    return samples[0] if len(samples) == 1 else [median(sample) for sample in samples]


def figure(rows: Sequence[Row]) -> str:
    if not rows:
        return "FAILED"
    rate = median(rates(rows))
    return f"{1 / rate:.2f} s" if "seconds" in rows[0] else f"{rate:,.1f}"


def ratios(own: Sequence[float], other: Sequence[float]) -> tuple[str, str]:
    if not (each := [a / b for a, b in zip(own, other, strict=False)]):
        return "", ""
    return f"{median(own) / median(other):.2f}", f"{min(each):.2f} to {max(each):.2f}"


def share(rows: Sequence[Row], gb_s: float, gop_s: float) -> str:
    if not rows or "seconds" in rows[0]:
        return ""
    key, ceiling, unit = ("gb_s", gb_s, "GB/s") if rows[0]["n_gen"] else ("gop_s", gop_s, "GOP/s")
    reached = rows[0][key] / rows[0]["avg_ts"] * median(rates(rows))
    return f"{reached:,.0f} {unit}" + (f", {reached / ceiling:.0%}" if ceiling else "")


def card_ceilings(args: Namespace, stages: Sequence[Stage], board: Board) -> tuple[float, float]:
    """CUDA measures them for Vulkan too, unless the card has no CUDA."""
    with board.attempt("ceilings"):
        time_left(args)
        try:
            device = "cpu" if args.rehearse else args.cuda  # The shim would take minutes.
            card, gb_s, gop_s = apart(ceilings, args.threads, device, "F16")
        except Exception:
            if list(stages) != [vulkan]:
                raise
            card, gb_s, gop_s = apart(ceilings, args.threads, args.vulkan, "F16")
        products = f", and multiplies f16 matrices at {gop_s:,.0f} GOP/s" if gop_s else ""
        board.say(f"\n{card} reads {gb_s:,.0f} GB/s{products}.")
        return gb_s, gop_s
    return 0, 0


def run_all(args: Namespace, stages: Sequence[Stage], board: Board) -> None:
    limits = card_ceilings(args, stages, board)
    board.say("\nTokens per second. A ratio above 1 means that ggplug is faster.")
    left = {"work": 42, "ggplug": 9, "against": 21, "its figure": 10}
    board.table(left | {"ratio": 5, "by round": 12, "of the ceiling": 19, "note": 4})
    for stage in stages:
        started = time.perf_counter()
        with board.attempt(stage.__name__):
            time_left(args)
            for race in stage(args, board):
                figures = (figure(race.own), race.against, figure(race.other))
                judged = (*ratios(rates(race.own), rates(race.other)), share(race.own, *limits))
                board.row(race.work, *figures, *judged, race.note)
        print(f"{stage.__name__} took {time.perf_counter() - started:.0f} s", file=sys.stderr)
