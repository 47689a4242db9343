"""A GGUF file's tokens, checked, with the roles that llama.cpp gives them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggplug.errors import ModelError
from ggplug.formats.metadata import Metadata

MAX_TOKENS = 1 << 22
MAX_TOKEN_LENGTH = 4096
SPACE_MARK = "▁"
BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")

# Files name at most three tokens that end a reply, and often the wrong ones.
_STOP_SPELLINGS = (
    *("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>"),
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "<EOT>", "_<EOT>", "[EOT]"),
    *("<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|tool_response>", "[e~["),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|ifm|im_end|>"),
    *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]", "<|file_sep|>"),
    *("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
)
# Where a vocabulary has the first token, the second does not end a reply.
_STOP_EXCEPTIONS = {
    **dict.fromkeys(("<|return|>", "<|flush|>"), "<|end|>"),  # It ends gpt-oss's reasoning.
    **dict.fromkeys(("<end_of_turn>", "<turn|>"), "</s>"),  # To Gemma it is an HTML tag.
}
_STOP_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_INFILL_ROLES = ("fim_pre", "fim_suf", "fim_mid", "prefix", "suffix", "middle")
# Control tokens that mark reasoning and tool calls. They stay in a reply's text for its parser.
GEMMA4_MARKUP = (
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"),
    *("<|tool_response>", "<tool_response|>", '<|"|>'),
)
_GPT_OSS_MARKUP = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")
# The ids of the roles that a file does not name, by its kind of vocabulary.
_USUAL_ROLES = {"llama": {"unknown": 0, "bos": 1, "eos": 2}, "t5": {"eos": 1}}
_BERT_ROLES = {
    "bos": "[CLS]",
    "separator": "[SEP]",
    "unknown": "[UNK]",
    "padding": "[PAD]",
    "mask": "[MASK]",
}
# The word in a key, and its role. "seperator" is llama.cpp's spelling.
_ENCODER_ROLES = {"cls": "cls", "mask": "mask", "separator": "separator", "seperator": "separator"}


class TokenType(IntEnum):
    """The values of `tokenizer.ggml.token_type`."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass(frozen=True)
class Vocabulary:
    tokens: list[str]
    ids: dict[str, int]
    types: NDArray[Any]
    roles: dict[str, int]
    """The ids that the file names, by the word in their key: "bos", "eos", "unknown" and so on."""
    stop_tokens: frozenset[int]
    stop_spellings: frozenset[str]
    """Those of the stop tokens, and those of other models' that are no token here."""
    shown: frozenset[int]
    """The control tokens that are spelled out in a reply."""
    stripping: frozenset[int]
    """The tokens that swallow the whitespace after them."""
    longest: int
    """The characters in the longest token."""

    def of_type(self, *types: TokenType) -> dict[str, int]:
        ids = np.flatnonzero(np.isin(self.types, types)).tolist()
        return {self.tokens[id_]: id_ for id_ in ids if self.tokens[id_]}


def read_vocabulary(metadata: Metadata) -> Vocabulary:
    tokens = metadata.strings("tokenizer.ggml.tokens")
    if not 0 < len(tokens) <= MAX_TOKENS:
        raise damaged(f"it has {len(tokens):,} tokens, not between 1 and {MAX_TOKENS:,}")
    if (longest := max(map(len, tokens))) > MAX_TOKEN_LENGTH:
        raise damaged(
            f"a token of {longest:,} characters is over the limit of {MAX_TOKEN_LENGTH:,}"
        )
    ids = dict(zip(tokens, range(len(tokens)), strict=True))
    kind = metadata.text("tokenizer.ggml.model")
    # Empty tokens are placeholders. Where any other spelling repeats, text encodes to the last.
    ids.pop("", None)
    shadowed = (
        [id_ for id_, text in enumerate(tokens) if ids.get(text, id_) != id_]
        if len(ids) < len(tokens)
        else []
    )

    roles = _roles(metadata, len(tokens))
    types = per_token(metadata, "token_type", len(tokens), TokenType.NORMAL)
    if kind == "bert":
        roles = _bert_roles(roles, ids)
        types[[roles[role] for role in _BERT_ROLES if role in roles]] = TokenType.CONTROL
    for id_ in np.flatnonzero(types == TokenType.BYTE):
        if not BYTE_TOKEN.fullmatch(tokens[id_]):
            raise damaged(f"the byte token {tokens[id_]!r:.60} is not of the form <0x0A>")

    def ids_of(texts: Iterable[str]) -> frozenset[int]:
        last = frozenset(ids[text] for text in texts if text in ids)
        return last.union(id_ for id_ in shadowed if ids[tokens[id_]] in last)

    exceptions = ids_of(other for text, other in _STOP_EXCEPTIONS.items() if text in ids)
    exceptions -= {roles.get("eos")}
    spelled = ids_of(_STOP_SPELLINGS) - exceptions
    named = [roles[role] for role in _STOP_ROLES if role in roles]
    listed = metadata.numbers("tokenizer.ggml.eos_token_ids", np.empty(0))  # Ollama's key.
    named += [int(id_) for id_ in listed.flat if 0 <= id_ < len(tokens)]
    stop_tokens = spelled.union(named) - exceptions
    shown = ids_of((*GEMMA4_MARKUP, *_GPT_OSS_MARKUP)) - stop_tokens
    types[list(spelled | shown)] = TokenType.CONTROL

    stripping: frozenset[int] = frozenset()
    if _is_phi3(metadata):
        special = np.isin(types, (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN))
        stripping = frozenset(np.flatnonzero(special).tolist())
        stripping -= ids_of(("<unk>", "<s>", "<|endoftext|>"))
    foreign = (text for text in _STOP_SPELLINGS if text not in ids)
    spellings = frozenset([*(tokens[id_] for id_ in stop_tokens), *foreign]) - {""}
    return Vocabulary(tokens, ids, types, roles, stop_tokens, spellings, shown, stripping, longest)


def per_token(metadata: Metadata, name: str, size: int, default: float) -> NDArray[Any]:
    """A copy of the array `tokenizer.ggml.NAME`, which has one number for each token."""
    values = metadata.numbers(f"tokenizer.ggml.{name}", np.full(size, default))
    if values.shape != (size,):
        raise damaged(f"tokenizer.ggml.{name} has {values.size:,} entries for {size:,} tokens")
    return values.copy()


def unknown_token(vocabulary: Vocabulary) -> int:
    """For the kinds that have no other way to encode a character that no token has."""
    typed = vocabulary.of_type(TokenType.UNKNOWN).values()
    token = vocabulary.roles.get("unknown", next(iter(typed), None))
    if token is None:
        raise damaged("it has no token for unknown characters")
    return token


def damaged(cause: str) -> ModelError:
    return ModelError(f"the model's vocabulary is damaged: {cause}; download or convert it again")


def _is_phi3(metadata: Metadata) -> bool:
    """GGUF has no key for stripping. Phi-4 has Phi-3's architecture, but not its vocabulary."""
    names = " ".join(metadata.text(f"general.{key}", "") for key in ("architecture", "name"))
    return metadata.text("tokenizer.ggml.model") == "llama" and bool(re.search("(?i)phi-?3", names))


def _roles(metadata: Metadata, size: int) -> dict[str, int]:
    usual = _USUAL_ROLES.get(metadata.text("tokenizer.ggml.model"), {})
    roles = {role: id_ for role, id_ in usual.items() if id_ < size}
    for role in ("bos", "unknown", "padding", *_STOP_ROLES, *_INFILL_ROLES):
        key = f"tokenizer.ggml.{role}_token_id"
        # Some converters write -1, as an unsigned number, for "none".
        if key in metadata and (id_ := metadata.integer(key)) not in (-1, 2**32 - 1):
            if not 0 <= id_ < size:
                if role not in ("bos", "eos"):  # Some converters wrote another model's.
                    continue
                raise damaged(f"{key} is {id_}, but there are only {size:,} tokens")
            roles[role] = id_
    # A wrong id here is no reason to refuse a chat model, which never uses it.
    for word, role in _ENCODER_ROLES.items():
        if 0 <= (id_ := metadata.integer(f"tokenizer.ggml.{word}_token_id", -1)) < size:
            roles[role] = id_
    return roles


def _bert_roles(named: dict[str, int], ids: dict[str, int]) -> dict[str, int]:
    spelled = {role: ids[text] for role, text in _BERT_ROLES.items() if text in ids}
    roles = spelled | named
    # Older files have a stray BOS from config.json, or give their separator as the EOS.
    for role, token in (
        ("bos", named.get("cls", spelled.get("bos", named.get("bos")))),
        ("separator", roles.get("separator", named.get("eos"))),
    ):
        if token is None:
            raise damaged(f"it has no {_BERT_ROLES[role]} token")
        roles[role] = token
    return roles
