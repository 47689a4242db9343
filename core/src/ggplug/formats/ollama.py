"""Files that Ollama's converter wrote, whose metadata would otherwise be misread."""

from typing import Any

from ggplug.formats.metadata import Metadata

_GEMMA3_KEYS = {
    "gemma3.rope.global.freq_base": "gemma3.rope.freq_base",
    "gemma3.rope.local.freq_base": "gemma3.rope.freq_base_swa",
}
_GEMMA3_SIGNS = (*_GEMMA3_KEYS, "gemma3.mm.tokens_per_image", "tokenizer.ggml.add_padding_token")
# All sizes but the 1B have this context, and scale their positions by 8.
_GEMMA3_SCALED_CONTEXT = 131_072
# Vocabularies that a token at a known id gives away, for files that name no pre-tokenizer.
_PRE_TOKENIZERS = {(128_009, "<|eot_id|>"): "llama-bpe", (151_644, "<|im_start|>"): "qwen2"}


def respelled(metadata: Metadata) -> Metadata:
    """The metadata as llama.cpp's converter would have written it."""
    missing: dict[str, Any] = {}
    if any(key in metadata for key in _GEMMA3_SIGNS):
        missing["gemma3.rope.freq_base"] = 1e6
        missing |= {ours: metadata[key] for key, ours in _GEMMA3_KEYS.items() if key in metadata}
        if metadata.integer("gemma3.context_length", 0) >= _GEMMA3_SCALED_CONTEXT:
            missing["gemma3.rope.scaling.factor"] = 8.0

    wrong: dict[str, Any] = {}
    kind, pre = (metadata.text(f"tokenizer.ggml.{key}", "") for key in ("model", "pre"))
    if (kind, pre) == ("llama", "gemma4"):
        wrong["tokenizer.ggml.model"] = "gemma4"
    if kind == "gpt2" and pre in ("", "default"):
        tokens = metadata.strings("tokenizer.ggml.tokens")
        for (token, text), name in _PRE_TOKENIZERS.items():
            if tokens[token : token + 1] == [text]:
                wrong["tokenizer.ggml.pre"] = name
    return Metadata({**missing, **metadata, **wrong}) if missing or wrong else metadata
