"""A Hugging Face folder's tokenizer as GGUF `tokenizer.*` keys, in llama.cpp's conventions."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from ggplug.convert.vocabulary_kinds import Json, kind_keys, kind_of
from ggplug.convert.vocabulary_roles import named_token, role_keys
from ggplug.errors import ModelError
from ggplug.tokenizer.vocabulary import GEMMA4_MARKUP, MAX_TOKENS, SPACE_MARK, TokenType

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
    if not any((folder / name).is_file() for name in ("tokenizer.json", "vocab.txt")):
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
    settings = _read(folder / "special_tokens_map.json") | _read(folder / "tokenizer_config.json")
    config = _read(folder / "config.json")
    config |= config.get("text_config") or {}
    generation = _read(folder / "generation_config.json")

    has_json = (folder / "tokenizer.json").is_file()
    tokenizer = _read(folder / "tokenizer.json") if has_json else _from_word_list(folder, settings)
    templates = _chat_template(folder, settings)

    tokens, types = _tokens(tokenizer, settings, size or config.get("vocab_size"))
    # Roles come first, since they go by spellings that the kind may change.
    keys = role_keys(tokenizer, settings, [generation, config], tokens, "".join(templates.values()))
    keys |= kind_keys(tokenizer, settings, config, tokens, types)
    keys |= {"tokens": tokens, "token_type": np.array(types, np.int32)}
    if suppressed := generation.get("suppress_tokens"):
        keys["suppress_tokens"] = np.array(
            [token for token in suppressed if 0 <= token < len(tokens)], np.int32
        )
    named = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return named | templates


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


def _from_word_list(folder: Path, settings: Json) -> Json:
    """The tokenizer.json that transformers would make of BERT's vocab.txt."""
    if settings.get("word_tokenizer_type", "basic") != "basic":
        raise ModelError(f"ggplug cannot cut words with {settings['word_tokenizer_type']!r:.60}")
    lines = (folder / "vocab.txt").read_text(encoding="utf-8").removesuffix("\n").split("\n")
    ids = {text: id_ for id_, text in enumerate(lines)}
    special = {
        role: named_token(settings, role) or f"[{role.upper()}]"
        for role in ("cls", "sep", "unk", "pad", "mask")
    }
    added = _read(folder / "added_tokens.json")
    added |= {text: ids[text] for text in special.values() if text in ids}
    control = {*special.values(), *map(str, settings.get("additional_special_tokens") or ())}
    described = settings.get("added_tokens_decoder", {})
    return {
        "model": {"vocab": ids, "unk_token": special["unk"], "continuing_subword_prefix": "##"},
        "added_tokens": [
            {"id": id_, "content": text, "special": text in control}
            for text, id_ in added.items()
            if str(id_) not in described
        ],
        "normalizer": {"type": "BertNormalizer", "lowercase": True, "handle_chinese_chars": True},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing"}
        | {role: [special[role], ids[special[role]]] for role in ("cls", "sep")},
    }


def _tokens(tokenizer: Json, settings: Json, size: int | None) -> tuple[list[str], list[int]]:
    model = tokenizer["model"]
    if kind_of(model) == "Unigram":
        entries = {id_: (text, TokenType.NORMAL) for id_, (text, _) in enumerate(model["vocab"])}
    else:
        entries = {id_: (text, TokenType.NORMAL) for text, id_ in model["vocab"].items()}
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
