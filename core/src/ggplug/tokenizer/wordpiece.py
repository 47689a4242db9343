"""BERT's kind of vocabulary: each word is covered from its start by the longest tokens that fit.

A GGUF file spells a token that starts a word with a space mark, and the others without their `##`.
"""

import re
from collections.abc import Iterable

import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

from ggplug.formats.metadata import Metadata
from ggplug.tokenizer.segmenter import NEVER_MATCHED, Ids, Loaded, Segmenter
from ggplug.tokenizer.vocabulary import SPACE_MARK, TokenType, Vocabulary, unknown_token

# The first converters gave the tokens that fill a vocabulary up the user-defined type.
_FILLER = re.compile(r"\[PAD\d+\]")
_TOKENS_SAMPLED = 1024
# About a third of a cased vocabulary's tokens have a capital.
_LEAST_SHARE_OF_CAPITALS = 0.05


class WordPiece(Segmenter):
    adds_bos = adds_space = True
    withheld = (*Segmenter.withheld, TokenType.UNUSED)

    def __init__(self, metadata: Metadata, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        self._unknown = unknown_token(vocabulary)
        key = "tokenizer.ggml.normalizer"
        lowercase = metadata.flag(f"{key}.lowercase", not _is_cased(vocabulary.tokens))
        self._normalizer = normalizers.BertNormalizer(
            lowercase=lowercase,
            strip_accents=metadata.flag(f"{key}.strip_accents", lowercase),
            handle_chinese_chars=metadata.flag(f"{key}.split_chinese", True),
        )
        self._cutter = pre_tokenizers.BertPreTokenizer()
        # The library picks these out itself, because they are to be found in normalized text.
        added = {text.removeprefix(SPACE_MARK): id_ for text, id_ in self.user_defined.items()}
        self._added = {
            text: id_
            for text, id_ in added.items()
            if self._normalizer.normalize_str(text).strip() and not _FILLER.fullmatch(text)
        }
        self.user_defined = {}

    def spaced(self, text: str) -> str:
        return text

    def user_defined_piece(self, token: str) -> bytes:
        return self.piece(token)

    def _words(self, text: str) -> Iterable[str]:
        words = self._cutter.pre_tokenize_str(self._normalizer.normalize_str(text))
        if self._added:
            # They cut words, so any place in a word may turn out to be a start.
            return [
                SPACE_MARK + word[at : at + self._longest]
                for word, _ in words
                for at in range(len(word))
            ]
        return [SPACE_MARK + word for word, _ in words]

    def _model(self, ids: Ids) -> Loaded:
        # The mark alone cannot start a word, so it is the character itself inside one.
        spelled = {
            text[1:] if text[0] == SPACE_MARK and text != SPACE_MARK else "##" + text: id_
            for text, id_ in ids.items()
        }
        spelled |= self._added | {NEVER_MATCHED: self._unknown}
        model = tokenizers.Tokenizer(models.WordPiece(spelled, unk_token=NEVER_MATCHED))
        model.normalizer = self._normalizer
        model.pre_tokenizer = self._cutter
        model.add_tokens(list(self._added))
        return Loaded(model)


def _is_cased(tokens: list[str]) -> bool:
    """For the files from before there was a key to say so."""
    sample = [text for text in tokens[:: len(tokens) // _TOKENS_SAMPLED + 1] if "[" not in text]
    return sum(text != text.lower() for text in sample) > _LEAST_SHARE_OF_CAPITALS * len(sample)
