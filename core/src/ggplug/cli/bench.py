"""Measures tokens per second, as llama-bench does.

A comma list sweeps its flag. Devices that work together are joined with a slash.
"""

import csv
import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import asdict, replace
from math import prod
from pathlib import Path
from typing import Any

from ggplug.cli import options
from ggplug.cli.terminal import aligned, note
from ggplug.engine.checks import require_integer
from ggplug.errors import InputError
from ggplug.graph import KVCache
from ggplug.tools import bench

Row = dict[str, Any]


def add_arguments(parser: ArgumentParser) -> None:
    add, counts = parser.add_argument, options.valued(int, sweep=True, metavar="N")
    add("-p", "--n-prompt", **counts, help="tokens of prompt to read; 0 for no such test (512)")
    add("-n", "--n-gen", **counts, help="tokens to generate; 0 for no such test (128)")
    add("-d", "--n-depth", **counts, help="tokens in the cache beforehand (0)")
    add("-np", "--parallel", **counts, help="sequences that run together (1)")
    add("-r", "--repetitions", type=int, default=5, metavar="N", help="of each test (5)")
    add("-o", "--output", choices=_FORMATS, default="md", help="the format (md)")
    options.add_model_arguments(parser, sweep=True)


def main(args: Namespace) -> None:
    require_integer("the number of repetitions (-r)", args.repetitions, 1)
    lengths = [(n, 0) for n in args.n_prompt or [512]] + [(0, n) for n in args.n_gen or [128]]
    cases = [
        bench.Case(n_prompt, n_gen, depth, parallel)
        for parallel in args.parallel or [1]
        for depth in args.n_depth or [0]
        for n_prompt, n_gen in lengths
        if n_prompt or n_gen
    ]
    if not cases:
        raise InputError("-p 0 with -n 0 leaves nothing to measure")
    args.n_prompt = args.n_gen = args.n_depth = args.parallel = None  # These need no new load.
    args.device = [names.replace("/", ",") for names in args.device or ["auto"]]

    rows: list[Row] = []
    try:
        for loading in options.combinations(args):
            if rows:
                bench.reset_peak_memory()
            rows += _rows(loading, cases)
    finally:
        # A long sweep that fails or is stopped still gives what it has.
        if rows:
            _FORMATS[args.output](rows)


def _rows(args: Namespace, cases: Sequence[bench.Case]) -> list[Row]:
    file, settings, catalog = options.prepare(args)
    settings = replace(settings, sequences=max(it.n_parallel for it in cases))
    if args.ctx_size is None:
        settings = replace(settings, context=max(it.context for it in cases))
    results = []
    with options.start(file, settings, catalog) as runner:
        for case in cases:
            results.append(bench.measure(runner, case, args.repetitions))
            note(f"{case.name}: {results[-1].avg_ts:,.2f} tokens/s")
        position_bytes = sum(it.position_bytes for it in runner.step.graph.operands(KVCache))
        devices, context = "/".join(runner.devices), runner.context
    choice = catalog.select(settings.device)[0]
    shared = {
        "model_filename": args.hf_repo or args.model,
        "model_size": sum(it.nbytes for it in file.weights.values()),
        "model_n_params": sum(prod(it.shape) for it in file.weights.values()),
        "devices": devices,
        "device_info": choice.info.description,
        "device_gb_s": bench.read_bandwidth(choice),
        "options": {k: v for k, v in options.plugin_options(args).items() if v is not None},
        "n_ctx": context,
        "n_ubatch": settings.micro_batch,
        "type_k": settings.cache_type_k.lower(),
        "type_v": settings.cache_type_v.lower(),
    }
    return [
        {**shared, "test": case.name, **asdict(case), **asdict(result)}
        | {"kv_bytes": case.context * position_bytes}
        for case, result in zip(cases, results, strict=True)
    ]


def _print_markdown(rows: Sequence[Row]) -> None:
    settings = ("n_ctx", "n_ubatch", "type_k", "type_v")
    swept = [key for key in settings if len({row[key] for row in rows}) > 1]
    table = [
        {
            "model": Path(row["model_filename"]).name,
            "device": row["devices"],
            **{key: str(value) for key, value in row["options"].items()},
            **{key: str(row[key]) for key in swept},
            "test": row["test"],
            "t/s": f"{row['avg_ts']:.2f} ± {row['stddev_ts']:.2f}",
            "first token": f"{row['ttft_ms']:.1f} ms",
            "peak memory": f"{row['peak_memory_bytes'] / 1e6:.0f} MB",
            "GOP/s": f"{row['gop_s']:.0f}",
            "GB/s": _traffic(row["gb_s"], row["device_gb_s"]),
        }
        for row in rows
    ]
    cells = [[cell.replace("|", "\\|") for cell in row.values()] for row in table]
    head, *body = aligned([list(table[0]), *cells])
    for line in (head, ["-" * len(cell) for cell in head], *body):
        print(f"| {' | '.join(line)} |")


def _traffic(rate: float | None, ceiling: float | None) -> str:
    if rate is None:
        return ""
    return f"{rate:.1f}" + (f" of {ceiling:.1f} ({rate / ceiling:.0%})" if ceiling else "")


def _print_json(rows: Sequence[Row]) -> None:
    print(json.dumps(rows, indent=2))


def _print_csv(rows: Sequence[Row]) -> None:
    flat = [
        row["options"] | {k: v for k, v in row.items() if k not in ("options", "samples_ts")}
        for row in rows
    ]
    writer = csv.DictWriter(sys.stdout, flat[0], lineterminator="\n")
    writer.writeheader()
    writer.writerows(flat)


_FORMATS = {"md": _print_markdown, "json": _print_json, "csv": _print_csv}
