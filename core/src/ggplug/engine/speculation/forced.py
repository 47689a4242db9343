"""Guesses the text that a reply's grammar leaves no choice about."""

from collections.abc import Sequence

from ggplug.engine.speculation.drafter import Draft, Drafter, Guess

# Where several tokens start the forced text, a model most often takes the longest.
ONLY, LONGEST = 0.99, 0.8


class Forced(Drafter):
    def __init__(self) -> None:
        self._forced: dict[Draft, list[int]] = {}

    def guess(self, drafts: Sequence[Draft]) -> list[Guess | None]:
        return [self._guess(draft) for draft in drafts]

    def forget(self, draft: Draft) -> None:
        self._forced.pop(draft, None)

    def clear(self) -> None:
        self._forced = {}

    def _guess(self, draft: Draft) -> Guess | None:
        if not (grammar := draft.generation.sampler.grammar):
            return None
        # A mask is costly, so it is computed only along text that the reply cannot avoid.
        if (before := draft.tokens) and before != self._forced.get(draft):
            return None
        tokens = grammar.forced_after(before)
        self._forced[draft] = before + tokens[:1]
        if not tokens:
            return None
        return Guess(tokens[0], LONGEST if tokens[1:] else ONLY, bool(tokens[1:]))
