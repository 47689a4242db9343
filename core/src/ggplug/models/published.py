"""Presents a published file as llama.cpp's converter would have written it. No byte is copied."""

from dataclasses import replace
from typing import Any

from ggplug.formats.gguf_reader import GgufFile
from ggplug.formats.metadata import Metadata
from ggplug.models.registry import all_architectures, named_like

# Marks for images and sound that a text model has no rows for. Any more are another vocabulary.
MAX_SPARE_TOKENS = 256


def respelled(file: GgufFile) -> GgufFile:
    """A file of an unknown architecture stays as it is, since its vocabulary may be all we need."""
    name = file.metadata.text("general.architecture", "")
    alike = named_like(name)
    for record in (alike if name in alike else all_architectures()).values():
        for spelling in record.spellings:
            if file.metadata.get("general.architecture") == (spelling.architecture or record.name):
                file = spelling.applied(file, record.name)
    return _without_spare_tokens(file)


def _without_spare_tokens(file: GgufFile) -> GgufFile:
    """The model can neither read nor write a token that its embedding has no row for."""
    metadata, embedding = file.metadata, file.weights.get("token_embd.weight")
    tokens = metadata.get("tokenizer.ggml.tokens")
    if not (embedding and isinstance(tokens, list)):
        return file
    rows = embedding.row_count
    if not 0 < len(tokens) - rows <= MAX_SPARE_TOKENS:
        return file
    tokens = metadata.strings("tokenizer.ggml.tokens")
    cut: dict[str, Any] = {"tokenizer.ggml.tokens": tokens[:rows]}
    for key in metadata.keys() & {"tokenizer.ggml.scores", "tokenizer.ggml.token_type"}:
        cut[key] = metadata.numbers(key)[:rows]
    if (key := "tokenizer.ggml.merges") in metadata:
        spare = set(tokens[rows:]).difference(tokens[:rows])
        cut[key] = [merge for merge in metadata.strings(key) if merge.replace(" ", "") not in spare]
    return replace(file, metadata=Metadata({**metadata, **cut}))
