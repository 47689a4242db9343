"""Finds the family of an `mmproj` file."""

from collections.abc import Callable, Mapping

from ggplug.errors import InputError, ModelError
from ggplug.formats.gguf_reader import GgufFile
from ggplug.formats.metadata import Metadata
from ggplug.vision.families.gemma3 import Gemma3
from ggplug.vision.families.gemma4 import Gemma4
from ggplug.vision.families.idefics3 import Idefics3
from ggplug.vision.families.qwen3vl import Qwen3VL
from ggplug.vision.projector import Projector
from ggplug.vision.tower import MAX_TOKENS, Tower

FAMILIES: Mapping[str, Callable[[Tower], Projector]] = {
    "gemma3": Gemma3,
    "gemma4v": Gemma4,
    "idefics3": Idefics3,
    "qwen3vl_merger": Qwen3VL,
}


def open_projector(
    file: GgufFile, *, min_tokens: int | None = None, max_tokens: int | None = None
) -> Projector:
    """The bounds are on the tokens of one picture, in the families where that number varies."""
    for bound, tokens in (("fewest", min_tokens), ("most", max_tokens)):
        if tokens is not None and not (type(tokens) is int and 1 <= tokens <= MAX_TOKENS):
            raise InputError(
                f"the {bound} tokens for a picture must be from 1 to {MAX_TOKENS:,}, not {tokens!r}"
            )
    if min_tokens and max_tokens and min_tokens > max_tokens:
        raise InputError(
            f"a picture cannot have at least {min_tokens} tokens and at most {max_tokens}"
        )
    try:
        family = FAMILIES[_projector_type(file.metadata)]
        tower = Tower(file.metadata, file.weights, min_tokens, max_tokens)
        projector = family(tower)
        tower.require_layers_used()
    except ModelError as error:
        raise ModelError(f"{file.paths[0]}: {error}") from None
    return projector


def _projector_type(metadata: Metadata) -> str:
    architecture = metadata.text("general.architecture", "")
    if architecture != "clip":
        raise ModelError(
            f"this is not a projector, since its architecture is {architecture!r:.60}; "
            "give the model's mmproj file"
        )
    if not metadata.flag("clip.has_vision_encoder", False):
        only = "only an audio tower" if metadata.flag("clip.has_audio_encoder", False) else ""
        raise ModelError(f"this projector has {only or 'no vision tower'}; ggplug reads pictures")
    # A file with several towers names each one's type. The first LLaVA files name none.
    name = metadata.text("clip.vision.projector_type", metadata.text("clip.projector_type", "mlp"))
    if name not in FAMILIES:
        raise ModelError(
            f"unknown projector type {name!r:.60}; the known are {', '.join(FAMILIES)}"
        )
    return name
