from random import Random

import numpy as np
import pytest

import ggplug
from ggplug.engine.pages import PagePool


def test_a_ragged_batch_gives_each_sequence_its_own_rows(model):
    runner, random = model._runner, Random(0)
    prompts = [random.choices(range(260), k=length) for length in (33, 1, 30)]
    counts = (33, 1, 2)
    expected = [model.logits(it)[-count:] for it, count in zip(prompts, counts, strict=True)]
    outputs = dict(zip(map(runner.start, prompts), counts, strict=True))
    rows = runner.advance(outputs, [runner.step.logits])[runner.step.logits]
    np.testing.assert_allclose(rows, np.concatenate(expected), atol=1e-2)


def test_a_batch_that_cannot_fit_is_refused(model):
    runner = model._runner
    with pytest.raises(ggplug.InputError, match=r"192 positions.*holds 128"):
        runner.advance({runner.start([1] * 65): 1, runner.start([2] * 65): 1}, [])


def test_no_page_is_ever_shared_or_lost():
    pool, random, live = PagePool(6), Random(0), []
    for _ in range(3000):
        if len(live) < 4 and random.random() < 0.3:
            live.append(pool.start([0] * random.randrange(60) + [random.randrange(3)]))
        elif live and random.random() < 0.2:
            live.pop(random.randrange(len(live))).release()
        elif live:
            sequence = random.choice(live)
            sequence.tokens += [1] * min(random.randrange(20), 192 - len(sequence.tokens))
            pool.reserve([sequence])
            sequence.cached = len(sequence.tokens)
        pages = [page for it in live for page in it.pages]
        assert len(set(pages)) == len(pages) == pool.in_use
        assert all(it.cached <= 32 * len(it.pages) for it in live)
    whole = pool.start([2] * 192)
    pool.reserve([whole])
    assert sorted(whole.pages) == list(range(6))
