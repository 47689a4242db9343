"""How each byte-level vocabulary cuts text into words, by its `tokenizer.ggml.pre` name."""

from typing import NamedTuple

from ggplug.errors import ModelError


class PreTokenizer(NamedTuple):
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

_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_LETTERS = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _cased(ending: str = "") -> str:
    """Words that also end where a capital follows a small letter."""
    return f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"


def _words(letters: str, digits: str, symbols: str = _SYMBOLS + r"[\r\n]*") -> str:
    return "|".join([letters, digits, symbols, _SPACES])


_LLAMA3 = _words(_LETTERS, _DIGITS)
_QWEN35 = _words(
    rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
)
_TEKKEN = _words(_cased(), _DIGIT, _SYMBOLS + r"[\r\n/]*")
_GPT4O = _words(_cased(f"{_CONTRACTION}?"), _DIGITS, _SYMBOLS + r"[\r\n/]*")
_SEED_CODER = _words(_LETTERS, r"\p{N}{1}", r" ?[^\s\p{L}\p{N}\r\n]+")
_BAILING = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]++[\r\n]*"
    r"|\s*[\r\n]|\s+(?!\S)|\s+"
)
_DEEPSEEK3 = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}"
)
_BLOOM = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"

PRE_TOKENIZERS = (
    PreTokenizer(
        ("llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "lfm2", "midm-2.0"),
        (_LLAMA3,),
        whole_words=True,
        adds_bos=True,
    ),
    PreTokenizer(("smaug-bpe", "dbrx", "chatglm-bpe"), (_LLAMA3,)),
    PreTokenizer(("glm4", "glm5"), (_LLAMA3,), whole_words=True),
    PreTokenizer(("minicpm5",), (_DIGITS, _words(_LETTERS, r"\p{N}+")), whole_words=True),
    PreTokenizer(
        (
            *("qwen2", "deepseek-r1-qwen", "stablelm2", "hunyuan"),
            *("megrez", "kormo", "solar-open", "grok-2"),
        ),
        (_words(_LETTERS, _DIGIT),),
    ),
    PreTokenizer(("qwen35",), (_QWEN35,)),
    PreTokenizer(("gpt-4o", "llama4", "minimax-m2", "kanana2"), (_GPT4O,)),
    PreTokenizer(("tekken", "pixtral"), (_TEKKEN,), whole_words=True, adds_bos=True),
    PreTokenizer(("seed-coder",), (_SEED_CODER,)),
    PreTokenizer(("bailingmoe", "bailingmoe2", "llada-moe"), (_BAILING,)),
    PreTokenizer(
        ("deepseek-v3", "hunyuan-dense", "joyai-llm"), (_DIGITS, _HAN_AND_KANA, _DEEPSEEK3)
    ),
    PreTokenizer(("deepseek-coder",), (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT)),
    PreTokenizer(
        ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"),
        (_DIGIT, GPT2_WORDS),
    ),
    PreTokenizer(
        (
            *("gpt-2", "phi-2", "mpt", "olmo", "jais", "exaone4"),
            *("gigachat", "a.x-4.0", "mellum", "trillion", "granite-docling"),
            *("roberta-bpe", "jina-v1-en", "jina-v2-code", "jina-v2-de", "jina-v2-es"),
            "modern-bert",
        ),
        (GPT2_WORDS,),
    ),
    PreTokenizer(("falcon",), (PUNCTUATION, GPT2_WORDS, "[0-9][0-9][0-9]")),
    PreTokenizer(("bloom", "poro-chat", "gpt3-finnish"), (_BLOOM,)),
    PreTokenizer(("viking",), (_BLOOM, _DIGIT)),
    PreTokenizer(("default",), (r"[\p{P}$+<=>^~|]+", GPT2_WORDS, r"\p{N}+", "[0-9][0-9][0-9]")),
)


def pre_tokenizer_named(name: str) -> PreTokenizer:
    for entry in PRE_TOKENIZERS:
        if name in entry.names:
            return entry
    known = ", ".join(sorted(name for entry in PRE_TOKENIZERS for name in entry.names))
    raise ModelError(f"unknown pre-tokenizer {name!r:.60}; ggplug knows {known}")
