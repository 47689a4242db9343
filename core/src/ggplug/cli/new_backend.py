"""Writes an installable plugin project into ./ggplug-NAME."""

from argparse import ArgumentParser, Namespace

from ggplug.terminal import note
from ggplug.tools.new_backend import new_backend


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the device's name, such as mynpu")


def main(args: Namespace) -> None:
    project = new_backend(args.name)
    print(project)
    note("Next, in the environment that has ggplug and its conformance extra:")
    note(f"  pip install -e ./{project}")
    note(f"  ggplug conformance -dev {args.name}")
