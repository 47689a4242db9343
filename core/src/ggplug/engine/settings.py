"""How a model is to be loaded, as the user gave it."""

import os
import re
from collections.abc import ItemsView, Mapping, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any, Literal

from ggplug import graph
from ggplug.engine.checks import require_integer, require_number
from ggplug.engine.options import check_options, option
from ggplug.errors import InputError
from ggplug.models.kit.checkpoint import MAX_SIZE
from ggplug.models.kit.pooling import POOLINGS
from ggplug.models.kit.step import MAX_DRAFT, MICRO_BATCH

CACHE_TYPES = tuple(dtype.name.lower() for dtype in graph.CACHE_TYPES)
MAX_MICRO_BATCH = MAX_SEQUENCES = 2**16
MAX_PROPORTION = 10**15
MAX_SCALE = 1000

DRAFT_TOKENS = 15
DRAFTERS = ("ngram", "draft", "mtp")
_LONGER_NAMES = {"draft-simple": "draft", "draft-mtp": "mtp"} | dict.fromkeys(
    ("ngram-simple", "ngram-map-k", "ngram-map-k4v", "ngram-mod", "ngram-cache"), "ngram"
)

# llama.cpp's names. Its direct I/O only changes how resident weights are read.
LOAD_MODES = ("auto", "none", "mmap", "mlock", "mmap+mlock", "dio")

LayerCount = int | Literal["auto", "all"]
_Path = str | os.PathLike[str]
AdapterPaths = _Path | Sequence[_Path | tuple[_Path, float]] | Mapping[Any, float]


def _check_device(names: object) -> None:
    if not isinstance(names, str):
        raise InputError(f"the device must be a name or a comma list, not {names!r}")


def _check_cache_type(name: object) -> None:
    if str(name).lower() not in CACHE_TYPES:
        raise InputError(f"a cache's type must be one of {', '.join(CACHE_TYPES)}, not {name!r}")


def _check_layer_count(count: object) -> None:
    if count not in ("auto", "all"):
        require_integer("the GPU's layers (-ngl), unless all or auto,", count, 0)


def _check_proportions(proportions: object) -> None:
    if isinstance(proportions, str) or not isinstance(proportions, Sequence):
        raise InputError(f"the split (-ts) must be a list of numbers, not {proportions!r}")
    for share in proportions:
        require_number("a proportion (-ts)", share, 0, MAX_PROPORTION)


def _check_overrides(overrides: object) -> None:
    if not isinstance(overrides, Mapping):
        raise InputError(f"the overrides (-ot) must map patterns to devices, not {overrides!r}")
    for pattern, device in overrides.items():
        if not (isinstance(pattern, str) and isinstance(device, str)):
            raise InputError(f"an override (-ot) is two strings, not {pattern!r} and {device!r}")
        try:
            re.compile(pattern)
        except re.error as error:
            raise InputError(f"the pattern '{pattern}' of -ot is not valid: {error}") from None


def _check_load_mode(name: object) -> None:
    if name not in LOAD_MODES:
        modes = ", ".join(LOAD_MODES)
        raise InputError(f"the load mode (-lm) must be one of {modes}, not {name!r:.60}")


def _check_path(path: object) -> None:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"the draft model (-md) must be a path, not {path!r:.60}")


def _check_pooling(name: object) -> None:
    if name not in POOLINGS:
        raise InputError(f"the pooling must be one of {', '.join(POOLINGS)}, not {name!r:.60}")


def _check_projector(path: object) -> None:
    if not isinstance(path, str | os.PathLike | bool):
        raise InputError(f"mmproj must be a path, or False for none, not {path!r:.60}")


def adapter_scales(given: Any) -> list[tuple[str | os.PathLike[str], float]]:
    """Each adapter's path, with the scale that it has unless a reply says otherwise."""
    several = given.items() if isinstance(given, Mapping) else given
    items = several if isinstance(several, list | tuple | ItemsView) else [given]
    pairs = [item if isinstance(item, tuple) else (item, 1.0) for item in items]
    if not all(len(pair) == 2 and isinstance(pair[0], str | os.PathLike) for pair in pairs):
        raise InputError(f"lora takes a path, a list of them, or paths with scales: {given!r:.60}")
    for _, scale in pairs:
        require_number("an adapter's scale", scale, -MAX_SCALE, MAX_SCALE)
    return [(path, float(scale)) for path, scale in pairs]


def _named_drafters(names: object) -> set[str]:
    """llama.cpp's longer names count too."""
    listed = names.split(",") if isinstance(names, str) else ["none"] if names is False else names
    if not (isinstance(listed, Sequence) and all(isinstance(name, str) for name in listed)):
        raise InputError(
            f"speculation takes none, or some of {', '.join(DRAFTERS)}, not {names!r:.60}"
        )
    named = {_LONGER_NAMES.get(name, name) for name in map(str.strip, listed)} - {"none"}
    if unknown := named.difference(DRAFTERS):
        raise InputError(
            f"ggplug has no speculation (--spec-type) named {min(unknown)!r:.60}; give none, or "
            f"some of {', '.join(DRAFTERS)}"
        )
    return named


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each field is an argument of `ggplug.load`, which describes it, and a command's flag."""

    device: str = option(
        "auto", "-dev", "--device", help="auto, or names from `ggplug devices`", check=_check_device
    )
    context: int | None = option(
        None,
        "-c",
        "--ctx-size",
        help="the context, in tokens",
        kind=int,
        span=(1, MAX_SIZE),
        called="the context",
    )
    micro_batch: int | None = option(
        None,
        "-ub",
        "--ubatch-size",
        help=f"the most tokens in a step ({MICRO_BATCH})",
        kind=int,
        span=(1, MAX_MICRO_BATCH),
        called="the micro-batch size",
    )
    cache_type_k: str = option(
        "f16",
        "-ctk",
        "--cache-type-k",
        help=f"of cached keys: {', '.join(CACHE_TYPES)} (f16)",
        check=_check_cache_type,
    )
    cache_type_v: str = option(
        "f16",
        "-ctv",
        "--cache-type-v",
        help="of cached values, from the same list (f16)",
        check=_check_cache_type,
    )
    # Each command has its own meaning for -np.
    sequences: int = option(4, span=(1, MAX_SEQUENCES), called="the number of sequences")
    gpu_layers: LayerCount = option(
        "auto",
        "-ngl",
        "--gpu-layers",
        "--n-gpu-layers",
        help="the last N layers stay off the CPU, with the output as one (auto: all that fit)",
        check=_check_layer_count,
    )
    tensor_split: Sequence[float] | None = option(
        None,
        "-ts",
        "--tensor-split",
        help="how the devices share those layers",
        check=_check_proportions,
    )
    override_tensor: Mapping[str, str] | None = option(
        None,
        "-ot",
        "--override-tensor",
        help="where the weights go whose names match",
        check=_check_overrides,
    )
    cpu_moe: bool = option(False, "-cmoe", "--cpu-moe", help="keep all experts on the CPU")
    n_cpu_moe: int | None = option(
        None,
        "-ncmoe",
        "--n-cpu-moe",
        help="keep the experts of the first N layers on the CPU",
        kind=int,
        span=(0, inf),
        called="--n-cpu-moe",
    )
    stream_from: int | None = option(
        None,
        "--stream-from",
        help="send the CPU's weights to the GPU for steps of N tokens or more; 0 never (measured)",
        kind=int,
        span=(0, inf),
        called="--stream-from",
    )
    load_mode: str = option(
        "auto",
        "-lm",
        "--load-mode",
        help="none reads the weights, mmap maps them, and mlock or mmap+mlock also locks them "
        "(auto: maps experts that do not fit)",
        check=_check_load_mode,
    )
    speculation: str | Sequence[str] | bool = option(
        "auto",
        "--spec-type",
        help=f"none, or a comma list of {', '.join(DRAFTERS)} (auto: all that the model has)",
        for_replies=True,
    )
    draft: str | os.PathLike[str] | None = option(
        None,
        "-md",
        "--model-draft",
        "--spec-draft-model",
        help="a smaller model with the same vocabulary, or a prediction head's file",
        kind=str,
        check=_check_path,
        for_replies=True,
    )
    draft_hf: str | None = option(
        None,
        *("-hfd", "-hfrd", "--hf-repo-draft", "--spec-draft-hf"),
        help="the same from the hub, as REPO[:QUANT]",
        kind=str,
        for_replies=True,
    )
    draft_device: str | None = option(
        None,
        *("-devd", "--device-draft", "--spec-draft-device"),
        help="where the draft model runs (as -dev)",
        kind=str,
        check=_check_device,
        for_replies=True,
    )
    draft_gpu_layers: LayerCount = option(
        "auto",
        *("-ngld", "--gpu-layers-draft", "--n-gpu-layers-draft", "--spec-draft-ngl"),
        help="-ngl for the draft model (auto)",
        check=_check_layer_count,
        for_replies=True,
    )
    draft_max: int = option(
        DRAFT_TOKENS,
        *("--spec-draft-n-max", "--draft-max", "--draft", "--draft-n"),
        help=f"the most tokens in a draft ({DRAFT_TOKENS}), which never has over {MAX_DRAFT}",
        span=(0, inf),
        called="--spec-draft-n-max",
        for_replies=True,
    )
    draft_min_confidence: float = option(
        0.0,
        *("--spec-draft-p-min", "--draft-p-min"),
        help="a draft stops at a token that is less likely to be accepted (0)",
        span=(0, 1),
        called="--spec-draft-p-min",
        for_replies=True,
    )
    pooling: str | None = option(
        None,
        "--pooling",
        help=f"to run it as an encoder: {', '.join(POOLINGS[1:])} (the file's)",
        kind=str,
        check=_check_pooling,
    )
    lora: AdapterPaths | None = option(None, check=adapter_scales)
    mmproj: str | os.PathLike[str] | bool | None = option(None, check=_check_projector)
    image_min_tokens: int | None = option(
        None,
        "--image-min-tokens",
        help="the fewest tokens for an image, where its size decides",
        kind=int,
        span=(1, MAX_MICRO_BATCH),
        for_replies=True,
    )
    image_max_tokens: int | None = option(
        None,
        "--image-max-tokens",
        help="the most",
        kind=int,
        span=(1, MAX_MICRO_BATCH),
        for_replies=True,
    )

    def __post_init__(self) -> None:
        check_options(self)
        if self.draft and self.draft_hf:
            raise InputError("give one draft model: a path (-md) or a hub repository (-hfd)")
        if "draft" in self.required_drafters and not (self.draft or self.draft_hf):
            raise InputError("--spec-type draft needs a draft model; give -md or -hfd")

    @property
    def drafters(self) -> set[str]:
        """Those to use, where the model has them."""
        named = set(DRAFTERS) if self._speculates_freely else _named_drafters(self.speculation)
        return named if self.draft_max else set()

    @property
    def required_drafters(self) -> set[str]:
        """Those that the user named, and so must not be left out in silence."""
        return self.drafters - set(DRAFTERS if self._speculates_freely else ())

    @property
    def _speculates_freely(self) -> bool:
        return self.speculation is True or self.speculation == "auto"

    @property
    def most_tokens(self) -> int:
        """In one step."""
        return self.micro_batch or MICRO_BATCH

    @property
    def moves_experts(self) -> bool:
        """Whether the user said which experts go to the CPU."""
        return self.cpu_moe or self.n_cpu_moe is not None
