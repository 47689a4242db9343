"""What every kind of vocabulary shares: ordinary text to ids, on the `tokenizers` library."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import tokenizers

from ggplug.tokenizer.vocabulary import SPACE_MARK, TokenType, Vocabulary

Ids = dict[str, int]

NEVER_MATCHED = " "
"""A spelling for the unknown token where words have no spaces, so that its own stays text."""

# Loading the whole vocabulary costs about as much as this many dictionary lookups a token.
_LOOKUPS_PER_TOKEN = 16
# And making a model of a few tokens, as much as this many.
_LOOKUPS_PER_MODEL = 4096
# A few milliseconds of encoding.
_SHORT_CHARACTERS = _BATCH = 4096


class Loaded(NamedTuple):
    model: tokenizers.Tokenizer
    renumbering: list[int] | None = None
    """The vocabulary's id for each of the model's, where they differ."""


class Segmenter(ABC):
    """Loading a whole vocabulary into the library would delay the first reply by up to a second.

    Only tokens that occur in a text can affect its ids, so the first short texts each get a model
    of just those. The whole vocabulary is loaded once that has stopped being cheaper.
    """

    adds_bos = False
    needs_bos = False
    """Whatever a file says."""
    adds_space = False
    spaces_only_first = False
    """Whether a text that follows a token gets no such space."""
    withheld: tuple[TokenType, ...] = (TokenType.CONTROL, TokenType.UNKNOWN)
    """The library is not given tokens of these types, so no text encodes to them."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.user_defined = vocabulary.of_type(TokenType.USER_DEFINED)
        """The tokens to pick out of a text before the rest is encoded."""
        self._ids = vocabulary.ids.copy()
        for text, id_ in vocabulary.of_type(*self.withheld).items():
            if self._ids[text] == id_:
                del self._ids[text]
        self._longest = vocabulary.longest
        self._lookups_left = _LOOKUPS_PER_TOKEN * len(self._ids)
        self._lookups_per_model = _LOOKUPS_PER_MODEL
        self._whole: Loaded | None = None

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        if not texts:
            return []
        model, renumbering = self._whole or self._model_of_part(texts) or self.load_whole()
        if sum(map(len, texts)) <= _SHORT_CHARACTERS:
            rows = [model.encode(text).ids for text in texts]
        else:
            # This call lets other Python threads run, but starts threads of its own.
            batches = (list(texts[at : at + _BATCH]) for at in range(0, len(texts), _BATCH))
            rows = [encoded.ids for batch in batches for encoded in model.encode_batch_fast(batch)]
        return rows if renumbering is None else [[renumbering[id_] for id_ in row] for row in rows]

    def load_whole(self) -> Loaded:
        """Loads the whole vocabulary. No other Python thread runs meanwhile."""
        self._whole = self._whole or self._model(self._ids)
        return self._whole

    def spaced(self, text: str) -> str:
        """`text` as `encode` is to get it, where it starts with a new word."""
        return " " + text if self.adds_space else text

    def piece(self, token: str) -> bytes:
        """The bytes that a normal token stands for."""
        return token.replace(SPACE_MARK, " ").encode()

    def user_defined_piece(self, token: str) -> bytes:
        return token.encode()

    def _model_of_part(self, texts: Sequence[str]) -> Loaded | None:
        if sum(map(len, texts)) * _LOOKUPS_PER_TOKEN > self._lookups_left:
            return None
        words = {word for text in texts for word in self._words(text)}
        lookups = sum(len(word) * min(len(word), self._longest) for word in words)
        self._lookups_left -= lookups + self._lookups_per_model
        if self._lookups_left < 0:
            return None
        substrings = (
            word[start:end]
            for word in words
            for start in range(len(word))
            for end in range(start + 1, min(len(word), start + self._longest) + 1)
        )
        return self._model({text: self._ids[text] for text in substrings if text in self._ids})

    @abstractmethod
    def _words(self, text: str) -> Iterable[str]:
        """The stretches of `text` that no token crosses, spelled as tokens are."""

    @abstractmethod
    def _model(self, ids: Ids) -> Loaded:
        """A model of these tokens, with every merge among them."""
