"""How long a draft is, and where lookup finds it."""

from functools import partial
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest

import ggplug
from ggplug.engine.kv_cache import CacheKey, Sequence
from ggplug.engine.speculation import lookup
from ggplug.engine.speculation.costs import StepCosts
from ggplug.engine.speculation.drafter import Draft
from support.speculating import PROMPTS, Guesser, eager, outcomes, small, texts_of

load = partial(ggplug.load, threads=1)
TEXT = Random(0).sample(range(1000), 300)


def draft_of(tokens, scope=None):
    sequence = Sequence(list(tokens), key=CacheKey(scope))
    draft = Draft(
        SimpleNamespace(sequence=sequence, tokens_left=99, prompt_tokens=0, shares_cache=True)
    )
    draft.restart()
    return draft


def next_token(drafter, draft):
    (guess,) = drafter.guess([draft])
    return guess and guess.token


def test_the_longest_match_wins_over_the_latest():
    draft = draft_of([1, 2, 3, 4, 5, 9, 3, 4, 6, 1, 2, 3, 4])
    assert next_token(lookup.Lookup(across_replies=False), draft) == 5


def test_copying_goes_on_from_the_same_place_after_an_edit():
    drafter, draft = (
        lookup.Lookup(across_replies=False),
        draft_of([*TEXT, 1000, TEXT[21], 1001, *TEXT[:20]]),
    )
    assert next_token(drafter, draft) == TEXT[20]
    draft.generation.sequence.tokens += [1002, 1003, TEXT[21]]
    draft.restart()
    assert next_token(drafter, draft) == TEXT[22]


def test_the_index_is_bounded_and_keeps_the_latest():
    drafter, random = lookup.Lookup(across_replies=True), Random(0)
    for scope in range(lookup.MAX_SCOPES + 3):
        drafter.forget(draft_of(random.choices(range(1000), k=50), scope))
    drafter.forget(draft_of([*random.choices(range(1000), k=3 * lookup.SCOPE_TOKENS), *TEXT], 5))
    assert len(drafter._scopes) == lookup.MAX_SCOPES
    assert len(drafter._scopes[5].text) <= lookup.SCOPE_TOKENS
    assert next_token(drafter, draft_of(TEXT[:9], 5)) == TEXT[9]
    assert len(lookup._Index([], 10**9)._table) == 2**20


def accepted(model, **options):
    options = {"temperature": 5, "top_k": 0, "top_p": 1, "min_p": 0, "max_tokens": 30} | options
    return outcomes(model, [[97, 98]], **options)[2]


def test_earlier_replies_count_only_in_their_own_scope(tiny_model):
    with load(tiny_model, device="cpu") as model:
        eager(model)
        first = accepted(model, cache_salt="a")
        assert accepted(model, cache_salt="b") == first < 5
        assert accepted(model, cache_salt="a", cache_prompt=False) == first
        assert accepted(model, cache_salt="a") > 20


def test_where_rounding_depends_on_the_batch_a_lone_reply_repeats_exactly(tmp_path, monkeypatch):
    path = small(tmp_path, "qwen35", head=True)
    with load(path, device="reference", draft=path, micro_batch=16) as model:
        speculator = model._driver._loop._speculator
        for drafter in speculator.drafters:
            drafter.cost = min(drafter.cost, 0.01)
        run = partial(outcomes, model, PROMPTS[:1], cache_prompt=False, temperature=0.1)
        first = run()
        outcomes(model, max_tokens=9)
        monkeypatch.setattr(
            "time.perf_counter", iter(np.cumsum(Random(0).choices(range(1, 99), k=10**5))).__next__
        )
        assert run() == first
        assert first[2] > 0


@pytest.mark.parametrize(
    ("by_rows", "low", "high"),
    [(lambda n: 36 + 38 * n, 1, 2.5), (lambda n: max(42, 6.5 * n), 5, 12)],
)
def test_the_cost_of_a_row_is_learnt_in_spite_of_noise_and_drift(tiny_model, by_rows, low, high):
    with load(tiny_model, device="cpu") as model:
        costs, random = StepCosts(model._runner.step.graph, 128, 4), Random(0)
    for step in range(60):
        rows = random.choice([1, 1, 2, 4, 9, 16])
        noise = random.lognormvariate(0, 0.1) * (8 if step % 11 == 0 else 1)
        costs.observe(rows, by_rows(rows) * noise * (1 + step / 30))
    assert low < 128 / costs.by_rows[128] < high


def test_a_row_costs_more_in_a_mixture(tmp_path):
    def second_row(architecture):
        with load(small(tmp_path, architecture), device="cpu") as model:
            return StepCosts(model._runner.step.graph, 128, 64).by_rows[2]

    assert second_row("qwen3") < 1.01 < 1.1 < second_row("qwen3moe")


@pytest.fixture
def untimed(tiny_model):
    """Gives the counts of drafted and accepted tokens, on a device with the usual knee."""

    def counts(prompts, right, **settings):
        with load(tiny_model, device="reference", sequences=32, context=4096, **settings) as model:
            speculator = model._driver._loop._speculator
            speculator.drafters = []
            texts = texts_of(
                outcomes(model, prompts, max_tokens=100 if len(prompts) == 1 else 12)[0], prompts
            )
            guesser = Guesser(texts, right)
            guess = guesser.guess
            guesser.guess = lambda drafts: [
                it._replace(confidence=0.8, kind=0) for it in guess(drafts)
            ]
            speculator.drafters = [guesser]
            return outcomes(model, prompts, max_tokens=100 if len(prompts) == 1 else 12)[1:]

    return counts


def test_drafts_grow_when_they_are_right_and_stop_when_they_are_wrong(untimed):
    assert untimed(PROMPTS[:1], right=1)[1] > 75
    assert untimed(PROMPTS[:1], right=0)[0] < 50


def test_a_full_batch_drafts_nothing(untimed):
    assert untimed([[97, it] for it in range(32)], right=1)[0] == 0


def test_the_users_limits_hold(untimed):
    assert 45 <= untimed(PROMPTS[:1], right=1, draft_max=1)[0] <= 50
    assert untimed(PROMPTS[:1], right=0, draft_min_confidence=0.9)[0] == 0
