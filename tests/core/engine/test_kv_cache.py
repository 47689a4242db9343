from collections import Counter
from random import Random

import numpy as np
import pytest

from ggplug.engine.scoring import score
from support.stateful_model import KINDS, stateful_runner

TOKENS = Random(0).choices(range(256), k=400)


def last_logits(runner, *sequences):
    return score(runner, dict.fromkeys(sequences, 1), [runner.step.logits])[runner.step.logits]


def assert_as_from_a_cold_cache(cold, sequence, logits):
    cold.cache.clear()
    np.testing.assert_allclose(logits, last_logits(cold, cold.start(sequence.tokens))[0], atol=2e-6)


def assert_books_balance(cache):
    holders = list(cache._sequences)
    held = [[page for it in holders for page in it.runs[i].pages] for i in range(len(cache.pools))]
    slots = [it.slot for it in holders if it.slot is not None]
    for stock, numbers in zip([*cache.pools, cache.slots], [*held, slots], strict=True):
        assert Counter(numbers) == {i: count for i, count in enumerate(stock.holders) if count}
        assert stock.free == stock.size - len(set(numbers))
        assert len(stock.holders) <= stock.size


@pytest.mark.parametrize("kind", KINDS)
def test_any_history_gives_the_logits_of_a_cold_cache(kind):
    runner, random = stateful_runner(kind, pages=15), Random(kind)
    cold = stateful_runner(kind, pages=15, sequences=15, micro_batch=160)
    assert len(runner.step.pools) == {"windows": 3, "coarse": 2, "everything": 3}.get(kind, 1)
    live, past, reused = [], [TOKENS[:100]], 0

    def some_tokens(most):
        return random.choices(range(256), k=random.randint(1, most))

    for _ in range(60):
        if len(live) < 5 and random.random() < 0.6:
            old = random.choice(past[-4:])
            kept = random.choice([len(old), len(old) - 1, random.randint(0, len(old))])
            live.append(runner.start((old[:kept] + some_tokens(40))[:160]))
            reused += live[-1].cached
            live[-1].snapshots.add(32 * random.randint(1, 4))
        batch = random.sample(live, min(len(live), random.randint(1, 3)))
        for sequence in batch:
            if len(sequence.tokens) > 150 or random.random() < 0.1:
                del sequence.tokens[random.randrange(len(sequence.tokens)) :]
                sequence.cached = min(sequence.cached, len(sequence.tokens))
            sequence.tokens += some_tokens(random.choice([1, 9]))
        for sequence, logits in zip(batch, last_logits(runner, *batch), strict=True):
            assert_as_from_a_cold_cache(cold, sequence, logits)
            if random.random() < 0.3:
                past.append(list(sequence.tokens))
                live.remove(sequence)
                sequence.release()
        assert_books_balance(runner.cache)
    assert reused > 150
    for sequence in live:
        sequence.release()
    assert runner.cache.in_use == 0
    last_logits(runner, runner.start([259] * runner.context))


@pytest.mark.parametrize("kind", KINDS)
def test_a_sequence_goes_on_from_the_end_of_a_released_one(kind):
    runner = stateful_runner(kind)
    first = runner.start(TOKENS[:150])
    last_logits(runner, first)
    first.release()
    assert runner.start(TOKENS[:160]).cached == 150


@pytest.mark.parametrize("kind", KINDS)
def test_the_third_prompt_with_a_common_start_reuses_it(kind):
    runner = stateful_runner(kind, pages=32)
    for ending in range(3):
        sequence = runner.start(TOKENS[:200] + [ending] * 100)
        reused = sequence.cached
        last_logits(runner, sequence)
        sequence.release()
    assert reused == 192


def test_running_sequences_share_their_full_pages():
    runner = stateful_runner("full")
    for reused in (0, 96, 96):
        sequence = runner.start(TOKENS[:100])
        assert sequence.cached == reused
        last_logits(runner, sequence)
    assert runner.cache.in_use == 3 + 3


def test_a_released_sequence_loses_its_last_pages_first():
    runner = stateful_runner("full")
    for tokens in (TOKENS, TOKENS[:160][::-1], TOKENS):
        sequence = runner.start(tokens)
        reused = sequence.cached
        last_logits(runner, sequence)
        sequence.release()
    assert reused == 512 - 160


def test_a_window_holds_only_its_own_pages():
    runner = stateful_runner("windows")
    sequence = runner.start(TOKENS)
    last_logits(runner, sequence)
    assert [len(it.pages) for it in sequence.runs] == [13, 1, 2]
