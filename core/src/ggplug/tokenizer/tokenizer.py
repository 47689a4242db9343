"""Text to token ids and back, with the vocabulary in a GGUF file."""

import re
import string
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from math import inf
from numbers import Integral

import numpy as np

from ggplug.errors import InputError, ModelError, PromptTooLong
from ggplug.formats.metadata import Metadata
from ggplug.tokenizer.frame import is_like_roberta, read_frame
from ggplug.tokenizer.ollama import respelled
from ggplug.tokenizer.vocabulary import TokenType, read_vocabulary

Part = str | int
"""A stretch of text, or a token that is already chosen."""

_SLICE = 1 << 14
_USUAL_CHARACTERS_PER_TOKEN = 6
# The library takes up to 250 bytes for each character, however few tokens they make.
MAX_CHARACTERS, MAX_CHARACTERS_PER_POSITION = 1 << 20, 12


def has_vocabulary(metadata: Metadata) -> bool:
    return metadata.text("tokenizer.ggml.model", "none") not in ("none", "no_vocab")


class Tokenizer:
    """Gives llama.cpp's ids. One may be shared between threads."""

    def __init__(self, metadata: Metadata) -> None:
        from ggplug.tokenizer.kinds import KINDS

        metadata = respelled(metadata)
        if not has_vocabulary(metadata):
            raise ModelError("the model has no vocabulary, so it takes token ids but not text")
        kind = metadata.text("tokenizer.ggml.model")
        if kind not in KINDS:
            known = ", ".join(KINDS)
            raise ModelError(f"unknown tokenizer model {kind!r:.60}; ggplug knows {known}")
        self._vocabulary = vocabulary = read_vocabulary(metadata)
        self._segmenter = KINDS[kind](metadata, vocabulary)
        scheme = metadata.text("tokenizer.ggml.metaspace.prepend_scheme", "always")
        self._chat_spaces_every_text = scheme != "first"
        usually_adds_bos = self._segmenter.adds_bos or is_like_roberta(metadata, vocabulary.roles)
        adds_bos = metadata.flag("tokenizer.ggml.add_bos_token", usually_adds_bos)
        # Gemma 4 and BERT need theirs, though some of their files say otherwise.
        adds_bos = adds_bos or self._segmenter.needs_bos or kind == "bert"

        self.size = len(vocabulary.tokens)
        self.bos = vocabulary.roles.get("bos") if adds_bos else None
        """The token that starts every text, or None where the model wants none."""
        self.frame = read_frame(metadata, vocabulary, self.bos)
        """The tokens around the input of an embedding or reranking model."""
        # A prompt is to be continued, so only an encoder's text is closed.
        is_encoder = kind == "t5" or self.frame.end == (vocabulary.roles.get("separator"),)
        self._closing = list(self.frame.end) if is_encoder else []
        self.stop_tokens = vocabulary.stop_tokens
        """Every token that ends a reply."""
        self.stop_spellings = vocabulary.stop_spellings
        suppressed = metadata.numbers("tokenizer.ggml.suppress_tokens", np.empty(0))
        self.suppressed_tokens = frozenset(
            int(token) for token in suppressed.flat if 0 <= token < self.size
        )
        """The tokens that a reply must not have, such as Gemma 4's marks for images."""
        self.control_tokens = vocabulary.of_type(TokenType.CONTROL, TokenType.UNKNOWN)
        """The tokens that ordinary text never makes, by their spelling."""
        self.adds_space = self._segmenter.adds_space
        """Whether `encode` puts a space before a text, which `decode` takes off again."""

    def encode(
        self, text: str, *, add_bos: bool = True, special: bool = False, context: float = inf
    ) -> list[int]:
        """`add_bos` gives one BOS where the model wants one; `special` reads control tokens.

        With the vocabulary of an encoder such as BERT, `add_bos` also gives one closing token.
        A text that is far too long for `context` is refused, at little cost.
        """
        check_text(text)
        check_length(len(text), context)
        parts = self.split_controls(text) if special else [text]
        ids = self._encode(parts, add_bos, True, context)
        return ids + self._closing if add_bos and parts[-1:] != self._closing else ids

    def encode_texts(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text's own ids, to go in a `frame`. The spellings of control tokens stay text."""
        if isinstance(texts, str) or not isinstance(texts, Iterable):
            raise InputError(f"texts must be a list of strings, not {type(texts).__name__}")
        texts = list(texts)
        for text in texts:
            check_text(text)
        # One search of all the texts usually shows that none has a user-defined token.
        together = "".join(texts)
        present = {
            text: token for text, token in self._segmenter.user_defined.items() if text in together
        }
        if not present:
            return self._segmenter.encode([text and self._segmenter.spaced(text) for text in texts])
        cut = [self._cut([text], present, spaces_every_text=True) for text in texts]
        stretches = [part for parts in cut for part in parts if isinstance(part, str)]
        encoded = iter(self._segmenter.encode(stretches))
        return [_joined(parts, encoded) for parts in cut]

    def encode_chat(self, parts: Sequence[Part], context: float = inf) -> list[int]:
        """The ids of a rendered chat, whose control tokens are already chosen."""
        return self._encode(parts, True, self._chat_spaces_every_text, context)

    def load_whole(self) -> None:
        """Loads the whole vocabulary now, so that the first long text blocks no other thread."""
        self._segmenter.load_whole()

    def knows(self, text: str) -> bool:
        """Whether it is the spelling of one token."""
        return text in self._vocabulary.ids

    def mark(self, roles: Iterable[str], spellings: Iterable[str]) -> int | None:
        """The token that the file names for one of the roles, or else one with such a spelling."""
        vocabulary = self._vocabulary
        found = (*map(vocabulary.roles.get, roles), *map(vocabulary.ids.get, spellings))
        return next((token for token in found if token is not None), None)

    def encode_parts(
        self, parts: Sequence[Part], context: float = inf, *, add_bos: bool = True
    ) -> list[int]:
        """The ids of texts that stay text, between tokens."""
        check_length(sum(len(part) for part in parts if isinstance(part, str)), context)
        return self._encode(parts, add_bos, True, context)

    def split_controls(self, text: str) -> list[Part]:
        return _split(text, self.control_tokens)

    def decode(self, ids: Iterable[int], *, special: bool = False) -> str:
        """The text of a whole sequence; `special` spells out control tokens."""
        data = b"".join(self.piece(token, special=special) for token in ids)
        text = data.decode(errors="replace")
        return text.removeprefix(" ") if self.adds_space else text

    def piece(self, token: int, *, special: bool = False) -> bytes:
        """A token's bytes, which may be part of a character. Most control tokens have none."""
        if not isinstance(token, (int, Integral)) or not 0 <= token < self.size:
            raise InputError(f"{token!r:.40} is not a token id; they go from 0 to {self.size - 1}")
        text = self._vocabulary.tokens[token]
        match self._vocabulary.types.item(token):
            case TokenType.NORMAL:
                return self._segmenter.piece(text)
            case TokenType.BYTE:
                return bytes.fromhex(text[3:5])
            case TokenType.USER_DEFINED:
                return self._segmenter.user_defined_piece(text)
            case TokenType.CONTROL | TokenType.UNKNOWN if (
                special or token in self._vocabulary.shown
            ):
                return text.encode()
        return b""

    def spelling(self, role: str) -> str:
        """The text of the "bos", "eos", "unknown" or "padding" token; empty if there is none."""
        token = self._vocabulary.roles.get(role)
        return "" if token is None else self._vocabulary.tokens[token]

    def _encode(
        self, parts: Sequence[Part], add_bos: bool, spaces_every_text: bool, context: float
    ) -> list[int]:
        parts = self._cut(parts, self._segmenter.user_defined, spaces_every_text)
        texts = [part for part in parts if isinstance(part, str)]
        self._refuse_far_too_long(texts, context)
        if add_bos and self.bos is not None and parts[:1] != [self.bos]:
            parts.insert(0, self.bos)
        return _joined(parts, iter(self._segmenter.encode(texts)))

    def _cut(
        self, parts: Sequence[Part], user_defined: Mapping[str, int], spaces_every_text: bool
    ) -> list[Part]:
        """The parts with user-defined tokens picked out, and each text as it is to be encoded."""
        spaces_every_text = spaces_every_text and not self._segmenter.spaces_only_first
        parts = [
            inner
            for part in parts
            for inner in (_split(part, user_defined) if isinstance(part, str) else [part])
        ]
        return [
            self._segmenter.spaced(part)
            if isinstance(part, str) and (spaces_every_text or index == 0)
            else part
            for index, part in enumerate(_strip_after(parts, self._vocabulary.stripping))
        ]

    def _refuse_far_too_long(self, texts: Sequence[str], context: float) -> None:
        """Encodes in slices to stop early: a megabyte takes the library a second and 250 MB."""
        size, count = sum(map(len, texts)), 0
        if size <= max(_USUAL_CHARACTERS_PER_TOKEN * context, _SLICE):
            return
        for piece in (
            text[at : at + _SLICE] for text in texts for at in range(0, len(text), _SLICE)
        ):
            count += len(self._segmenter.encode([piece])[0])
            if count > 2 * context:  # The cuts add a few tokens.
                raise PromptTooLong(
                    f"the prompt has {size:,} characters, which make far more tokens than fit in "
                    f"a context of {context:,}; shorten it or raise the context (-c)"
                )


def joined_parts(parts: Iterable[Part]) -> list[Part]:
    """Texts that meet are tokenized as one."""
    joined: list[Part] = []
    for is_text, group in groupby(parts, lambda part: isinstance(part, str)):
        run = list(group)
        joined += ["".join(map(str, run))] if is_text else run
    return [part for part in joined if part != ""]


def check_length(characters: int, context: float) -> None:
    if characters > (most := max(MAX_CHARACTERS, MAX_CHARACTERS_PER_POSITION * context)):
        raise PromptTooLong(
            f"the prompt has {characters:,} characters, and the limit is {most:,} at a context of "
            f"{context:,}; shorten it or raise the context (-c)"
        )


def check_text(text: str) -> None:
    if not isinstance(text, str):
        raise InputError(f"text must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"the text is not valid Unicode: it has the lone surrogate {text[error.start]!r} at "
            f"position {error.start}; check the encoding that it was read with"
        ) from None


def _joined(parts: Sequence[Part], encoded: Iterator[list[int]]) -> list[int]:
    """The ids of the parts, with those of each text taken from `encoded`."""
    ids: list[int] = []
    for part in parts:
        ids += next(encoded) if isinstance(part, str) else [part]
    return ids


def _strip_after(parts: Sequence[Part], tokens: frozenset[int]) -> list[Part]:
    stripped = (
        part.lstrip(string.whitespace) if before in tokens and isinstance(part, str) else part
        for before, part in zip([None, *parts], parts, strict=False)
    )
    return [part for part in stripped if part != ""]


def _split(text: str, tokens: Mapping[str, int]) -> list[Part]:
    """`text` with the spellings of `tokens` replaced by their ids, longest first."""
    # A pattern of all of a thousand reserved tokens would take longer to compile than this search.
    # It is a loop in Python, so that other threads get their turns.
    present = sorted((token for token in tokens if token in text), key=len, reverse=True)
    cuts = re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]
    return [tokens[cut] if index % 2 else cut for index, cut in enumerate(cuts) if cut]
