"""Guesses that the reply goes on as an earlier run of the same tokens did."""

from array import array
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from ggplug.engine.speculation.drafter import Draft, Drafter, Guess

# The lengths of the runs that are indexed, the longest first.
ORDERS = (8, 4, 2, 1)
# For a match of at least so many tokens, how often the next one follows too, in SmolLM2's replies.
CONFIDENCES = {16: 0.95, 8: 0.85, 5: 0.78, 3: 0.7, 2: 0.45, 1: 0.18}
LONGEST_MATCH = max(CONFIDENCES)
# An edit adds or drops a few tokens, and the copying then goes on.
SHIFTS = (0, -1, 1, -2, 2, -3, 3)
EDIT_TOKENS, EDIT_CONFIDENCE = 8, 0.7
# So a table takes at most 4 MiB.
MAX_TOKENS, SLOTS_PER_TOKEN = 2**17, 8
# Each scope keeps up to so many tokens of its replies, and only the latest scopes keep any.
SCOPE_TOKENS, MAX_SCOPES = 2**15, 16


class _Index:
    """Where each run of a text's tokens last ended. A newer run may take an older one's slot."""

    def __init__(self, text: list[int], tokens: int) -> None:
        self.text = text
        self._mask = (1 << (min(tokens, MAX_TOKENS) * SLOTS_PER_TOKEN - 1).bit_length()) - 1
        self._table = array("i", [0]) * (self._mask + 1)
        self._done = 0

    def extend(self, stop: int) -> None:
        """Takes in the runs whose next token is before `stop`."""
        text, table, mask = self.text, self._table, self._mask
        for order in ORDERS:
            start = max(self._done, order, stop - MAX_TOKENS)
            for end in range(start, stop):
                table[hash(tuple(text[end - order : end])) & mask] = end
        self._done = stop

    def ends(self, text: list[int]) -> Iterator[int]:
        """Places whose tokens before may be the last of `text`."""
        return (self._table[hash(tuple(text[-order:])) & self._mask] for order in ORDERS)


@dataclass
class _Reply:
    index: _Index
    source: list[int] | None = None
    """The text that it last copied from at length. Position p came from p + `offset`."""
    offset: int = 0
    copied_to: int = 0


class Lookup(Drafter):
    def __init__(self, *, across_replies: bool) -> None:
        self._across_replies = across_replies
        self.clear()

    def clear(self) -> None:
        self._replies: dict[Draft, _Reply] = {}
        self._scopes = OrderedDict[Hashable, _Index]()

    def guess(self, drafts: Sequence[Draft]) -> list[Guess | None]:
        return [self._guess(draft) for draft in drafts]

    def forget(self, draft: Draft) -> None:
        self._replies.pop(draft, None)
        generation = draft.generation
        if not (self._across_replies and generation.shares_cache):
            return
        # The prompt's last tokens are kept too, so that the reply's start can be matched.
        reply = generation.sequence.tokens[max(generation.prompt_tokens - LONGEST_MATCH, 0) :]
        scope = generation.sequence.key.scope
        index = self._scopes.pop(scope, None) or _Index([], SCOPE_TOKENS)
        index.text.extend(reply)
        if len(index.text) > SCOPE_TOKENS:
            index = _Index(index.text[-SCOPE_TOKENS // 2 :], SCOPE_TOKENS)
        self._scopes[scope] = index
        if len(self._scopes) > MAX_SCOPES:
            self._scopes.popitem(last=False)

    def _guess(self, draft: Draft) -> Guess | None:
        text, generation = draft.text, draft.generation
        if not (reply := self._replies.get(draft)):
            expected = len(text) + min(generation.tokens_left, SCOPE_TOKENS // 8)
            reply = self._replies[draft] = _Reply(_Index(text, expected))
        places: list[tuple[list[int], int]] = []
        if reply.source and len(text) - reply.copied_to <= EDIT_TOKENS:
            places += [(reply.source, len(text) + reply.offset + shift) for shift in SHIFTS]
        near = len(places)
        reply.index.extend(draft.known)
        places += [(text, end) for end in reply.index.ends(text)]
        if earlier := self._scopes.get(generation.sequence.key.scope):
            earlier.extend(len(earlier.text))
            places += [(earlier.text, end) for end in earlier.ends(text)]

        length, best = 0, 0
        for rank, (source, end) in enumerate(places):
            is_token = 0 < end < len(source) and source[end] >= 0  # An image's rows are negative.
            if is_token and (own := _match(source, end, text)) > length:
                length, best = own, rank
                if length == LONGEST_MATCH:
                    break
        if not length:
            return None
        (source, end), is_near = places[best], best < near
        if length >= ORDERS[1] and len(text) == draft.known:
            reply.source, reply.offset, reply.copied_to = source, end - len(text), len(text)
        least = next(least for least in CONFIDENCES if length >= least)
        confidence = max(CONFIDENCES[least], EDIT_CONFIDENCE * is_near)
        return Guess(source[end], confidence, (least, is_near))


def _match(source: list[int], end: int, text: list[int]) -> int:
    """How many tokens before `end` are the last of `text`."""
    length, most = 0, min(end, len(text), LONGEST_MATCH)
    while length < most and source[end - 1 - length] == text[-1 - length]:
        length += 1
    return length
