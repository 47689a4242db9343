"""The three kinds of vocabulary that join neighbouring tokens, pair by pair."""

import re
from collections.abc import Iterable, Sequence
from itertools import repeat

import numpy as np
import tokenizers
from tokenizers import models, pre_tokenizers

from ggplug.formats.metadata import Metadata
from ggplug.tokenizer.pretokenizers import FASTER, pre_tokenizer_named
from ggplug.tokenizer.segmenter import Ids, Loaded, Segmenter
from ggplug.tokenizer.vocabulary import (
    BYTE_TOKEN,
    SPACE_MARK,
    TokenType,
    Vocabulary,
    damaged,
    per_token,
    unknown_token,
)

Merges = list[tuple[str, str]]

_MERGES_CHECKED = 4096

# Byte-level tokens spell the bytes that are not printable with the characters from U+0100 on.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF = {chr(byte): bytes([byte]) for byte in range(256)} | {
    chr(0x100 + index): bytes([byte]) for index, byte in enumerate(_UNPRINTABLE)
}


class WordBpe(Segmenter):
    """GPT-2's kind: text is cut into words, whose bytes are joined by a ranked list of merges.

    With a few pre-tokenizers, characters are joined instead.
    """

    def __init__(self, metadata: Metadata, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        self._lookups_per_model = len(self._ids) // 2  # Each goes through all the merges.
        self._pre = pre = pre_tokenizer_named(metadata.text("tokenizer.ggml.pre", "") or "default")
        self.adds_bos, self.needs_bos = pre.adds_bos, pre.needs_bos
        self._ranked = _read_merges(metadata, vocabulary.ids)
        self._lowercase = pre.lowercase
        self._unknown = vocabulary.tokens[unknown_token(vocabulary)] if pre.marks_unknown else None
        self._fallbacks: Ids = {}
        patterns = (tokenizers.Regex(FASTER.get(pattern, pattern)) for pattern in pre.patterns)
        cuts: list[pre_tokenizers.PreTokenizer]
        cuts = [pre_tokenizers.Split(pattern, "isolated") for pattern in patterns]
        if metadata.text("tokenizer.ggml.model") == "whitespace":
            cuts.append(pre_tokenizers.WhitespaceSplit())
            self._lowercase = metadata.flag("tokenizer.ggml.normalizer.lowercase", False)
        if pre.alphabet == "bytes":
            cuts.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
        else:
            spellings = [self._unknown] if self._unknown else map("<0x{:02X}>".format, range(256))
            self._fallbacks = {
                own: vocabulary.ids[own] for own in spellings if own in vocabulary.ids
            }
            scheme = metadata.text("tokenizer.ggml.metaspace.prepend_scheme", "")
            self.adds_space = self.spaces_only_first = scheme == "first"
        self._cutter = pre_tokenizers.Sequence(cuts)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        for pattern, replacement in self._pre.replacements:
            texts = [re.sub(pattern, replacement, text) for text in texts]
        if self._lowercase:  # One character at a time, so that a final sigma is like any other.
            texts = ["".join(map(str.lower, text)) for text in texts]
        return super().encode(texts)

    def spaced(self, text: str) -> str:
        return text if text.startswith((" ", SPACE_MARK)) else super().spaced(text)

    def piece(self, token: str) -> bytes:
        if self._pre.alphabet == "bytes":
            return b"".join(_BYTE_OF.get(character) or character.encode() for character in token)
        return bytes.fromhex(token[3:5]) if BYTE_TOKEN.fullmatch(token) else super().piece(token)

    def _words(self, text: str) -> Iterable[str]:
        return [word for word, _ in self._cutter.pre_tokenize_str(text)]

    def _model(self, ids: Ids) -> Loaded:
        bpe = models.BPE(
            ids | self._fallbacks if self._fallbacks else ids,
            _merges_among(ids, self._ranked, few=ids is not self._ids),
            unk_token=self._unknown,
            byte_fallback=bool(self._fallbacks) and not self._unknown,
            ignore_merges=self._pre.whole_words,
        )
        model = tokenizers.Tokenizer(bpe)
        model.pre_tokenizer = self._cutter
        return Loaded(model)


class SentencePieceBpe(Segmenter):
    """Llama 2's kind: the neighbours that make the token with the highest score are joined first.

    A character that has no token is spelled in byte tokens.
    """

    adds_bos = True

    def __init__(self, metadata: Metadata, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        self._lookups_per_model = len(self._ids) // 2
        self.adds_space = metadata.flag("tokenizer.ggml.add_space_prefix", True)
        scores = per_token(metadata, "scores", len(vocabulary.tokens), 0.0)
        if np.isnan(scores).any():
            raise damaged("tokenizer.ggml.scores holds NaN")
        self._scores: list[float] = scores.tolist()
        self._fallbacks = vocabulary.of_type(TokenType.BYTE, TokenType.UNKNOWN)
        self._unknown = next(iter(vocabulary.of_type(TokenType.UNKNOWN)), None)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return super().encode([text.replace(" ", SPACE_MARK) for text in texts])

    def _words(self, text: str) -> Iterable[str]:
        return [text]

    def _model(self, ids: Ids) -> Loaded:
        merges = self._merges(ids)
        tokens = ids | self._fallbacks
        model = models.BPE(tokens, merges, unk_token=self._unknown, byte_fallback=True)
        return Loaded(tokenizers.Tokenizer(model))

    def _merges(self, ids: Ids) -> Merges:
        # Among equal scores (runs of spaces) the leftmost pair goes first, so the left part grows.
        return sorted(_splits(ids), key=lambda m: (-self._scores[ids[m[0] + m[1]]], -len(m[0]), m))


class Gemma4Bpe(SentencePieceBpe):
    """SentencePiece's tokens, joined by a ranked list of merges instead of by scores."""

    needs_bos = True

    def __init__(self, metadata: Metadata, vocabulary: Vocabulary) -> None:
        super().__init__(metadata, vocabulary)
        self.adds_space = False
        self._ranked = _read_merges(metadata, vocabulary.ids)

    def _merges(self, ids: Ids) -> Merges:
        return _merges_among(ids, self._ranked, few=ids is not self._ids)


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
