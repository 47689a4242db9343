"""Converts a safetensors model to GGUF."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path

from ggplug.convert.convert import DEFAULT_TYPE, convert
from ggplug.convert.projector import convert_projector, projector_type
from ggplug.convert.quantize import parse_type
from ggplug.errors import ModelError
from ggplug.formats.importance import read_importance
from ggplug.hub.locate import fetch_safetensors
from ggplug.hub.names import HubName, is_address, parse_name
from ggplug.models.mixes import MIXES


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SRC", help="a safetensors folder, or OWNER/MODEL[@REVISION] on the hub")
    add("out", metavar="OUT.gguf", help="the file to write")
    add("--type", "--outtype", help=f"{', '.join(MIXES)} ({DEFAULT_TYPE})")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--imatrix", metavar="FILE", help="an importance matrix, in either of llama.cpp's formats")
    add("--mmproj", action="store_true", help="write the projector for images instead (F16)")


def main(args: Namespace) -> None:
    source = Path(args.source)
    name = None if source.exists() else _hub_name(args.source)
    default = (name and name.quant) or ("F16" if args.mmproj else DEFAULT_TYPE)
    type_name = default if args.type is None else args.type
    importance = None if args.imatrix is None else read_importance(args.imatrix)
    write: Callable[..., None]
    # A wrong type should not cost a download.
    if args.mmproj:
        write, type_name = convert_projector, projector_type(type_name).name
    else:
        write = partial(convert, importance=importance)
        type_name = parse_type(type_name, importance is not None)
    folder = fetch_safetensors(args.source, progress=True) if name else source
    write(folder, args.out, type_name, name=name and name.repository, progress=True)


def _hub_name(text: str) -> HubName:
    is_name = text.partition("@")[0].count("/") == 1 and not text.startswith(".")
    if not is_address(text) and (Path(text).is_absolute() or not is_name):
        raise ModelError(f"{text}: no such folder; a name on the hub looks like OWNER/MODEL")
    return parse_name(text)
