"""The sizes of a model, from which `convert` and `synth` lay out its file."""

from dataclasses import dataclass, fields, replace
from typing import Any

from ggplug.errors import InputError

_LIMITS = {"layers": 4096, "head_size": 4096, "count": 4096}


@dataclass(frozen=True)
class Sizes:
    """A record whose numbers are all positive."""

    def __post_init__(self) -> None:
        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
            limit = _LIMITS.get(name, 2**31 - 1)
            is_count = field.type is int or (field.type == int | None and value is not None)
            if is_count and not (type(value) is int and 0 < value <= limit):
                raise InputError(f"{name} must be from 1 to {limit}, not {value!r}")
            if field.type is float and not (type(value) in (int, float) and 0 < value < 1e38):
                raise InputError(f"{name} must be a positive number, not {value!r}")


@dataclass(frozen=True)
class Router(Sizes):
    """How experts are chosen and weighed. `ops.Route` says what each field means."""

    sigmoid: bool = False
    biased: bool = False
    normalized: bool = True
    scale: float = 1.0
    groups: int = 1
    used_groups: int = 1


@dataclass(frozen=True)
class Experts(Sizes):
    """Each token takes `used` of `count` experts, whose hidden size is `feed_forward`.

    It also takes `shared` more, which all tokens do. The first `dense_layers` have no experts.
    """

    count: int
    used: int
    feed_forward: int
    shared: int | None = None
    dense_layers: int | None = None
    router: Router | None = None


@dataclass(frozen=True)
class Shape(Sizes):
    """Each `period`th layer attends to all positions, and the others have a window or recur.

    RoPE turns `rotated` values of a head, or else all. `extra` holds a family's own sizes. With
    `head`, a prediction head follows the layers.
    """

    architecture: str
    layers: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    tied_output: bool = False
    context: int = 4096
    rope_base: float = 10_000.0
    norm_epsilon: float = 1e-5
    rotated: int | None = None
    window: int | None = None
    period: int | None = None
    experts: Experts | None = None
    extra: Any = None
    last_is_full: bool = False
    head: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_heads(self.heads, self.kv_heads, self.head_size)
        if self.rotated and (self.rotated % 2 or self.rotated > self.head_size):
            raise InputError(f"RoPE cannot turn {self.rotated} values of {self.head_size}")
        if self.experts and self.experts.used > self.experts.count:
            raise InputError(
                f"a token cannot use {self.experts.used} of {self.experts.count} experts"
            )

    def is_full(self, layer: int) -> bool:
        """Whether the layer attends to all positions."""
        if not self.period:
            return not self.window
        return (layer + 1) % self.period == 0 or (self.last_is_full and layer == self.layers - 1)


def require_heads(heads: int, kv_heads: int, head_size: int) -> None:
    if heads % kv_heads:
        raise InputError(f"{heads} heads cannot share {kv_heads} KV heads evenly")
    if head_size % 2:
        raise InputError(f"RoPE needs an even head size, not {head_size}")


def tiny_shape(architecture: str, **changes: Any) -> Shape:
    """Two layers, in rows that every block size divides."""
    return replace(Shape(architecture, 2, 256, 256, 4, 2, 64, 260, context=256), **changes)


TINY_EXPERTS = Experts(6, 2, 256)
