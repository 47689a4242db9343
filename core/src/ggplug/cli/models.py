"""Lists the models on this machine, which -m takes by name."""

import json
from argparse import ArgumentParser, Namespace

from ggplug.hub.ledger import unfinished_downloads
from ggplug.hub.library import list_models
from ggplug.terminal import note, print_columns, size


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print a JSON list, with the paths")


def main(args: Namespace) -> None:
    models = list_models()
    if args.json:
        described = [
            {
                "name": model.name,
                "type": model.type,
                "size": model.nbytes,
                "owner": model.owner,
                "path": str(model.path),
                "mmproj": model.projector and str(model.projector),
            }
            for model in models
        ]
        print(json.dumps(described, indent=2))
    elif models:
        rows = ([model.name, str(model.type), size(model.nbytes), model.owner] for model in models)
        print_columns([["name", "type", "size", "owner"], *rows])
    else:
        note("note: there are no models yet; `ggplug pull OWNER/MODEL` fetches one")
    for name, nbytes in unfinished_downloads():
        note(f"note: {name} has {size(nbytes)} of a download, which pull resumes and rm frees")
