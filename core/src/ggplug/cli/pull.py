"""Downloads a model from the Hugging Face hub, or updates it."""

from argparse import ArgumentParser, Namespace

from ggplug.cli.options import add_token_argument
from ggplug.hub.names import parse_name
from ggplug.terminal import one_line, size


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="OWNER/MODEL[@REVISION][:QUANT], as for -hf")
    add_token_argument(parser)


def main(args: Namespace) -> None:
    from ggplug.hub.pull import pull

    path, outdated = pull(name := parse_name(args.name), progress=True)
    print(one_line(f"{name} is up to date, in {path}"))
    if outdated.freed:
        print(f"freed {size(outdated.freed)} of its earlier version")
