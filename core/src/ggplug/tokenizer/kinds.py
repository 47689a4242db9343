"""The kinds of vocabulary, by their `tokenizer.ggml.model` name."""

from collections.abc import Callable

from ggplug.formats.metadata import Metadata
from ggplug.tokenizer.bpe import Gemma4Bpe, SentencePieceBpe, WordBpe
from ggplug.tokenizer.segmenter import Segmenter
from ggplug.tokenizer.unigram import Unigram
from ggplug.tokenizer.vocabulary import Vocabulary
from ggplug.tokenizer.wordpiece import WordPiece

KINDS: dict[str, Callable[[Metadata, Vocabulary], Segmenter]] = {
    "bert": WordPiece,
    "gemma4": Gemma4Bpe,
    "gpt2": WordBpe,
    "llama": SentencePieceBpe,
    "t5": Unigram,
    "whitespace": WordBpe,
}
