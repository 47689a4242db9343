"""XLM-RoBERTa's kind of vocabulary: each word is cut into the tokens with the best total score."""

from collections.abc import Iterable

import numpy as np
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

from ggplug.formats.metadata import Metadata
from ggplug.tokenizer.charsmap import checked_charsmap
from ggplug.tokenizer.segmenter import NEVER_MATCHED, Ids, Loaded, Segmenter
from ggplug.tokenizer.vocabulary import (
    SPACE_MARK,
    TokenType,
    Vocabulary,
    damaged,
    per_token,
    unknown_token,
)


class Unigram(Segmenter):
    withheld = (*Segmenter.withheld, TokenType.UNUSED, TokenType.BYTE)

    def __init__(self, metadata: Metadata, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        self._unknown = unknown_token(vocabulary)
        self._scores = per_token(metadata, "scores", len(vocabulary.tokens), 0.0).astype(float)
        if not np.isfinite(self._scores).all():
            raise damaged("tokenizer.ggml.scores holds NaN or infinity")
        self._lowest = self._scores[vocabulary.types == TokenType.NORMAL].min(initial=0.0).item()

        steps: list[normalizers.Normalizer] = []
        if metadata.flag("tokenizer.ggml.normalizer.nfc", False):
            steps.append(normalizers.NFC())
        charsmap = metadata.numbers("tokenizer.ggml.precompiled_charsmap", np.empty(0))
        if charsmap.size:
            steps.append(normalizers.Precompiled(checked_charsmap(charsmap)))
        self._normalizer = normalizers.Sequence(steps)

        # As in llama.cpp, joining runs of spaces puts one before the first word too.
        joins_spaces = metadata.flag("tokenizer.ggml.remove_extra_whitespaces", False)
        self.adds_space = metadata.flag("tokenizer.ggml.add_space_prefix", False) or joins_spaces
        marks = pre_tokenizers.Metaspace(SPACE_MARK, "always" if self.adds_space else "never")
        self._cutter = pre_tokenizers.Sequence(
            [pre_tokenizers.WhitespaceSplit(), marks] if joins_spaces else [marks]
        )

    def spaced(self, text: str) -> str:
        return text

    def _words(self, text: str) -> Iterable[str]:
        words = self._cutter.pre_tokenize_str(self._normalizer.normalize_str(text))
        return [word for word, _ in words]

    def _model(self, ids: Ids) -> Loaded:
        # The library scores an unknown character by the lowest score that it is given.
        own = list(ids.values())
        scored = [(NEVER_MATCHED, self._lowest), *zip(ids, self._scores[own].tolist(), strict=True)]
        model = tokenizers.Tokenizer(models.Unigram(scored, 0, False))
        model.normalizer = self._normalizer
        model.pre_tokenizer = self._cutter
        return Loaded(model, [self._unknown, *own])
