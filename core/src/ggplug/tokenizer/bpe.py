"""Ordinary text to ids and back, for the three kinds of vocabulary, on the `tokenizers` library."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from itertools import repeat

import numpy as np
import tokenizers
from tokenizers import models, pre_tokenizers

from ggplug.formats.metadata import Metadata
from ggplug.tokenizer.pretokenizers import pre_tokenizer_named
from ggplug.tokenizer.vocabulary import (
    SPACE_MARK,
    TokenType,
    Vocabulary,
    damaged,
    per_token,
)

Ids = dict[str, int]
Merges = list[tuple[str, str]]

# Loading the whole vocabulary costs about as much as this many dictionary lookups a token.
_LOOKUPS_PER_TOKEN = 16
_MERGES_CHECKED = 4096
# A few milliseconds of encoding.
_SHORT_CHARACTERS = _BATCH = 4096

# Byte-level tokens spell the bytes that are not printable with the characters from U+0100 on.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF = {chr(byte): bytes([byte]) for byte in range(256)} | {
    chr(0x100 + index): bytes([byte]) for index, byte in enumerate(_UNPRINTABLE)
}


class Bpe(ABC):
    """Loading a whole vocabulary into the library would delay the first reply by up to a second.

    Only tokens that occur in a text can affect its ids, so the first short texts each get a model
    of just those. The whole vocabulary is loaded once that has stopped being cheaper.
    """

    adds_bos = False
    adds_space = False

    def __init__(self, vocabulary: Vocabulary) -> None:
        # Control and unknown tokens are withheld from the library, so no text encodes to them.
        self._ids = vocabulary.ids.copy()
        for text in vocabulary.of_type(TokenType.CONTROL, TokenType.UNKNOWN):
            del self._ids[text]
        self._longest = vocabulary.longest
        self._lookups_left = _LOOKUPS_PER_TOKEN * len(self._ids)
        self._whole: tokenizers.Tokenizer | None = None

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        if not texts:
            return []
        model = self._whole or self._model_of_part(texts) or self.load_whole()
        if sum(map(len, texts)) <= _SHORT_CHARACTERS:
            return [model.encode(text).ids for text in texts]
        # This call lets other Python threads run, but starts threads of its own.
        batches = (list(texts[at : at + _BATCH]) for at in range(0, len(texts), _BATCH))
        return [encoded.ids for batch in batches for encoded in model.encode_batch_fast(batch)]

    def load_whole(self) -> tokenizers.Tokenizer:
        """Loads the whole vocabulary. No other Python thread runs meanwhile."""
        self._whole = self._whole or self._model(self._ids)
        return self._whole

    def _model_of_part(self, texts: Sequence[str]) -> tokenizers.Tokenizer | None:
        if sum(map(len, texts)) * _LOOKUPS_PER_TOKEN > self._lookups_left:
            return None
        words = {word for text in texts for word in self._words(text)}
        lookups = sum(len(word) * min(len(word), self._longest) for word in words)
        self._lookups_left -= lookups + len(self._ids) // 2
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
    def piece(self, token: str) -> bytes:
        """The bytes that a normal token stands for."""

    @abstractmethod
    def _words(self, text: str) -> Iterable[str]:
        """The stretches of `text` that no token crosses, spelled as tokens are."""

    @abstractmethod
    def _model(self, ids: Ids) -> tokenizers.Tokenizer:
        """A model of these tokens, with every merge among them."""


class ByteLevelBpe(Bpe):
    """GPT-2's kind: text is cut into words, whose bytes are joined by a ranked list of merges."""

    def __init__(self, metadata: Metadata, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        self._pre = pre_tokenizer_named(metadata.text("tokenizer.ggml.pre", "") or "default")
        self.adds_bos = self._pre.adds_bos
        self._ranked = _read_merges(metadata, vocabulary.ids)
        cuts = [pre_tokenizers.Split(tokenizers.Regex(p), "isolated") for p in self._pre.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        self._cutter = pre_tokenizers.Sequence([*cuts, to_bytes])

    def piece(self, token: str) -> bytes:
        return b"".join(_BYTE_OF.get(character) or character.encode() for character in token)

    def _words(self, text: str) -> Iterable[str]:
        return [word for word, _ in self._cutter.pre_tokenize_str(text)]

    def _model(self, ids: Ids) -> tokenizers.Tokenizer:
        merges = _merges_among(ids, self._ranked, few=ids is not self._ids)
        model = tokenizers.Tokenizer(models.BPE(ids, merges, ignore_merges=self._pre.whole_words))
        model.pre_tokenizer = self._cutter
        return model


class SentencePieceBpe(Bpe):
    """Llama 2's kind: the neighbours that make the token with the highest score are joined first.

    A character that has no token is spelled in byte tokens.
    """

    adds_bos = True

    def __init__(self, metadata: Metadata, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        self.adds_space = metadata.flag("tokenizer.ggml.add_space_prefix", True)
        scores = per_token(metadata, "scores", len(vocabulary.tokens), 0.0)
        if np.isnan(scores).any():
            raise damaged("tokenizer.ggml.scores holds NaN")
        self._scores: list[float] = scores.tolist()
        self._fallbacks = vocabulary.of_type(TokenType.BYTE, TokenType.UNKNOWN)
        self._unknown = next(iter(vocabulary.of_type(TokenType.UNKNOWN)), None)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return super().encode([text.replace(" ", SPACE_MARK) for text in texts])

    def piece(self, token: str) -> bytes:
        return token.replace(SPACE_MARK, " ").encode()

    def _words(self, text: str) -> Iterable[str]:
        return [text]

    def _model(self, ids: Ids) -> tokenizers.Tokenizer:
        merges = self._merges(ids)
        return tokenizers.Tokenizer(
            models.BPE(ids | self._fallbacks, merges, unk_token=self._unknown, byte_fallback=True)
        )

    def _merges(self, ids: Ids) -> Merges:
        # Among equal scores (runs of spaces) the leftmost pair goes first, so the left part grows.
        return sorted(_splits(ids), key=lambda m: (-self._scores[ids[m[0] + m[1]]], -len(m[0]), m))


class Gemma4Bpe(SentencePieceBpe):
    """SentencePiece's tokens, joined by a ranked list of merges instead of by scores."""

    def __init__(self, metadata: Metadata, vocabulary: Vocabulary) -> None:
        super().__init__(metadata, vocabulary)
        self.adds_space = False
        self._ranked = _read_merges(metadata, vocabulary.ids)

    def _merges(self, ids: Ids) -> Merges:
        return _merges_among(ids, self._ranked, few=ids is not self._ids)


KINDS: dict[str, Callable[[Metadata, Vocabulary], Bpe]] = {
    "gemma4": Gemma4Bpe,
    "gpt2": ByteLevelBpe,
    "llama": SentencePieceBpe,
}


def _read_merges(metadata: Metadata, ids: Ids) -> list[str]:
    """Checks a sample of the merges against the tokens. Any other bad merge is never used."""
    merges = metadata.strings("tokenizer.ggml.merges")
    for merge in merges[:: len(merges) // _MERGES_CHECKED + 1]:
        if merge.count(" ") != 1:
            raise damaged("a merge is not two tokens with a space between them")
        if (token := merge.replace(" ", "")) not in ids:
            raise damaged(f"a merge makes {token!r:.60}, which is not a token")
    return merges


def _merges_among(ids: Ids, ranked: Iterable[str], few: bool) -> Merges:
    if few:
        wanted = {f"{left} {right}" for left, right in _splits(ids)}
        ranked = filter(wanted.__contains__, ranked)
    # A repeated merge keeps its first rank; the library would give it its last.
    return [
        (left, right)
        for left, _, right in map(str.partition, dict.fromkeys(ranked), repeat(" "))
        if left in ids and right in ids and left + right in ids
    ]


def _splits(ids: Ids) -> Merges:
    """Every way to make one of these tokens from two others."""
    return [
        (token[:cut], token[cut:])
        for token in ids
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]
