"""Perplexity by llama-perplexity's method, and KL divergence against a saved run.

The text is cut into chunks of one context. Each runs from an empty cache, with BOS in place of its
first token if the model wants one, and the predictions made in its second half are scored.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ggplug.engine.checks import require_integer
from ggplug.engine.runner import Runner
from ggplug.engine.scoring import score
from ggplug.errors import InputError
from ggplug.graph import Array, Extent
from ggplug.measure.perplexity_base import Base, scored_positions, writing_base

Report = Callable[[int, "Estimate"], None]
"""Told the number of chunks done, and the estimate so far."""


@dataclass(frozen=True)
class Estimate:
    value: float
    error: float

    @classmethod
    def of_mean(cls, samples: Array) -> "Estimate":
        values = samples.astype(np.float64)
        return cls(float(values.mean()), float(values.std() / max(len(values) - 1, 1) ** 0.5))

    def exp(self) -> "Estimate":
        with np.errstate(over="ignore"):
            value = float(np.exp(self.value))
        return Estimate(value, value * self.error)


@dataclass(frozen=True)
class Divergence:
    """How a model differs from the base. The arrays have one value for each scored token."""

    surprise: Array
    """−ln p of the token that the text has."""
    base_surprise: Array
    kl: Array
    same_top: Array


def cut_chunks(tokens: Sequence[int], context: int, most: int | None, bos: int | None) -> Array:
    """The first `most` whole chunks of the tokens, one a row."""
    require_integer("the context (-c)", context, 3)
    if len(tokens) < 2 * context:
        raise InputError(
            f"the text has {len(tokens):,} tokens, and a context of {context:,} needs "
            f"{2 * context:,}; give a longer text or a smaller -c"
        )
    chunks = np.array(tokens[: len(tokens) // context * context], np.int32).reshape(-1, context)
    if bos is not None:
        chunks[:, 0] = bos
    return chunks[:most]


def perplexity(
    runner: Runner, chunks: Array, report: Report | None = None, save: Path | None = None
) -> Estimate:
    """With `save`, also writes a base file for `divergence`."""
    surprises = []
    with ExitStack() as stack:
        write = save and stack.enter_context(writing_base(save, chunks, runner.vocabulary))
        for done, chunk in enumerate(chunks, 1):
            for log_probs, surprise in _predictions(runner, chunk):
                surprises.append(surprise)
                if write:
                    write(log_probs, surprise)
            estimate = Estimate.of_mean(np.concatenate(surprises)).exp()
            if report:
                report(done, estimate)
    return estimate


def divergence(runner: Runner, base: Base, report: Report | None = None) -> Divergence:
    """Runs the base's own chunks. `report` is told the mean KL divergence."""
    if base.vocabulary != runner.vocabulary:
        raise InputError(
            f"{base.path} was made with a vocabulary of {base.vocabulary:,} tokens, and this model "
            f"has {runner.vocabulary:,}; compare two forms of one model"
        )
    blocks, row = [], 0
    for done, chunk in enumerate(base.chunks, 1):
        for log_probs, surprise in _predictions(runner, chunk):
            base_log_probs, base_surprise = base.read(row, len(surprise))
            kl = (np.exp(base_log_probs) * (base_log_probs - log_probs)).sum(axis=1)
            same_top = base_log_probs.argmax(axis=1) == log_probs.argmax(axis=1)
            blocks.append((surprise, base_surprise, kl, same_top))
            row += len(surprise)
        result = Divergence(*map(np.concatenate, zip(*blocks, strict=True)))
        if report:
            report(done, Estimate.of_mean(result.kl))
    return result


def _predictions(runner: Runner, chunk: Array) -> Iterator[tuple[Array, Array]]:
    """ln p of every token, and −ln p of the right one, a few positions at a time."""
    step, scored = runner.step, scored_positions(len(chunk))
    most_rows = runner.program.plan.limits[Extent.OUTPUTS]
    sequence = runner.start(chunk[: scored.start].tolist())
    try:
        for start in scored[::most_rows]:
            stop = min(start + most_rows, scored.stop)
            sequence.tokens += chunk[start:stop].tolist()
            outputs = score(runner, {sequence: stop - start}, (step.logits, step.log_sum_exp))
            log_probs = outputs[step.logits] - outputs[step.log_sum_exp]
            yield log_probs, -log_probs[np.arange(stop - start), chunk[start + 1 : stop + 1]]
    finally:
        sequence.release()
