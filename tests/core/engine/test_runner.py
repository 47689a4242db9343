from random import Random
from types import SimpleNamespace

import numpy as np
import pytest

import ggplug
from ggplug.engine.scoring import score


def test_a_ragged_batch_gives_each_sequence_its_own_rows(model):
    runner, random = model._runner, Random(0)
    prompts = [random.choices(range(260), k=length) for length in (33, 1, 30)]
    counts = (33, 1, 2)
    expected = [model.logits(it)[-count:] for it, count in zip(prompts, counts, strict=True)]
    outputs = dict(zip(map(runner.start, prompts), counts, strict=True))
    rows = score(runner, outputs, [runner.step.logits])[runner.step.logits]
    np.testing.assert_allclose(rows, np.concatenate(expected), atol=1e-2)


def test_a_batch_that_cannot_fit_is_refused(model):
    runner = model._runner
    with pytest.raises(ggplug.InputError, match=r"192 positions.*holds 128"):
        score(runner, {runner.start([1] * 65): 1, runner.start([2] * 65): 1}, [])


def test_a_prompts_micro_batches_are_queued_before_they_are_awaited(model, monkeypatch):
    runner, events = model._runner, []
    run = runner.program.run

    def queued(*arguments):
        events.append("queue")
        outputs = run(*arguments).result()
        return SimpleNamespace(result=lambda: events.append("wait") or outputs)

    monkeypatch.setattr(runner.program, "run", queued)
    model.logits(range(96), last_only=True)
    assert events == ["queue", "queue", "wait", "queue", "wait", "queue", "wait", "wait"]
