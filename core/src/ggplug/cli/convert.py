"""Converts a safetensors model to GGUF."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ggplug.convert.convert import DEFAULT_TYPE, TYPES, convert, parse_type
from ggplug.convert.projector import convert_projector
from ggplug.errors import ModelError
from ggplug.hub.locate import fetch_safetensors


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SRC", help="a safetensors folder, or OWNER/MODEL on the hub")
    add("out", metavar="OUT.gguf", help="the file to write")
    add("--type", "--outtype", help=f"{', '.join(TYPES)} ({DEFAULT_TYPE})")
    add("--mmproj", action="store_true", help="write the projector for images instead (F16)")


def main(args: Namespace) -> None:
    source, write = Path(args.source), convert_projector if args.mmproj else convert
    type_name = ("F16" if args.mmproj else DEFAULT_TYPE) if args.type is None else args.type
    if source.exists():
        write(source, args.out, type_name, progress=True)
        return
    if args.source.startswith(".") or source.is_absolute() or len(source.parts) != 2:
        raise ModelError(f"{source}: no such folder; a name on the hub looks like OWNER/MODEL")
    parse_type(type_name)  # A wrong type should not cost a download.
    folder = fetch_safetensors(args.source, progress=True)
    write(folder, args.out, type_name, name=args.source, progress=True)
