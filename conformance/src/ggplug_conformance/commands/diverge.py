"""Runs a model on a device, and names the first node that strays from the reference."""

from argparse import ArgumentParser, Namespace
from contextlib import ExitStack, closing

import numpy as np

from ggplug._progress import progress_bar
from ggplug.cli import options
from ggplug.engine.attachments import read_attachments
from ggplug.engine.checks import require_integer
from ggplug.errors import InputError
from ggplug.graph import DType, Extent
from ggplug.models import StepSettings, build_step, open_checkpoint
from ggplug.models.kit.checkpoint import MAX_SIZE
from ggplug.models.kit.step import MICRO_BATCH, pages_for
from ggplug.terminal import note, printable
from ggplug_conformance.divergence import first_divergence, steps_of, texts_of

# A full micro-batch and a short one, since a device may go wrong only in its later rows.
RANDOM_TOKENS = MICRO_BATCH + 40


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-p", "--prompt", metavar="TEXT", help=f"by default, {RANDOM_TOKENS} random tokens")
    add("-n", "--decode", type=int, default=2, metavar="N", help="the last N tokens go singly (2)")
    options.add_model_arguments(parser)


def main(args: Namespace) -> int:
    require_integer("-n", args.decode, 0)
    file, settings, catalog = options.prepare(args)
    model = read_attachments(file, settings).attach(open_checkpoint(file))
    rng = np.random.default_rng(0)
    if args.prompt is None:
        tokens = rng.integers(model.vocabulary, size=RANDOM_TOKENS).tolist()
    else:
        from ggplug.tokenizer.tokenizer import Tokenizer

        tokens = Tokenizer(file.metadata).encode(args.prompt, add_bos=True, special=False)
    if not tokens or max(tokens) >= model.vocabulary:
        raise InputError("the prompt needs at least one token, and only ones that the model has")
    types = DType.parse(settings.cache_type_k), DType.parse(settings.cache_type_v)
    step = build_step(model, StepSettings(pages_for(len(tokens)), *types, 1, settings.most_tokens))
    choices = catalog.candidates(settings.device)
    with ExitStack() as owned:
        devices = {
            name: owned.enter_context(closing(choice.open())) for name, choice in choices.items()
        }
        most, outputs = (
            min(
                settings.most_tokens,
                *(own.limits.get(extent, MAX_SIZE) for own in devices.values()),
            )
            for extent in (Extent.TOKENS, Extent.OUTPUTS)
        )
        if step.pooling:
            runs = texts_of(step, tokens, min(most, model.context), outputs)
        else:
            runs = steps_of(step, tokens, args.decode, most, outputs)
        note(f"{len(tokens):,} tokens in {len(runs)} steps on {next(iter(choices))}")
        with progress_bar("Judging nodes", True) as report:
            verdict = first_divergence(runs, devices, rng, report)
    print(printable(verdict.text))
    return int(verdict.diverged)
