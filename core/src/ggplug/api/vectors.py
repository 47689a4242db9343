"""Embeddings and scores: from a caller's texts to an encoder's inputs, and back."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, groupby, islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ggplug.chat.lazy import LazyText
from ggplug.engine.checks import require_ids, require_integer
from ggplug.engine.encoder import Encoder
from ggplug.errors import InputError, ModelError, PromptTooLong
from ggplug.graph import Array
from ggplug.models.kit.pooling import Text
from ggplug.tokenizer.tokenizer import check_text, joined_parts

if TYPE_CHECKING:
    from ggplug.tokenizer.tokenizer import Part

# Texts are tokenized so many at a time, so that memory stays level.
GROUP, GROUP_CHARACTERS = 512, 1 << 18
# Hardly any text has this many characters for a token, so one that is far too long shows early.
CHARACTERS_PER_TOKEN = 64


class Results(NamedTuple):
    values: Array
    tokens: int


class Vectors:
    def __init__(self, text: LazyText, encoder: Encoder) -> None:
        self._text, self._encoder = text, encoder
        self._prefix = text.metadata.text("general.architecture")

    def embed(
        self, texts: Iterable[Any], truncate: bool, dimensions: int | None, normalize: bool | None
    ) -> Results:
        if self._encoder.step.pooling == "rank":
            raise InputError("this is a reranking model, and gives no embeddings; use rerank")
        if dimensions is not None:
            require_integer("dimensions", dimensions, 1, self._encoder.pooled.width)
        if normalize is None:
            normalize = self._text.metadata.flag(f"{self._prefix}.normalize_embeddings", True)

        def finished(rows: Array) -> Array:
            rows = rows[:, :dimensions]
            sizes = np.linalg.norm(rows, axis=1, keepdims=True) if normalize else np.ones(1, "f")
            vectors: Array = rows / np.maximum(sizes, np.finfo(np.float32).tiny)
            return vectors

        return self._run(texts, lambda group, first: self._texts(group, first, truncate), finished)

    def rerank(self, query: str, documents: Iterable[str], truncate: bool) -> Results:
        if self._encoder.step.pooling != "rank":
            raise InputError("this is an embedding model, and cannot rerank; use embed")
        check_text(query)
        label = self._relevant_label()

        def finished(rows: Array) -> Array:
            shares = np.exp(rows - rows.max(axis=1, keepdims=True))
            scores: Array = rows[:, 0] if label is None else shares[:, label] / shares.sum(axis=1)
            return scores

        return self._run(
            documents, lambda group, first: self._pairs(query, group, first, truncate), finished
        )

    def _run(
        self,
        items: Iterable[Any],
        prepared: Callable[[list[Any], int], Iterable[Text]],
        finished: Callable[[Array], Array],
    ) -> Results:
        if isinstance(items, str | bytes) or not isinstance(items, Iterable):
            raise InputError(f"give a list of texts, not {items!r:.60}")
        items = items if isinstance(items, Sequence) else list(items)
        empty = finished(np.ones((0, self._encoder.pooled.width), np.float32))
        values, tokens, rest = np.empty((len(items), *empty.shape[1:]), np.float32), 0, iter(items)
        for first in range(0, len(items), GROUP):
            texts = list(prepared(list(islice(rest, GROUP)), first))
            values[first : first + GROUP] = finished(self._encoder.encode(texts))
            tokens += sum(len(text.ids) for text in texts)
        return Results(values, tokens)

    def _texts(self, group: list[Any], first: int, truncate: bool) -> Iterator[Text]:
        """Ids are taken as they are."""
        strings = [item for item in group if isinstance(item, str)]
        bodies = self._bodies(strings, self._text.tokenizer.encode_texts) if strings else iter(())
        for index, item in enumerate(group, first):
            if isinstance(item, str):
                start, _, end = self._text.tokenizer.frame
                yield Text(self._fitted(f"text {index}", start, *next(bodies), end, truncate))
            else:
                ids = self._encoder.checked(require_ids(item))
                yield Text(self._fitted(f"text {index}", (), ids, True, (), truncate))

    def _pairs(self, query: str, group: list[Any], first: int, truncate: bool) -> Iterator[Text]:
        """Only the document is cut short. A prompt's own text is tokenized together with it."""
        tokenizer, context = self._text.tokenizer, self._encoder.context
        start: Sequence[int]
        end: Sequence[int]
        if prompt := self._text.metadata.text("tokenizer.chat_template.rerank", ""):
            before, after = (self._parts(own, query) for own in prompt.partition("{document}")[::2])
            lead = before.pop() if before and isinstance(before[-1], str) else ""
            start = tokenizer.encode_parts(before, context)
            end = tokenizer.encode_parts(after, context, add_bos=False)
            least = len(start) + len(tokenizer.encode_parts([lead], context, add_bos=False))
        else:
            opening, between, end = tokenizer.frame
            start = (*opening, *tokenizer.encode_parts([query], context, add_bos=False), *between)
            lead, least = "", len(start)
        if least + len(end) >= context:
            raise PromptTooLong(
                f"the query takes {least + len(end):,} tokens, which leaves no room for a document "
                f"in {context:,}"
            )
        bodies = self._bodies(
            group, lambda own: tokenizer.encode_texts([f"{lead}{text}" for text in own])
        )
        for index, body in enumerate(bodies, first):
            name = f"the query with document {index}"
            yield Text(self._fitted(name, start, *body, end, truncate), len(start))

    def _parts(self, template: str, query: str) -> list[Part]:
        """Only the template makes control tokens."""
        split = self._text.tokenizer.split_controls
        pieces = re.split("({query})", template)
        return joined_parts(
            part for own in pieces for part in ([query] if own == "{query}" else split(own))
        )

    def _bodies(
        self, texts: list[str], encode: Callable[[list[str]], list[list[int]]]
    ) -> Iterator[tuple[list[int], bool]]:
        """Each text's ids, and whether they are all of them, or only far more than fit."""
        context = self._encoder.context
        for text in texts:
            check_text(text)
        most = CHARACTERS_PER_TOKEN * context
        ends = accumulate(min(len(text), most) for text in texts)
        for _, run in groupby(
            zip(ends, texts, strict=True), lambda own: own[0] // GROUP_CHARACTERS
        ):
            some = [text for _, text in run]
            for text, ids in zip(some, encode([text[:most] for text in some]), strict=True):
                read = most
                while len(text) > read and len(ids) <= 2 * context:
                    (ids,) = encode([text[: (read := 2 * read)]])
                yield ids, len(text) <= read

    def _fitted(
        self,
        name: str,
        start: Sequence[int],
        body: list[int],
        is_whole: bool,
        end: Sequence[int],
        truncate: bool,
    ) -> list[int]:
        context, frame = self._encoder.context, len(start) + len(end)
        if frame + len(body) > context and not (truncate and frame < context):
            raise PromptTooLong(
                f"{name} has {'' if is_whole else 'over '}{frame + len(body):,} tokens, and the "
                f"model takes {context:,}; split it, or ask to truncate"
            )
        if not (ids := [*start, *body[: context - frame], *end]):
            raise InputError(f"{name} is empty, and this model has no token to stand for it")
        if max(ids) >= self._encoder.vocabulary:
            raise ModelError(
                f"the vocabulary has the token {max(ids):,}, but the embedding lacks it"
            )
        return ids

    def _relevant_label(self) -> int | None:
        """None where the one output is the score itself."""
        labels = self._text.metadata.strings(f"{self._prefix}.classifier.output_labels", [])
        count = self._encoder.pooled.width
        if count > 2:
            raise InputError(f"this model sorts texts into {count} classes, and is no reranker")
        return None if count == 1 else 0 if labels[:1] == ["yes"] else 1
