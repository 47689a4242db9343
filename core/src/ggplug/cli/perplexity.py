"""Measures perplexity, or KL divergence from a base run, as llama-perplexity does."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path

import numpy as np

from ggplug.cli import options
from ggplug.cli.files import read_text
from ggplug.engine.checks import require_integer
from ggplug.errors import InputError
from ggplug.measure.perplexity import (
    Divergence,
    Estimate,
    Report,
    cut_chunks,
    divergence,
    perplexity,
)
from ggplug.measure.perplexity_base import read_base
from ggplug.terminal import note

DEFAULT_CONTEXT = 512


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-f", "--file", help=f"the text, which is cut into chunks of -c tokens ({DEFAULT_CONTEXT})")
    add("--chunks", type=int, default=-1, metavar="N", help="the most chunks; -1 for all (-1)")
    add(
        *("--kl-divergence-base", "--save-all-logits"),
        type=Path,
        metavar="FILE",
        help="where to save the predictions, or with --kl-divergence to read them",
    )
    add("--kl-divergence", action="store_true", help="compare with the base, on its own text")
    options.add_model_arguments(parser)


def main(args: Namespace) -> None:
    most = None if args.chunks == -1 else args.chunks
    if most is not None:
        require_integer("--chunks", most, 1)
    if args.kl_divergence:
        _compare(args, most)
    else:
        _score(args, most)


def _score(args: Namespace, most: int | None) -> None:
    from ggplug.tokenizer.tokenizer import Tokenizer

    if args.file is None:
        raise InputError("perplexity needs a text; give -f FILE")
    text = read_text(args.file)
    context = DEFAULT_CONTEXT if args.context is None else args.context
    file, settings, catalog = options.prepare(args)
    tokenizer = Tokenizer(file.metadata)
    chunks = cut_chunks(tokenizer.encode(text), context, most, tokenizer.bos)
    with options.start(file, replace(settings, context=context), catalog) as runner:
        result = perplexity(runner, chunks, _progress("PPL", len(chunks)), args.kl_divergence_base)
    print(f"Final estimate: PPL = {result.value:.4f} +/- {result.error:.5f}")


def _compare(args: Namespace, most: int | None) -> None:
    if args.kl_divergence_base is None:
        raise InputError("--kl-divergence needs --kl-divergence-base FILE, from an earlier run")
    base = read_base(args.kl_divergence_base, most)
    count, context = base.chunks.shape
    if args.context not in (None, context):
        raise InputError(f"{base.path} was made with -c {context}; leave -c out, or make it again")
    if args.file is not None:
        note(f"note: the text comes from {base.path}, and -f is not read")
    file, settings, catalog = options.prepare(args)
    with options.start(file, replace(settings, context=context), catalog) as runner:
        _print_divergence(divergence(runner, base, _progress("KLD", count)))


def _progress(name: str, total: int) -> Report:
    return lambda done, estimate: note(f"[{done}/{total}] {name} {estimate.value:.4f}")


def _print_divergence(divergence: Divergence) -> None:
    ours = Estimate.of_mean(divergence.surprise).exp()
    change = np.exp(-divergence.surprise) - np.exp(-divergence.base_surprise)
    means = {
        "Mean PPL(Q)": ours,
        "Mean PPL(base)": Estimate.of_mean(divergence.base_surprise).exp(),
        "Mean PPL(Q)/PPL(base)": Estimate.of_mean(
            divergence.surprise - divergence.base_surprise
        ).exp(),
        "Mean KLD": Estimate.of_mean(divergence.kl),
        "Same top p, %": Estimate.of_mean(100.0 * divergence.same_top),
    }
    for name, mean in means.items():
        print(f"{name + ':':<23}{mean.value:11.6f} +/- {mean.error:.6f}")
    for name, rank in {"Median": 50, "99.0%": 99, "99.9%": 99.9, "Maximum": 100}.items():
        print(f"{name + ' KLD:':<23}{np.percentile(divergence.kl, rank):11.6f}")
    print(f"{'RMS change in p, %:':<23}{100 * np.sqrt(np.mean(change**2)):11.6f}")
    print(f"Final estimate: PPL = {ours.value:.4f} +/- {ours.error:.5f}")
