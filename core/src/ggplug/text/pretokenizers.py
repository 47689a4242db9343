"""How each byte-level vocabulary cuts text into words, by its `tokenizer.ggml.pre` name."""

from dataclasses import dataclass

from ggplug.errors import ModelError


@dataclass(frozen=True)
class PreTokenizer:
    names: tuple[str, ...]
    """The name that `convert` writes, then its aliases."""
    patterns: tuple[str, ...]
    """Each cuts the words that the one before left. Spelled as in the model's tokenizer.json."""
    whole_words: bool = False
    """A word that is in the vocabulary is one token, whatever the merges would make of it."""
    adds_bos: bool = False
    """Applies where the file does not say."""


GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
PUNCTUATION = r"[\p{P}$+<=>^~|`]+"

_LETTERS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_LETTERS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"

_LLAMA3 = "|".join([_LETTERS, r"\p{N}{1,3}", _SYMBOLS + r"[\r\n]*", _SPACES])
_QWEN2 = "|".join([_LETTERS, r"\p{N}", _SYMBOLS + r"[\r\n]*", _SPACES])
_TEKKEN = "|".join([_CASED_LETTERS, r"\p{N}", _SYMBOLS + r"[\r\n/]*", _SPACES])
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"

PRE_TOKENIZERS = (
    PreTokenizer(
        ("llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "lfm2", "midm-2.0"),
        (_LLAMA3,),
        whole_words=True,
        adds_bos=True,
    ),
    PreTokenizer(("smaug-bpe", "dbrx"), (_LLAMA3,)),
    PreTokenizer(("qwen2", "deepseek-r1-qwen"), (_QWEN2,)),
    PreTokenizer(("smollm", "starcoder", "refact", "command-r"), (r"\p{N}", GPT2_WORDS)),
    PreTokenizer(("tekken", "pixtral"), (_TEKKEN,), whole_words=True, adds_bos=True),
    PreTokenizer(("gpt-2", "phi-2", "mpt", "olmo"), (GPT2_WORDS,)),
    PreTokenizer(("falcon",), (PUNCTUATION, GPT2_WORDS, "[0-9][0-9][0-9]")),
    PreTokenizer(("deepseek-coder",), ("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}")),
    PreTokenizer(("default",), (r"[\p{P}$+<=>^~|]+", GPT2_WORDS, r"\p{N}+", "[0-9][0-9][0-9]")),
)


def pre_tokenizer_named(name: str) -> PreTokenizer:
    for entry in PRE_TOKENIZERS:
        if name in entry.names:
            return entry
    known = ", ".join(sorted(name for entry in PRE_TOKENIZERS for name in entry.names))
    raise ModelError(f"unknown pre-tokenizer {name!r:.60}; ggplug knows {known}")
