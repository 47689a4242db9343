"""How a model is to be loaded, as the user gave it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from ggplug.engine.checks import require_integer, require_number
from ggplug.errors import InputError
from ggplug.graph import _rounding
from ggplug.models.kit.checkpoint import MAX_SIZE

CACHE_TYPES = tuple(it.name.lower() for it in _rounding.CACHE_TYPES)
MICRO_BATCH = 512
MAX_MICRO_BATCH = MAX_SEQUENCES = 2**16
MAX_PROPORTION = 10**15

LayerCount = int | Literal["auto", "all"]


@dataclass(frozen=True)
class Settings:
    """See `ggplug.load`."""

    device: str = "auto"
    context: int | None = None
    micro_batch: int | None = None
    cache_type_k: str = "f16"
    cache_type_v: str = "f16"
    sequences: int = 4
    gpu_layers: LayerCount = "auto"
    tensor_split: Sequence[float] | None = None
    override_tensor: Mapping[str, str] | None = None
    cpu_moe: bool = False
    n_cpu_moe: int | None = None
    stream_from: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.device, str):
            raise InputError(f"the device must be a name or a comma list, not {self.device!r}")
        if self.context is not None:
            require_integer("the context", self.context, 1, MAX_SIZE)
        if self.micro_batch is not None:
            require_integer("the micro-batch size", self.micro_batch, 1, MAX_MICRO_BATCH)
        require_integer("the number of sequences", self.sequences, 1, MAX_SEQUENCES)
        for name in (self.cache_type_k, self.cache_type_v):
            if str(name).lower() not in CACHE_TYPES:
                raise InputError(
                    f"a cache's type must be one of {', '.join(CACHE_TYPES)}, not {name!r}"
                )
        if self.gpu_layers not in ("auto", "all"):
            require_integer("the GPU's layers (-ngl), unless all or auto,", self.gpu_layers, 0)
        if self.n_cpu_moe is not None:
            require_integer("--n-cpu-moe", self.n_cpu_moe, 0)
        if self.stream_from is not None:
            require_integer("--stream-from", self.stream_from, 0)
        if self.tensor_split is not None:
            _check_proportions(self.tensor_split)
        if self.override_tensor is not None:
            _check_overrides(self.override_tensor)

    @property
    def most_tokens(self) -> int:
        """In one step."""
        return self.micro_batch or MICRO_BATCH

    @property
    def moves_experts(self) -> bool:
        """Whether the user said which experts go to the CPU."""
        return self.cpu_moe or self.n_cpu_moe is not None


def _check_proportions(proportions: object) -> None:
    if isinstance(proportions, str) or not isinstance(proportions, Sequence):
        raise InputError(f"the split (-ts) must be a list of numbers, not {proportions!r}")
    for it in proportions:
        require_number("a proportion (-ts)", it, 0, MAX_PROPORTION)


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
