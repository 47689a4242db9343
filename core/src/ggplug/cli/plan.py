"""Shows what would go on which device, and why, without loading the weights."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from itertools import groupby

from ggplug.cli import options
from ggplug.cli.terminal import print_columns
from ggplug.measure.plan import Record, describe

_UNITS = (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10))


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--json", action="store_true", help="print the plan as JSON")
    add("-np", "--parallel", type=int, metavar="N", help="sequences that are held at once (4)")
    options.add_model_arguments(parser)


def main(args: Namespace) -> None:
    plan = describe(*options.prepare(args, sequences=args.parallel))
    if args.json:
        print(json.dumps(plan, indent=2))
        return
    print("{layers} layers, context {context:,}, micro-batch {micro_batch:,}\n".format(**plan))
    print_columns(list(_devices(plan["devices"])))
    sections = {
        "crossings": _crossings(plan["crossings"]),
        "pipeline": _pipeline(plan["pipeline"]),
        "streaming": _streaming(plan["streaming"]),
        "cache": _cache(plan["cache"]),
        "fusions": _fusions(plan["fusions"]),
        "fallbacks": (
            f"{it['count']} × {it['op']} on {it['device']}, not {it['from']}: {it['reason']}"
            for it in plan["fallbacks"]
        ),
        "re-encoded": (
            f"{it['weights']} × {it['from']} as {it['to']} on {it['device']}: "
            f"{_size(it['bytes'])} in place of {_size(it['stored_bytes'])}"
            for it in plan["reencoded"]
        ),
    }
    print()
    print_columns(
        [
            ["" if index else title, line]
            for title, lines in sections.items()
            for index, line in enumerate(list(lines) or ["none"])
        ]
    )


def _devices(devices: Sequence[Record]) -> Iterator[list[str]]:
    kinds = ("weight", "state", "scratch", "stream", "total", "free")
    shown = [it for it in kinds if it != "stream" or any(own["stream_bytes"] for own in devices)]
    yield ["device", "holds", "weights", *shown[1:]]
    for it in devices:
        holds = (
            it["embedding"] and "embedding",
            it["layers"] and _layers(it["layers"]),
            it["experts"] and f"experts of {_layers(it['experts'])}",
            it["output"] and "output",
        )
        sizes = (_size(it[f"{kind}_bytes"]) for kind in shown)
        yield [it["name"], ", ".join(filter(None, holds)) or "single nodes", *sizes]


def _crossings(crossings: Sequence[Record]) -> Iterator[str]:
    alike: dict[tuple[str, str, int], list[int | None]] = {}
    for it in crossings:
        alike.setdefault((it["from"], it["to"], it["bytes_per_token"]), []).append(it["layer"])
    for (source, target, nbytes), layers in alike.items():
        numbered = [it for it in layers if it is not None]
        places = (numbered and f"at {_layers(numbered)}", None in layers and "outside the layers")
        where = " and ".join(it for it in places if isinstance(it, str))
        yield f"{len(layers)} × {source} -> {target}, {_size(nbytes)} a token, {where}"


def _pipeline(it: Record | None) -> Iterator[str]:
    if it:
        yield "a prompt of {prompt_tokens:,} tokens goes in steps of {step_tokens:,}".format(**it)
    else:
        yield "prompts go in whole micro-batches"


def _streaming(it: Record | None) -> Iterator[str]:
    if it:
        link = f", at a measured {it['link_gb_s']:.1f} GB/s" if it["link_gb_s"] else ""
        sent = f"{_size(it['bytes'])} of weights from {it['from']} to {it['to']}"
        yield f"a step of {it['tokens']:,} tokens or more sends {sent}{link}"


def _cache(it: Record) -> Iterator[str]:
    if per_token := it["bytes_per_token"]:
        padding = it["padding_bytes_per_token"]
        yield f"{per_token:,} B a token, with {padding:,} B of padding ({padding / per_token:.1%})"
    fixed = {"window": "sliding windows", "recent": "recent pages", "recurrent": "recurrent state"}
    for kind, name in fixed.items():
        if nbytes := it[f"{kind}_bytes"]:
            yield f"{_size(nbytes)} for {name}, at any context"


def _fusions(fusions: Sequence[Record]) -> Iterator[str]:
    for name in dict.fromkeys(it["device"] for it in fusions):
        own = (f"{it['count']} × {it['op']}" for it in fusions if it["device"] == name)
        yield f"{name}: {', '.join(own)}"


def _layers(indices: Sequence[int]) -> str:
    ordered = sorted(set(indices))
    runs = (
        [it for _, it in run] for _, run in groupby(enumerate(ordered), lambda it: it[1] - it[0])
    )
    spans = (f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"layer{'s' * (len(ordered) > 1)} {','.join(spans)}"


def _size(nbytes: int) -> str:
    return next(
        (f"{nbytes / size:.1f} {unit}" for unit, size in _UNITS if nbytes >= size), f"{nbytes} B"
    )
