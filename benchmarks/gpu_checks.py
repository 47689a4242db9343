"""The stages of gpu.py that show that the plugins are right. None needs a quiet GPU."""

import re
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from xml.etree import ElementTree

from ggplug_conformance.cases import select
from gpu_board import Board
from harness import GGPLUG, Failed, run

ROOT = Path(__file__).resolve().parents[1]
# While one check starts or ends, the other keeps the cores busy.
CHECKS_AT_ONCE = 2
# The processes already fill the cores.
ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1"}
CLEAN = {"memcheck": "ERROR SUMMARY: 0 errors", "racecheck": "RACECHECK SUMMARY: 0 hazards"}
ON_CARD = "gpu"

Checks = Mapping[str, Callable[[], str]]
"""By name. A check raises, or gives its output, whose last line sums it up."""


def output(args: Namespace, *words: object) -> str:
    done = run(*words, env=ONE_THREAD, timeout=args.timeout)
    return done.stderr + done.stdout


def suite(device: str, patterns: Sequence[str]) -> tuple[str, ...]:
    chosen = (f"-k={it}" for it in patterns)
    return *GGPLUG, "conformance", "-dev", device, "--require-all", *chosen


def conformance(args: Namespace) -> Checks:
    def check(device: str, report: Path) -> str:
        report.unlink(missing_ok=True)  # An old one must not pass for this run's.
        return output(args, *suite(device, args.k), "-j", args.jobs, "--json", report)

    return {
        f"conformance, {device}": partial(check, device, args.out / f"{api}.json")
        for api, device in (("cuda", args.cuda), ("vulkan", args.vulkan))
    }


def logits(args: Namespace) -> Checks:
    program = (sys.executable, Path(__file__).with_name("gpu_logits.py"))
    placements = ([args.cuda], [args.cuda, "cpu"], [args.cuda, args.vulkan])
    return {f"logits, {' + '.join(it)}": partial(output, args, *program, *it) for it in placements}


def tests(args: Namespace) -> Checks:
    return {"replay and other tests": partial(tests_on_card, args)}


def tests_on_card(args: Namespace) -> str:
    with TemporaryDirectory() as folder:
        flags = ("-q", "-m", "", "-k", ON_CARD, "-n", args.jobs, f"--junitxml={folder}/report")
        text = output(args, sys.executable, "-m", "pytest", ROOT / "tests/plugins/cuda", *flags)
        cases = ElementTree.parse(f"{folder}/report").iter("testcase")
    # -k also takes tests that merely have the word in their names, and those pass anywhere.
    on_card = [it for it in cases if re.search(rf"[\[-]{ON_CARD}[]-]", it.attrib["name"])]
    skips = [skip.attrib["message"] for it in on_card for skip in it.iter("skipped")]
    if len(skips) == len(on_card):
        raise Failed(f"no test ran on the card: {'; '.join(sorted(set(skips)))}", text)
    return f"{text}\n{len(on_card) - len(skips)} passed on the card, {len(skips)} skipped"


def memcheck(args: Namespace) -> Checks:
    return {"memcheck": partial(sanitized, args, "memcheck")}


def racecheck(args: Namespace) -> Checks:
    return {"racecheck": partial(sanitized, args, "racecheck")}


def sanitized(args: Namespace, tool: str) -> str:
    """The quick tier in shards, each under a sanitizer of its own."""
    # One case asks for too much memory on purpose, and the plugin raises any other API error.
    sanitizer = (args.sanitizer, "--tool", tool, "--report-api-errors", "no")

    def shard(ids: Sequence[str]) -> str:
        text = output(args, *sanitizer, *suite(args.cuda, ids), "--in-process")
        # Its exit status ignores warnings, and says nothing if it never attached.
        if CLEAN[tool] not in text:
            findings = "\n".join(re.findall("^=========.*", text, re.MULTILINE))
            raise Failed(f"{tool} did not report {CLEAN[tool]!r}:\n{findings[:2000]}", text)
        return text

    ids = select("quick", args.k)
    size = min(args.jobs, len(ids))
    with ThreadPoolExecutor(size) as pool:
        shards = [pool.submit(shard, ids[start::size]) for start in range(size)]
    if errors := [error for it in shards if (error := it.exception())]:
        whole = "\n".join(getattr(it, "output", "") for it in errors)
        raise Failed(f"{len(errors)} of {size} shards failed. The first: {errors[0]}", whole)
    return "".join(it.result() for it in shards) + f"no finding in {len(ids)} cases"


# Conformance goes first, since it fills the kernel cache for the sanitizers.
STAGES = (conformance, tests, racecheck, memcheck, logits)


def run_all(args: Namespace, stages: Sequence[Callable[[Namespace], Checks]], board: Board) -> None:
    started: dict[str, float] = {}

    def start(name: str, check: Callable[[], str]) -> str:
        started[name] = time.perf_counter()
        return check()

    board.table({"check": 26, "seconds": 7, "result": 60})
    pool = ThreadPoolExecutor(CHECKS_AT_ONCE)
    try:
        names = {pool.submit(start, *it): it[0] for stage in stages for it in stage(args).items()}
        for done in as_completed(names):
            name = names[done]
            result = "FAILED" if done.exception() else done.result().splitlines()[-1]
            board.row(name, f"{time.perf_counter() - started[name]:.0f}", result)
            with board.attempt(name):
                board.log(name, done.result())
    finally:
        pool.shutdown(cancel_futures=True)
