"""Writes an installable plugin project into ./ggplug-NAME."""

from argparse import ArgumentParser, Namespace

from ggplug.terminal import note
from ggplug.tools.new_backend import KINDS, new_backend


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the device's name, such as mynpu")
    meaning = "for an array library; for buffers and a queue; or a library in C (array)"
    parser.add_argument("--kind", choices=KINDS, default="array", help=meaning)


def main(args: Namespace) -> None:
    project = new_backend(args.name, kind=args.kind)
    print(project)
    note("Next, in the environment that has ggplug and its conformance extra:")
    note(f"  pip install -e ./{project}")
    note(f"  ggplug conformance -dev {args.name}")
