"""Deletes what ggplug fetched or converted for a model."""

from argparse import ArgumentParser, Namespace

from ggplug.terminal import one_line, size


def add_arguments(parser: ArgumentParser) -> None:
    names = "as `ggplug models` shows it, or a folder that was converted"
    parser.add_argument("names", nargs="+", metavar="NAME", help=names)


def main(args: Namespace) -> None:
    from ggplug.hub.remove import remove

    for name in args.names:
        removal = remove(name)
        print(one_line(f"{name}: freed {size(removal.freed)}"))
        for path, reason in removal.left.items():
            print(one_line(f"  left {path}: {reason}"))
