"""The sizes of a model, from which `convert` and `synth` lay out its file."""

from dataclasses import fields

from ggplug._frozen import frozen
from ggplug.errors import InputError

# An architecture -> the optional fields of `Shape` that it needs, and those that it may have.
_PARTS: dict[str, tuple[set[str], set[str]]] = {
    "llama": (set(), {"window"}),
    "qwen2": (set(), set()),
    "qwen3": (set(), set()),
    "qwen3moe": ({"experts"}, set()),
    "qwen35": ({"delta_net", "period"}, {"rotated"}),
    "qwen35moe": ({"delta_net", "period", "experts"}, {"rotated"}),
    "gemma3": ({"window", "period"}, set()),
    "gemma4": ({"window", "period", "gemma4"}, {"experts"}),
    "gpt-oss": ({"window", "period", "experts"}, set()),
    "phi3": (set(), {"window", "rotated"}),
}
_LIMITS = {"layers": 4096, "head_size": 4096, "count": 4096}


@frozen
class _Sizes:
    def __post_init__(self) -> None:
        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
            limit = _LIMITS.get(name, 2**31 - 1)
            is_count = field.type is int or (field.type == int | None and value is not None)
            if is_count and not (type(value) is int and 0 < value <= limit):
                raise InputError(f"{name} must be from 1 to {limit}, not {value!r}")
            if field.type is float and not (type(value) in (int, float) and 0 < value < 1e38):
                raise InputError(f"{name} must be a positive number, not {value!r}")


@frozen
class Experts(_Sizes):
    """Each token takes `used` of `count` experts, whose hidden size is `feed_forward`."""

    count: int
    used: int
    feed_forward: int


@frozen
class DeltaNet(_Sizes):
    """The recurrent layers of Qwen 3.5."""

    key_heads: int
    value_heads: int
    head_size: int
    taps: int = 4


@frozen
class Gemma4(_Sizes):
    """`kv_heads` and `head_size` are those of the layers without a window.

    The last `shared_layers` have no cache of their own, and with `double_wide`, twice the
    feed-forward size. `embedding` is the size of each layer's own embedding.
    """

    kv_heads: int
    head_size: int
    keys_as_values: bool = False
    shared_layers: int | None = None
    double_wide: bool = False
    embedding: int | None = None


@frozen
class Shape(_Sizes):
    """Each `period`th layer attends to all positions, and the others have a window or recur.

    RoPE turns `rotated` values of a head, or else all. In `qwen35moe`, `feed_forward` is the size
    of the shared expert.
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
    delta_net: DeltaNet | None = None
    gemma4: Gemma4 | None = None

    def __post_init__(self) -> None:
        if self.architecture not in _PARTS:
            known = ", ".join(_PARTS)
            raise InputError(f"unknown architecture {self.architecture!r}; the known are {known}")
        super().__post_init__()
        needed, optional = _PARTS[self.architecture]
        given = {it.name for it in fields(self) if it.default is None and getattr(self, it.name)}
        if missing := needed - given:
            raise InputError(f"{self.architecture} needs {' and '.join(sorted(missing))}")
        if extra := given - needed - optional:
            raise InputError(f"{self.architecture} has no use for {' and '.join(sorted(extra))}")

        for part in (self, self.gemma4 or self):
            if self.heads % part.kv_heads:
                raise InputError(f"{self.heads} heads cannot share {part.kv_heads} KV heads evenly")
            if part.head_size % 2:
                raise InputError(f"RoPE needs an even head size, not {part.head_size}")
        if self.rotated and (self.rotated % 2 or self.rotated > self.head_size):
            raise InputError(f"RoPE cannot turn {self.rotated} values of {self.head_size}")
        if self.experts and self.experts.used > self.experts.count:
            raise InputError(
                f"a token cannot use {self.experts.used} of {self.experts.count} experts"
            )
        if (net := self.delta_net) and net.value_heads % net.key_heads:
            raise InputError(
                f"{net.value_heads} value heads cannot share {net.key_heads} key heads"
            )

    def is_full(self, layer: int) -> bool:
        """Whether the layer attends to all positions. Gemma 4's last always does."""
        if not self.period:
            return not self.window
        return (layer + 1) % self.period == 0 or bool(self.gemma4 and layer == self.layers - 1)

    def shares_cache(self, layer: int) -> bool:
        return bool(self.gemma4 and layer >= self.layers - (self.gemma4.shared_layers or 0))

    def keys(self, layer: int) -> tuple[int, int]:
        """The layer's key-value heads, and their size."""
        part = self.gemma4 if self.gemma4 and self.is_full(layer) else self
        return part.kv_heads, part.head_size

    def hidden_size(self, layer: int) -> int:
        """The size of the layer's dense feed-forward block."""
        doubled = self.gemma4 and self.gemma4.double_wide and self.shares_cache(layer)
        return self.feed_forward * (2 if doubled else 1)
