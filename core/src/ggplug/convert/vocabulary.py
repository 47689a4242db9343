"""A Hugging Face folder's tokenizer as GGUF `tokenizer.*` keys, in llama.cpp's conventions."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ggplug.errors import ModelError
from ggplug.tokenizer.pretokenizers import GPT2_WORDS, PRE_TOKENIZERS, PUNCTUATION
from ggplug.tokenizer.vocabulary import BYTE_TOKEN, GEMMA4_MARKUP, MAX_TOKENS, SPACE_MARK, TokenType

Json = dict[str, Any]

TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"

# Some models leave such tokens unmarked, which would let a user's text produce them.
_CONTROL_LOOKING = re.compile(r"<[|｜].*[|｜]>|<pad>|<mask>|<unused\d+>")
_SAMPLING_KEYS = {
    "temperature": ("temp", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "repetition_penalty": ("penalty_repeat", float),
}


def vocabulary_metadata(folder: Path, size: int | None = None) -> dict[str, Any]:
    """The vocabulary, with its special ids and chat templates.

    It is padded to `size`, or else to the size in config.json.
    """
    if not (folder / "tokenizer.json").is_file():
        raise ModelError(
            f"{folder} has no tokenizer.json; make one with transformers' "
            "AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)"
        )
    try:
        return _convert(folder, size)
    except OSError as error:
        raise ModelError(f"cannot read the tokenizer in {folder}: {error}") from error
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise ModelError(f"the tokenizer in {folder} is malformed: {error!r:.200}") from error


def sampling_metadata(folder: Path) -> dict[str, Any]:
    """The settings that generation_config.json recommends."""
    generation = _read(folder / "generation_config.json")
    return {
        f"general.sampling.{key}": kind(max(generation[name], 0))
        for name, (key, kind) in _SAMPLING_KEYS.items()
        if type(generation.get(name)) in (int, float) and generation[name] < 2**31
    }


def _convert(folder: Path, size: int | None) -> dict[str, Any]:
    tokenizer = _read(folder / "tokenizer.json")
    settings = _read(folder / "special_tokens_map.json") | _read(folder / "tokenizer_config.json")
    config = _read(folder / "config.json")
    config |= config.get("text_config") or {}
    generation = _read(folder / "generation_config.json")

    model = tokenizer["model"]
    if model.get("type", "BPE") != "BPE":
        raise ModelError(f"unknown tokenizer model {model['type']!r:.60}; ggplug converts BPE")
    tokens, types = _tokens(tokenizer, settings, size or config.get("vocab_size"))
    merges = [m.split(" ") if isinstance(m, str) else m for m in model["merges"]]
    ranked = [f"{left} {right}" for left, right in merges]
    keys: dict[str, Any]
    if any(step["type"] == "ByteLevel" for step in _steps(tokenizer.get("pre_tokenizer"))):
        keys = {"model": "gpt2", "pre": _pre_tokenizer_name(tokenizer), "merges": ranked}
    else:
        keys = _sentencepiece(tokenizer, settings, tokens, types, merges)
        if config.get("model_type", "").startswith("gemma4"):
            keys |= {"model": "gemma4", "pre": "gemma4", "merges": ranked}
    keys |= {"tokens": tokens, "token_type": np.array(types, np.int32)}
    keys |= _special_ids(tokens, settings, config, generation)
    keys["add_bos_token"] = "bos_token_id" in keys and _adds_bos(tokenizer, settings)
    if suppressed := generation.get("suppress_tokens"):
        keys["suppress_tokens"] = np.array(
            [token for token in suppressed if 0 <= token < len(tokens)], np.int32
        )
    named = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return named | _chat_template(folder, settings)


def _read(path: Path) -> Json:
    if not path.is_file():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} must hold a JSON object")
    return content


def _steps(stage: Json | None) -> Iterator[Json]:
    """The steps of a normalizer, pre-tokenizer or post-processor, with sequences flattened."""
    if stage and stage["type"] == "Sequence":
        for key in ("normalizers", "pretokenizers", "processors"):
            for step in stage.get(key, ()):
                yield from _steps(step)
    elif stage:
        yield stage


def _tokens(tokenizer: Json, settings: Json, size: int | None) -> tuple[list[str], list[int]]:
    entries = {id_: (text, TokenType.NORMAL) for text, id_ in tokenizer["model"]["vocab"].items()}
    added = {int(id_): token for id_, token in settings.get("added_tokens_decoder", {}).items()}
    added |= {token["id"]: token for token in tokenizer.get("added_tokens", ())}
    for id_, token in added.items():
        text = token["content"]
        if text in GEMMA4_MARKUP:
            # llama.cpp shows them in a reply only with this type.
            entries[id_] = (text, TokenType.USER_DEFINED)
        elif token.get("special") or _CONTROL_LOOKING.fullmatch(text):
            entries[id_] = (text, TokenType.CONTROL)
        else:
            entries[id_] = (text.replace(SPACE_MARK, " "), TokenType.USER_DEFINED)

    size = size or max(entries) + 1
    if size > MAX_TOKENS:
        raise ModelError(f"a vocabulary of {size:,} tokens is over the limit of {MAX_TOKENS:,}")
    # Added tokens past the end are common (a padding token, say); the model cannot use them.
    if outside := [id_ for id_ in entries.keys() - added.keys() if not 0 <= id_ < size]:
        raise ModelError(
            f"tokenizer.json has the token id {max(outside)}, but config.json's vocab_size is "
            f"{size}; check that they belong to the same model"
        )
    rows = [entries.get(id_) or (f"[PAD{id_}]", TokenType.UNUSED) for id_ in range(size)]
    return [text for text, _ in rows], [kind for _, kind in rows]


def _pre_tokenizer_name(tokenizer: Json) -> str:
    # llama.cpp leaves out NFC too, which changes nothing in ordinary text.
    steps = [step for step in _steps(tokenizer.get("normalizer")) if step["type"] != "NFC"]
    steps += _steps(tokenizer["pre_tokenizer"])
    patterns = tuple(filter(None, map(_pattern, steps)))
    matching = [entry for entry in PRE_TOKENIZERS if entry.patterns == patterns]
    if not matching:
        known = ", ".join(entry.names[0] for entry in PRE_TOKENIZERS)
        raise ModelError(
            f"unknown pre-tokenizer in tokenizer.json: {json.dumps(steps):.400}; "
            f"ggplug knows {known}"
        )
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
    steps = [*_steps(tokenizer.get("normalizer")), *_steps(tokenizer.get("pre_tokenizer"))]
    # Gemma's cuts at spaces, of which its normalizer has left none.
    kinds = {
        step["type"]
        for step in steps
        if not (step["type"] == "Split" and step["pattern"] == {"String": " "})
    }
    if not kinds or kinds - {"Prepend", "Replace", "Metaspace"}:
        raise ModelError(
            f"unknown pre-tokenizer in tokenizer.json: {json.dumps(steps):.400}; "
            "ggplug converts byte-level BPE and SentencePiece BPE"
        )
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


def _special_ids(
    tokens: list[str], settings: Json, config: Json, generation: Json
) -> dict[str, int]:
    ids = {text: id_ for id_, text in enumerate(tokens)}

    def candidates(role: str) -> list[int]:
        token = settings.get(f"{role}_token")
        found = [ids.get(token["content"] if isinstance(token, dict) else token or "")]
        for source in (generation, config):
            value = source.get(f"{role}_token_id")
            found += value if isinstance(value, list) else [value]
        return [id_ for id_ in dict.fromkeys(found) if type(id_) is int and 0 <= id_ < len(tokens)]

    # GGUF has three places for tokens that end a reply.
    roles = {"bos": ["bos"], "eos": ["eos", "eot", "eom"], "unk": ["unknown"], "pad": ["padding"]}
    return {
        f"{name}_token_id": id_
        for role, names in roles.items()
        for name, id_ in zip(names, candidates(role), strict=False)
    }


def _adds_bos(tokenizer: Json, settings: Json) -> bool:
    return bool(settings.get("add_bos_token")) or any(
        step["type"] == "TemplateProcessing" and "SpecialToken" in step["single"][0]
        for step in _steps(tokenizer.get("post_processor"))
    )


def _chat_template(folder: Path, settings: Json) -> dict[str, str]:
    if (path := folder / "chat_template.jinja").is_file():
        source = path.read_text(encoding="utf-8-sig")
    else:
        source = (_read(folder / "chat_template.json") | settings).get("chat_template") or ""
    if isinstance(source, str):
        own = {"tokenizer.chat_template": source} if source else {}
        if (path := folder / TOOL_TEMPLATE_FILE).is_file():
            own["tokenizer.chat_template.tool_use"] = path.read_text(encoding="utf-8-sig")
        return own
    return {
        f"tokenizer.chat_template.{entry['name']}".removesuffix(".default"): str(entry["template"])
        for entry in source
    }
