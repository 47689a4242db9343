"""The keys particular to each kind of vocabulary, from the stages in its tokenizer.json."""

import base64
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from ggplug.errors import ModelError
from ggplug.tokenizer.charsmap import checked_charsmap
from ggplug.tokenizer.pretokenizers import GPT2_WORDS, PRE_TOKENIZERS, PUNCTUATION
from ggplug.tokenizer.vocabulary import BYTE_TOKEN, SPACE_MARK, TokenType

Json = dict[str, Any]

# With any other class, transformers lets tokenizer_config.json overrule BERT's normalizer.
_GENERIC_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")


def kind_of(model: Json) -> str:
    """Older files leave the type out."""
    shape = "BPE" if "merges" in model else "WordPiece"
    kind = model.get("type", "Unigram" if isinstance(model.get("vocab"), list) else shape)
    if kind not in ("BPE", "WordPiece", "Unigram"):
        raise ModelError(
            f"unknown tokenizer model {kind!r:.60}; ggplug converts BPE, WordPiece and Unigram"
        )
    return str(kind)


def kind_keys(
    tokenizer: Json, settings: Json, config: Json, tokens: list[str], types: list[int]
) -> Json:
    """Also changes `tokens` and `types` to that kind's conventions."""
    model = tokenizer["model"]
    if kind_of(model) == "WordPiece":
        return _wordpiece(tokenizer, settings, tokens, types)
    if kind_of(model) == "Unigram":
        return _unigram(tokenizer, tokens, types)
    merges = [m.split(" ") if isinstance(m, str) else m for m in model["merges"]]
    ranked = [f"{left} {right}" for left, right in merges]
    if any(step["type"] == "ByteLevel" for step in steps_of(tokenizer.get("pre_tokenizer"))):
        return {"model": "gpt2", "pre": _pre_tokenizer_name(tokenizer), "merges": ranked}
    keys = _sentencepiece(tokenizer, settings, tokens, types, merges)
    if config.get("model_type", "").startswith("gemma4"):
        keys |= {"model": "gemma4", "pre": "gemma4", "merges": ranked}
    return keys


def steps_of(stage: Json | None) -> Iterator[Json]:
    """The steps of a normalizer, pre-tokenizer or post-processor, with sequences flattened."""
    if stage and stage["type"] == "Sequence":
        for key in ("normalizers", "pretokenizers", "processors"):
            for step in stage.get(key, ()):
                yield from steps_of(step)
    elif stage:
        yield stage


def _pre_tokenizer_name(tokenizer: Json) -> str:
    # llama.cpp leaves out NFC too, which changes nothing in ordinary text.
    steps = [step for step in steps_of(tokenizer.get("normalizer")) if step["type"] != "NFC"]
    steps += steps_of(tokenizer["pre_tokenizer"])
    patterns = tuple(filter(None, map(_pattern, steps)))
    rows = [entry for entry in PRE_TOKENIZERS if entry.alphabet == "bytes"]
    matching = [entry for entry in rows if entry.patterns == patterns]
    # DeepSeek's first vocabulary has no token of two digits, so llama.cpp's runs of them cut alike.
    if not matching and patterns[-1:] == (r"\p{N}",):
        runs = (*patterns[:-1], r"\p{N}+")
        matching = [own for own in rows if "deepseek-llm" in own.names and own.patterns == runs]
    if not matching:
        known = ", ".join(entry.names[0] for entry in rows)
        raise _unknown(steps, f"ggplug knows {known}")
    whole_words = bool(tokenizer["model"].get("ignore_merges"))
    return max(matching, key=lambda entry: entry.whole_words == whole_words).names[0]


def _pattern(step: Json) -> str | None:
    """The pattern whose matches a step isolates, or None for a step that cuts nothing."""
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return GPT2_WORDS if step.get("use_regex", True) else None
        # Keeping only the matches is the same, since the patterns used that way match everything.
        case {"type": "Split", "pattern": {"Regex": str(pattern)}} if step[
            "behavior"
        ] == "Isolated" or (step["behavior"] == "Removed" and step["invert"]):
            return pattern.replace("\r", r"\r").replace("\n", r"\n")
        case {"type": "Digits"}:
            return r"\p{N}" if step["individual_digits"] else r"\p{N}+"
        case {"type": "Punctuation", "behavior": "Contiguous"}:
            return PUNCTUATION
    return "unknown"


def _sentencepiece(
    tokenizer: Json, settings: Json, tokens: list[str], types: list[int], merges: list[list[str]]
) -> dict[str, Any]:
    """The keys particular to SentencePiece. Marks the byte and unknown tokens in `types`."""
    steps = _text_steps(tokenizer)
    # Gemma's cuts at spaces, of which its normalizer has left none.
    kinds = {
        step["type"]
        for step in steps
        if not (step["type"] == "Split" and step["pattern"] == {"String": " "})
    }
    if not kinds or kinds - {"Prepend", "Replace", "Metaspace"}:
        raise _unknown(steps, "ggplug converts byte-level BPE and SentencePiece BPE")
    for id_, text in enumerate(tokens):
        if BYTE_TOKEN.fullmatch(text):
            types[id_] = TokenType.BYTE
        elif text == tokenizer["model"].get("unk_token"):
            types[id_] = TokenType.UNKNOWN

    # tokenizer.json has no scores, but only their order matters, and the merges keep that.
    ranks: dict[str, int] = {}
    for left, right in merges:
        ranks.setdefault(left + right, len(ranks))
    scheme = "always" if "Prepend" in kinds else "never"
    for step in steps:
        if step["type"] == "Metaspace" and step.get("add_prefix_space", True):
            scheme = step.get("prepend_scheme", "always")
    if scheme == "always" and settings.get("legacy") is False:
        scheme = "first"
    return {
        "model": "llama",
        "pre": "default",
        "scores": np.array([-ranks.get(text, len(ranks)) for text in tokens], np.float32),
        "add_space_prefix": scheme != "never",
        "metaspace.prepend_scheme": scheme,
    }


def _wordpiece(tokenizer: Json, settings: Json, tokens: list[str], types: list[int]) -> Json:
    steps = _text_steps(tokenizer)
    if [step["type"] for step in steps] != ["BertNormalizer", "BertPreTokenizer"]:
        raise _unknown(steps, "ggplug converts WordPiece with BertNormalizer and BertPreTokenizer")
    normalizer = steps[0]
    overrides = {} if settings.get("tokenizer_class") in _GENERIC_CLASSES else settings
    lowercase = bool(overrides.get("do_lower_case", normalizer["lowercase"]))
    strips = overrides.get("strip_accents", normalizer.get("strip_accents"))
    splits = overrides.get("tokenize_chinese_chars", normalizer["handle_chinese_chars"])

    model = tokenizer["model"]
    unknown = model["vocab"][model["unk_token"]]
    types[unknown] = TokenType.CONTROL
    prefix = model["continuing_subword_prefix"]
    for id_, text in enumerate(tokens):
        if types[id_] in (TokenType.NORMAL, TokenType.USER_DEFINED):
            inner = text.removeprefix(prefix) if types[id_] == TokenType.NORMAL else text
            tokens[id_] = inner if inner and inner != text else SPACE_MARK + text
            # This spelling would pass for the start of a word.
            if inner != text and inner.startswith(SPACE_MARK) and inner != SPACE_MARK:
                tokens[id_] = ""
    _retire_repeats(tokens, types)
    return {
        "model": "bert",
        "pre": "default",
        "unknown_token_id": unknown,
        "normalizer.lowercase": lowercase,
        "normalizer.strip_accents": lowercase if strips is None else bool(strips),
        "normalizer.split_chinese": bool(splits),
    }


def _unigram(tokenizer: Json, tokens: list[str], types: list[int]) -> Json:
    model = tokenizer["model"]
    if model.get("byte_fallback"):
        raise ModelError("ggplug cannot convert a Unigram vocabulary with byte fallback")
    keys: Json = {"model": "t5", "pre": "default", "remove_extra_whitespaces": False}
    steps = _text_steps(tokenizer)
    hint = "ggplug converts Unigram with SentencePiece's normalizer and Metaspace"
    for step in steps:
        match step:
            case {"type": "Precompiled"}:
                if data := base64.b64decode(step["precompiled_charsmap"] or ""):
                    keys["precompiled_charsmap"] = np.frombuffer(data, np.uint8)
                    checked_charsmap(keys["precompiled_charsmap"])
            case {"type": "NFC"}:
                keys["normalizer.nfc"] = True
            # Each version of transformers has its own way to write SentencePiece's one option.
            case {"type": "WhitespaceSplit"} | {"type": "Replace", "pattern": {"Regex": " {2,}"}}:
                keys["remove_extra_whitespaces"] = True
            case {"type": "Strip"}:
                pass
            case {"type": "Metaspace", "replacement": mark} if mark == SPACE_MARK:
                adds_space = step.get("prepend_scheme") != "never"
                keys["add_space_prefix"] = adds_space and bool(step.get("add_prefix_space", True))
            case _:
                raise _unknown([step], hint)
    if "add_space_prefix" not in keys:
        raise _unknown(steps[-1:], hint)

    keys["unknown_token_id"] = range(len(tokens))[model["unk_id"]]
    types[model["unk_id"]] = TokenType.UNKNOWN
    scores = [score for _, score in model["vocab"]]
    keys["scores"] = np.array(scores + [0.0] * len(tokens), np.float32)[: len(tokens)]
    _retire_repeats(tokens, types)
    return keys


def _retire_repeats(tokens: list[str], types: list[int]) -> None:
    """llama.cpp refuses a repeated token. The last one is the one that transformers uses."""
    last = {text: id_ for id_, text in enumerate(tokens) if text}
    for id_, text in enumerate(tokens):
        if last.get(text) != id_:
            tokens[id_], types[id_] = f"[PAD{id_}]", TokenType.UNUSED


def _text_steps(tokenizer: Json) -> list[Json]:
    return [*steps_of(tokenizer.get("normalizer")), *steps_of(tokenizer.get("pre_tokenizer"))]


def _unknown(steps: list[Json], hint: str) -> ModelError:
    return ModelError(f"unknown pre-tokenizer in tokenizer.json: {json.dumps(steps):.400}; {hint}")
