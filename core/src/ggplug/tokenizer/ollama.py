"""Vocabularies that Ollama's converter wrote, which would otherwise be misread."""

import base64
from contextlib import suppress
from typing import Any

import numpy as np

from ggplug.formats.metadata import Metadata

# For files that name no pre-tokenizer: a token at a known id identifies the vocabulary.
_PRE_TOKENIZERS = {(128_009, "<|eot_id|>"): "llama-bpe", (151_644, "<|im_start|>"): "qwen2"}


def respelled(metadata: Metadata) -> Metadata:
    """The metadata as llama.cpp's converter would have written it."""
    wrong: dict[str, Any] = {}
    kind, pre = (metadata.text(f"tokenizer.ggml.{key}", "") for key in ("model", "pre"))
    if (kind, pre) == ("llama", "gemma4"):
        wrong["tokenizer.ggml.model"] = "gemma4"
    if kind == "gpt2" and pre in ("", "default"):
        tokens = metadata.strings("tokenizer.ggml.tokens")
        for (token, text), name in _PRE_TOKENIZERS.items():
            if tokens[token : token + 1] == [text]:
                wrong["tokenizer.ggml.pre"] = name
    if isinstance(metadata.get(key := "tokenizer.ggml.precompiled_charsmap"), list):
        with suppress(ValueError):  # It is base64, one character to a string.
            data = base64.b64decode("".join(metadata.strings(key)), validate=True)
            wrong[key] = np.frombuffer(data, np.uint8)
    return Metadata({**metadata, **wrong}) if wrong else metadata
