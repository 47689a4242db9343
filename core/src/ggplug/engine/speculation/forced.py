"""Guesses the text that a reply's grammar leaves no choice about."""

from collections.abc import Sequence

from ggplug.engine.speculation.drafter import Draft, Drafter, Guess

# The model may cut the text otherwise, and most often lets its last token run on into free text.
INNER, LAST = 0.9, 0.6


class Forced(Drafter):
    def guess(self, drafts: Sequence[Draft]) -> list[Guess | None]:
        return [_guess(draft) for draft in drafts]


def _guess(draft: Draft) -> Guess | None:
    grammar = draft.generation.sampler.grammar
    if not (grammar and (tokens := grammar.forced_after(draft.tokens))):
        return None
    is_last = len(tokens) == 1
    return Guess(tokens[0], LAST if is_last else INNER, is_last)
