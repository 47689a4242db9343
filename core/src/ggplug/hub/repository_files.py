"""What the names of a repository's GGUF files say: which are models, and of which type."""

import re
from collections.abc import Iterable, Sequence
from math import inf, log

from ggplug.formats.shards import shard_names, without_shard_number

DEFAULT_QUANT = "Q4_K_M"

# Vision projectors and importance matrices.
_NOT_A_MODEL = re.compile(r"mmproj|(^|[/._-])imatrix\.gguf\Z", re.IGNORECASE)
_WORD = "(?:mtp|draft|dflash|dspark|eagle3?)"
# A model that has its own prediction head says so before its type, as in m-MTP-Q4_K_M.gguf.
_DRAFT = re.compile(
    rf"(^|/){_WORD}s?/|(^|/){_WORD}[._-][^/]*\Z"
    rf"|[._-]{_WORD}(-[0-9]{{5}}-of-[0-9]{{5}})?\.gguf\Z|[._-](?!mtp){_WORD}[._-][^/]*\Z",
    re.IGNORECASE,
)
_HEAD = re.compile(r"(?<![a-z])mtp(?![a-z])", re.IGNORECASE)
_TYPE = re.compile(
    r"(?<![a-z0-9])(?:[IT]?Q(?P<bits>[1-8])_(?:K_)?(?P<size>[a-z01]+)|(?:B|MX|NV)?FP?(?P<float>4|16|32))"
    r"(?![a-z0-9])",
    re.IGNORECASE,
)
# Words for another recipe of the same model and type, or for the same file in shards.
_RECIPES, _SPLIT = {"ud", "i1", "imat", "imatrix"}, re.compile(r"split|of|[0-9]{5}")
# Roughly what scales and finer tensors add to a type's bits for each weight.
_EXTRA_BITS = {
    "XXS": 0.1,
    "XS": 0.3,
    "NL": 0.45,
    "0": 0.5,
    "S": 0.6,
    "K": 0.8,
    "M": 0.85,
    "L": 0.95,
    "XL": 0.98,
    "1": 1.0,
}


def may_be_draft(file: str) -> bool:
    return bool(_DRAFT.search(file))


def gguf_models(files: Iterable[str], quant: str | None = None) -> list[str]:
    """The first file of each GGUF model; given `quant`, of each that has it as a word or name."""
    firsts = _first_shards(files)
    models = [file for file in firsts if not _NOT_A_MODEL.search(file)]
    # A draft goes with a model. Where all have such a word, it is a part of the model's name.
    models = [file for file in models if not may_be_draft(file)] or models
    if quant is None:
        return models
    if shard_names(quant)[0] in firsts:
        return shard_names(quant)[:1]
    # F16 is not BF16, and Q6_K is not Q6_K_L.
    word = re.compile(rf"(?<![a-z0-9]){re.escape(quant)}(?![a-z0-9_])", re.IGNORECASE)
    return _plainest([model for model in models if word.search(model)])


def nearest_to_default(models: Sequence[str]) -> list[str]:
    return _plainest(_nearest(models, DEFAULT_QUANT))


def head_file(files: Iterable[str], model: str) -> str | None:
    """The first file of the prediction head whose type is nearest to the model's."""
    firsts = _first_shards(files)
    heads = [file for file in firsts if may_be_draft(file) and _HEAD.search(file)]
    heads = [file for file in heads if file.rpartition("/")[2] != model]
    return next(iter(_nearest(heads, model if _bits(model) < inf else DEFAULT_QUANT)), None)


def projector_file(files: Iterable[str]) -> str | None:
    """The projector for images whose type is nearest to F16."""
    named = [file for file in _first_shards(files) if "mmproj" in file.lower()]
    return next(
        iter(_nearest([file for file in named if "audio" not in file] or named, "F16")), None
    )


def shortest_quant(files: Sequence[str], model: str) -> str:
    """What names that model after the colon: its type, or else its file."""
    *_, found = None, *_TYPE.finditer(model)
    return found[0].upper() if found and gguf_models(files, found[0]) == [model] else model


def family(file: str) -> frozenset[str]:
    """The words of a name that a model's files in all types share with its projector's."""
    name = _TYPE.sub("", without_shard_number(file).rpartition("/")[2]).lower()
    return frozenset(re.split("[._-]", name)) - _RECIPES - {"", "mmproj"}


def _first_shards(files: Iterable[str]) -> list[str]:
    return sorted({shard_names(file)[0] for file in files if file.endswith(".gguf")})


def _plainest(models: Sequence[str]) -> list[str]:
    """Of files that hold one model in one type, the usual recipe, and then the merged one."""
    forms: dict[frozenset[str], dict[tuple[int, bool], list[str]]] = {}
    for model in models:
        words = {word for word in re.split("[/.-]", model.lower()) if not _SPLIT.fullmatch(word)}
        rank = len(words & _RECIPES), len(shard_names(model)) > 1
        forms.setdefault(frozenset(words - _RECIPES), {}).setdefault(rank, []).append(model)
    return sorted(model for ranked in forms.values() for model in ranked[min(ranked)])


def _nearest(models: Sequence[str], wanted: str) -> list[str]:
    """Those whose size is nearest to that type's, as a ratio."""
    distances = [abs(log(_bits(model) / _bits(wanted))) for model in models]
    return [model for model, far in zip(models, distances, strict=True) if far == min(distances)]


def _bits(name: str) -> float:
    *_, found = None, *_TYPE.finditer(name)
    if not found:
        return inf
    if found["float"]:
        return int(found["float"]) + 0.25 + 0.01 * found[0].upper().startswith("B")  # F16 first.
    return int(found["bits"]) + _EXTRA_BITS.get(found["size"].upper(), 0.99)
