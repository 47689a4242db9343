"""The stages of gpu.py that show that the plugins are right. None needs a quiet GPU."""

import re
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from xml.etree import ElementTree

from ggplug_conformance.cases import select
from gpu_board import Board
from harness import GGPLUG, Failed, run, time_left

ROOT = Path(__file__).resolve().parents[1]
# While one check starts or ends, the other keeps the cores busy.
CHECKS_AT_ONCE = 2
# The processes already fill the cores.
ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1"}
CLEAN = {"memcheck": "ERROR SUMMARY: 0 errors", "racecheck": "RACECHECK SUMMARY: 0 hazards"}
# What a plugin says when a feature failed its self-test. Whatever passes then is a fallback.
FELL_BACK = re.compile(".*gives wrong results with.*")
# Other cards take these paths by default, and Hopper never or seldom does.
PATHS = {
    "int8_tiles": ("--cuda-path", "int8_tiles"),
    "f16_tiles": ("--cuda-path", "f16_tiles", "--no-cuda-wgmma"),
    "blas": ("--cuda-path", "blas"),
}
DAWN = ("--vulkan-runtime", "dawn")
PRODUCTS = ("matmul", "norm_", "expert_")
# A sanitizer takes one in so many of each op's quick cases.
SANITIZED_SHARE = 8

Checks = Mapping[str, Callable[[], str]]
"""By name. A check raises, or gives its output, whose last line sums it up."""


def output(args: Namespace, *words: object) -> str:
    done = run(*words, env=ONE_THREAD, timeout=time_left(args))
    if notice := FELL_BACK.search(text := done.stderr + done.stdout):
        raise Failed(notice[0], text)
    return text


def suite(device: str, patterns: Sequence[str]) -> tuple[str, ...]:
    chosen = (f"-k={pattern}" for pattern in patterns)
    return *GGPLUG, "conformance", "-dev", device, "--require-all", *chosen


def reported(args: Namespace, name: str, *words: object) -> str:
    report = args.out / f"{name}.json"
    report.unlink(missing_ok=True)  # An old one must not pass for this run's.
    return output(args, *words, "-j", args.jobs, "--json", report)


def seeded_logits(args: Namespace, *devices: str) -> Checks:
    program = (sys.executable, Path(__file__).with_name("gpu_logits.py"))
    return {f"logits, {' + '.join(devices)}": partial(output, args, *program, *devices)}


def self_test(args: Namespace) -> Checks:
    """Opening the card runs it. Every later process finds its verdicts."""
    flags = ["--shim-self-test"] if args.rehearse else []
    return {"self-test": partial(output, args, *suite(args.cuda, ["contract/claims"]), *flags)}


def conformance(args: Namespace) -> Checks:
    return {f"conformance, {args.cuda}": partial(reported, args, "cuda", *suite(args.cuda, args.k))}


def logits(args: Namespace) -> Checks:
    return {**seeded_logits(args, args.cuda), **seeded_logits(args, args.cuda, "cpu")}


def paths(args: Namespace) -> Checks:
    products = (*suite(args.cuda, args.k or PRODUCTS), "--tier", "quick")
    return {
        f"products on {path}": partial(reported, args, f"cuda-{path}", *products, *flags)
        for path, flags in PATHS.items()
    }


def vulkan_suite(args: Namespace) -> Checks:
    checks = {
        f"conformance, {name}": partial(reported, args, report, *suite(args.vulkan, args.k), *flags)
        for name, report, flags in (
            (args.vulkan, "vulkan", ()),
            (f"{args.vulkan} on Dawn", "vulkan-dawn", DAWN),
        )
    }
    return {**checks, **seeded_logits(args, args.cuda, args.vulkan)}


def tests(args: Namespace) -> Checks:
    return {"replay and other tests": partial(tests_on_card, args)}


def tests_on_card(args: Namespace) -> str:
    backend, marks = ("shim", "not slow") if args.rehearse else ("gpu", "")
    # A rehearsal runs few tests, but imports all that a card would.
    chosen = f"{backend} and test_replay" if args.rehearse else backend
    with TemporaryDirectory() as folder:
        flags = ("-q", "-m", marks, "-k", chosen, "-n", args.jobs, f"--junitxml={folder}/report")
        text = output(args, sys.executable, "-m", "pytest", ROOT / "tests/plugins/cuda", *flags)
        cases = ElementTree.parse(f"{folder}/report").iter("testcase")
    # -k also takes tests that merely have the word in their names, and those pass anywhere.
    on_card = [case for case in cases if re.search(rf"[\[-]{backend}[]-]", case.attrib["name"])]
    skips = [skip.attrib["message"] for case in on_card for skip in case.iter("skipped")]
    if len(skips) == len(on_card):
        raise Failed(f"no test ran on the card: {'; '.join(sorted(set(skips)))}", text)
    return f"{text}\n{len(on_card) - len(skips)} passed on the card, {len(skips)} skipped"


def memcheck(args: Namespace) -> Checks:
    return {"memcheck": partial(sanitized, args, "memcheck")}


def racecheck(args: Namespace) -> Checks:
    return {"racecheck": partial(sanitized, args, "racecheck")}


def sanitized(args: Namespace, tool: str) -> str:
    """A sample of the quick tier in shards, each under a sanitizer of its own."""
    # One case asks for too much memory on purpose, and the plugin raises any other API error.
    sanitizer = (args.sanitizer, "--tool", tool, "--report-api-errors", "no")

    def shard(ids: Sequence[str], *flags: str) -> str:
        text = output(args, *sanitizer, *suite(args.cuda, ids), "--in-process", *flags)
        # Its exit status ignores warnings, and says nothing if it never attached.
        if CLEAN[tool] not in text:
            findings = "\n".join(re.findall("^=========.*", text, re.MULTILINE))
            raise Failed(f"{tool} did not report {CLEAN[tool]!r}:\n{findings[:2000]}", text)
        return text

    ids = select("quick", args.k) if args.k else sample()
    size = min(args.jobs, len(ids))
    with ThreadPoolExecutor(size) as pool:
        shards = [pool.submit(shard, ids[start::size]) for start in range(size)]
        if products := [id for id in ids if id.startswith(PRODUCTS)][::SANITIZED_SHARE]:
            shards += [pool.submit(shard, products, *flags) for flags in PATHS.values()]
    if errors := [error for shard in shards if (error := shard.exception())]:
        whole = "\n".join(getattr(error, "output", "") for error in errors)
        raise Failed(f"{len(errors)} of {len(shards)} shards failed. The first: {errors[0]}", whole)
    return "".join(shard.result() for shard in shards) + f"no finding in {len(ids)} cases"


def sample() -> list[str]:
    """It leaves out the contracts, which repeat the op cases."""
    by_op = groupby(select("quick"), lambda id: id.partition("/")[0])
    return [id for op, ids in by_op if op != "contract" for id in [*ids][::-SANITIZED_SHARE]]


# In order of value.
CUDA_STAGES = (self_test, conformance, logits, paths, tests, memcheck, racecheck)


def run_all(args: Namespace, stages: Sequence[Callable[[Namespace], Checks]], board: Board) -> None:
    started: dict[str, float] = {}

    def start(name: str, check: Callable[[], str]) -> str:
        started[name] = time.perf_counter()
        return check()

    board.table({"check": 29, "seconds": 7, "result": 60})
    pool = ThreadPoolExecutor(CHECKS_AT_ONCE)
    try:
        # The self-test goes alone, or every process would repeat it.
        for _, together in groupby(stages, lambda stage: stage is self_test):
            checks = (check for stage in together for check in stage(args).items())
            names = {pool.submit(start, name, check): name for name, check in checks}
            for done in as_completed(names):
                name = names[done]
                result = "FAILED" if done.exception() else done.result().splitlines()[-1]
                board.row(name, f"{time.perf_counter() - started[name]:.0f}", result)
                with board.attempt(name):
                    board.log(name, done.result())
    finally:
        pool.shutdown(cancel_futures=True)
