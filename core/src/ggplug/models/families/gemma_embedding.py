"""EmbeddingGemma: Gemma 3, whose attention and windows reach to both sides."""

from dataclasses import replace

from ggplug.backend import hookimpl
from ggplug.models.families import gemma3
from ggplug.models.kit import Architecture


@hookimpl
def ggplug_architectures() -> list[Architecture]:
    (decoder,) = gemma3.ggplug_architectures()
    assert decoder.conversion
    rules = decoder.conversion.classes["Gemma3"]
    rules = replace(
        rules,
        defaults={**rules.defaults, "use_bidirectional_attention": False},
        fixed={"use_bidirectional_attention": (True,)},
    )
    return [
        replace(
            decoder,
            models="EmbeddingGemma",
            features="An encoder, with windows to both sides",
            tiny=replace(decoder.tiny, architecture="gemma-embedding"),
            keys=lambda shape: {"attention.causal": False},
            conversion=replace(decoder.conversion, classes={"Gemma3Text": rules}),
            spellings=(),
            is_encoder=True,
            image_token=None,
        )
    ]
