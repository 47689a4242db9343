"""How each vocabulary with merges cuts text into words, by its `tokenizer.ggml.pre` name."""

from typing import Literal, NamedTuple

from ggplug.errors import ModelError
from ggplug.tokenizer.vocabulary import SPACE_MARK


class PreTokenizer(NamedTuple):
    names: tuple[str, ...]
    """The name that `convert` writes, then its aliases."""
    patterns: tuple[str, ...]
    """Each cuts the words that the one before left. `convert` knows a row by them."""
    whole_words: bool = False
    """A word that is in the vocabulary is one token, whatever the merges would make of it."""
    adds_bos: bool = False
    """Applies where the file does not say."""
    needs_bos: bool = False
    """Applies whatever the file says."""
    alphabet: Literal["bytes", "characters"] = "bytes"
    """What merges start from. A character with no token is spelled in byte tokens."""
    replacements: tuple[tuple[str, str], ...] = ()
    """Patterns, in Python's syntax, and what their matches become before the text is cut."""
    lowercase: bool = False
    marks_unknown: bool = False
    """A character with no token is the unknown token instead."""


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
# The letters that have a case.
_DEEPSEEK_LETTERS = (
    "A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373"
    "\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5"
    "\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba"
    "\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45"
    "\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe"
    "\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134"
    "\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee"
    "\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf"
    "\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f"
    "\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2"
    "\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_DEEPSEEK = (
    r"[\r\n]",
    rf"\s?[{_DEEPSEEK_LETTERS}]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _CJK,
    r"\p{N}+",
)
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"


# From here on the patterns cut as llama.cpp does, which knows no case in these.
_UNCASED = rf"{_LEAD}[\p{{L}}\p{{M}}]+{_CONTRACTION}?"
_SLASHED = _SYMBOLS + r"[\r\n/]*"
_HAN = r"\x{3400}-\x{4dbf}\x{4e00}-\x{9fff}\x{f900}-\x{faff}\x{20000}-\x{2ebef}\x{2f800}-\x{2fa1f}"
_KIMI = _words(rf"[{_HAN}]+|{_LEAD}[\p{{L}}&&[^{_HAN}]]+{_CONTRACTION}?", _DIGITS)
_YOUTU_SCRIPTS = (
    "[\uac00-\ud7a3\u3131-\u318e]+"
    "|[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c\u3001-\u303f\ufe30-\ufe4f]+"
    f"|[\u3105-\u312f]+|{_HAN_AND_KANA}"
)
_AFMOE_SCRIPTS = (
    "[\u3400-\u4dbf\u4e00-\ud7ff\ue000-\ufaff\u3040-\u30ff\uff65-\uff9f\u2f00-\u2fdf\u0e40-\u0eff"
    "\u1780-\u17ff\u1000-\u109f\u1100-\u11ff]+"
)
_JAIS2_SPACES = "|".join(
    rf"\s{{{count}}}(?!\S)" for count in (512, 256, 128, 64, 32, 16, 8, 4, "1,2")
)
_JAIS2 = rf"{_LETTERS}|{_DIGITS}|{_SYMBOLS}[\r\n]*|\s*[\r\n]+|{_JAIS2_SPACES}|\s"
_EXAONE_MOE = (
    rf"{_CONTRACTION}|{_LEAD}(?:\p{{L}}\p{{M}}*(?: \p{{L}}\p{{M}}*)*)+|{_DIGIT}"
    rf"|{_SYMBOLS}[\r\n/]?|\s*[\r\n]|\s+(?!\S)|\s+"
)
_SPARK = _DEEPSEEK3.replace(rf"[\r\n]*|{_SPACES}", r"|[\r\n]|\s+(?!\S)|\s+")
_CHAMELEON = (
    *("<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", r"[\t\n]|    |  ", _DIGIT),
    *(r"[\p{P}!-/:-@\[-`{-~]", GPT2_WORDS),
)
_LINES = r"[^\n]+|\n+"
_MARKED_SPACES = ((" ", SPACE_MARK),)


def _leading(digit: str) -> str:
    """The digits before a number's groups of three. Only a number's start looks ahead."""
    return rf"(?<!{digit}){digit}{{1,2}}(?=(?:{digit}{{3}})*+(?!{digit}))"


_THOUSANDS = rf"{_leading(_DIGIT)}|{_DIGIT}{{3}}"
_AFTER_THOUSANDS = rf"\P{{N}}*+(?:{_THOUSANDS})|\P{{N}}+"
_BEFORE_THOUSANDS = rf"(?:{_leading('[0-9]')}|[0-9]{{3}}|)(?:[^0-9]+(?:{_leading('[0-9]')})?)*"

FASTER = {r"\s+$": r"(?<!\s)\s++$"}
"""The same matches, for patterns whose time grows with the square of a run's length."""

PRE_TOKENIZERS = (
    PreTokenizer(
        (
            "llama-bpe",
            "llama3",
            "llama-v3",
            "falcon3",
            "falcon-h1",
            "lfm2",
            "midm-2.0",
            "jina-v5-nano",
        ),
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
            *("megrez", "kormo", "solar-open", "grok-2", "f2llmv2", "domyn-edge"),
        ),
        (_words(_LETTERS, _DIGIT),),
    ),
    PreTokenizer(("qwen35",), (_QWEN35,)),
    PreTokenizer(("gpt-4o", "llama4", "minimax-m2", "kanana2", "talkie"), (_GPT4O,)),
    PreTokenizer(("inkling2", "granite-embed-multi-97m"), (_GPT4O,), whole_words=True),
    PreTokenizer(("tekken", "pixtral"), (_TEKKEN,), whole_words=True, adds_bos=True),
    PreTokenizer(("seed-coder",), (_SEED_CODER,)),
    PreTokenizer(("bailingmoe", "bailingmoe2", "llada-moe"), (_BAILING,)),
    PreTokenizer(
        ("deepseek-v3", "hunyuan-dense", "joyai-llm", "hy_v4"), (_DIGITS, _HAN_AND_KANA, _DEEPSEEK3)
    ),
    PreTokenizer(("deepseek-llm",), _DEEPSEEK),
    PreTokenizer(("deepseek-coder",), (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, _DIGIT)),
    PreTokenizer(
        (
            *("smollm", "starcoder", "refact", "command-r"),
            *("codeshell", "exaone", "minerva-7b", "mellum2"),
        ),
        (_DIGIT, GPT2_WORDS),
    ),
    PreTokenizer(
        (
            *("gpt-2", "phi-2", "mpt", "olmo", "jais", "exaone4"),
            *("gigachat", "a.x-4.0", "mellum", "trillion", "granite-docling"),
            *("roberta-bpe", "jina-v1-en", "jina-v2-code", "jina-v2-de", "jina-v2-es"),
            *("modern-bert", "jina-de", "jina-es"),
        ),
        (GPT2_WORDS,),
    ),
    PreTokenizer(("falcon",), (PUNCTUATION, GPT2_WORDS, "[0-9][0-9][0-9]")),
    PreTokenizer(("bloom", "poro-chat", "gpt3-finnish"), (_BLOOM,)),
    PreTokenizer(("viking",), (_BLOOM, _DIGIT)),
    PreTokenizer(
        ("nemotron-3.5-embed",),
        (_TEKKEN,),
        whole_words=True,
        adds_bos=True,
        replacements=((r"(?<=[\[<])\u200c", ""),),
    ),
    PreTokenizer(
        ("tekken-num3",), (_words(_cased(), _THOUSANDS, _SLASHED),), whole_words=True, adds_bos=True
    ),
    PreTokenizer(("kimi-k2",), (_KIMI,)),
    PreTokenizer(
        ("flint",), (_DIGITS, _HAN_AND_KANA, rf"{_UNCASED}| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}")
    ),
    PreTokenizer(
        ("youtu",), (_YOUTU_SCRIPTS, _words(_UNCASED, _DIGIT, _SLASHED)), whole_words=True
    ),
    PreTokenizer(
        ("tiny_aya", "cohere2moe"), (_AFTER_THOUSANDS, _words(_UNCASED, _DIGITS, _SLASHED))
    ),
    PreTokenizer(("afmoe",), (_AFTER_THOUSANDS, _AFMOE_SCRIPTS, _DEEPSEEK3)),
    PreTokenizer(("spark2_5",), (_DIGITS, _HAN_AND_KANA, _SPARK, _DIGIT)),
    PreTokenizer(("jais-2",), (_JAIS2,)),
    PreTokenizer(("exaone-moe",), (_EXAONE_MOE,)),
    PreTokenizer(("laguna",), (_LINES, _words(_LETTERS, _DIGIT))),
    PreTokenizer(("ufakzeka",), (_words(rf"{_LEAD}\p{{L}}+", _DIGIT),)),
    PreTokenizer(
        ("k2-horizon",), (_words(rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}\u200c\u200d]+", _DIGITS),)
    ),
    PreTokenizer(("chameleon",), _CHAMELEON, adds_bos=True),
    PreTokenizer(("superbpe",), (r"\p{N}+", _BEFORE_THOUSANDS)),
    PreTokenizer(("zonos3",), (r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)",)),
    PreTokenizer(
        ("gemma4", "granite-embed-multi-311m"),
        (_LINES,),
        needs_bos=True,
        alphabet="characters",
        replacements=_MARKED_SPACES,
    ),
    PreTokenizer(
        ("sarvam-moe", "domyn-small"), (_LINES,), alphabet="characters", replacements=_MARKED_SPACES
    ),
    PreTokenizer(
        ("mmbert",),
        (rf"\n+|{SPACE_MARK}[^\n{SPACE_MARK}]*",),
        alphabet="characters",
        replacements=(*_MARKED_SPACES, (rf"(?m)^(?=[^\n{SPACE_MARK}])", SPACE_MARK)),
    ),
    PreTokenizer(
        ("soprano",),
        (_DIGIT, r"\s+|[\p{L}\p{N}_]+|[^\p{L}\p{N}_\s]+"),
        alphabet="characters",
        replacements=((r"\s+", " "),),
        lowercase=True,
        marks_unknown=True,
    ),
    PreTokenizer(("whitespace",), (r"\S+",), alphabet="characters"),
    PreTokenizer(("default",), (r"[\p{P}$+<=>^~|]+", GPT2_WORDS, r"\p{N}+", "[0-9][0-9][0-9]")),
)


def pre_tokenizer_named(name: str) -> PreTokenizer:
    for entry in PRE_TOKENIZERS:
        if name in entry.names:
            return entry
    known = ", ".join(sorted(name for entry in PRE_TOKENIZERS for name in entry.names))
    raise ModelError(f"unknown pre-tokenizer {name!r:.60}; ggplug knows {known}")
