"""Shows a model's metadata and tensors."""

import json
from argparse import ArgumentParser, Namespace
from collections import Counter
from math import isfinite, prod
from typing import Any

import numpy as np

from ggplug.cli import options
from ggplug.formats.gguf_reader import GgufFile
from ggplug.terminal import print_columns

_SHOWN_ITEMS = 5
_SHOWN_CHARACTERS = 100


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print all of it, as JSON")
    options.add_source_arguments(parser)


def main(args: Namespace) -> None:
    file = options.read_as_stored(args)
    if args.json:
        print(json.dumps(_as_json(file)))
        return
    weights = file.weights.values()
    types = Counter(weight.dtype.name for weight in weights).most_common()
    print_columns(
        [
            *(["file", str(path)] for path in file.paths),
            ["GGUF version", str(file.version)],
            ["parameters", f"{sum(prod(weight.shape) for weight in weights):,}"],
            ["weight bytes", f"{sum(weight.nbytes for weight in weights):,}"],
            ["tensors", ", ".join(f"{count} {name}" for name, count in types) or "none"],
        ]
    )
    print()
    print_columns([[key, _abridged(value)] for key, value in file.metadata.items()])
    print()
    print_columns(
        [
            [weight.name, weight.dtype.name, str(weight.shape), f"{weight.nbytes:,}"]
            for weight in weights
        ]
    )


def _as_json(file: GgufFile) -> dict[str, Any]:
    return {
        "files": [str(path) for path in file.paths],
        "version": file.version,
        "metadata": {key: _plain(value) for key, value in file.metadata.items()},
        "tensors": [
            {
                "name": weight.name,
                "type": weight.dtype.name,
                "shape": weight.shape,
                "bytes": weight.nbytes,
            }
            for weight in file.weights.values()
        ],
    }


def _plain(value: Any) -> Any:
    """As JSON can hold it, which has no NaN or infinity."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, float) and not isfinite(value) else value


def _abridged(value: Any) -> str:
    if isinstance(value, list | np.ndarray):
        items = [_abridged(item) for item in _plain(value[:_SHOWN_ITEMS])]
        more = [f"... {len(value):,} in all"] if len(value) > _SHOWN_ITEMS else []
        return f"[{', '.join(items + more)}]"
    if isinstance(value, str):
        return repr(value[:_SHOWN_CHARACTERS]) + ("..." if len(value) > _SHOWN_CHARACTERS else "")
    return f"{value:.7g}" if isinstance(value, float) else str(value)
