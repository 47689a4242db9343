"""Measures tokens per second, as llama-bench does.

A comma list sweeps its flag. Devices that work together are joined with a slash.
"""

import csv
import json
import re
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from dataclasses import asdict, replace
from math import prod
from pathlib import Path
from typing import Any

from ggplug.backend.discovery import Catalog
from ggplug.cli import options
from ggplug.engine.checks import require_integer
from ggplug.engine.settings import Settings
from ggplug.errors import InputError
from ggplug.formats.gguf_reader import GgufFile
from ggplug.graph import ops
from ggplug.measure import bench
from ggplug.models import StepGraph
from ggplug.terminal import aligned, note

PROMPT, GENERATED = 512, 128
Row = dict[str, Any]
_SETTINGS = (
    *("n_ctx", "n_ubatch", "type_k", "type_v"),
    *("n_gpu_layers", "tensor_split", "override_tensor", "n_cpu_moe", "stream_from", "load_mode"),
)


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add_case_arguments(parser, GENERATED)
    add("-r", "--repetitions", type=int, default=5, metavar="N", help="of each test (5)")
    add("-o", "--output", choices=_FORMATS, default="md", help="the format (md)")
    options.add_model_arguments(parser, sweep=True)


def add_case_arguments(parser: ArgumentParser, generated: int) -> None:
    add, counts = parser.add_argument, options.valued(int, sweep=True, metavar="N")
    add("-p", "--n-prompt", **counts, help=f"tokens of prompt to read; 0 for no test ({PROMPT})")
    add("-n", "--n-gen", **counts, help=f"tokens to generate; 0 for no test ({generated})")
    both = "a prompt and then a reply, as one test; may repeat"
    add("-pg", type=_pair, action="append", metavar="N,N", help=both)
    add("-d", "--n-depth", **counts, help="tokens in the cache beforehand (0)")
    add("-np", "--parallel", **counts, help="sequences that run together (1)")


def _pair(text: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"(\d+),(\d+)", text)):
        raise ArgumentTypeError(f"it takes two whole numbers, as in 512,128, not {text!r}")
    return int(found[1]), int(found[2])


def cases(args: Namespace, generated: int) -> list[bench.Case]:
    prompts, replies = args.n_prompt or [PROMPT], args.n_gen or [generated]
    found = [
        bench.Case(n_prompt, n_gen, depth, parallel)
        for parallel in args.parallel or [1]
        for depth in args.n_depth or [0]
        for n_prompt, n_gen in [(n, 0) for n in prompts]
        + [(0, n) for n in replies]
        + (args.pg or [])
        if n_prompt or n_gen
    ]
    if not found:
        raise InputError("-p 0 with -n 0 leaves nothing to measure")
    return found


def prepare(args: Namespace, tests: Sequence[bench.Case]) -> tuple[GgufFile, Settings, Catalog]:
    """Unless -c is given, the context is what the tests need."""
    file, settings, catalog = options.prepare(args, max(test.n_parallel for test in tests))
    if args.context is None:
        settings = replace(settings, context=max(test.context for test in tests))
    return file, settings, catalog


def main(args: Namespace) -> None:
    require_integer("the number of repetitions (-r)", args.repetitions, 1)
    tests = cases(args, GENERATED)
    # These need no new load.
    args.n_prompt = args.n_gen = args.pg = args.n_depth = args.parallel = None
    args.device = [names.replace("/", ",") for names in args.device or ["auto"]]

    rows: list[Row] = []
    try:
        for loading in options.combinations(args):
            if rows:
                bench.reset_peak_memory()
            rows += _rows(loading, tests)
    finally:
        # A long sweep that fails or is stopped still gives what it has.
        if rows:
            _FORMATS[args.output](rows)


def _rows(args: Namespace, tests: Sequence[bench.Case]) -> list[Row]:
    file, settings, catalog = prepare(args, tests)
    results = []
    with options.start(file, settings, catalog) as runner:
        for case in tests:
            results.append(bench.measure(runner, case, args.repetitions))
            note(f"{case.name}: {results[-1].avg_ts:,.2f} tokens/s")
        position_bytes = _position_bytes(runner.step)
        choices, context = [catalog.choice(name) for name in runner.devices], runner.context
    overrides = (settings.override_tensor or {}).items()
    shared = {
        "model_filename": args.hf_repo or args.model,
        "model_size": sum(weight.nbytes for weight in file.weights.values()),
        "model_n_params": sum(prod(weight.shape) for weight in file.weights.values()),
        "devices": "/".join(choice.name for choice in choices),
        "device_info": " / ".join(choice.info.description for choice in choices),
        # No one bandwidth bounds a model that is split.
        "device_gb_s": None if choices[1:] else bench.read_bandwidth(choices[0]),
        "options": {k: v for k, v in options.plugin_options(args).items() if v is not None},
        "n_ctx": context,
        "n_ubatch": settings.most_tokens,
        "type_k": settings.cache_type_k.lower(),
        "type_v": settings.cache_type_v.lower(),
        "n_gpu_layers": settings.gpu_layers,
        "tensor_split": "/".join(f"{share:g}" for share in settings.tensor_split or ()),
        "override_tensor": ";".join(f"{pattern}={name}" for pattern, name in overrides),
        "n_cpu_moe": "all" if settings.cpu_moe else settings.n_cpu_moe,
        "stream_from": settings.stream_from,
        "load_mode": settings.load_mode,
    }
    return [
        {**shared, "test": case.name, **asdict(case), **asdict(result)}
        | {"kv_bytes": case.context * position_bytes}
        for case, result in zip(tests, results, strict=True)
    ]


def _position_bytes(step: StepGraph) -> int:
    """Of the caches that grow with the context."""
    readers = (node.op for node in step.graph.nodes if isinstance(node.op, ops.Attention))
    growing = {reader.cache for reader in readers if reader.page_table == step.page_table}
    return sum(cache.position_bytes for cache in growing)


def _counters(row: Row) -> dict[str, int]:
    devices = row["counters"].items()
    return {f"{name} {key}": count for name, counters in devices for key, count in counters.items()}


def _print_markdown(rows: Sequence[Row]) -> None:
    swept = [key for key in _SETTINGS if len({row[key] for row in rows}) > 1]
    counters = dict.fromkeys(key for row in rows for key in _counters(row))
    table = [
        {
            "model": Path(row["model_filename"]).name,
            "device": row["devices"],
            **{key: str(value) for key, value in row["options"].items()},
            **{key: str(row[key]) for key in swept},
            "test": row["test"],
            "t/s": f"{row['avg_ts']:.2f} ± {row['stddev_ts']:.2f}",
            "first token": f"{row['ttft_ms']:.1f} ms",
            "token p50, p99": "{p50:.2f}, {p99:.2f} ms".format(**ms) if ms else "",
            "peak memory": f"{row['peak_memory_bytes'] / 1e6:.0f} MB",
            "GOP/s": f"{row['gop_s']:.0f}",
            "GB/s": _traffic(row["gb_s"], row["device_gb_s"]),
            **{key: str(_counters(row).get(key, "")) for key in counters},
        }
        for row, ms in ((row, row["token_ms"]) for row in rows)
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


def _print_lines(rows: Sequence[Row]) -> None:
    print(*map(json.dumps, rows), sep="\n")


def _print_csv(rows: Sequence[Row]) -> None:
    nested = ("options", "samples_ts", "token_ms", "counters")
    flat = [
        row["options"]
        | {key: value for key, value in row.items() if key not in nested}
        | {f"token_ms_{key}": (row["token_ms"] or {}).get(key) for key in bench.LATENCY_PERCENTILES}
        | _counters(row)
        for row in rows
    ]
    columns = dict.fromkeys(key for row in flat for key in row)
    writer = csv.DictWriter(sys.stdout, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows(flat)


_FORMATS = {"md": _print_markdown, "json": _print_json, "jsonl": _print_lines, "csv": _print_csv}
