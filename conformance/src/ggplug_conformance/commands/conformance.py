"""Checks all that a device claims, against float64 NumPy.

Exits with 0 only if some case passed and none failed.
"""

import shutil
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from datetime import date
from importlib.metadata import version
from time import monotonic

from ggplug.cli.options import add_plugin_arguments, plugin_options
from ggplug.engine.checks import require_integer, require_number
from ggplug.errors import InputError
from ggplug.terminal import note, one_line, printable
from ggplug_conformance.cases import TIERS, select
from ggplug_conformance.reports import files
from ggplug_conformance.reports.results import Outcome, Report, Result, tally
from ggplug_conformance.reports.terminal import failure_text, print_summary
from ggplug_conformance.session import REACH, Request, Session, repeat_command
from ggplug_conformance.worker import DEFAULT_TIMEOUT, Worker
from ggplug_conformance.worker_pool import WorkerPool

# Between the lines of progress in a log.
PROGRESS_SECONDS = 15


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-dev", "--device", default="auto", help="auto, or a name from `ggplug devices`")
    add(
        "--tier", choices=TIERS, default="full", help="quick reaches every op, type and path (full)"
    )
    add(
        "-k",
        action="append",
        default=[],
        metavar="TEXT",
        help="ids in which a word starts with TEXT",
    )
    add("--seed", type=int, default=0, metavar="N", help="for all random values (0)")
    add("--list", action="store_true", help="print the ids, and run nothing")
    add("--require-all", action="store_true", help="count an unsupported case as a failure")
    add("--perf", action="store_true", help="also time each op case")
    add(
        "--timeout", type=float, default=DEFAULT_TIMEOUT, metavar="S", help="per case (%(default)s)"
    )
    add("-j", "--jobs", type=int, default=1, metavar="N", help="worker processes (1)")
    add("--in-process", action="store_true", help="for debuggers: no worker, and no timeout")
    add("--json", metavar="FILE", help="write the report as JSON")
    add("--html", metavar="FILE", help="write the report as one web page")
    add("--note", default="", metavar="TEXT", help="shown beside the hardware, such as 'emulated'")
    add_plugin_arguments(parser)


def main(args: Namespace) -> int:
    require_integer("the seed", args.seed, 0)
    require_number("the timeout", args.timeout, 0.01, 10**6)
    require_integer("the number of jobs (-j)", args.jobs, 1)
    if args.jobs > 1 and (args.in_process or args.perf):
        raise InputError("--in-process and --perf run one case at a time; leave out -j")
    ids, paths = select(args.tier, args.k), files.outputs(args)
    if args.list:
        print("\n".join(ids))
        return 0

    request = Request(args.device, plugin_options(args), args.seed, args.perf)
    found: dict[str, Result] = {}
    runner, partial = _runner(args, request, min(args.jobs, len(ids))), True
    suite, today = version("ggplug-conformance"), str(date.today())
    subject = replace(runner.subject, note=args.note)
    empty = Report(subject, suite, today, args.tier, args.seed, (), partial=True)
    try:
        with closing(runner):
            note(one_line(f"device: {subject.title} ({subject.hardware}); cases: {len(ids):,}"))
            journal = files.Journal(paths, empty)
            for result in _run(runner, request, ids, args.require_all):
                found[result.id] = result
                journal.add(result)
            print_summary([found[id] for id in ids])
            if not args.k:
                empty = replace(empty, reach=_reach(runner))
                print(printable(empty.reach))
        partial = False
    finally:
        results = tuple(found[id] for id in ids if id in found)
        files.write(paths, [replace(empty, results=results, partial=partial)])
        if partial:
            print(f"PARTIAL: {len(results):,} of {len(ids):,} cases ran; {tally(results)}")

    failed = any(result.command for result in results)
    passed = not failed and any(result.outcome is Outcome.PASSED for result in results)
    print(f"{'PASSED' if passed else 'FAILED'}: {tally(results)}")
    return 0 if passed else 1


def _runner(args: Namespace, request: Request, jobs: int) -> Session | Worker | WorkerPool:
    if args.in_process:
        return Session(request, args.plugins)
    return WorkerPool(request, args.timeout, jobs) if jobs > 1 else Worker(request, args.timeout)


def _reach(runner: Session | Worker | WorkerPool) -> str:
    found = next(runner.run_all([REACH])) if isinstance(runner, WorkerPool) else runner.run(REACH)
    return (
        f"Its claims could not be surveyed: {found.detail}"
        if found.outcome.failed
        else found.detail
    )


def _run(
    runner: Session | Worker | WorkerPool, request: Request, ids: Sequence[str], require_all: bool
) -> Iterator[Result]:
    results = runner.run_all(ids) if isinstance(runner, WorkerPool) else map(runner.run, ids)
    next_line = monotonic() + PROGRESS_SECONDS
    for index, id in enumerate(ids):
        progress = f"{index:,} of {len(ids):,}: {id.partition('/')[0]}"
        if monotonic() >= next_line and not sys.stderr.isatty():
            note(progress)
            next_line = monotonic() + PROGRESS_SECONDS
        _show(progress)
        result = next(results)
        _show("")
        if result.outcome.failed or (require_all and result.outcome is Outcome.UNSUPPORTED):
            result = replace(result, command=repeat_command(runner.subject, request, result.id))
            print(failure_text(result), flush=True)
        elif result.microseconds:
            print(f"{result.id}: {result.figures}", flush=True)
        yield result


def _show(text: str) -> None:
    if sys.stderr.isatty():
        # Spaces clear the line, since an older Windows console prints escape codes as they are.
        blank = " " * (shutil.get_terminal_size().columns - 1)
        print(f"\r{blank}\r{text}", end="", file=sys.stderr, flush=True)
