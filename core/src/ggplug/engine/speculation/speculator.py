"""Grows each reply's draft from its drafters' guesses, as far as the rows pay for themselves."""

import time
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate
from math import inf

from ggplug.engine import kv_cache
from ggplug.engine.batch import Chunk
from ggplug.engine.generation import Generation
from ggplug.engine.job import Job
from ggplug.engine.runner import Runner
from ggplug.engine.speculation.costs import GPU_KNEE, OTHER_KNEE, StepCosts
from ggplug.engine.speculation.drafter import Draft, Drafter, Guess
from ggplug.engine.speculation.forced import Forced
from ggplug.engine.speculation.lookup import Lookup
from ggplug.engine.speculation.models import DraftModel, PredictionHead
from ggplug.engine.speculation.trust import Trust, combined
from ggplug.graph import Array, Extent, Tensor
from ggplug.models.kit.step import PAGE_SIZE, pages_for

# A batch in which a row must be likelier than this to pay is bound by arithmetic already.
HIGHEST_PRICE = 0.9
# A costly drafter that does not seem to pay is still asked this often, since a reply can change.
RETRY_STEPS = 16
COST_MEMORY = 0.9
FEW_ROWS = 4


class _Draft(Draft):
    def __init__(self, generation: Generation) -> None:
        super().__init__(generation)
        self.trust = Trust()
        self.steps = 0
        self.chances: list[float] = []
        """For each guess, that it and all before it are right."""
        self.opinions: list[list[Guess]] = []
        """For each position, the guess that was taken, and then those that it was combined from."""

    @property
    def chance(self) -> float:
        return self.chances[-1] if self.chances else 1.0

    def restart(self) -> None:
        super().restart()
        self.steps, self.chances, self.opinions = self.steps + 1, [], []


class Speculator:
    """A price is the chance that a drafted token needs, to be worth the row that verifies it."""

    def __init__(self, runner: Runner, drafters: Sequence[Drafter] | None = None) -> None:
        """`drafters` go from the cheapest to the dearest. By default they are the runner's."""
        assert runner.speculation
        self._runner, self._settings = runner, runner.speculation
        # Where a step's rounding depends on its rows, a seeded reply would not repeat otherwise.
        self._is_timed = all(device.batch_invariant for device in runner.devices.values())
        self.drafters = self._own_drafters() if drafters is None else drafters
        self.wanted = [tensor for drafter in self.drafters for tensor in drafter.wanted]
        self.needs_every_token = any(drafter.cost or drafter.wanted for drafter in self.drafters)
        """Whether a drafter runs a graph of its own between steps, so that none can run ahead."""
        knee = GPU_KNEE if self._settings.is_on_gpu else OTHER_KNEE
        self._most_rows = runner.program.plan.limits[Extent.OUTPUTS]
        self._costs = StepCosts(runner.step.graph, self._most_rows, knee)
        # A recurrent model needs a spare slot for each drafted token of a step.
        steps = [own.step for own in (runner, self._settings.draft) if own and own.step.slots]
        self._most_drafted = min([self._most_rows, *(step.settings.draft_slots for step in steps)])
        self._row_seconds = 0.0
        self._drafts: dict[Generation, _Draft] = {}

    def extended(self, batch: list[Chunk], jobs: Mapping[kv_cache.Sequence, Job]) -> list[Chunk]:
        """The batch with drafts, if all the admitted `jobs` are in it, and decode."""
        self._forget_finished()
        generations = [
            job for job in jobs.values() if isinstance(job, Generation) and job.is_decoding
        ]
        if not 0 < len(batch) == len(generations) == len(jobs):
            return batch
        rows = len(batch)
        room = min(self._most_rows - rows, self._most_drafted)
        if room < 1 or (price := self._price(rows, room)) > HIGHEST_PRICE:
            return batch
        drafts = [self._draft(generation) for generation in generations]
        drafting_cost = self._grow(drafts, room, price, rows / self._costs.by_rows[rows])
        lengths = self._best_lengths(drafts, drafting_cost)
        return [
            chunk._replace(outputs=1 + length, draft=draft.tokens[:length]) if length else chunk
            for chunk, draft, length in zip(batch, drafts, lengths, strict=True)
        ]

    def would_draft(self, batch: list[Chunk], jobs: Mapping[kv_cache.Sequence, Job]) -> bool:
        """For a batch that was queued before its tokens were known. Trust still learns from it."""
        return any(chunk.draft for chunk in self.extended(batch, jobs))

    def verified(self, generation: Job, outputs: Mapping[Tensor, Array], row: int) -> None:
        """The generation has new tokens, the last of which came from that row."""
        assert isinstance(generation, Generation)
        draft = self._draft(generation)
        new = generation.sequence.tokens[draft.known :] if draft.opinions else ()
        for guesses, token in zip(draft.opinions, new, strict=False):
            draft.trust.learn(guesses, token)
            if guesses[0].token != token:
                break
        draft.opinions = []
        for drafter in self.drafters:
            drafter.verified(draft, outputs, row)

    def timed(self, batch: Collection[Chunk], seconds: float) -> None:
        if not self._is_timed:
            return
        rows = sum(chunk.end - chunk.start for chunk in batch)
        if rows == sum(chunk.outputs for chunk in batch) and seconds > 0:
            self._costs.observe(rows, seconds)
            self._row_seconds = seconds / self._costs.by_rows[rows]
        else:
            self._costs.pause()

    def _forget_finished(self) -> None:
        for generation in [own for own in self._drafts if not own.needs_steps]:
            draft = self._drafts.pop(generation)
            for drafter in self.drafters:
                drafter.forget(draft)

    def clear(self) -> None:
        self._drafts = {}
        for drafter in self.drafters:
            drafter.clear()

    def _own_drafters(self) -> list[Drafter]:
        runner, drafters = self._runner, list[Drafter]()
        if self._settings.lookup:
            drafters += [Forced(), Lookup(across_replies=self._is_timed)]
        if "head" in runner.step.others:
            drafters.append(PredictionHead(runner))
        if self._settings.draft:
            drafters.append(DraftModel(runner, self._settings.draft))
        return drafters

    def _draft(self, generation: Generation) -> _Draft:
        if generation not in self._drafts:
            self._drafts[generation] = _Draft(generation)
        return self._drafts[generation]

    def _price(self, rows: int, room: int) -> float:
        """The tokens that plain decoding gives in the time of one more row."""
        costs = self._costs.by_rows
        # In a mixture, each further row reads fewer new experts, so a few may pay where one won't.
        per_row = min(
            (costs[rows + more] - costs[rows]) / more for more in (1, min(FEW_ROWS, room))
        )
        return per_row * rows / costs[rows]

    def _best_lengths(self, drafts: list[_Draft], drafting_cost: float) -> list[int]:
        """Takes the likeliest guesses of all the drafts, for the most expected tokens per cost."""
        chances = sorted((chance for draft in drafts for chance in draft.chances), reverse=True)
        tokens = list(accumulate(chances, initial=float(len(drafts))))
        costs = self._costs.by_rows[len(drafts) :]
        count = max(range(len(tokens)), key=lambda n: tokens[n] / (costs[n] + drafting_cost))
        least_chance = chances[count - 1] if count else inf
        return [sum(chance >= least_chance for chance in draft.chances) for draft in drafts]

    def _grow(self, drafts: list[_Draft], room: int, price: float, rate: float) -> float:
        """Adds a token to each draft in each round. Returns what the drafters have cost.

        `rate` is the tokens that plain decoding gives for a cost of 1.
        """
        runner, spent = self._runner, 0.0
        sequences = {draft.generation.sequence for draft in drafts}
        is_roomy = runner.cache.fit(sequences, self._settings.most_tokens)
        for draft in drafts:
            draft.restart()
        ends = {draft: self._longest(draft, is_roomy) for draft in drafts}
        while drafts := [own for own in drafts if len(own.text) < ends[own]][:room]:
            if runner.step.others:  # A head writes in the model's pages.
                for draft in drafts:
                    runner.cache.give_pages(draft.generation.sequence, len(draft.text), sequences)
            opinions: dict[_Draft, list[Guess]] = {draft: [] for draft in drafts}
            for drafter in self.drafters:
                spent += self._ask(drafter, opinions, price, rate)
            drafts = []
            for draft, guesses in opinions.items():
                if not guesses:
                    continue
                draft.opinions.append(guesses)
                chance = draft.chance * guesses[0].confidence
                if chance > price and guesses[0].confidence >= self._settings.least_confidence:
                    draft.text.append(guesses[0].token)
                    draft.chances.append(chance)
                    drafts.append(draft)
            room -= len(drafts)
        return spent

    def _longest(self, draft: Draft, is_roomy: bool) -> int:
        """The most tokens that its text may have. The last row gives one more."""
        known, short = draft.known, self._runner.step.short_length
        end = known + min(self._settings.most_tokens, draft.generation.tokens_left - 1)
        if not is_roomy:
            end = min(end, pages_for(known) * PAGE_SIZE)
        return int(min(end, short)) if known <= short else end

    def _ask(
        self, drafter: Drafter, opinions: dict[_Draft, list[Guess]], price: float, rate: float
    ) -> float:
        """Adds its guesses to the `opinions`, where they are worth its cost. Returns that."""
        asked = list(opinions)
        if drafter.cost:
            gains = {own: _gain(drafter, own, opinions[own], price) for own in asked}
            asked = [own for own in asked if gains[own] > 0 or _is_retried(own)]
            if sum(gains.values()) < rate * drafter.cost and not any(map(_is_retried, asked)):
                return 0.0
        started = time.perf_counter()
        for draft, guess in zip(asked, drafter.guess(asked), strict=True):
            if guess and 0 <= guess.token < self._runner.vocabulary:
                guess, guesses = draft.trust.corrected(guess, drafter), opinions[draft]
                if drafter.cost:
                    draft.trust.recent(drafter).append(guess.confidence)
                if guesses:
                    guesses.insert(0, draft.trust.corrected(combined(guesses[0], guess)))
                guesses.append(guess)
        if drafter.cost and self._row_seconds:
            # A call that has caught up on a prompt says nothing of the next.
            measured = min((time.perf_counter() - started) / self._row_seconds, 2 * drafter.cost)
            drafter.cost = COST_MEMORY * drafter.cost + (1 - COST_MEMORY) * measured
        return drafter.cost


def _gain(drafter: Drafter, draft: _Draft, guesses: list[Guess], price: float) -> float:
    """The tokens that asking it would add to those of the cheaper drafters, going by its past."""
    cheaper, recent = guesses[0].confidence if guesses else 0.0, draft.trust.recent(drafter)
    floor = max(draft.chance * cheaper, price)
    return sum(max(draft.chance * own - floor, 0) for own in recent) / len(recent)


def _is_retried(draft: _Draft) -> bool:
    return not draft.chances and draft.steps % RETRY_STEPS == 0
