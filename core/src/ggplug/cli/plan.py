"""Shows what would go on which device, and why, without loading the weights."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from itertools import groupby

from ggplug.api.load import find_projector, read_drafters
from ggplug.cli import options
from ggplug.measure.plan import Record, describe
from ggplug.terminal import print_columns, size


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--json", action="store_true", help="print the plan as JSON")
    add("-np", "--parallel", type=int, metavar="N", help="sequences that are held at once (4)")
    options.add_model_arguments(parser, speculates=True)


def main(args: Namespace) -> None:
    file, settings, catalog = options.prepare(args, sequences=args.parallel)
    drafters = read_drafters(file, args.model, options.hub_name(args), settings, progress=True)
    projector = find_projector(file, args.model, options.hub_name(args), settings, progress=True)
    plan = describe(file, settings, catalog, drafters, projector)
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
        "draft model": _totals(plan["draft"]),
        "projector": _totals(plan["projector"]),
        "fusions": _fusions(plan["fusions"]),
        "fallbacks": (
            f"{fallback['count']} × {fallback['op']} on {fallback['device']}, "
            f"not {fallback['from']}: {fallback['reason']}"
            for fallback in plan["fallbacks"]
        ),
        "re-encoded": (
            f"{group['weights']} × {group['from']} as {group['to']} on {group['device']}: "
            f"{size(group['bytes'])} in place of {size(group['stored_bytes'])}"
            for group in plan["reencoded"]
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
    kinds = ("weight", "paged", "state", "scratch", "stream", "total", "free")
    shown = [
        kind
        for kind in kinds
        if kind not in ("paged", "stream") or any(own[f"{kind}_bytes"] for own in devices)
    ]
    yield ["device", "holds", "weights", *shown[1:]]
    for device in devices:
        holds = (
            device["embedding"] and "embedding",
            device["layers"] and _layers(device["layers"]),
            device["experts"] and f"experts of {_layers(device['experts'])}",
            device["output"] and "output",
        )
        sizes = (size(device[f"{kind}_bytes"]) for kind in shown)
        yield [device["name"], ", ".join(filter(None, holds)) or "single nodes", *sizes]


def _totals(devices: Sequence[Record] | None) -> Iterator[str]:
    return (f"{size(device['total_bytes'])} on {device['name']}" for device in devices or ())


def _crossings(crossings: Sequence[Record]) -> Iterator[str]:
    alike: dict[tuple[str, str, int], list[int | None]] = {}
    for crossing in crossings:
        alike.setdefault(
            (crossing["from"], crossing["to"], crossing["bytes_per_token"]), []
        ).append(crossing["layer"])
    for (source, target, nbytes), layers in alike.items():
        numbered = [layer for layer in layers if layer is not None]
        places = (numbered and f"at {_layers(numbered)}", None in layers and "outside the layers")
        where = " and ".join(place for place in places if isinstance(place, str))
        yield f"{len(layers)} × {source} -> {target}, {size(nbytes)} a token, {where}"


def _pipeline(pipeline: Record | None) -> Iterator[str]:
    if pipeline:
        yield "a prompt of {prompt_tokens:,} tokens goes in steps of {step_tokens:,}".format(
            **pipeline
        )
    else:
        yield "prompts go in whole micro-batches"


def _streaming(streaming: Record | None) -> Iterator[str]:
    if streaming:
        link = (
            f", at a measured {streaming['link_gb_s']:.1f} GB/s" if streaming["link_gb_s"] else ""
        )
        sent = (
            f"{size(streaming['bytes'])} of weights from {streaming['from']} to {streaming['to']}"
        )
        yield f"a step of {streaming['tokens']:,} tokens or more sends {sent}{link}"


def _cache(cache: Record) -> Iterator[str]:
    if per_token := cache["bytes_per_token"]:
        padding = cache["padding_bytes_per_token"]
        yield f"{per_token:,} B a token, with {padding:,} B of padding ({padding / per_token:.1%})"
    fixed = {"window": "sliding windows", "recent": "recent pages", "recurrent": "recurrent state"}
    for kind, name in fixed.items():
        if nbytes := cache[f"{kind}_bytes"]:
            yield f"{size(nbytes)} for {name}, at any context"


def _fusions(fusions: Sequence[Record]) -> Iterator[str]:
    for name in dict.fromkeys(fusion["device"] for fusion in fusions):
        own = (
            f"{fusion['count']} × {fusion['op']}" for fusion in fusions if fusion["device"] == name
        )
        yield f"{name}: {', '.join(own)}"


def _layers(indices: Sequence[int]) -> str:
    ordered = sorted(set(indices))
    runs = (
        [number for _, number in run]
        for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])
    )
    spans = (f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"layer{'s' * (len(ordered) > 1)} {','.join(spans)}"
