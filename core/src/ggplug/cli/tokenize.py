"""Shows the tokens of a text."""

import json
from argparse import ArgumentParser, BooleanOptionalAction, Namespace

from ggplug.cli import options
from ggplug.cli.files import read_exact
from ggplug.cli.parser import Once


def add_arguments(parser: ArgumentParser) -> None:
    text = parser.add_mutually_exclusive_group(required=True).add_argument
    text("-p", "--prompt", action=Once, metavar="TEXT", help="the text")
    text("-f", "--file", action=Once, help="a file, whose exact text is used")
    add = parser.add_argument
    add("--ids", action="store_true", help="print just a JSON list of ids")
    add("--no-bos", action="store_true", help="add no BOS token, even if the model wants one")
    add(
        "--parse-special",
        action=BooleanOptionalAction,
        default=False,
        help="whether the spelling of a control token makes that token",
    )
    options.add_source_arguments(parser)


def main(args: Namespace) -> None:
    from ggplug.tokenizer.tokenizer import Tokenizer

    text = args.prompt if args.file is None else read_exact(args.file)
    tokenizer = Tokenizer(options.read_model(args).metadata)
    ids = tokenizer.encode(text, add_bos=not args.no_bos, special=args.parse_special)
    if args.ids:
        print(json.dumps(ids))
        return
    for token in ids:
        piece = tokenizer.piece(token, special=True)
        try:
            print(f"{token:6} -> {piece.decode()!r}")
        except UnicodeDecodeError:
            print(f"{token:6} -> {piece!r}")
