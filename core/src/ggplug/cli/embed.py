"""Prints a vector for each text, or with --query a reranker's score, as a line of JSON."""

import json
from argparse import ArgumentParser, Namespace
from typing import Any

from ggplug.cli import options
from ggplug.cli.files import read_text
from ggplug.errors import InputError

EMBD_NORMALIZE: dict[str, Any] = {
    "type": int,
    "choices": (-1, 2),
    "help": "2 gives vectors the length 1, and -1 leaves them (as the model says)",
}


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-p", "--prompt", action="append", default=[], metavar="TEXT", help="may be repeated")
    add("-f", "--file", action="append", default=[], help="a text on each line; - is stdin")
    add("--embd-separator", default="\n", metavar="TEXT", help="what parts a file's texts instead")
    add("--query", metavar="TEXT", help="what a reranker scores the texts against")
    add("--truncate", action="store_true", help="cut texts that are too long")
    add("--dimensions", type=int, metavar="N", help="keep the first N values")
    add("--embd-normalize", **EMBD_NORMALIZE)
    add("--embedding", "--embeddings", action="store_true", help="not needed: the model decides")
    add("--reranking", "--rerank", action="store_true", help="the same as --pooling rank")
    options.add_model_arguments(parser)


def main(args: Namespace) -> None:
    if not (args.prompt or args.file):
        raise InputError("give texts with -p, or a file of them with -f")
    if not args.embd_separator:
        raise InputError("--embd-separator must not be empty")
    texts = [*args.prompt]
    for path in args.file:
        # An empty text inside a file keeps its row, so that rows and lines stay in step.
        if whole := read_text(path).rstrip().removesuffix(args.embd_separator):
            texts += whole.split(args.embd_separator)
    with options.start_model(args) as model:
        if args.query is not None:
            rows = model.rerank(args.query, texts, truncate=args.truncate)
        elif "rerank" in model.abilities:
            raise InputError("this is a reranking model; give the --query to score the texts by")
        else:
            chosen = {"dimensions": args.dimensions, "normalize": normalizes(args)}
            rows = model.embed(texts, truncate=args.truncate, **chosen)
    for row in rows:
        print(json.dumps(row.tolist()))


def normalizes(args: Namespace) -> bool | None:
    return None if args.embd_normalize is None else bool(args.embd_normalize == 2)
