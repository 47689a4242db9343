"""Guesses with a smaller model, or with the model's own prediction head."""

from collections.abc import Collection, Mapping, Sequence
from math import exp, isfinite

import numpy as np

from ggplug.engine import kv_cache
from ggplug.engine.batch import Chunk, row_inputs
from ggplug.engine.generation import prompt_sequence
from ggplug.engine.runner import Runner
from ggplug.engine.speculation.costs import bytes_read
from ggplug.engine.speculation.drafter import Draft, Drafter, Guess
from ggplug.graph import Array, Extent, Graph, Tensor, ops
from ggplug.models.kit.step import MAX_DRAFT, PAGE_SIZE, POSITIONS, ROPE_POSITIONS, NamedGraph

# Starting a step, as a share of one of the model's.
OVERHEAD = 0.03
# A model agrees with a guess more often than the guess's own probability says.
LEAST_CONFIDENCE, MOST_CONFIDENCE, KINDS = 0.1, 0.99, 4
# So many new tokens go in the step of a guess. With the longest draft, they fill one page.
CATCH_UP_TOKENS = PAGE_SIZE - 1 - MAX_DRAFT


class DraftModel(Drafter):
    """Each reply has a second sequence in the draft model's cache, without its last token.

    That token and the guesses are reserved, and committed as far as the reply agrees.
    """

    def __init__(self, model: Runner, draft: Runner) -> None:
        self._runner = draft
        self._most_rows = draft.step.limits[Extent.TOKENS]
        self.cost = _cost(draft.step.graph, model)
        self._sequences: dict[Draft, kv_cache.Sequence] = {}
        self._uncommitted: dict[Draft, list[int]] = {}

    def guess(self, drafts: Sequence[Draft]) -> list[Guess | None]:
        runner, step = self._runner, self._runner.step
        admitted, spared = self._admit(drafts)
        self._catch_up(admitted, spared)
        if not (batch := self._batch(admitted)):
            return [None] * len(drafts)
        outputs = runner.queue(batch, (step.top_ids, step.top_logits), spared).result()
        owners = (admitted[chunk.sequence] for chunk in batch)
        found = dict(zip(owners, _guesses(step.main, outputs), strict=True))
        return [found.get(draft) for draft in drafts]

    def verified(self, draft: Draft, outputs: Mapping[Tensor, Array], row: int) -> None:
        if not (sequence := self._sequences.get(draft)):
            return
        end = len(sequence.tokens)
        new = draft.generation.sequence.tokens[end:-1]
        sequence.tokens += self._own(new)
        for ran, token in zip(self._uncommitted.pop(draft, ()), new, strict=False):
            if ran != token:
                break
            end += 1
        self._runner.cache.commit(sequence, end)
        self._runner.cache.drop_if_stale(sequence)

    def forget(self, draft: Draft) -> None:
        if sequence := self._sequences.pop(draft, None):
            sequence.release()

    def clear(self) -> None:
        self._sequences, self._uncommitted = {}, {}
        self._runner.cache.clear()

    def _admit(
        self, drafts: Sequence[Draft]
    ) -> tuple[dict[kv_cache.Sequence, Draft], set[kv_cache.Sequence]]:
        """Those that fit in the cache, and all the sequences that must keep their pages."""
        cache, more = self._runner.cache, len(drafts[0].tokens) + 1
        own = {self._sequence(draft): draft for draft in drafts}
        admitted = {sequence: own[sequence] for sequence in own if cache.fit([sequence], more)}
        drafting = {sequence for sequence in self._sequences.values() if sequence.reserved}
        while admitted and not cache.fit({*admitted, *drafting}, more):
            admitted.popitem()
        return admitted, {*admitted, *drafting}

    def _catch_up(
        self, sequences: Collection[kv_cache.Sequence], spared: Collection[kv_cache.Sequence]
    ) -> None:
        """Runs prompts, and long runs of tokens that other drafters have guessed."""
        runner = self._runner
        while behind := {own: 0 for own in sequences if self._is_behind(own)}:
            runner.queue(runner.micro_batch(behind, self._most_rows), (), spared).result()
            # Other replies must not wait for all of a long prompt. A lone one holds up no other,
            # and its drafts must not depend on what earlier requests have left in the cache.
            if len(self._sequences) > 1:
                break

    def _is_behind(self, sequence: kv_cache.Sequence) -> bool:
        return len(sequence.tokens) - sequence.cached > min(CATCH_UP_TOKENS, self._most_rows // 2)

    def _batch(self, drafts: Mapping[kv_cache.Sequence, Draft]) -> list[Chunk]:
        """The tokens of each draft's text that have not been run."""
        batch, room = [], self._most_rows
        for sequence, draft in drafts.items():
            start = max(sequence.reserved, default=sequence.cached)
            stop, rows = max(start, len(sequence.tokens)), len(draft.text) - start
            if rows <= room and not self._is_behind(sequence):
                room -= rows
                batch.append(Chunk(sequence, start, stop, 1, self._own(draft.text[stop:])))
                self._uncommitted[draft] = draft.text[len(sequence.tokens) :]
        return batch

    def _sequence(self, draft: Draft) -> kv_cache.Sequence:
        if not (sequence := self._sequences.get(draft)):
            key = kv_cache.CacheKey(draft.generation.sequence.key.scope)
            sequence = prompt_sequence(self._own(draft.text[: draft.known - 1]), key)
            self._runner.cache.resume(sequence, len(sequence.tokens))
            self._sequences[draft] = sequence
        return sequence

    def _own(self, tokens: list[int]) -> list[int]:
        """The model's vocabulary may have a few more tokens, and its rows may be embeddings."""
        return [token if 0 <= token < self._runner.vocabulary else 0 for token in tokens]


class PredictionHead(Drafter):
    """A guess takes the last token and the hidden state before it, and gives the next state."""

    def __init__(self, model: Runner) -> None:
        self._runner, self._head = model, model.step.others["head"]
        self.cost = _cost(self._head.graph, model)
        self.wanted = (model.step.main.outputs["hidden"],)
        self._has_cache = any(
            isinstance(node.op, ops.RopeKVWrite | ops.KVWrite) for node in self._head.graph.nodes
        )
        self._states: dict[Draft, tuple[int, Array]] = {}
        """Each with the length of the text that it is for."""

    def guess(self, drafts: Sequence[Draft]) -> list[Guess | None]:
        ready = [draft for draft in drafts if self._states.get(draft, (0,))[0] == len(draft.text)]
        if not ready:
            return [None] * len(drafts)
        outputs = self.run(ready)
        for draft, hidden in zip(ready, outputs[self._head.outputs["hidden"]], strict=True):
            self._states[draft] = len(draft.text) + 1, hidden
        found = dict(zip(ready, _guesses(self._head, outputs), strict=True))
        return [found.get(draft) for draft in drafts]

    def run(self, drafts: Sequence[Draft], also: Collection[str] = ()) -> Mapping[Tensor, Array]:
        """A head with no cache of its own stays at the last position that the model has written."""
        batch, head = [], self._head
        for draft in drafts:
            address = len(draft.text) - 1 if self._has_cache else draft.known - 2
            batch.append(Chunk(draft.generation.sequence, address, address, 1, draft.text[-1:]))
        inputs = row_inputs(self._runner.step, batch)
        inputs[ROPE_POSITIONS] = inputs[POSITIONS] + 1
        inputs[head.input("hidden")] = np.stack([self._states[draft][1] for draft in drafts])
        names = ("hidden", "top_ids", "top_logits", "log_sum_exp", *also)
        return self._runner.program.run(
            inputs, [head.outputs[own] for own in names], "head"
        ).result()

    def verified(self, draft: Draft, outputs: Mapping[Tensor, Array], row: int) -> None:
        (hidden,) = self.wanted
        self._states[draft] = len(draft.generation.sequence.tokens), outputs[hidden][row]

    def forget(self, draft: Draft) -> None:
        self._states.pop(draft, None)

    def clear(self) -> None:
        self._states = {}


def _guesses(graph: NamedGraph, outputs: Mapping[Tensor, Array]) -> list[Guess | None]:
    names = ("top_ids", "top_logits", "log_sum_exp")
    guesses: list[Guess | None] = []
    rows = (outputs[graph.outputs[name]][:, 0].tolist() for name in names)
    for token, logit, total in zip(*rows, strict=True):
        if not isfinite(logit - total):
            guesses.append(None)
            continue
        share = exp(min(logit - total, 0))
        confidence = LEAST_CONFIDENCE + (MOST_CONFIDENCE - LEAST_CONFIDENCE) * share
        guesses.append(Guess(token, confidence, min(int(share * KINDS), KINDS - 1)))
    return guesses


def _cost(graph: Graph, model: Runner) -> float:
    return OVERHEAD + float(bytes_read(graph, 1) / bytes_read(model.step.graph, 1))
