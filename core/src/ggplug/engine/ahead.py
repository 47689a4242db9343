"""Queues a step whose tokens the step before it is still drawing, so a device never waits for them.

The host draws the same tokens a step later. A reply that ends meanwhile has run one row too many.
"""

from collections.abc import Mapping

from ggplug.engine.batch import Chunk
from ggplug.engine.job import Job
from ggplug.engine.runner import Runner
from ggplug.errors import DeviceError
from ggplug.graph import Array, SampleRule

Chunks = Mapping[Job, Chunk]


def rules_for(chunks: Chunks, unread: int) -> list[SampleRule]:
    """How a device draws each job's next token, after `unread` that the host has yet to draw.

    Empty unless it can do so for all, since its tokens become the next step's rows as they stand.
    """
    rules = []
    for job, chunk in chunks.items():
        is_one_token = chunk.outputs == 1 and chunk.end == len(job.sequence.tokens) + unread
        if not (is_one_token and (rule := job.rule(unread))):
            return []
        rules.append(rule)
    return rules


def following(runner: Runner, chunks: Chunks) -> list[Chunk]:
    """A row for each token that these chunks are drawing, if the cache is ready for them all."""
    sequences = [job.sequence for job in chunks]
    if not runner.cache.fit(sequences, 1):
        return []
    # Another caller may have taken a sequence's pages, and LongRoPE recomputes one that gets long.
    short = runner.step.short_length
    if any(own.cached != len(own.tokens) or own.cached == short for own in sequences):
        return []
    return [Chunk(own, own.cached, own.cached + 1, 1) for own in sequences]


def commit(runner: Runner, chunks: Chunks, fed: Array) -> None:
    """Keeps the rows that ran on the `fed` tokens, now that the host has drawn its own."""
    for (job, chunk), token in zip(chunks.items(), fed.tolist(), strict=True):
        drawn = job.sequence.tokens[chunk.start :]  # Empty if the job failed or was cancelled.
        if drawn == [token]:
            runner.cache.commit(job.sequence, chunk.stop)
        elif drawn:
            job.end(DeviceError("the device drew a wrong token; try -dev cpu, and report this"))
