"""Shows the time, GB/s, GFLOP/s and share of the peak for each op and shape."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from ggplug._progress import progress_bar
from ggplug.cli import bench, options
from ggplug.errors import InputError
from ggplug.measure.profile import WHOLE_PART, record, summarize
from ggplug.measure.trace import trace
from ggplug.terminal import note, print_columns

GENERATED = 16


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    bench.add_case_arguments(parser, GENERATED)
    add("--json", action="store_true", help="print the tables as JSON")
    add("--trace", type=Path, metavar="FILE", help="write a timeline for ui.perfetto.dev")
    options.add_model_arguments(parser)


def main(args: Namespace) -> None:
    cases = bench.cases(args, GENERATED)
    file, settings, catalog = bench.prepare(args, cases)
    if args.trace and args.trace.exists() and any(map(args.trace.samefile, file.paths)):
        raise InputError(f"the trace would overwrite the model {args.trace}")
    with options.start(file, settings, catalog) as runner:
        recordings = []
        for case in cases:
            with progress_bar(f"Timing {case.name}", True) as report:
                recordings.append(record(runner, case, report))
        summary = summarize(recordings, runner.devices)
    rows = (op for test in summary["tests"] for op in test["ops"])
    for name in dict.fromkeys(op["device"] for op in rows if op["op"] == WHOLE_PART):
        note(f"note: {name} is timed by whole parts, since its executables lack time_nodes")
    if args.json:
        print(json.dumps(summary, indent=2))
    else:
        for index, test in enumerate(summary["tests"]):
            print(end="\n" if index else "")
            _print_test(test)
    if args.trace:
        args.trace.write_text(json.dumps(trace(recordings)), encoding="utf-8")
        note(f"open {args.trace} at https://ui.perfetto.dev")


def _print_test(test: dict[str, Any]) -> None:
    total = sum(op["ms"] for op in test["ops"])
    print(f"{test['test']}: {test['ms']:,.1f} ms; its ops take {total:,.1f} ms one by one")
    rows = [
        [
            *(op["device"], op["op"], op["shape"], f"{op['calls']:,}", f"{op['ms']:,.2f}"),
            f"{op['ms'] / total:.1%}" if total else "",
            *(f"{op['gb_s']:,.1f}", f"{op['gflop_s']:,.1f}"),
            f"{op['share_of_peak']:.0%} of {op['bound']}" if op["bound"] else "",
        ]
        for op in test["ops"]
    ]
    head = ["device", "op", "shape", "calls", "ms", "share", "GB/s", "GFLOP/s", "peak"]
    print_columns([head, *rows])
