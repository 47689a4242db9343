"""The special tokens around the inputs of embedding and reranking models."""

from collections.abc import Mapping
from typing import NamedTuple

from ggplug.formats.metadata import Metadata
from ggplug.tokenizer.vocabulary import Vocabulary

# Files with these pre-tokenizers are RoBERTa's kind, and the first ones have no flags to say so.
_ROBERTA_PRE_TOKENIZERS = ("roberta-bpe", "jina-v1-en", "jina-v2-code")


class Frame(NamedTuple):
    """One text is `start + ids + end`, and a pair is `start + first + between + second + end`."""

    start: tuple[int, ...]
    between: tuple[int, ...]
    end: tuple[int, ...]


def is_like_roberta(metadata: Metadata, roles: Mapping[str, int]) -> bool:
    """Whether the flags that a file leaves out are those of `<s> A </s></s> B </s>`."""
    if metadata.text("tokenizer.ggml.model") == "t5":
        return "separator" in roles
    return metadata.text("tokenizer.ggml.pre", "") in _ROBERTA_PRE_TOKENIZERS


def read_frame(metadata: Metadata, vocabulary: Vocabulary, bos: int | None) -> Frame:
    roles = vocabulary.roles
    kind = metadata.text("tokenizer.ggml.model")
    eos, separator = roles.get("eos"), roles.get("separator")
    like_roberta = is_like_roberta(metadata, roles)
    adds_eos = metadata.flag("tokenizer.ggml.add_eos_token", like_roberta or kind == "t5")
    adds_separator = metadata.flag("tokenizer.ggml.add_sep_token", like_roberta)
    if kind == "bert":
        # Its flags have changed their meaning over time. Only MPNet's `</s>` comes in twos.
        end = _present(separator)
        doubled = adds_eos and adds_separator and separator != vocabulary.ids.get("[SEP]")
        return Frame(_present(bos), end * 2 if doubled else end, end)
    end = _present(separator if eos is None else eos) if adds_eos else ()
    return Frame(_present(bos), end + (_present(separator) if adds_separator else ()), end)


def _present(token: int | None) -> tuple[int, ...]:
    return () if token is None else (token,)
