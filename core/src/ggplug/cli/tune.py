"""Measures a device's choices of kernel, and stores them for later runs.

The choices are for one model's shapes and types, or without a model for those of `ggplug synth`.
"""

from argparse import ArgumentParser, Namespace

from ggplug.cli import options
from ggplug.engine.attachments import read_attachments
from ggplug.measure.tune import fileless_model, tune
from ggplug.models import open_checkpoint
from ggplug.terminal import note, printable
from ggplug.tools.synth import SHAPES


def add_arguments(parser: ArgumentParser) -> None:
    options.add_model_arguments(parser, required=False)


def main(args: Namespace) -> None:
    if args.model or args.hf_repo:
        file, settings, catalog = options.prepare(args)
        models = [read_attachments(file, settings).attach(open_checkpoint(file))]
    else:
        settings, catalog = options.settings(args), options.catalog(args)
        models = [fileless_model(shape) for shape in SHAPES.values()]
    for name, path in tune(models, settings, catalog, note):
        print(printable(f"{name}: saved in {path}" if path else f"{name} has nothing to tune"))
