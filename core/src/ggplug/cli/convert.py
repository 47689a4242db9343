"""Converts a safetensors model to GGUF."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ggplug.convert.convert import DEFAULT_TYPE, TYPES, convert, parse_type
from ggplug.errors import ModelError
from ggplug.hub.locate import fetch_safetensors


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SRC", help="a safetensors folder, or OWNER/MODEL on the hub")
    add("out", metavar="OUT.gguf", help="the file to write")
    add("--type", "--outtype", default=DEFAULT_TYPE, help=f"{', '.join(TYPES)} ({DEFAULT_TYPE})")


def main(args: Namespace) -> None:
    source = Path(args.source)
    if source.exists():
        convert(source, args.out, args.type, progress=True)
        return
    if args.source.startswith(".") or source.is_absolute() or len(source.parts) != 2:
        raise ModelError(f"{source}: no such folder; a name on the hub looks like OWNER/MODEL")
    parse_type(args.type)  # A wrong type should not cost a download.
    folder = fetch_safetensors(args.source, progress=True)
    convert(folder, args.out, args.type, name=args.source, progress=True)
