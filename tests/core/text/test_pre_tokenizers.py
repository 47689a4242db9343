"""Each row of the table of pre-tokenizers, against `llama-tokenize`."""

from unicodedata import category

import numpy as np
import pytest

from ggplug.formats.metadata import Metadata
from ggplug.tokenizer.pretokenizers import PRE_TOKENIZERS, pre_tokenizer_named
from ggplug.tokenizer.tokenizer import Tokenizer

RARE = (
    "a [\u200cb <\u200cc d\u200de  1234567 12½3456 x12345y\n\n  12 İΣ ΟΔΟΣ 한국어 ㄅㄆ ไทย “q”… "
    "<sentinel:12> IMGIMGABZ a/\n/b ?!\n\n the world" + " " * 23 + "7  "
)


def with_pre(keys, name, **more):
    own = {f"tokenizer.ggml.{key}": value for key, value in {"pre": name, **more}.items()}
    return {key: keys[key] for key in keys if key != "tokenizer.ggml.add_bos_token"} | own


@pytest.fixture(scope="module")
def character_keys(sentencepiece_keys):
    """As in published ones, no token has a newline beside anything else."""
    tokens = sentencepiece_keys["tokenizer.ggml.tokens"]
    known = {token for token in tokens if "\n" not in token}
    merges = [
        f"{token[:cut]} {token[cut:]}"
        for token in tokens
        for cut in range(1, len(token))
        if {token[:cut], token[cut:]} <= known
    ]
    tokens = [
        token if token in known or token == "\n" else f"[{i}]" for i, token in enumerate(tokens)
    ]
    own = {"model": "gpt2", "merges": merges, "tokens": tokens, "unknown_token_id": 0}
    keys = sentencepiece_keys | {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    return {key: keys[key] for key in keys if not key.endswith(("add_space_prefix", "scheme"))}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] if index else [])
        for entry in PRE_TOKENIZERS
        for index, name in enumerate(entry.names)
        if name != "pixtral"  # conda-forge's build takes it for Llama 3's. Later ones do not.
    ],
)
def test_ids_equal_llama_cpps(byte_level_keys, character_keys, mixed_text, llama_tokenize, name):
    entry, text = pre_tokenizer_named(name), mixed_text + RARE
    keys = with_pre(byte_level_keys if entry.alphabet == "bytes" else character_keys, name)
    if name == "whitespace":  # With any other kind, llama.cpp aborts at a space.
        keys["tokenizer.ggml.model"] = name
    if name in ("roberta-bpe", "jina-v1-en", "jina-v2-code"):  # Only we default to their BOS.
        keys["tokenizer.ggml.add_bos_token"] = True
    if r"\p{Lu}" in entry.patterns[-1]:
        # Unlike these models' own tokenizers, llama.cpp knows capitals only in ASCII, and older
        # builds cut words at combining marks.
        unlike = ("Lu", "Ll", "Mn", "Mc")
        text = "".join(own for own in text if own.isascii() or category(own) not in unlike)
    assert Tokenizer(Metadata(keys)).encode(text, special=True) == llama_tokenize(keys, text)


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("whitespace", {"model": "whitespace", "normalizer.lowercase": True}),
        ("domyn-small", {"metaspace.prepend_scheme": "first"}),
    ],
)
def test_settings_equal_llama_cpps(character_keys, mixed_text, llama_tokenize, name, more):
    keys, text = with_pre(character_keys, name, **more), f"the<|im_end|>the{mixed_text}"
    assert Tokenizer(Metadata(keys)).encode(text, special=True) == llama_tokenize(keys, text)


def test_characters_without_a_token_come_back(character_keys, mixed_text):
    types = character_keys["tokenizer.ggml.token_type"]
    keys = with_pre(character_keys, "sarvam-moe", token_type=np.where(types == 6, 1, types))
    for text in ("a 🦙\n", mixed_text):
        tokenizer = Tokenizer(Metadata(keys))
        assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize(
    ("name", "run"),
    [("deepseek-llm", " "), ("afmoe", "7"), ("superbpe", "7"), ("tekken-num3", "7")],
)
def test_a_long_run_is_cut_in_one_pass(byte_level_keys, name, run):
    """The usual spellings of these patterns look to the run's end from each of its places."""
    tokenizer, text = Tokenizer(Metadata(with_pre(byte_level_keys, name))), run * 100_000 + "0"
    assert tokenizer.decode(tokenizer.encode(text)) == text
